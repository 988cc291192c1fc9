"""The memory that a binary sees. It is one sparse file in RAM, so a child and an emulator can share it with us."""

from __future__ import annotations

import mmap
import os
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from btdsec.tracer.linux import memory_file
from btdsec.tracer.memory import PAGE, STUB_SIZE, AddressSpace, align, merge, segment_at
from btdsec.tracer.program import Image, Segment
from btdsec.tracer.runners.machine import AccessError

READ, WRITE, EXECUTE = 1, 2, 4  # the same bits in mmap and in Unicorn
CHUNK = 1 << 20
Span = tuple[range, int]  # addresses, and their protection


@dataclass(frozen=True)
class MappedRegion:
    address: int
    size: int
    protection: int
    offset: int  # in the file


def span_of(segment: Segment) -> Span:
    return range(segment.address, segment.end), READ | WRITE * segment.writable | EXECUTE * segment.executable


def stubs_of(image: Image) -> dict[int, str]:
    """The imports that have no code in the image. Routines that are linked in run as they are."""
    return {address: name for address, name in image.imports.items() if not segment_at(image.segments, address)}


def _regions(spans: list[Span]) -> list[MappedRegion]:
    """Whole pages in address order. A page that two spans share allows what either does."""
    pages = [
        (span, protection)
        for protection in {protection for _, protection in spans}
        for span in merge(span for span, other in spans if other == protection)
    ]
    edges = sorted({edge for span, _ in pages for edge in (span.start, span.stop)})
    regions, offset = [], 0
    for start, stop in pairwise(edges):
        protection = 0
        for span, allowed in pages:
            protection |= allowed if start in span else 0
        if protection:
            regions.append(MappedRegion(start, stop - start, protection, offset))
            offset += stop - start
    return regions


class Space:
    """An image, its import stubs, a page for the runner's own code, and the given spans."""

    def __init__(self, image: Image, addresses: AddressSpace, spans: Iterable[Span] = ()) -> None:
        self.image, self.stubs = image, stubs_of(image)
        self.exit = addresses.allocate(PAGE)  # where a call returns to
        code = [range(address, address + STUB_SIZE) for address in (*self.stubs, self.exit)]
        self.regions = _regions([*map(span_of, image.segments), *((span, READ | EXECUTE) for span in code), *spans])
        self.starts = [region.address for region in self.regions]
        size = align(sum(region.size for region in self.regions), mmap.PAGESIZE)
        self.file = open(memory_file("btdsec"), "r+b")  # noqa: SIM115
        self.file.truncate(size)
        self.bytes = np.frombuffer(mmap.mmap(self.file.fileno(), size), np.uint8)
        for segment in image.segments:
            for start in range(0, len(segment.data), CHUNK):
                if (chunk := segment.data[start : start + CHUNK]).any():  # zeros stay holes
                    self.write(segment.address + start, chunk)

    def close(self) -> None:
        """The mapping itself stays for as long as an array refers to it."""
        self.file.close()

    def holds(self, address: int, size: int = 1) -> bool:
        first, last = (self.regions[bisect_right(self.starts, at) - 1] for at in (address, address + max(size, 1) - 1))
        contiguous = first.address - first.offset == last.address - last.offset
        return contiguous and first.address <= address and address + size <= last.address + last.size

    def offset(self, address: int) -> int:
        region = self.regions[bisect_right(self.starts, address) - 1]
        return region.offset + address - region.address

    def view(self, address: int, size: int) -> np.ndarray:
        if not self.holds(address, size):
            error = AccessError(f"The binary crashed: it used {size:,} bytes at {address:#x}, which it does not own.")
            error.address = address + size - 1
            raise error
        start = self.offset(address)
        return self.bytes[start : start + size]

    def touched(self, address: int, size: int) -> int:
        """How many bytes from `address` reach the last page that was read or written. Other pages are holes."""
        start = end = self.offset(address)
        with suppress(OSError):  # raised where only holes follow
            while (data := os.lseek(self.file.fileno(), end, os.SEEK_DATA)) < start + size and end < start + size:
                end = os.lseek(self.file.fileno(), data, os.SEEK_HOLE)
        return min(end - start, size)

    def write(self, address: int, data: np.ndarray | bytes) -> None:
        raw = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else data.reshape(-1).view(np.uint8)
        self.view(address, len(raw))[:] = raw

    def integer(self, address: int, size: int) -> int:
        return int.from_bytes(self.view(address, size).tobytes(), "little")

    def string(self, address: int) -> str:
        text = bytearray()
        while len(text) < PAGE and (byte := self.integer(address + len(text), 1)):
            text.append(byte)
        return text.decode(errors="replace")
