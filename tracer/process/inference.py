"""The stretch of an executable's run that turns an input in its memory into outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from btdsec.tracer.process.checkpoints import Checkpoints
from btdsec.tracer.process.tracee import Stop, StrayedError, Tracee
from btdsec.tracer.process.walk import Walker
from btdsec.tracer.process.words import Words


@dataclass(frozen=True)
class Inference:
    """Its checkpoints' mark lies at the start."""

    tracee: Tracee
    checkpoints: Checkpoints
    walker: Walker
    input: Words
    outputs: tuple[Words, ...]
    route: tuple[Stop, ...]  # places that it passes on any input; the last is its end

    def run(self, values: np.ndarray) -> list[np.ndarray]:
        self.replay([(self.input, values)], self.route)
        return [output.read(self.tracee.memory) for output in self.outputs]

    def replay(self, contents: Iterable[tuple[Words, np.ndarray]], route: Sequence[Stop]) -> None:
        """From the mark, with other contents in some words."""
        self.checkpoints.restore()
        for words, values in contents:
            words.write(self.tracee.memory, values)
        self.follow(route)

    def follow(self, route: Sequence[Stop]) -> None:
        for stop in route:
            if self.tracee.run_to({stop.counter, self.route[-1].counter}, stop.stack) != stop:
                raise StrayedError("The binary takes another path on other data, so it is not a fixed network.")

    def constants(self, count: int) -> Iterator[np.ndarray]:
        """Each part of its memory that has room for so many floats."""
        memory = self.tracee.memory
        for mapping in memory.mappings():
            if mapping.rights.startswith("r") and mapping.stop - mapping.start >= 4 * count:
                yield memory.read(mapping.start, (mapping.stop - mapping.start) // 4, np.float32)
