"""macOS and iOS libraries and programs, with dyld's opcodes or with chained fixups. See <mach-o/loader.h>."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.containers.pieces import damaged
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.elf_file import bounded, contents
from btdsec.tracer.formats.imports import IMMATERIAL
from btdsec.tracer.formats.mapped import Mapped, parsing, segment, text
from btdsec.tracer.program import Isa, Segment

MAGIC, MAGIC_32 = b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe"
ISAS: dict[int, Isa] = {0x100_0007: "x86-64", 0x100_000C: "aarch64"}
ARM64E, OBJECT = 2, 1
WRITE, EXECUTE = 2, 4
INITIALISER_POINTERS, INITIALISER_OFFSETS, INSTRUCTIONS = 0x9, 0x16, 0x8000_0400  # in a section's flags
IN_SECTION, DEBUGGING = 0x0E, 0xE0  # in a symbol's type
RETURN = {"x86-64": bytes.fromhex("c3"), "aarch64": bytes.fromhex("c0035fd6")}
STACK_PROBE = "___chkstk_darwin"  # it keeps every register, and here all of the stack is mapped
STREAMS = {"__stdinp": "stdin", "__stdoutp": "stdout", "__stderrp": "stderr"}


def claims(data: np.ndarray) -> bool:
    return data[:4].tobytes() in (MAGIC, MAGIC_32)


def load(path: Path, data: np.ndarray) -> Elf:
    isa = _isa(path, data)
    with parsing(path) as lief:
        if (fat := lief.MachO.parse(data.tobytes(), config=lief.MachO.ParserConfig.deep)) is None or not fat.size:
            raise ValueError("its load commands cannot be read")
        file, base = fat.at(0), ARCHITECTURES[isa].addresses.start
        if file.has_encryption_info and file.encryption_info.crypt_id:
            raise UnsupportedError(f"{path} is encrypted by the App Store. Ask its vendor for an unencrypted build.")
        for command in file.segments:
            contents(data, command.file_offset, command.file_size)
        loaded = [each for each in file.segments if each.init_protection and each.name != "__LINKEDIT"]
        mapped = Mapped(path, isa, base, [_segment(data, base, each) for each in loaded])
        symbols, exported = _symbols(file, base)
        _fix_up(mapped, file, symbols)
        code = [_span(base, section) for section in file.sections if int(section.flags) & INSTRUCTIONS]
        functions = {name: at for name, at in symbols.items() if any(at in span for span in code)}
        start = base + file.imagebase
        starts = [start + offset for offset in file.function_starts.functions] if file.has_function_starts else []
        return mapped.loaded(
            symbols, functions, exported, entry=start + file.main_command.entrypoint if file.has_main_command else 0,
            constructors=tuple(_constructors(mapped, file, start)), starts=tuple(filter(mapped.is_code, starts)),
        )  # fmt: skip


def _isa(path: Path, data: np.ndarray) -> Isa:
    if len(data) < 32:
        raise damaged(path, "it ends inside its header")
    magic, processor, variant, kind = struct.unpack_from("<4sIII", data.data)
    if magic != MAGIC or processor not in ISAS or (ISAS[processor], variant & 0xFF) == ("aarch64", ARM64E):
        raise UnsupportedError(
            f"{path} is a Mach-O file for a 32-bit or arm64e processor. Use its x86_64 or arm64 build."
        )
    if kind == OBJECT:
        raise UnsupportedError(f"{path} is an unlinked Mach-O object. Link it into a library with `ld -dylib` first.")
    return ISAS[processor]


def _segment(data: np.ndarray, base: int, command: Any) -> Segment:
    held, rights = contents(data, command.file_offset, command.file_size), command.init_protection
    address, size = base + command.virtual_address, command.virtual_size
    return segment(address, size, held, writable=bool(rights & WRITE), executable=bool(rights & EXECUTE))


def _span(base: int, section: Any) -> range:
    return range(base + section.virtual_address, base + section.virtual_address + section.size)


def _name(symbol: Any) -> str:
    """As C spells it."""
    return text(symbol.name).removeprefix("_")


def _symbols(file: Any, base: int) -> tuple[dict[str, int], set[str]]:
    """The addresses of all that are defined, and the names that other files can see."""
    found, exported = {}, set()
    for symbol in bounded(iter(file.symbols)):
        if symbol.has_export_info:
            found[_name(symbol)] = base + file.imagebase + symbol.export_info.address
            exported.add(_name(symbol))
        elif symbol.raw_type & (IN_SECTION | DEBUGGING) == IN_SECTION:
            found.setdefault(_name(symbol), base + symbol.value)
    return found, exported


def _fix_up(mapped: Mapped, file: Any, symbols: dict[str, int]) -> None:
    for row in bounded(iter(file.relocations)):
        place = mapped.base + row.address
        mapped.point(place, mapped.base + (row.target if hasattr(row, "target") else mapped.word(place)))
    for row in bounded(iter(file.bindings)):
        if row.has_symbol:
            mapped.point(mapped.base + row.address, _resolved(mapped, _name(row.symbol), symbols) + row.addend)


def _resolved(mapped: Mapped, name: str, symbols: dict[str, int]) -> int:
    if name in symbols:
        return symbols[name]
    if name == STACK_PROBE:
        return mapped.routine(RETURN[mapped.isa])
    name = STREAMS.get(name, name)
    return mapped.imports.variable(name) if name in IMMATERIAL else mapped.imports.function(name)


def _constructors(mapped: Mapped, file: Any, start: int) -> Iterator[int]:
    for section in file.sections:
        span, kind = _span(mapped.base, section), section.type.value
        if kind in (INITIALISER_POINTERS, INITIALISER_OFFSETS):
            width, origin = (8, 0) if kind == INITIALISER_POINTERS else (4, start)
            yield from (
                origin + mapped.word(at, width) for at in span[: limits.TABLE_LENGTH.check(section.size) : width]
            )
