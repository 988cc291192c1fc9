"""Relocatable objects and archives of them, linked in memory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.elf_file import MAGIC, bounded, contents, is_soft_float, isa_of, parsed
from btdsec.tracer.formats.imports import Imports
from btdsec.tracer.formats.relocations import RULES, THUMB_BRANCHES, RelocationSite
from btdsec.tracer.memory import PAGE, align, segment_at
from btdsec.tracer.program import Segment
from btdsec.tracer.reader import Reader, starts_with

ARCHIVE = b"!<arch>\n"
BASE = 0x6000_0000  # low enough for 32-bit absolute addresses
MAX_SEGMENTS = 256  # of one kind
WRITE, ALLOCATE, EXECUTE = 1, 2, 4


def is_elf_object(head: bytes) -> bool:
    return head.startswith(MAGIC) and head[16:18] == b"\1\0"


def is_object(data: np.ndarray) -> bool:
    return starts_with(data, ARCHIVE) or is_elf_object(data[:18].tobytes())


def members(path: Path, data: np.ndarray) -> Iterator[np.ndarray]:
    """The ELF files in a GNU or BSD archive."""
    reader = Reader(data[len(ARCHIVE) :], str(path))
    while reader.position < len(reader.data):
        name, size = reader.unpack("16s32x10s2x")
        inline_name = name[3:].strip() if name.startswith(b"#1/") else b"0"
        if not (size.strip().isdigit() and inline_name.isdigit()):
            raise reader.damaged("a member's header is not readable")
        member = reader.take(int(size))[int(inline_name) :]
        reader.position += int(size) % 2
        if starts_with(member, MAGIC):
            yield member


class Unit:
    def __init__(self, data: np.ndarray, file: Any) -> None:
        self.data, self.file = data, file
        self.sections = bounded(file.iter_sections())
        self.symbols = bounded(symbol for table in file.iter_sections("SHT_SYMTAB") for symbol in table.iter_symbols())
        self.placed: dict[int, Segment] = {}

    def address(self, symbol: Any) -> int | None:
        section = self.placed.get(symbol["st_shndx"])
        return None if section is None else int(section.address + symbol["st_value"])

    def source(self, index: int) -> np.ndarray:
        section = self.sections[index]
        return self.data[section["sh_offset"] :][: 0 if section["sh_type"] == "SHT_NOBITS" else section["sh_size"]]

    def relocations(self) -> list[tuple[Segment, Any]]:
        tables = [s for s in self.sections if s["sh_type"] in ("SHT_REL", "SHT_RELA") and s["sh_info"] in self.placed]
        return bounded(
            (self.placed[table["sh_info"]], row.entry) for table in tables for row in table.iter_relocations()
        )


class Linker:
    def __init__(self, path: Path, units: list[Unit]) -> None:
        self.path, self.units, self.isa = path, units, isa_of(path, units[0].file)
        self.segments: list[Segment] = []
        self.end = BASE
        # Code comes last, within a branch's reach of the import stubs that follow the image.
        for flags in (0, WRITE, EXECUTE):
            self._place(flags)
        self.rows = [(unit, *row) for unit in units for row in unit.relocations()]
        self.got = Segment(self.end, np.zeros(8 * (sum(len(unit.symbols) for unit in units) + 1), np.uint8))
        self.slots: dict[int, int] = {}
        self.imports = Imports(self.got.end)
        self.imports.thumb = self.isa == "arm" and any(row["r_info_type"] in THUMB_BRANCHES for *_, row in self.rows)
        exported = [(s, unit.address(s)) for unit in units for s in unit.symbols if s["st_info"]["bind"] != "STB_LOCAL"]
        self.symbols = {symbol.name: address for symbol, address in exported if address is not None}
        self.functions = {s.name: at for s, at in exported if at is not None and s["st_info"]["type"] == "STT_FUNC"}

    def _place(self, flags: int) -> None:
        chosen, size = [], 0
        for unit in self.units:
            for index, section in enumerate(unit.sections):
                if section["sh_flags"] & (WRITE | ALLOCATE | EXECUTE) == flags | ALLOCATE:
                    size = align(size, min(max(section["sh_addralign"], 1), PAGE))
                    chosen.append((unit, index, size))
                    size += section["sh_size"]
        limits.OBJECT_SIZE.check(self.end + size - BASE)
        whole = Segment(self.end, np.zeros(size, np.uint8), flags == WRITE, flags == EXECUTE)
        for unit, index, offset in chosen:
            section = unit.sections[index]
            unit.placed[index] = Segment(self.end + offset, whole.data[offset : offset + section["sh_size"]])
            if section["sh_type"] != "SHT_NOBITS":
                unit.placed[index].data[:] = contents(unit.data, section["sh_offset"], section["sh_size"])
        self.segments += (
            _with_sources(whole, [(unit.placed[i], unit.source(i)) for unit, i, _ in chosen]) if size else []
        )
        self.end = align(whole.end, PAGE)

    def link(self) -> Elf:
        for unit, section, row in self.rows:
            self._relocate(section, row, self._resolve(unit, unit.symbols[row["r_info_sym"]]))
        self._provide()
        soft_float = any(is_soft_float(unit.file) for unit in self.units)
        code = next((segment.address for segment in self.segments if segment.executable), BASE)
        image = self.imports.image(self.isa, [*self.segments, self.got], code, soft_float)
        exports, constructors = tuple(self.functions), self._constructors()
        return Elf(self.path, "object", image, self.symbols, self.functions, exports, 0, constructors, self._cleared())

    def _provide(self) -> None:
        """TVM's runtime fills these pointers in when it opens a library."""
        for name, address in self.symbols.items():
            if name.startswith("__TVM") and (segment := segment_at(self.segments, address)) and segment.writable:
                place = contents(segment.data, address - segment.address, pointer_size(self.isa))
                _put(place, self.imports.function(name.removeprefix("__")))

    def _placed(self, kind: str) -> list[tuple[str, Segment]]:
        return [
            (unit.sections[index].name, segment)
            for unit in self.units
            for index, segment in unit.placed.items()
            if unit.sections[index]["sh_type"] == kind
        ]

    def _constructors(self) -> tuple[int, ...]:
        """A linker puts the arrays whose names end in a priority first."""
        arrays = sorted(self._placed("SHT_INIT_ARRAY"), key=lambda row: (not row[0][-1:].isdigit(), row[0]))
        return tuple(word for _, array in arrays for word in array.data.view(f"<u{pointer_size(self.isa)}").tolist())

    def _cleared(self) -> tuple[range, ...]:
        return tuple(range(segment.address, segment.end) for _, segment in self._placed("SHT_NOBITS"))

    def _resolve(self, unit: Unit, symbol: Any) -> int:
        if symbol.name == "_GLOBAL_OFFSET_TABLE_":
            return self.got.address
        address = unit.address(symbol) or self.symbols.get(symbol.name)
        return address or (self.imports.function(symbol.name) if symbol.name else 0)

    def _relocate(self, section: Segment, row: Any, target: int) -> None:
        kind, offset, addend = row["r_info_type"], row["r_offset"], row.get("r_addend", 0)
        if kind not in RULES[self.isa]:
            raise UnsupportedError(f"{self.path} has a relocation of type {kind}. Link it into a library first.")
        size, rule = RULES[self.isa][kind]
        width, slot = pointer_size(self.isa), self.slots.setdefault(target, 8 * len(self.slots))
        _put(self.got.data[slot : slot + width], target)
        place = contents(section.data, offset, size)
        old, got = int.from_bytes(place.tobytes(), "little"), self.got.address
        _put(place, rule(RelocationSite(old, target + addend, section.address + offset, got + slot + addend, got)))


def _with_sources(whole: Segment, sections: list[tuple[Segment, np.ndarray]]) -> list[Segment]:
    """The segment, cut at each large section of data, so that weights can be traced to their place in the file."""
    large = sorted((row for row in sections if len(row[1]) and not whole.executable), key=lambda row: -len(row[1]))
    sources = {whole.address: None} | {section.address: source for section, source in large[:MAX_SEGMENTS]}
    return [
        replace(
            whole, address=start, data=whole.data[start - whole.address : stop - whole.address], source=sources[start]
        )
        for start, stop in pairwise([*sorted(sources), whole.end])
    ]


def _put(place: np.ndarray, value: int) -> None:
    place[:] = list((value % (1 << 8 * len(place))).to_bytes(len(place), "little"))


def load_objects(path: Path, *files: np.ndarray) -> Elf:
    parts = [
        part for data in files for part in (bounded(members(path, data)) if starts_with(data, ARCHIVE) else [data])
    ]
    if not parts:
        raise UnsupportedError(f"The archive {path} holds no ELF object. Use a build for Linux or bare metal.")
    with ExitStack() as stack:
        return Linker(path, [Unit(part, stack.enter_context(parsed(path, part))) for part in parts]).link()
