"""Memory as it is when a call begins, and the records of what the call does to it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from btdsec.tracer.program import RESERVED, Segment
from btdsec.tracer.summary.guards import Guard
from btdsec.tracer.summary.loops import Loop
from btdsec.tracer.summary.values import DATA, Value, free, integer, interned, parts, wrap

HEAP = range(RESERVED.start, 0xF000_0000)
STACK = range(HEAP.stop, RESERVED.stop)


class Memory:
    def __init__(self, segments: Iterable[Segment], address_bits: int, tensors: Iterable[range] = ()) -> None:
        self.segments = tuple(segments)
        self.address_bits = address_bits
        self.mask = wrap((1 << address_bits) - 1)
        self.tensors = tuple(tensors)  # their contents vary, even where a segment holds them

    def segment(self, address: int) -> Segment | None:
        return next((segment for segment in self.segments if segment.address <= address < segment.end), None)

    def integer_at(self, address: Value, site: Site, size: int) -> Value:
        """A load that no tracked store precedes, read as an integer."""
        address = integer(address)
        start = parts(address)[1] & self.mask
        segment = self.segment(start)
        if segment is not None and DATA not in free(address) and not any(start in span for span in self.tensors):
            if isinstance(address, int):
                return int.from_bytes(segment.data[start - segment.address :][:size].tobytes(), "little")
            if not segment.writable:
                return interned("table", address, self, size)
        node = interned("fetch", address, site, size)
        node.free |= {DATA}
        return node

    def read(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The unsigned numbers at these addresses, and which of them are known."""
        addresses = addresses & self.mask
        numbers, known = np.zeros(addresses.shape, np.int64), np.zeros(addresses.shape, bool)
        for segment in self.segments:
            inside = (addresses >= segment.address) & (addresses <= segment.end - size)
            if inside.any():
                unaligned = np.ndarray((len(segment.data) - size + 1,), f"<u{size}", segment.data.data, strides=(1,))
                numbers[inside] = unaligned[addresses[inside] - segment.address]
                known |= inside
        for span in self.tensors:
            known &= (addresses < span.start) | (addresses >= span.stop)
        return numbers, known


class Site(NamedTuple):
    """Where an access stands in the program: its innermost loop, and its place among all accesses."""

    loop: Loop | None
    tick: int
    memory: Memory

    @property
    def nest(self) -> tuple[Loop, ...]:
        return self.loop.nest if self.loop else ()


@dataclass(frozen=True, eq=False, slots=True)
class Store:
    site: Site
    guard: Guard  # within one iteration of the site's loop
    address: Value
    size: int
    value: Value
