"""One output of a kernel, as a function that can only be run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from btdsec.graph.ir import Graph, Tensor
from btdsec.graph.runtime import Session
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.sampling.sampled_tensor import require
from btdsec.tracer.noise import noise

SCALES = (1, 16, 1 / 4, 4, 256, 2)  # of the samples' inputs, in turn
CHECKED = 5  # samples, so that every hypothesis meets all of those scales but the last
TOLERANCE = 1e-4  # of the signal: a tenth of what verification allows


class Sample(NamedTuple):
    inputs: tuple[np.ndarray, ...]
    output: np.ndarray


class Identity(NamedTuple):
    """What a kernel turned out to be."""

    tensor: Tensor
    layout: Layout
    reread: tuple[tuple[Placed, Layout], ...] = ()  # the inputs that it takes in another shape than they had


@dataclass(frozen=True)
class Probe:
    """All arrays are flat, and in their buffers' order."""

    sources: tuple[Placed, ...]
    size: int
    run: Callable[[Sequence[np.ndarray]], np.ndarray]
    constants: Callable[[int], Iterable[np.ndarray]]  # the memory in which so many weights could lie
    layouts: tuple[Layout, ...] = ()  # that its container suggests for the output
    through_copies: bool = False  # it gets rearranged copies of its sources
    _samples: list[Sample] = field(default_factory=list, init=False)

    def samples(self, count: int = CHECKED) -> list[Sample]:
        for number in range(len(self._samples), count):
            scale, first = np.float32(SCALES[number % len(SCALES)]), number * len(self.sources)
            inputs = tuple(scale * noise(x.buffer.size, first + k) for k, x in enumerate(self.sources))
            self._samples.append(Sample(inputs, self.run(inputs)))
        return self._samples[:count]

    def varied(self, position: int, values: np.ndarray) -> np.ndarray:
        """The output when one input of the first sample is replaced."""
        inputs = list(self.samples(1)[0].inputs)
        inputs[position] = values
        return self.run(inputs)

    def pruned(self) -> Probe:
        """Without the inputs that only the kernel's other outputs depend on."""
        if len(self.sources) < 2:
            return self
        first, loud = self.samples(1)[0], np.float32(max(SCALES))
        used = [
            k
            for k, x in enumerate(first.inputs)
            if any((self.varied(k, scale * x) != first.output).any() for scale in (loud, -loud))
        ]

        def run(inputs: Sequence[np.ndarray]) -> np.ndarray:
            given = dict(zip(used, inputs, strict=True))
            return self.run([given.get(k, x) for k, x in enumerate(first.inputs)])

        kept = tuple(self.sources[k] for k in used)
        return self if len(kept) == len(self.sources) else replace(self, sources=kept, run=run)

    def evaluated(self, tensors: Sequence[Tensor], count: int = CHECKED) -> list[np.ndarray]:
        """Tensors that are computed from the sources, with one row per sample."""
        require(len({x.tensor for x in self.sources}) == len(self.sources), "it reads two copies of one tensor")
        columns = zip(self.sources, zip(*(sample.inputs for sample in self.samples(count)), strict=True), strict=True)
        known = {x.tensor: np.concatenate([x.layout.read(row) for row in rows]) for x, rows in columns}
        if missing := tuple(dict.fromkeys(tensor for tensor in tensors if tensor not in known)):
            known |= zip(missing, Session(Graph(tuple(known), missing))(list(known.values())), strict=True)
        return [known[tensor] for tensor in tensors]

    def outputs(self, layout: Layout, count: int = CHECKED) -> np.ndarray:
        return np.concatenate([layout.read(sample.output) for sample in self.samples(count)])


def agree(expected: np.ndarray, actual: np.ndarray, rounding: np.ndarray | None = None) -> bool:
    """Row by row. `rounding` is a further allowance for each row. A loud input may overflow in fast-math code."""
    for row, (wanted, given) in enumerate(zip(expected, actual, strict=True)):
        size, finite = np.abs(wanted), np.isfinite(wanted)
        if not finite.all():
            if SCALES[row % len(SCALES)] <= 4:
                return False
            continue
        allowed = TOLERANCE * (size + size.mean()) + (0 if rounding is None else rounding[row])
        if not (np.abs(wanted - given.reshape(wanted.shape)) <= allowed).all():
            return False
    return True
