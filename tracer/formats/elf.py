"""A linked ELF file, as a dynamic loader would lay it out. See the System V gABI and each ISA's supplement."""

from __future__ import annotations

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from elftools.common.exceptions import ELFError
from elftools.construct import ConstructError
from elftools.elf.elffile import ELFFile

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.reader import printable
from btdsec.tracer.memory import GAP, PAGE, STUB_SIZE, align, pointer_size, segment_at
from btdsec.tracer.program import RESERVED, Image, Isa, Segment

MAGIC = b"\x7fELF"
ISAS: dict[tuple[str, int], Isa] = {("EM_X86_64", 64): "x86-64", ("EM_AARCH64", 64): "aarch64", ("EM_ARM", 32): "arm"}
BASES: dict[Isa, int] = {"x86-64": 1 << 36, "aarch64": 1 << 36, "arm": 0x1000_0000}
RELATIVE = {"x86-64": 8, "aarch64": 1027, "arm": 23}
ABSOLUTE = {"x86-64": 1, "aarch64": 257, "arm": 2}
SLOTS = {"x86-64": (6, 7), "aarch64": (1025, 1026), "arm": (21, 22)}  # GLOB_DAT, JUMP_SLOT
EXECUTE, WRITE = 1, 2
SOFT_FLOAT, HARD_FLOAT = 0x200, 0x400
# pyelftools trusts the file, so damage surfaces as almost any built-in error.
PARSE_ERRORS = (
    ELFError, ConstructError, struct.error, zlib.error, ArithmeticError, AssertionError, AttributeError,
    LookupError, OSError, RecursionError, StopIteration, TypeError, ValueError,
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Elf:
    path: Path
    kind: str  # "library", "executable" (needs an operating system), "firmware" or "object"
    image: Image
    symbols: dict[str, int] = field(default_factory=dict)
    functions: dict[str, int] = field(default_factory=dict)
    exports: tuple[str, ...] = ()  # the functions that other files may call
    entry: int = 0
    constructors: tuple[int, ...] = ()
    cleared: tuple[range, ...] = ()  # the memory that starts as zeros


class _Stream(io.RawIOBase):
    """A file object over mapped bytes, which never allocates more than they hold."""

    def __init__(self, data: np.ndarray) -> None:
        self.data, self.position = data, 0

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, len(self.data))[whence]
        return self.position

    def read(self, size: int | None = -1) -> bytes:
        chunk = self.data[self.position :][: size if size is not None and size >= 0 else None].tobytes()
        self.position += len(chunk)
        return chunk


@contextmanager
def parsed(path: Path, data: np.ndarray) -> Iterator[Any]:
    try:
        yield ELFFile(_Stream(data))  # type: ignore[arg-type]
    except PARSE_ERRORS as cause:
        raise InputError(f"{path} is truncated or damaged ({printable(str(cause))}). Copy the file again.") from cause


def isa_of(path: Path, file: Any) -> Isa:
    isa = ISAS.get((file["e_machine"], file.elfclass))
    if isa is None or not file.little_endian:
        order = "" if file.little_endian else "big-endian "
        raise UnsupportedError(
            f"{path} is built for {order}{file.elfclass}-bit {str(file['e_machine']).removeprefix('EM_')}. "
            "Use a build for little-endian x86-64, AArch64 or ARM."
        )
    return isa


def is_soft_float(file: Any) -> bool:
    """A linker states the convention in the header's flags. An object has only its build attributes."""
    if file["e_machine"] != "EM_ARM" or file["e_flags"] & (HARD_FLOAT | SOFT_FLOAT):
        return file["e_machine"] == "EM_ARM" and not file["e_flags"] & HARD_FLOAT
    # Only the first of each: pyelftools reads an entry of length zero again and again.
    for table in islice(file.iter_sections("SHT_ARM_ATTRIBUTES"), 1):
        for vendor in islice(table.iter_subsections(), 1):
            for group in islice(vendor.iter_subsubsections(), 1):
                rows = islice(group.iter_attributes(), 100)
                return not any((row.tag, row.value) == ("TAG_ABI_VFP_ARGS", 1) for row in rows)
    return True


def bounded(items: Iterator[Any]) -> list[Any]:
    found = list(islice(items, limits.TABLE_LENGTH.maximum + 1))
    limits.TABLE_LENGTH.check(len(found))
    return found


def contents(data: np.ndarray, offset: int, size: int) -> np.ndarray:
    if size and offset + size > len(data):
        raise ValueError(f"it has {len(data):,} bytes of at least {offset + size:,}")
    return data[offset : offset + size]


class Imports:
    """Addresses for what a file leaves undefined: a stub for each function, zeros for variables."""

    def __init__(self, start: int) -> None:
        self.zeros = Segment(align(start, GAP) + GAP, np.zeros(PAGE, np.uint8), writable=True)
        self.stubs: dict[str, int] = {}
        self.has_variables = self.thumb = False

    def function(self, name: str) -> int:
        address = self.zeros.address + GAP + STUB_SIZE * len(self.stubs) + self.thumb
        return self.stubs.setdefault(printable(name), address)

    def variable(self) -> int:
        self.has_variables = True
        return self.zeros.address

    def image(self, isa: Isa, segments: list[Segment], base: int, soft_float: bool) -> Image:
        segments = sorted([*segments, *([self.zeros] if self.has_variables else [])], key=lambda s: s.address)
        return Image(isa, tuple(segments), {address: name for name, address in self.stubs.items()}, base, soft_float)


class Loader:
    def __init__(self, path: Path, data: np.ndarray, file: Any) -> None:
        self.path, self.data, self.file, self.isa = path, data, file, isa_of(path, file)
        self.base = BASES[self.isa] if file["e_type"] == "ET_DYN" else 0
        self.width = pointer_size(self.isa)
        self.headers = bounded(file.iter_segments())
        self.loads = [header for header in self.headers if header["p_type"] == "PT_LOAD" and header["p_memsz"]]
        self.dynamic = next((header for header in self.headers if header["p_type"] == "PT_DYNAMIC"), None)
        limits.IMAGE_SIZE.check(sum(header["p_memsz"] for header in self.loads))
        self.segments = [self._segment(header) for header in self.loads]
        if not self.segments:
            raise ValueError("it has nothing to load")
        self.imports = Imports(max(segment.end for segment in self.segments))

    def load(self) -> Elf:
        defined = [symbol for symbol in self._symbols if symbol["st_shndx"] != "SHN_UNDEF" and symbol.name]
        symbols = {symbol.name: self.base + symbol["st_value"] for symbol in defined}
        functions = {s.name: symbols[s.name] for s in defined if s["st_info"]["type"] == "STT_FUNC"}
        exports = tuple(
            dict.fromkeys(s.name for s in defined if s.name in functions and s["st_info"]["bind"] != "STB_LOCAL")
        )
        if self.dynamic is not None:
            for table in self.dynamic.get_relocation_tables().values():
                for relocation in bounded(table.iter_relocations()):
                    self._relocate(relocation.entry)
        for name, address in symbols.items():
            # TVM's runtime fills these pointers in when it opens a library.
            if name.startswith("__TVM") and name not in functions:
                self._store(address, self.imports.function(name.removeprefix("__")))
        image = self.imports.image(self.isa, self.segments, self.base, is_soft_float(self.file))
        entry = self.base + self.file["e_entry"]
        return Elf(
            self.path, self._kind(), image, symbols, functions, exports, entry, self._constructors(), self._cleared()
        )

    def _kind(self) -> str:
        if any(header["p_type"] == "PT_INTERP" for header in self.headers):
            return "executable"
        if self.base:
            return "library"
        return "firmware" if self.isa == "arm" else "executable"

    def _segment(self, header: Any) -> Segment:
        data = contents(self.data, header["p_offset"], min(header["p_filesz"], header["p_memsz"]))
        if len(data) < header["p_memsz"]:
            data, head = np.zeros(header["p_memsz"], np.uint8), data
            data[: len(head)] = head
        flags = header["p_flags"]
        segment = Segment(self.base + header["p_vaddr"], data, bool(flags & WRITE), bool(flags & EXECUTE))
        if segment.end > 1 << 38 or (segment.address < RESERVED.stop and segment.end > RESERVED.start):
            raise UnsupportedError(f"{self.path} loads at {header['p_vaddr']:#x}, which is reserved. Link it lower.")
        return segment

    def _cleared(self) -> tuple[range, ...]:
        spans = (range(s.address + h["p_filesz"], s.end) for h, s in zip(self.loads, self.segments, strict=True))
        return tuple(filter(None, spans))

    @cached_property
    def _symbols(self) -> list[Any]:
        if self.file["e_shoff"] == 0:
            return bounded(self.dynamic.iter_symbols()) if self.dynamic is not None else []
        tables = [*self.file.iter_sections("SHT_SYMTAB"), *self.file.iter_sections("SHT_DYNSYM")]
        return bounded(symbol for table in tables for symbol in table.iter_symbols())

    def _relocate(self, entry: Any) -> None:
        place, kind = self.base + entry["r_offset"], entry.get("r_info_type", RELATIVE[self.isa])
        if kind == RELATIVE[self.isa]:
            self._store(place, self.base + entry.get("r_addend", self._word(place)))
        elif kind == ABSOLUTE[self.isa]:
            self._store(place, self._resolve(entry["r_info_sym"]) + entry.get("r_addend", self._word(place)))
        elif kind in SLOTS[self.isa]:
            self._store(place, self._resolve(entry["r_info_sym"]) + entry.get("r_addend", 0))

    def _resolve(self, index: int) -> int:
        symbol = self.dynamic.get_symbol(index)  # type: ignore[union-attr]
        if symbol["st_shndx"] != "SHN_UNDEF":
            return int(self.base + symbol["st_value"])
        if symbol["st_info"]["type"] == "STT_OBJECT":
            return self.imports.variable()
        if symbol["st_info"]["type"] == "STT_NOTYPE" and symbol["st_info"]["bind"] == "STB_WEAK":
            return 0
        return self.imports.function(symbol.name)

    def _holder(self, address: int) -> Segment:
        segment = segment_at(self.segments, address)
        if segment is None or address + self.width > segment.end:
            raise ValueError(f"a pointer at {address - self.base:#x} lies outside it")
        return segment

    def _word(self, address: int) -> int:
        segment = self._holder(address)
        return int.from_bytes(segment.data[address - segment.address :][: self.width].tobytes(), "little")

    def _store(self, address: int, value: int) -> None:
        segment = self._holder(address)
        if not segment.data.flags.writeable:
            index = self.segments.index(segment)
            segment = Segment(segment.address, segment.data.copy(), segment.writable, segment.executable)
            self.segments[index] = segment
        word = (value % (1 << 8 * self.width)).to_bytes(self.width, "little")
        segment.data[address - segment.address :][: self.width] = np.frombuffer(word, np.uint8)

    def _constructors(self) -> tuple[int, ...]:
        if self.dynamic is None:
            return ()
        tags = {tag.entry.d_tag: tag.entry.d_val for tag in bounded(self.dynamic.iter_tags())}
        start, size = self.base + tags.get("DT_INIT_ARRAY", 0), tags.get("DT_INIT_ARRAYSZ", 0)
        return tuple(self._word(start + offset) for offset in range(0, limits.TABLE_LENGTH.check(size), self.width))


def load_elf(path: Path, data: np.ndarray) -> Elf:
    with parsed(path, data) as file:
        return Loader(path, data, file).load()
