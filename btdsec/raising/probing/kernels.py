"""Identifies a span of an executable's steps as one kernel, and keeps account of the tensors between kernels."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from btdsec.graph.ir import FLOAT, Tensor, in_order, reshape
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed, sources_of
from btdsec.raising.probing import live_tensors
from btdsec.raising.probing.copies import Copy
from btdsec.raising.probing.identify import identify
from btdsec.raising.probing.live_tensors import Held
from btdsec.raising.probing.probe import Identity
from btdsec.raising.result import Kernel
from btdsec.raising.sampling.sampled_tensor import Mismatch, require
from btdsec.tracer.process.effects import Step
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.words import Words
from btdsec.tracer.program import Buffer

Results = list[tuple[Words, Identity | Copy]]
SPILL = 64  # words; a smaller result beside a layer's may be a spilled register that nothing really needs


class Kernels:
    def __init__(self, inference: Inference, source: Placed) -> None:
        self._inference, self._held = inference, [Held(inference.input, source, None)]
        self._placed = {source.tensor: source}
        self._found: list[tuple[Kernel, Held | None]] = []

    def identify(self, skipped: Sequence[Step], span: Sequence[Step], results: list[Words]) -> Results:
        """The mark must lie at the span's start, after the skipped steps."""
        inputs = live_tensors.inputs_of(span, self._surviving(skipped))
        found: Results = []
        for words in sorted(results, key=len, reverse=True):
            try:
                found.append((words, self._one(span, inputs, words)))
            except Mismatch:
                if not any(isinstance(other, Identity) and len(words) < min(SPILL, len(at)) for at, other in found):
                    raise
                unknown = Tensor("Unknown", tuple(held.source.tensor for held in inputs), (1, len(words)))
                found.append((words, Identity(unknown, Layout.plain((len(words),)))))
        return found

    def _surviving(self, steps: Sequence[Step]) -> list[Held]:
        clobbers = [words for step in steps for words in step.clobbers]
        return [held.without(clobbers) for held in self._held]

    def _one(self, span: Sequence[Step], inputs: list[Held], result: Words) -> Identity | Copy:
        """A copy that has not been raised is seen through, which turns im2col and a product into a convolution."""
        joined = list(live_tensors.concatenated(inputs))
        options = [inputs] if len(joined) == len(inputs) else [joined, inputs]
        for option in reversed(options) if all(len(held.words) == len(result) for held in inputs) else options:
            try:
                return identify(live_tensors.probe_of(self._inference, span, option, result))
            except Mismatch as mismatch:
                failure = mismatch
        if all(held.index is None for held in inputs):
            raise failure
        raised = [_raised(held) for held in inputs]
        found = identify(live_tensors.probe_of(self._inference, span, raised, result))
        for position, (old, new) in enumerate(zip(inputs, raised, strict=True)):
            if new is not old:
                self._held = [new if held is old else held for held in self._held]
                inputs[position] = new
                self._add(new, old.step or span[0])
        return found

    def record(self, steps: Sequence[Step], named: Step, results: Results, later: Sequence[Step]) -> None:
        """The steps have run. `named` gives their kernel its address."""
        kept = self._surviving(steps)
        self._held = [held for held in kept if live_tensors.is_needed(held.words, later, self._inference.outputs)]
        for words, found in results:
            if isinstance(found, Copy) and _can_wait(found):
                whole = np.array_equal(found.index, np.arange(found.sources[0].buffer.size))
                self._held.append(Held(words, found.sources[0], steps[-1], None if whole else found.index))
            else:
                self._held.append(_holding(words, found.raised() if isinstance(found, Copy) else found, steps[-1]))
                self._add(self._held[-1], named)

    def _add(self, held: Held, named: Step) -> None:
        tensor = held.source.tensor
        inputs = sources_of(tensor, self._placed)
        failure = "one of its results is no known operator" if tensor.op == "Unknown" else None
        self._found.append((Kernel(self._address(named), inputs, (held.source,), "probes", failure), held))
        self._placed[tensor] = held.source

    def _address(self, step: Step) -> int:
        return self._inference.tracee.memory.shown(step.piece.callee or step.start.counter)

    def output(self, words: Words, *, whole: bool) -> Tensor:
        """The process must be at its end. `whole` asks that the words be no mere part of a tensor."""
        parts = [held for held in self._held if held.words.overlaps([words])]
        require(parts, "no step was seen to write the output")
        require(not whole or sum(len(held.words) for held in parts) <= len(words), "the end of the output is unclear")
        index, start = np.full(len(words), -1), 0
        for held in parts:
            own = np.arange(len(held.words)) if held.index is None else held.index
            inside = words.within(held.words.start, held.words.stop)[held.words.mask]
            index[held.words.within(words.start, words.stop)] = start + own[inside]
            start += held.source.buffer.size
        found = Copy(tuple(held.source for held in parts), index, words.read(self._inference.tracee.memory)).raised()
        digits = found.layout.digits
        return reshape(found.layout.stored(found.tensor), (1, *(digits[:1] if digits[0] == len(words) else digits)))

    def failed(self, step: Step, reason: str, outputs: Sequence[Buffer]) -> tuple[Tensor, ...]:
        """One kernel stands for the step and for all that follows it."""
        inputs = tuple({held.source.buffer: held.source for held in self._held}.values())
        tensors = [Tensor("Unknown", tuple(x.tensor for x in inputs), (1, buffer.size)) for buffer in outputs]
        placed = tuple(Placed(b, t, Layout.plain((b.size,))) for b, t in zip(outputs, tensors, strict=True))
        kernel = Kernel(self._address(step), inputs, placed, "probes", f"{reason}. What follows it was not tried")
        self._found.append((kernel, None))
        return tuple(tensors)

    def behind(self, outputs: Sequence[Tensor]) -> list[tuple[Kernel, Held | None]]:
        """Those that the outputs depend on, each with where its result lay."""
        needed = set(in_order(outputs))
        return [(kernel, held) for kernel, held in self._found if kernel.outputs[0].tensor in needed]


def _holding(words: Words, found: Identity, step: Step | None) -> Held:
    return Held(words, Placed(Buffer(len(words), FLOAT), found.tensor, found.layout), step)


def _raised(held: Held) -> Held:
    return held if held.index is None else _holding(held.words, Copy((held.source,), held.index).raised(), held.step)


def _can_wait(copy: Copy) -> bool:
    """A concatenation, or a slice of channels, is an operator in its own right."""
    (_, *others), layout = copy.sources, copy.sources[0].layout
    if others or copy.constants is not None:
        return False
    channels = layout.indices(copy.index) // (layout.size // layout.shape[0])
    return len(copy.index) < SPILL or len(layout.shape) == 1 or len(np.unique(channels)) == layout.shape[0]
