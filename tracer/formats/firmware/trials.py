"""Runs a firmware's functions alone, in one emulator, and gives up on any that waits instead of computing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.formats.firmware.graph import CallGraph
from btdsec.tracer.memory import AddressSpace
from btdsec.tracer.program import Image
from btdsec.tracer.runners.emulator import Emulator
from btdsec.tracer.runners.space import READ, WRITE

AREA = 16 * limits.MIB
SHORTEST, HURRIED, LONGEST = 500, 3000, 50_000  # instructions between two looks at the program counter


class Bench:
    """`areas` are blank memory for four pointers. `length` counts a run's instructions, and `work` those in kernels."""

    def __init__(self, image: Image, graph: CallGraph, limit: limits.Limit) -> None:
        self.limit, self.spent = limit, 0
        self.least = 0  # a run is surely longer than this, since `length` counts all of its last stretch
        addresses = AddressSpace(image)
        self.areas = tuple(addresses.allocate(AREA) for _ in range(4))
        self.image, self.length, self.work = image, 0, 0
        self.emulator = Emulator.of(image, [(range(at, at + AREA), READ | WRITE) for at in self.areas])
        self._kernels = graph.working_code()

    def close(self) -> None:
        self.emulator.close()

    def reset(self) -> None:
        for segment in self.image.segments:
            if segment.writable and not np.array_equal(
                self.emulator.space.view(segment.address, len(segment.data)), segment.data
            ):
                self.emulator.space.write(segment.address, segment.data)

    def used_areas(self) -> bool:
        return any(self.emulator.space.touched(area, AREA) for area in self.areas)

    def run(self, entry: int, arguments: Sequence[int], pause: Callable[[], object] = lambda: None) -> None:
        """Call a function, and `pause` between stretches of it. If that returns true, the next is short."""
        emulator, address, idle = self.emulator, entry, 0
        self.length = self.work = 0
        emulator.prepare(arguments)
        while address & -2 != emulator.space.exit:
            stretch = min(max(self.length // 8, SHORTEST), HURRIED if pause() else LONGEST)
            self.spent, self.least = self.spent + stretch, self.length
            emulator.resume(address, instructions=stretch)
            address, self.length = emulator.next_address, self.limit.check(self.length + stretch)
            busy = address & -2 in self._kernels
            self.work, idle = self.work + stretch * busy, (idle + stretch) * (not busy)
            if idle > limits.IDLE_INSTRUCTIONS.maximum:
                raise UnsupportedError(f"The function at {entry & -2:#x} waits in an endless loop. Check target.entry.")
