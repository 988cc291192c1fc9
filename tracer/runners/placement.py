"""Where a run keeps each buffer and each call's argument records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.memory import AddressSpace, align
from btdsec.tracer.program import Buffer, Call, Frame, Program
from btdsec.tracer.runners.machine import Invocation
from btdsec.tracer.runners.space import READ, WRITE, Space, Span, span_of


def size_of(buffer: Buffer) -> int:
    return buffer.size * buffer.dtype.itemsize


def room_for(size: int) -> int:
    """Kernels assume aligned tensors, and some read a vector past the end."""
    return align(size + 64, 128)


def buffers_of(call: Call) -> list[Buffer]:
    return [view.buffer for view in (*call.inputs, *call.outputs)]


def packed(start: int, sizes: Iterable[int]) -> Iterator[int]:
    for size in sizes:
        yield start
        start += room_for(size)


def records_size(frame: Frame) -> int:
    return sum(room_for(len(segment.data)) for segment in frame.memory)


class Placement:
    """Every buffer has a home of its own, so one run leaves every layer's result to be read."""

    def __init__(self, program: Program) -> None:
        self.width = pointer_size(program.image.isa)
        self.spans: list[Span] = [span for call in program.calls if not call.frame.movable for span in _fixed(call)]
        self.addresses = AddressSpace(program.image, (span for span, _ in self.spans))
        ports = [view.buffer for view in (*program.inputs, *program.outputs)]
        buffers = dict.fromkeys([*ports, *(buffer for call in program.calls for buffer in buffers_of(call))])
        limits.TENSOR_MEMORY.check(sum(map(size_of, buffers)))
        self.homes: dict[Buffer, int] = {}
        for protection, constant in ((READ, True), (READ | WRITE, False)):
            group = [buffer for buffer in buffers if (buffer.data is not None) == constant]
            self.homes.update(zip(group, self._reserve(list(map(size_of, group)), protection), strict=True))
        sizes = [records_size(call.frame) if call.frame.movable else 0 for call in program.calls]
        self.records = dict(zip(program.calls, self._reserve(sizes, READ | WRITE), strict=True))
        # For one call on contents of the caller's choice, which must not disturb the homes.
        widest = max((sum(room_for(size_of(b)) for b in buffers_of(call)) for call in program.calls), default=0)
        self.spare_records, self.spare = self._reserve([max(sizes, default=0), widest], READ | WRITE)

    def _reserve(self, sizes: list[int], protection: int) -> list[int]:
        total = sum(map(room_for, sizes))
        start = self.addresses.allocate(total)
        self.spans.append((range(start, start + total), protection))
        return list(packed(start, sizes))

    def bind(self, space: Space, frame: Frame, addresses: Sequence[int], records: int) -> Invocation:
        """Copy a movable frame's records to `records`, and make its pointers lead to `addresses`."""
        starts = list(packed(records, (len(segment.data) for segment in frame.memory)))
        moved = dict(zip(frame.addresses, addresses, strict=True))

        def translate(word: int) -> int:
            for segment, start in zip(frame.memory, starts, strict=True):
                if segment.address <= word < segment.end:
                    return word - segment.address + start
            return moved.get(word, word)

        for segment, start in zip(frame.memory, starts, strict=True):
            words = np.pad(segment.data, (0, -len(segment.data) % self.width)).view(f"<u{self.width}")
            space.write(start, np.array([translate(word) for word in words.tolist()], words.dtype))
        return Invocation(frame.entry, tuple(map(translate, frame.arguments)))


def _fixed(call: Call) -> Iterator[Span]:
    yield from map(span_of, call.frame.memory)
    for address, buffer in zip(call.frame.addresses, buffers_of(call), strict=True):
        yield range(address, address + room_for(size_of(buffer))), READ | WRITE
