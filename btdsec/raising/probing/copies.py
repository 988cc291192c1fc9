"""Kernels that only move elements. One run on inputs that hold their own positions shows where each one goes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.probing.probe import Identity, Probe
from btdsec.raising.sampling.elements import Elements
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search import shapes
from btdsec.raising.search.explanation import Hypothesis, Output
from btdsec.tracer.summary.formulas.formula import Formula, Formulas
from btdsec.tracer.symbolic.memory import Memory

FIRST = 0x4000_0000  # positions are counted from the bits of 2.0, which keeps millions of them ordinary floats
BASE = 1 << 32  # of the addresses that the sources are given


@dataclass(frozen=True, eq=False)
class Copy:
    sources: tuple[Placed, ...]
    index: np.ndarray  # per output, a position in the sources laid end to end; or -1 for a constant
    constants: np.ndarray | None = None

    @staticmethod
    def of(probe: Probe) -> Copy | None:
        ends = np.cumsum([source.buffer.size for source in probe.sources])
        first = probe.samples(1)[0]
        given = np.concatenate(first.inputs)
        if not np.isin(first.output[:: 1 + probe.size // 16], given).any():
            return None
        numbered = np.arange(FIRST, FIRST + ends[-1], dtype=np.int32).view(np.float32)
        index = probe.run(np.split(numbered, ends[:-1])).view(np.int32).astype(np.int64) - FIRST
        index[(index < 0) | (index >= ends[-1])] = -1
        for sample in probe.samples():
            if (np.where(index < 0, first.output, np.concatenate(sample.inputs)[index]) != sample.output).any():
                return None
        return Copy(probe.sources, index, first.output if (index < 0).any() else None)

    def formulas(self, offsets: np.ndarray, constants: Memory, make: Formulas, **_: Any) -> list[Formula]:
        """It answers as a kernel's summary would."""
        fixed = np.zeros(len(offsets)) if self.constants is None else self.constants[offsets]
        pairs = zip(self.index[offsets].tolist(), fixed.tolist(), strict=True)
        return [make.number(value) if at < 0 else make.read(BASE + 4 * at) for at, value in pairs]

    def raised(self, layouts: Sequence[Layout] = ()) -> Identity:
        (source, *others), size = self.sources, len(self.index)
        if not others and not layouts and np.array_equal(self.index, np.arange(source.buffer.size)):
            return Identity(source.tensor, source.layout)
        starts = np.cumsum([0, *(placed.buffer.size for placed in self.sources)]).tolist()
        regions = [Region(BASE + 4 * start, placed) for start, placed in zip(starts, self.sources, strict=False)]

        def given(_: Elements) -> Iterator[list[Hypothesis]]:
            yield [(tuple(regions), layout) for layout in layouts]

        rounds = given if layouts else partial(shapes.hypotheses, regions, size)
        found = Output(self, np.asarray, regions, Memory((), 64)).explain(rounds)
        return Identity(found.tensor, found.layout)
