"""One linked ELF file at its place in memory: its segments, symbols and tables. See the System V gABI."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats import dynamic
from btdsec.tracer.formats.elf_file import bounded, contents, isa_of
from btdsec.tracer.memory import segment_at
from btdsec.tracer.program import RESERVED, Segment

EXECUTE, WRITE = 1, 2
ALLOCATED = 2  # among a section's flags


class ElfModule:
    def __init__(self, path: Path, data: np.ndarray, file: Any, base: int) -> None:
        """`base` is used only if the file can lie anywhere."""
        self.path, self.data, self.file, self.isa = path, data, file, isa_of(path, file)
        self.base, self.width = base if file["e_type"] == "ET_DYN" else 0, pointer_size(self.isa)
        self.headers = bounded(file.iter_segments())
        self.loads = [header for header in self.headers if header["p_type"] == "PT_LOAD" and header["p_memsz"]]
        self.dynamic: Any = next((header for header in self.headers if header["p_type"] == "PT_DYNAMIC"), None)
        limits.IMAGE_SIZE.check(sum(header["p_memsz"] for header in self.loads))
        limits.ZEROED_SIZE.check(sum(max(header["p_memsz"] - header["p_filesz"], 0) for header in self.loads))
        self.segments = [self._segment(header) for header in self.loads]
        if not self.segments:
            raise ValueError("it has nothing to load")
        self.end = max(segment.end for segment in self.segments)
        rows = [] if self.dynamic is None else bounded(self.dynamic.iter_tags())
        self.tags = {row.entry.d_tag: row.entry.d_val for row in rows}
        self.needed: list[str] = [row.needed for row in rows if row.entry.d_tag == "DT_NEEDED"]

    @property
    def kind(self) -> str:
        if any(header["p_type"] == "PT_INTERP" for header in self.headers):
            return "executable"
        if self.base:
            return "library"
        return "firmware" if self.isa == "arm" else "executable"

    @property
    def cleared(self) -> tuple[range, ...]:
        spans = (range(s.address + h["p_filesz"], s.end) for h, s in zip(self.loads, self.segments, strict=True))
        return tuple(filter(None, spans))

    @property
    def flash(self) -> tuple[Segment, ...]:
        """A firmware's bytes where they lie before its start-up code has copied any."""
        rows = ((h["p_paddr"], s.source) for h, s in zip(self.loads, self.segments, strict=True) if h["p_filesz"])
        stored = (Segment(at, held, executable=True, source=held) for at, held in rows if held is not None)
        return tuple(each for each in stored if each.end < RESERVED.start) if self.kind == "firmware" else ()

    @cached_property
    def defined(self) -> dict[str, Any]:
        """Its symbols by name. One that other files can see wins over a local namesake."""
        if self.file["e_shoff"] == 0:
            found = bounded(self.dynamic.iter_symbols()) if self.dynamic is not None else []
        else:
            found = bounded(s for table in self._sections("SHT_SYMTAB", "SHT_DYNSYM") for s in table.iter_symbols())
        return {symbol.name: symbol for symbol in found if symbol["st_shndx"] != "SHN_UNDEF" and symbol.name}

    @cached_property
    def exported(self) -> dict[str, Any]:
        return {name: symbol for name, symbol in self.defined.items() if symbol["st_info"]["bind"] != "STB_LOCAL"}

    def relocations(self) -> list[dynamic.Relocation]:
        if self.dynamic is not None:
            return dynamic.relocations(self.isa, self.width, self.tags, self.read)
        # A static program applies its IRELATIVE relocations itself, as it starts.
        rows = [
            row
            for table in self._sections("SHT_REL", "SHT_RELA")
            if table["sh_flags"] & ALLOCATED
            for addends in [table["sh_type"] == "SHT_RELA"]
            for row in dynamic.plain_rows(self.read(table["sh_addr"], table["sh_size"]), self.width, addends=addends)
        ]
        return [row for row in dynamic.decoded(self.isa, self.width, rows) if row.kind == "indirect"]

    def constructors(self) -> list[int]:
        """In the order in which they run. The arrays hold addresses only once they are relocated."""

        def array(start: int, size: int) -> list[int]:
            offsets = range(0, limits.TABLE_LENGTH.check(size), self.width)
            words = (self.word(self.base + start + offset) for offset in offsets)
            return [word for word in words if 0 < word < (1 << 8 * self.width) - 1]

        if self.dynamic is None:
            tables = self._sections("SHT_PREINIT_ARRAY", "SHT_INIT_ARRAY")
            return [entry for table in tables for entry in array(table["sh_addr"], table["sh_size"])]
        early, usual = (
            array(self.tags.get(tag, 0), self.tags.get(f"{tag}SZ", 0)) for tag in ("DT_PREINIT_ARRAY", "DT_INIT_ARRAY")
        )
        return [*early, *([self.base + self.tags["DT_INIT"]] if self.tags.get("DT_INIT") else []), *usual]

    def read(self, offset: int, size: int) -> np.ndarray:
        """The bytes at an address as the file states it."""
        segment = self._holder(self.base + offset, size)
        return segment.data[self.base + offset - segment.address :][:size]

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address - self.base, self.width).tobytes(), "little")

    def store(self, address: int, value: int) -> None:
        self.write(address, np.frombuffer((value % (1 << 8 * self.width)).to_bytes(self.width, "little"), np.uint8))

    def write(self, address: int, data: np.ndarray) -> None:
        segment = self._holder(address, len(data))
        if not segment.data.flags.writeable:
            index = self.segments.index(segment)
            segment = self.segments[index] = replace(segment, data=segment.data.copy())
        segment.data[address - segment.address :][: len(data)] = data

    def _sections(self, *kinds: str) -> list[Any]:
        return [table for kind in kinds for table in bounded(self.file.iter_sections(kind))]

    def _holder(self, address: int, size: int) -> Segment:
        segment = segment_at(self.segments, address)
        if segment is None or address + size > segment.end:
            raise ValueError(f"a pointer or a table at {address - self.base:#x} lies outside it")
        return segment

    def _segment(self, header: Any) -> Segment:
        data = source = contents(self.data, header["p_offset"], min(header["p_filesz"], header["p_memsz"]))
        if len(data) < header["p_memsz"]:
            data = np.zeros(header["p_memsz"], np.uint8)
            data[: len(source)] = source
        flags = header["p_flags"]
        segment = Segment(self.base + header["p_vaddr"], data, bool(flags & WRITE), bool(flags & EXECUTE), source)
        if segment.end > 1 << 38 or (segment.address < RESERVED.stop and segment.end > RESERVED.start):
            raise UnsupportedError(f"{self.path} loads at {header['p_vaddr']:#x}, which is reserved. Link it lower.")
        return segment
