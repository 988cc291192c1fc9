"""Runs set-up code on a copy of an image, and keeps what it leaves in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.limits import Limit
from btdsec.tracer.memory import AddressSpace, align
from btdsec.tracer.program import Image, Segment
from btdsec.tracer.runners.choice import Engine
from btdsec.tracer.runners.emulator import Emulator
from btdsec.tracer.runners.machine import Executor, Invocation
from btdsec.tracer.runners.space import READ, WRITE


class Rehearsal:
    """All of the image is writable here, as code may make it with mprotect. `areas` are mapped besides."""

    def __init__(self, image: Image, entries: list[int], areas: Sequence[range] = ()) -> None:
        self.image = image
        self._machine: Executor | None = None
        opened = replace(image, segments=tuple(replace(segment, writable=True) for segment in image.segments))
        self._engine = Engine(opened, entries, keeps_heap=True)
        self.space = self._engine.space(AddressSpace(image, areas), [(area, READ | WRITE) for area in areas])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._machine is not None:
            self._machine.close()
        self.space.close()

    def call(self, step: Invocation, seconds: Limit | None = None) -> int:
        """The function's integer result. After a failure, memory stays as the function left it."""
        machine = self._machine = self._machine or self._engine.start(self.space)
        try:
            return machine.execute([step], seconds or self._engine.probe_seconds)
        except BtdsecError:
            if not isinstance(machine, Emulator):
                machine.close()
                self._machine = None
            raise

    def snapshot(self) -> Image:
        """The image as it is now. The blocks that are still allocated become a last segment."""
        segments = [self._now(segment) for segment in self.image.segments]
        heap = self._engine.workspace.heap
        if heap.sizes:
            size = align(max(address + size for address, size in heap.sizes.items()), 4) - heap.span.start
            segments.append(Segment(heap.span.start, self.space.view(heap.span.start, size).copy(), writable=True))
        return replace(self.image, segments=tuple(segments))

    def _now(self, segment: Segment) -> Segment:
        data = self.space.view(segment.address, len(segment.data))
        return segment if np.array_equal(data, segment.data) else replace(segment, data=data.copy())
