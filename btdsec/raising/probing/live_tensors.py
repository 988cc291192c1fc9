"""Which tensors an executable's memory holds at some moment, and a stretch of its steps as a function of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from btdsec.graph.ir import FLOAT, Tensor
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.probing.probe import Probe
from btdsec.tracer.process.effects import Step
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.words import Words, joined
from btdsec.tracer.program import Buffer


@dataclass(frozen=True, eq=False)
class Held:
    words: Words
    source: Placed
    step: Step | None  # after which it is there; none for the input
    index: np.ndarray | None = None  # of each word in the source's buffer, where the words are a copy not yet raised

    def without(self, clobbers: Sequence[Words]) -> Held:
        words = self.words.without(clobbers)
        if words is self.words:
            return self
        kept = words.within(self.words.start, self.words.stop)[self.words.mask]
        return replace(self, words=words, index=np.flatnonzero(kept) if self.index is None else self.index[kept])


def is_needed(words: Words, later: Sequence[Step], outputs: Sequence[Words]) -> bool:
    for step in later:
        if words.overlaps(step.reads):
            return True
        if not (words := words.without(step.clobbers)):
            return False
    return words.overlaps(outputs)


def remaining(values: Sequence[Words], steps: Sequence[Step]) -> list[Words]:
    """What is left of the values after the steps, and of what those write."""
    for step in steps:
        values = [*filter(None, (words.without(step.clobbers) for words in values)), *step.writes]
    return list(values)


def results_of(span: Sequence[Step], later: Sequence[Step], outputs: Sequence[Words]) -> list[Words]:
    needed = [words for words in remaining([], span) if is_needed(words, later, outputs)]
    return joined(needed) if sum(bool(step.writes) for step in span) > 1 else needed


def inputs_of(span: Sequence[Step], held: Sequence[Held]) -> list[Held]:
    return sorted((h for h in held if is_needed(h.words, span, ())), key=lambda h: h.words.start)


def concatenated(inputs: Sequence[Held]) -> Iterator[Held]:
    """A compiler does without a concatenation by having its maps written side by side."""
    groups: list[list[Held]] = []
    for held in inputs:
        last = groups[-1][-1] if groups else None
        if (
            last
            and last.words.stop == held.words.start
            and _is_whole_map(last)
            and _is_whole_map(held)
            and (last.source.layout.shape[1:] == held.source.layout.shape[1:])
        ):
            groups[-1].append(held)
        else:
            groups.append([held])
    for first, *rest in groups:
        parts = tuple(held.source.tensor for held in (first, *rest))
        shape = (sum(part.shape[1] for part in parts), *first.source.layout.shape[1:])
        words, tensor = (
            Words.union([held.words for held in (first, *rest)]),
            Tensor("Concat", parts, (1, *shape), {"axis": 1}),
        )
        yield Held(words, Placed(Buffer(len(words), FLOAT), tensor, Layout.plain(shape)), None) if rest else first


def _is_whole_map(held: Held) -> bool:
    return held.index is None and held.source.layout.is_plain and len(held.source.layout.shape) == 3


def probe_of(inference: Inference, span: Sequence[Step], inputs: Sequence[Held], result: Words) -> Probe:
    """The mark must lie at the span's start."""
    sources = tuple({held.source.buffer: held.source for held in inputs}.values())
    route = [step.end for step in span if step.end == span[-1].end]

    def run(arrays: Sequence[np.ndarray]) -> np.ndarray:
        given = {source.buffer: array for source, array in zip(sources, arrays, strict=True)}
        parts = [given[h.source.buffer] if h.index is None else given[h.source.buffer][h.index] for h in inputs]
        inference.replay(zip((held.words for held in inputs), parts, strict=True), route)
        return result.read(inference.tracee.memory)

    return Probe(sources, len(result), run, inference.constants, (), any(held.index is not None for held in inputs))
