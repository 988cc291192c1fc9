"""What loading PE and Mach-O share: segments that take pointers, stubs for imports, and a little code of our own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.formats.containers.pieces import damaged
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.elf_file import PARSE_ERRORS
from btdsec.tracer.formats.imports import Imports
from btdsec.tracer.memory import PAGE, align, segment_at
from btdsec.tracer.program import Isa, Segment
from btdsec.tracer.reader import printable

MAX_SECTIONS = 96  # Windows' own limit, beside the headers
SUPPORT_SIZE = PAGE


@contextmanager
def parsing(path: Path) -> Iterator[Any]:
    """LIEF, which would otherwise print what it dislikes in a file."""
    import lief  # slow to import

    lief.logging.disable()
    lief.disable_leak_warning()
    try:
        yield lief
    except (*PARSE_ERRORS, RuntimeError, MemoryError) as cause:
        raise damaged(path, cause) from cause


def text(name: str | bytes) -> str:
    """LIEF gives bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else printable(name.decode(errors="replace"))


def segment(address: int, size: int, source: np.ndarray, *, writable: bool, executable: bool) -> Segment:
    data = source = source[: limits.IMAGE_SIZE.check(size)]
    if limits.ZEROED_SIZE.check(size - len(source)):
        data = np.zeros(size, np.uint8)
        data[: len(source)] = source
    return Segment(address, data, writable, executable, source)


class Mapped:
    """A 64-bit file at its place in memory. `base` is how far that lies from the addresses that the file states."""

    def __init__(self, path: Path, isa: Isa, base: int, segments: list[Segment]) -> None:
        self.path, self.isa, self.base = path, isa, base
        self.segments = sorted((each for each in segments if len(each.data)), key=lambda each: each.address)
        if not 0 < len(self.segments) <= MAX_SECTIONS + 1:
            raise ValueError(f"it has {len(self.segments):,} segments to load")
        if any(a.end > b.address for a, b in zip(self.segments, self.segments[1:], strict=False)):
            raise ValueError("its segments overlap")
        limits.IMAGE_SIZE.check(self.segments[-1].end - self.segments[0].address)
        if self.segments[-1].end > ARCHITECTURES[isa].addresses.stop // 2:
            raise ValueError("its segments lie too high")
        self.support = Segment(align(self.segments[-1].end, PAGE), np.zeros(SUPPORT_SIZE, np.uint8), executable=True)
        self.routines: dict[bytes, int] = {}
        self.imports = Imports(self.support.end)
        self.relocated: set[int] = set()

    def routine(self, code: bytes) -> int:
        """The address of code that stands in for a part of the operating system."""
        if code not in self.routines:
            offset = sum(align(len(other), 16) for other in self.routines)
            self.support.data[offset : offset + len(code)] = list(code)
            self.routines[code] = self.support.address + offset
        return self.routines[code]

    def is_code(self, address: int) -> bool:
        return (found := segment_at(self.segments, address)) is not None and found.executable

    def read(self, address: int, size: int) -> np.ndarray:
        found = segment_at(self.segments, address)
        if found is None or address + size > found.end:
            raise ValueError(f"a pointer or a table at {address - self.base:#x} lies outside it")
        return found.data[address - found.address :][:size]

    def word(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self.read(address, size).tobytes(), "little")

    def write(self, address: int, data: bytes) -> None:
        if not self.read(address, len(data)).flags.writeable:
            self.segments = [
                replace(s, data=s.data.copy()) if s.address <= address < s.end else s for s in self.segments
            ]
        self.read(address, len(data))[:] = list(data)

    def point(self, place: int, target: int) -> None:
        self.write(place, (target % (1 << 64)).to_bytes(8, "little"))
        self.relocated.add(place)

    def loaded(self, symbols: Mapping[str, int], functions: Mapping[str, int], exported: set[str], **rest: Any) -> Elf:
        for name, address in symbols.items():
            if name.startswith("__TVM") and name not in functions:  # TVM's runtime fills these in
                self.point(address, self.imports.function(name.removeprefix("__")))
        image = self.imports.image(self.isa, [*self.segments, self.support], self.base, soft_float=False)
        ends = ((s, len(s.source)) for s in self.segments if s.writable and s.source is not None)
        return Elf(
            self.path, "library", image, dict(symbols), dict(functions), tuple(n for n in functions if n in exported),
            cleared=tuple(filter(None, (range(s.address + held, s.end) for s, held in ends))),
            relocated=frozenset(self.relocated), **rest,
        )  # fmt: skip
