"""Runs a function with a blank area behind each pointer, to see which parts it reads and which it writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import unicorn as uc

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES, pointer_size
from btdsec.tracer.formats.function.calling import Arguments, registers_of
from btdsec.tracer.formats.function.elements import alike, could_be_floats
from btdsec.tracer.formats.function.ports import with_segments
from btdsec.tracer.memory import PAGE, AddressSpace, align
from btdsec.tracer.program import Image, Segment
from btdsec.tracer.runners.choice import Engine
from btdsec.tracer.runners.emulator import Emulator
from btdsec.tracer.runners.machine import AccessError, Executor, Invocation
from btdsec.tracer.runners.space import READ, WRITE

ALIGNMENT = 64


@dataclass(frozen=True)
class Use:
    """Byte offsets in one area."""

    address: int
    read: list[range]  # and not written: one span for each stretch between written ones
    written: list[range]
    dtype: np.dtype
    steady: bool  # what is written looks like floats, and is the same for zeros as for floats near zero
    names: list[int]  # the areas whose addresses are all that it was given, as with a tuple of results


def canaries(area: int, size: int) -> np.ndarray:
    """Small as floats, and far outside any table as indices. They differ, so that a copy of one is still a change."""
    return np.random.default_rng(area).integers(0xAB00_0000, 0xAC00_0000, size // 4, np.uint32)


def runs(mask: np.ndarray) -> list[range]:
    """The stretches of true words, in bytes."""
    edges = 4 * np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def gaps(written: list[range], size: int) -> list[range]:
    starts, stops = [0, *(span.stop for span in written)], [*(span.start for span in written), size]
    spans = (range(align(start, ALIGNMENT), stop) for start, stop in zip(starts, stops, strict=True))
    return [span for span in spans if span]


class Survey:
    def __init__(self, image: Image, entry: int, arguments: Arguments) -> None:
        self.entry, self.size = entry, 512 * limits.MIB // ARCHITECTURES[image.isa].memory_divisor
        self.width, self.floats, given = pointer_size(image.isa), arguments.floats, arguments.given
        addresses = AddressSpace(with_segments(image, arguments.records))
        count = registers_of(image) if arguments.roles is None else len(given) + len(arguments.roles)
        # An area goes by the position of its argument, or by the address of the slot that points to it.
        self.slots, free = arguments.slots, [i for i in range(count) if i not in given]
        self.areas = {i: addresses.allocate(self.size) for i in (*free, *self.slots)}
        self.arguments = tuple({**self.areas, **given}[i] for i in range(count))
        self.records = tuple(map(self._filled, arguments.records))
        image = with_segments(image, self.records)
        self.spare = addresses.allocate(PAGE)
        self.engine = Engine(image, [entry], keeps_heap=True)
        self.space = self.engine.space(
            addresses, [(range(a, a + self.size), READ | WRITE) for a in self.areas.values()]
        )
        self.machine: Executor | None = None
        self.indices: np.dtype | None = None  # set when the first area holds indices into a table

    def _filled(self, record: Segment) -> Segment:
        data = record.data.copy()
        for slot in (slot for slot in self.slots if record.address <= slot < record.end):
            data[slot - record.address :][: self.width] = list(self.areas[slot].to_bytes(self.width, "little"))
        return replace(record, data=data)

    def close(self) -> None:
        if self.machine is not None:
            self.machine.close()
        self.space.close()

    def uses(self) -> dict[int, Use]:
        written = self._written()
        steady = {i: self._is_steady(i, spans) for i, spans in written.items()}
        names = {i: self._names(i, spans) for i, spans in written.items()}
        unwritten = {i: gaps(spans, self.size) for i, spans in written.items()}
        read = self._watched(unwritten) if isinstance(self.machine, Emulator) else self._fenced(written, unwritten)
        dtypes = dict.fromkeys(self.areas, np.dtype("f4")) | ({0: self.indices} if self.indices else {})
        return {i: Use(at, read[i], written[i], dtypes[i], steady[i], names[i]) for i, at in self.areas.items()}

    def wrote_statics(self) -> bool:
        segments = (segment for segment in self.space.image.segments if segment.writable)
        return not all(np.array_equal(s.data, self.space.view(s.address, len(s.data))) for s in segments)

    def _run(self, moved: Mapping[int, int] | None = None) -> None:
        self.machine = self.machine or self.engine.start(self.space)
        arguments = tuple((moved or {}).get(i, argument) for i, argument in enumerate(self.arguments))
        self._point(moved or {})
        try:
            self.machine.execute([Invocation.of(self.entry, arguments, self.floats)], self.engine.probe_seconds)
        except AccessError:
            if not isinstance(self.machine, Emulator):
                self.machine.close()
                self.machine = None
            raise
        finally:
            self._point({})

    def _point(self, moved: Mapping[int, int]) -> None:
        for slot in self.slots:
            self.space.write(slot, moved.get(slot, self.areas[slot]).to_bytes(self.width, "little"))

    def _survives(self, moved: Mapping[int, int] | None = None) -> bool:
        try:
            self._run(moved)
        except AccessError:
            return False
        return True

    def _words(self, index: int, size: int) -> np.ndarray:
        return self.space.view(self.areas[index], size).view(np.uint32)

    def _written(self) -> dict[int, list[range]]:
        """Areas are sparse, so a first run on zeros shows which pages are in use at all."""
        self._run()
        sizes = {i: self.space.touched(address, self.size) for i, address in self.areas.items()}
        self.from_zeros = {i: self.space.view(self.areas[i], size).copy() for i, size in sizes.items()}
        for i, size in sizes.items():
            self._words(i, size)[:] = canaries(i, size)
        if not self._survives() and 0 in sizes:
            self._words(0, sizes[0])[:] = 1
            self.indices = np.dtype(np.int32 if self._survives() else np.int64)
            for i, size in sizes.items():
                self._words(i, size)[:] = canaries(i, size) if i else 0
            self._run()
        self.sizes = sizes
        return {
            i: [] if self.indices and not i else runs(self._words(i, size) != canaries(i, size))
            for i, size in sizes.items()
        }

    def _names(self, index: int, written: list[range]) -> list[int]:
        size = written[-1].stop if written else 0
        if size > PAGE or size % self.width:
            return []
        owners = {address: i for i, address in self.areas.items()}
        words = self.from_zeros[index][:size].view(f"<u{self.width}").tolist()
        return [owners[word] for word in words] if set(words) <= owners.keys() else []

    def _is_steady(self, index: int, written: list[range]) -> bool:
        before, now = self.from_zeros[index], self.space.view(self.areas[index], self.sizes[index])
        pairs = [(before[span.start : span.stop], now[span.start : span.stop]) for span in written[:8]]
        return all(could_be_floats(a) and alike(a, b) for a, b in pairs)

    def _watched(self, unwritten: dict[int, list[range]]) -> dict[int, list[range]]:
        assert isinstance(self.machine, Emulator)
        ends = {self.areas[i] + span.start: 0 for i, spans in unwritten.items() for span in spans}
        bounds = [
            range(self.areas[i] + s.start, self.areas[i] + s.stop) for i, spans in unwritten.items() for s in spans
        ]

        def on_read(_cpu: object, _access: int, address: int, size: int, _value: int, start: int) -> None:
            ends[start] = max(ends[start], address + size - start)

        def on_copy(address: int, size: int) -> None:
            for span in bounds:
                if address in span:
                    on_read(None, 0, address, size, 0, span.start)

        self.machine.library.on_copy = on_copy
        for span in bounds:
            self.machine.cpu.hook_add(uc.UC_HOOK_MEM_READ, on_read, span.start, span.start, span.stop - 1)
        self.machine.cpu.ctl_flush_tb()
        self._run()
        return {
            i: [span[:end] for span in spans if (end := ends[self.areas[i] + span.start])]
            for i, spans in unwritten.items()
        }

    def _fenced(self, written: dict[int, list[range]], unwritten: dict[int, list[range]]) -> dict[int, list[range]]:
        """A processor has no hooks, but it faults at the area's end: slide the pointer up to it."""
        read = {}
        for i, spans in unwritten.items():
            last = range(spans[-1].start, self._extent(i, spans[-1].start)) if spans and self.sizes[i] else range(0)
            inner = spans[:-1] if len(spans) <= 8 else []  # more holes than that mark scratch memory
            read[i] = [span for span in (*(self._trimmed(i, span, written) for span in inner), last) if span]
        return read

    def _extent(self, index: int, least: int) -> int:
        end, high = self.areas[index] + self.size, self.sizes[index]
        low = max(high - PAGE, least)
        if self._survives({index: end - low}):  # the rest is not read, or the host's pages are huge
            low, high = least, low
        for unit in (ALIGNMENT, 4, 1):  # aligned steps first, in case the code needs an aligned pointer
            while high - low > unit:
                middle = align((low + high) // 2, unit)
                low, high = (low, middle) if self._survives({index: end - middle}) else (middle, high)
        return high

    def _trimmed(self, index: int, span: range, written: dict[int, list[range]]) -> range:
        """Between two written parts, only its effect on the results tells an input from padding."""
        words = self._words(index, span.stop)[span.start // 4 :].view(np.float32)

        def results(changed: int) -> bytes:
            words[:] = 0.5
            words[changed:] = 1e4 * np.cos(np.arange(len(words) - changed))
            self._run()
            return b"".join(self._words(i, spans[-1].stop).tobytes()[s.start : s.stop]
                            for i, spans in written.items() for s in spans)  # fmt: skip

        plain, count = results(len(words)), len(words)
        if results(0) == plain:
            return range(0)
        while count > len(words) - ALIGNMENT // 4 + 1 and results(count - 1) == plain:
            count -= 1
        return span[: 4 * count]
