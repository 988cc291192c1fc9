"""Windows libraries and programs for x86-64. See Microsoft's "PE Format". No other DLL is loaded with one."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.containers.pieces import damaged
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.elf_file import bounded, contents
from btdsec.tracer.formats.mapped import Mapped, parsing, segment, text
from btdsec.tracer.memory import segment_at
from btdsec.tracer.program import Segment
from btdsec.tracer.reader import starts_with

AMD64 = 0x8664
MACHINES = {0x14C: "32-bit x86", 0x1C4: "32-bit ARM", 0xAA64: "ARM64"}
RELOCATIONS_STRIPPED, DLL = 0x1, 0x2000
EXECUTE, WRITE = 0x2000_0000, 0x8000_0000
DIR64, EXCEPTION_TABLE = 10, 3

ZERO, ONE = bytes.fromhex("31c0 c3"), bytes.fromhex("b801000000 c3")  # return that number
# Calls each pointer from rcx up to rdx that is not null, and returns 0.
CALL_EACH = bytes.fromhex(
    "53 56 4883ec28 4889cb 4889d6"  # push rbx; push rsi; sub rsp, 0x28; mov rbx, rcx; mov rsi, rdx
    "4839f3 7310 488b03 4883c308"  # next: cmp rbx, rsi; jae done; mov rax, [rbx]; add rbx, 8
    "4885c0 74ef ffd0 ebeb"  # test rax, rax; jz next; call rax; jmp next
    "31c0 4883c428 5e 5b c3"  # done: xor eax, eax; add rsp, 0x28; pop rsi; pop rbx; ret
)
# What the start-up code of MSVC and MinGW asks of the system. None of it bears on a result.
SYSTEM = {
    **dict.fromkeys(("_initterm", "_initterm_e"), CALL_EACH),
    **dict.fromkeys((
        "_lock", "_unlock", "_crt_atexit", "_initialize_onexit_table", "_register_onexit_function",
        "_configure_narrow_argv", "_initialize_narrow_environment", "InitializeSListHead", "InitializeCriticalSection",
        "EnterCriticalSection", "LeaveCriticalSection", "AcquireSRWLockExclusive", "ReleaseSRWLockExclusive",
        "IsDebuggerPresent", "IsProcessorFeaturePresent", "GetSystemTimeAsFileTime",
    ), ZERO),
    **dict.fromkeys((
        "DisableThreadLibraryCalls", "GetCurrentThreadId", "GetCurrentProcessId", "GetTickCount",
        "QueryPerformanceCounter", "InitializeCriticalSectionAndSpinCount",
    ), ONE),
}  # fmt: skip
TABLE_BOUNDS = re.compile(rb"\x48\x8d\x15(....)\x48\x8d\x0d(....)\xe8", re.DOTALL)  # lea rdx; lea rcx; call
MAX_TABLE = 1 << 16  # bytes
# A stack probe touches each page of a new frame, for the system to commit it. Here all of the stack is mapped.
STACK_PROBES = re.compile(
    re.escape(bytes.fromhex("4883ec10 4c891424 4c895c2408 4d33db 4c8d542418 4c2bd0"))  # MSVC's __chkstk
    + b"|"
    + re.escape(bytes.fromhex("51 50 483d00100000 488d4c2418 72"))  # libgcc's and compiler-rt's ___chkstk_ms
)


def claims(data: np.ndarray) -> bool:
    return starts_with(data, b"MZ")


def load(path: Path, data: np.ndarray) -> Elf:
    _check_machine(path, data)
    with parsing(path) as lief:
        config = lief.PE.ParserConfig()
        config.parse_rsrc = config.parse_signature = False
        if (file := lief.PE.parse(data.tobytes(), config)) is None:
            raise ValueError("its headers cannot be read")
        stated = file.optional_header.imagebase
        fixed = file.header.characteristics & RELOCATIONS_STRIPPED
        start = stated if fixed else ARCHITECTURES["x86-64"].addresses.start + stated % (1 << 36)
        held = contents(data, 0, file.optional_header.sizeof_headers)  # MinGW's start-up code walks through them
        headers = segment(start, len(held), held, writable=False, executable=False)
        mapped = Mapped(path, "x86-64", start - stated, [headers, *[_section(data, start, s) for s in file.sections]])
        _relocate(mapped, file, start)
        _skip_stack_probes(mapped)
        symbols = _exports(file, start)
        functions = {name: address for name, address in symbols.items() if mapped.is_code(address)}
        entry = start + file.optional_header.addressof_entrypoint
        is_dll = file.header.characteristics & DLL and entry != start
        constructors = (_attaching(mapped, start, entry),) if is_dll else ()
        starts, listed = _starts(mapped, file, start), tuple(_initialisers(mapped))
        elf = mapped.loaded(
            symbols, functions, set(symbols), entry=entry, constructors=constructors or listed, starts=starts,
            initialisers=listed if constructors else (),
        )  # fmt: skip
    return replace(elf, image=replace(elf.image, windows=True))


def _check_machine(path: Path, data: np.ndarray) -> None:
    header = data[int.from_bytes(data[0x3C:0x40].tobytes(), "little") :][:6].tobytes()
    if len(header) < 6 or not header.startswith(b"PE\0\0"):
        raise damaged(path, "it starts as a Windows file does, and has no PE header")
    if (machine := int.from_bytes(header[4:], "little")) != AMD64:
        processor = MACHINES.get(machine, f"the processor {machine:#x}")
        raise UnsupportedError(f"{path} is a Windows file for {processor}. Use its x86-64 build.")


def _section(data: np.ndarray, start: int, section: Any) -> Segment:
    held, flags = contents(data, section.pointerto_raw_data, section.sizeof_raw_data), section.characteristics
    address, size = start + section.virtual_address, section.virtual_size or len(held)
    return segment(address, size, held, writable=bool(flags & WRITE), executable=bool(flags & EXECUTE))


def _relocate(mapped: Mapped, file: Any, start: int) -> None:
    for block, row in bounded((each, row) for each in file.relocations for row in each.entries):
        if row.data >> 12 == DIR64:
            place = start + block.virtual_address + (row.data & 0xFFF)
            mapped.point(place, mapped.word(place) + mapped.base)
        elif row.data >> 12:
            raise ValueError(f"it has a relocation of type {row.data >> 12}")
    for library, row in bounded((each, row) for each in file.imports for row in each.entries):
        name = f"{text(library.name)}#{row.ordinal}" if row.is_ordinal else text(row.name)
        target = mapped.routine(SYSTEM[name]) if name in SYSTEM else mapped.imports.function(name)
        mapped.point(start + row.iat_address, target)


def _skip_stack_probes(mapped: Mapped) -> None:
    for code in [each for each in mapped.segments if each.executable]:
        for found in STACK_PROBES.finditer(code.data.tobytes()):
            mapped.write(code.address + found.start(), b"\xc3")


def _exports(file: Any, start: int) -> dict[str, int]:
    rows = bounded(iter(file.get_export().entries)) if file.has_exports else []
    return {
        text(row.name) or f"#{row.ordinal}": start + row.address for row in rows if row.address and not row.is_forwarded
    }


def _attaching(mapped: Mapped, start: int, entry: int) -> int:
    """A function that calls DllMain(start, DLL_PROCESS_ATTACH, NULL), which runs the constructors."""
    code = b"\x48\xb9" + struct.pack("<Q", start) + bytes.fromhex("ba01000000 4531c0 e9")  # mov; mov; xor; jmp
    address = mapped.routine(code + bytes(4))
    jump = struct.pack("<i", entry - address - len(code) - 4)
    mapped.support.data[address - mapped.support.address + len(code) :][:4] = list(jump)
    return address


def _initialisers(mapped: Mapped) -> Iterator[int]:
    """The constructors in the tables that start-up code hands to `_initterm`: C's first, and then C++'s."""
    tables = []
    for code in (each for each in mapped.segments if each.executable):
        for found in TABLE_BOUNDS.finditer(code.data.tobytes()):
            ends = (code.address + found.end(n) + int.from_bytes(found[n], "little", signed=True) for n in (1, 2))
            stop, first = ends
            holder = segment_at(mapped.segments, first)
            if holder and first < stop < min(holder.end, first + MAX_TABLE) and first % 8 == stop % 8 == 0:
                words = mapped.read(first, stop - first).view("<u8").tolist()
                if not words[0] and all(not word or mapped.is_code(word) for word in words):
                    tables.append((-first, words))
    yield from dict.fromkeys(word for _, words in sorted(tables) for word in words if word)


def _starts(mapped: Mapped, file: Any, start: int) -> tuple[int, ...]:
    """The unwinding table has a row of three words for each function that uses the stack."""
    table = file.data_directories[EXCEPTION_TABLE]
    rows = mapped.read(start + table.rva, table.size // 12 * 12).view("<u4")[::3].tolist() if table.size else []
    return tuple(start + offset for offset in rows if mapped.is_code(start + offset))
