"""Reading an image, and finding room beside it."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.errors import InputError, LimitError
from btdsec.tracer.program import RESERVED, Image, Segment

PAGE = 0x1000
GAP = 0x1_0000  # between neighbours, so that an overrun touches nothing else
PERIPHERALS = range(0x4000_0000, 0x6000_0000)  # of a Cortex-M: left unmapped, so that board code faults at once
STUB_SIZE = 0x40  # between the addresses of two imports: room for a runner to put a routine there


def align(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def zeros(address: int, size: int) -> Segment:
    return Segment(address, np.zeros(size, np.uint8), writable=True)


def segment_at(segments: Iterable[Segment], address: int) -> Segment | None:
    return next((segment for segment in segments if segment.address <= address < segment.end), None)


def bytes_from(image: Image, address: int) -> np.ndarray:
    """Everything from `address` to the end of its segment."""
    segment = segment_at(image.segments, address)
    if segment is None:
        raise InputError(f"The file is damaged: it refers to {address - image.base:#x}, which it does not hold.")
    return segment.data[address - segment.address :]


def is_code(image: Image, address: int) -> bool:
    segment = segment_at(image.segments, address)
    return segment is not None and segment.executable


def without(image: Image, hole: range) -> Image:
    """The image less a span that no kernel reads, so that nobody has to copy it."""
    segments = []
    for segment in image.segments:
        before = segment.data[: max(hole.start - segment.address, 0)]
        after = segment.data[max(hole.stop - segment.address, 0) :]
        segments += [
            replace(segment, data=before),
            replace(segment, address=segment.end - len(after), data=after, source=None),
        ]
    return replace(image, segments=tuple(segment for segment in segments if len(segment.data)))


def words_at(image: Image, addresses: np.ndarray) -> np.ndarray:
    """The 32-bit words at these addresses, and zero where the image has none."""
    words = np.zeros(len(addresses), np.uint32)
    for segment in image.segments:
        inside = (addresses >= segment.address) & (addresses <= segment.end - 4)
        words[inside] = segment.data[addresses[inside, None] - segment.address + np.arange(4)].view("<u4")[:, 0]
    return words


def changed_words(before: Image, after: Image) -> np.ndarray:
    """The ascending addresses of the aligned words that differ. What `before` lacks counts as zeros."""
    found, earlier = [np.zeros(0, np.int64)], {segment.address: segment for segment in before.segments}
    for segment in sorted(after.segments, key=lambda segment: segment.address):
        if (old := earlier.get(segment.address)) is None or old.data is not segment.data:
            differs, held = segment.data != 0, segment.data[:0] if old is None else old.data[: len(segment.data)]
            differs[: len(held)] = held != segment.data[: len(held)]
            lead = segment.address % 4
            words = np.pad(differs, (lead, -(lead + len(differs)) % 4)).view(np.uint32)
            found.append(segment.address - lead + 4 * np.flatnonzero(words))
    return np.concatenate(found)


def spans_of(addresses: np.ndarray) -> tuple[range, ...]:
    """The fewest spans that hold the words at these ascending addresses."""
    breaks = np.flatnonzero(np.diff(addresses, prepend=-8, append=-8) != 4)
    return tuple(map(range, addresses[breaks[:-1]].tolist(), (addresses[breaks[1:] - 1] + 4).tolist()))


def merge(spans: Iterable[range], unit: int = PAGE) -> list[range]:
    """The fewest aligned spans that cover the given ones."""
    merged: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        start, stop = span.start // unit * unit, align(span.stop, unit)
        if merged and start <= merged[-1].stop:
            start, stop = merged[-1].start, max(stop, merged.pop().stop)
        merged.append(range(start, stop))
    return merged


class Spans:
    """A set of addresses."""

    def __init__(self, spans: Iterable[range]) -> None:
        self._listed = [int(edge) for span in merge(spans, 1) for edge in (span.start, span.stop)]
        self._edges = np.array(self._listed, np.int64)

    def holds(self, addresses: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._edges, addresses, "right") % 2 == 1

    def overlaps(self, span: range) -> bool:
        first = bisect_right(self._listed, span.start)
        return bool(first % 2 or first != bisect_right(self._listed, span.stop - 1))


class AddressSpace:
    """Hands out addresses that neither the image, its imports nor the summariser use."""

    def __init__(self, image: Image, taken: Iterable[range] = ()) -> None:
        self.taken = [range(segment.address, segment.end) for segment in image.segments]
        self.taken += [range(address, address + STUB_SIZE) for address in image.imports]
        self.taken += [span for unknown in image.unknown for span in unknown.spans]
        self.taken = merge([*self.taken, RESERVED, PERIPHERALS, *taken], GAP)
        self.window = ARCHITECTURES[image.isa].addresses

    def allocate(self, size: int, lowest: int = 0) -> int:
        address = max(self.window.start, lowest)
        for span in self.taken:
            if address + size + GAP <= span.start:
                break
            address = max(address, span.stop + GAP)
        if address + size > self.window.stop:
            raise LimitError(f"{size:,} more bytes pass the limit of the processor's address space.")
        self.taken = merge([*self.taken, range(address, address + size + GAP)], GAP)
        return address
