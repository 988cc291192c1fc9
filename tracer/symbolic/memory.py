"""Memory as it is when a call begins, and the records of what the call does to it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from btdsec.tracer.memory import Spans
from btdsec.tracer.program import RESERVED, Segment
from btdsec.tracer.symbolic.guards import Guard
from btdsec.tracer.symbolic.loops import Loop
from btdsec.tracer.symbolic.values import DATA, Node, Value, free, integer, interned, parts, wrap

HEAP = range(RESERVED.start, 0xF000_0000)
STACK = range(HEAP.stop, RESERVED.stop)
ENTRY_STACK = STACK.stop - 0x1000  # above it lie the arguments that nobody gave


class Memory:
    def __init__(self, segments: Iterable[Segment], address_bits: int, tensors: Iterable[range] = ()) -> None:
        self.segments = tuple(segments)
        self._extents = [(segment.address, segment.end, segment) for segment in self.segments]
        self.address_bits = address_bits
        self.mask = wrap((1 << address_bits) - 1)
        self._tensors = Spans(tensors)  # their contents vary, even where a segment holds them
        self.arenas = Spans(())  # as tensors, for integers alone: a float that nothing wrote there may be padding
        self.assumed: set[int] = set()  # the writable words that were read as integers, and taken as they are here
        self.sizes: set[int] = set()  # the small integers that were read, as from a layer's description
        # Once the call's stores are known: which of some writable words an earlier call may have changed.
        self.changes: Callable[[np.ndarray], np.ndarray] | None = None
        self.in_array: Callable[[int], bool] = lambda address: False  # and whether a loop stores to a word

    @staticmethod
    def fetched(address: Value, site: Site, size: int) -> Node:
        return fetched(address, site, size)

    def segment(self, address: int) -> Segment | None:
        for start, end, segment in self._extents:
            if start <= address < end:
                return segment
        return None

    def integer_at(self, address: Value, site: Site, size: int) -> Value:
        """A load that no tracked store precedes, read as an integer."""
        address = integer(address)
        start = parts(address)[1] & self.mask
        segment = self.segment(start)
        if segment is not None and DATA not in free(address) and not self._holds_data(start):
            if isinstance(address, int) and not (segment.writable and self._varies(start, size)):
                number = int.from_bytes(segment.data[start - segment.address :][:size].tobytes(), "little")
                self.sizes.update([number] * (0 < number < 1 << 16))
                return number
            if not segment.writable:
                return interned("table", address, self, size)
        return fetched(address, site, size)

    def _holds_data(self, address: int) -> bool:
        byte = range(address, address + 1)
        return self._tensors.overlaps(byte) or self.arenas.overlaps(byte)

    def _varies(self, address: int, size: int) -> bool:
        self.assumed.add(address & -4)
        return self.changes is not None and (self.in_array(address) or bool(self.changes(np.array([address & -4]))[0]))

    def read(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The unsigned numbers at these addresses, and which of them are the same in every call."""
        addresses = addresses & self.mask
        numbers, known, span = self._stored(addresses, size)
        if self._tensors.overlaps(span):
            known &= ~self._tensors.holds(addresses)
        for start, end, segment in self._among(span):
            if self.changes is not None and segment.writable:
                inside = known & (addresses >= start) & (addresses < end)
                if inside.any():
                    known[inside] = ~self.changes(addresses[inside] & -4)
        return numbers, known

    def stored(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The unsigned numbers at these addresses, and which of them a segment holds."""
        return self._stored(addresses & self.mask, size)[:2]

    def _among(self, span: range) -> list[tuple[int, int, Segment]]:
        return [extent for extent in self._extents if extent[0] < span.stop and span.start < extent[1]]

    def _stored(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray, range]:
        """`stored`, and a span around the addresses."""
        span = range(int(addresses.min()), int(addresses.max()) + size) if addresses.size else range(0)
        numbers, known = np.zeros(addresses.shape, np.int64), np.zeros(addresses.shape, bool)
        for start, end, segment in self._among(span):
            is_around = start <= span.start and span.stop <= end
            inside: Any = ... if is_around else (addresses >= start) & (addresses <= end - size)
            if is_around or inside.any():
                unaligned = np.ndarray((end - start - size + 1,), f"<u{size}", segment.data.data, strides=(1,))
                numbers[inside], known[inside] = unaligned[addresses[inside] - start], True
        return numbers, known, span


def fetched(address: Value, site: Site, size: int) -> Node:
    """A load, as an integer that depends on the data."""
    node = interned("fetch", address, site, size)
    node.free |= {DATA}
    return node


def table_behind(value: Value) -> Node | None:
    """The load from read-only memory that the value is, but for its width and an offset."""
    while True:
        terms = parts(value)[0]
        if list(terms.values()) != [1]:
            return None
        (node,) = terms
        if node.op not in ("zext", "sext"):
            return node if node.op == "table" else None
        value = node.args[0]


class Site(NamedTuple):
    """Where an access stands in the program: its innermost loop, and its place among all accesses."""

    loop: Loop | None
    tick: int
    memory: Memory

    @property
    def nest(self) -> tuple[Loop, ...]:
        return self.loop.nest if self.loop else ()


@dataclass(eq=False, slots=True)  # never changed, but a frozen class takes three times as long to make
class Store:
    site: Site
    guard: Guard  # within one iteration of the site's loop
    address: Value
    size: int
    value: Value
    at: int = 0  # the instruction
