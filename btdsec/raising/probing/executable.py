"""Raises the network of a running executable, by probing its steps in order.

A call is first taken for one kernel. If it is none, it is opened, and the steps inside take its place.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Tensor, in_order, reshape
from btdsec.raising import arrangements
from btdsec.raising.field import Mismatch, require
from btdsec.raising.layout import Layout
from btdsec.raising.probing import holdings, spans
from btdsec.raising.probing.copies import Copy
from btdsec.raising.probing.holdings import Held
from btdsec.raising.probing.identify import identify
from btdsec.raising.probing.probe import Identity
from btdsec.raising.result import Kernel, Placed, Raised
from btdsec.tracer.noise import noise
from btdsec.tracer.process.effects import Step
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.survey import survey, walk
from btdsec.tracer.process.tracee import StrayedError
from btdsec.tracer.process.words import Words
from btdsec.tracer.program import Buffer, Program
from btdsec.tracer.runners.replay import Replay

log = logging.getLogger(__name__)
MAX_DEPTH = 8  # calls and loops around a kernel
MAX_OPENED = 4000  # steps in one call or loop; a loop over layers has fewer, and one over elements more
MAX_RESTARTS = 3
Results = list[tuple[Words, Identity | Copy]]


class _Pass:
    """One attempt at the whole network, under one layout for its input."""

    def __init__(self, program: Program, inference: Inference, steps: list[Step], layout: Layout) -> None:
        self.program, self.inference, self.steps = program, inference, steps
        self.source = Tensor("Input", (), (1, *layout.digits))
        self.input = Placed(program.inputs[0].buffer, layout.loaded(self.source), layout)
        self.held = [Held(inference.input, self.input, None)]
        self.kernels: list[Kernel] = []
        self.produced: list[Held] = []
        self._placed = {self.input.tensor: self.input}

    def run(self, *, final: bool) -> Graph | Layout:
        """Or a better layout for the input, as soon as a layer shows one."""
        start, failure = 0, None
        while (first := self._next_needed(start)) is not None:
            try:
                span, results = self._explain(start, first)
            except Mismatch as mismatch:
                failure = failure or (self.steps[first], str(mismatch))
                if not self._open(start, first):
                    return self._failed(*failure)
                continue
            layers = [found for _, found in results if isinstance(found, Identity)]
            if not final and (better := self._better_input([pair for found in layers for pair in found.reread])):
                return better
            failure = None if layers else failure
            self._advance(start, span.stop)
            self._record(self.steps[start : span.stop], self.steps[first], results, self.steps[span.stop :])
            start = span.stop
        self.inference.replay([], [step.end for step in self.steps[start:]])
        self._record(self.steps[start:], self.steps[-1], [], [])
        try:
            return Graph((self.source,), tuple(map(self._output, self.inference.outputs)))
        except Mismatch as mismatch:
            return self._failed(self.steps[-1], str(mismatch))

    def _next_needed(self, start: int) -> int | None:
        for k, step in enumerate(self.steps[start:], start):
            if any(holdings.is_needed(words, self.steps[k + 1 :], self.inference.outputs) for words in step.writes):
                return k
        return None

    def _advance(self, start: int, stop: int) -> None:
        self.inference.replay([], [step.end for step in self.steps[start:stop]])
        self.inference.checkpoints.mark()

    def _explain(self, start: int, first: int) -> tuple[range, Results]:
        failure = None
        for span in spans.candidates(self.steps, start, first):
            steps = self.steps[span.start : span.stop]
            results = holdings.results_of(steps, self.steps[span.stop :], self.inference.outputs)
            if len(results) > 1 and sum(bool(step.writes) for step in steps) > 1:
                continue
            with self.inference.checkpoints.excursion():
                self._advance(start, span.start)
                try:
                    return span, [
                        (words, self._identify(self.steps[start : span.stop], steps, words)) for words in results
                    ]
                except (Mismatch, StrayedError) as cause:
                    log.debug("steps %d to %d are no kernel: %s", span.start, span.stop - 1, cause)
                    failure = failure or cause
        raise Mismatch(str(failure or "it has too many results"))

    def _identify(self, since: Sequence[Step], span: Sequence[Step], result: Words) -> Identity | Copy:
        """A copy that has not been raised is seen through, which turns im2col and a product into a convolution."""
        idle = [words for step in since[: len(since) - len(span)] for words in step.clobbers]
        inputs = holdings.inputs_of(span, [held.without(idle) for held in self.held])
        joined = list(holdings.concatenated(inputs))
        options = [inputs] if len(joined) == len(inputs) else [joined, inputs]
        if all(len(held.words) == len(result) for held in inputs):
            options.reverse()
        for option in options:
            try:
                return identify(holdings.probe_of(self.inference, span, option, result))
            except Mismatch:
                if option is options[-1] and all(held.index is None for held in inputs):
                    raise
        raised = [self._raised(held) for held in inputs]
        found = identify(holdings.probe_of(self.inference, span, raised, result))
        for old, new in zip(inputs, raised, strict=True):
            if new is not old:
                self.held = [
                    new if held.step is old.step and held.words.touches(old.words) else held for held in self.held
                ]
                self._add_kernel(new)
        return found

    @staticmethod
    def _raised(held: Held) -> Held:
        if held.index is None:
            return held
        found = Copy((held.source,), held.index).raised()
        return Held(held.words, Placed(Buffer(len(held.words), FLOAT), found.tensor, found.layout), held.step)

    def _record(self, steps: Sequence[Step], kernel: Step, results: Results, later: Sequence[Step]) -> None:
        kept = (held.without([words for step in steps for words in step.clobbers]) for held in self.held)
        self.held = [held for held in kept if holdings.is_needed(held.words, later, self.inference.outputs)]
        for words, found in results:
            if isinstance(found, Copy) and _can_wait(found):
                whole = np.array_equal(found.index, np.arange(found.sources[0].buffer.size))
                self.held.append(Held(words, found.sources[0], steps[-1], None if whole else found.index))
                continue
            found = found.raised() if isinstance(found, Copy) else found
            self.held.append(Held(words, Placed(Buffer(len(words), FLOAT), found.tensor, found.layout), steps[-1]))
            self._add_kernel(self.held[-1], kernel)

    def _add_kernel(self, held: Held, step: Step | None = None) -> None:
        tensor = held.source.tensor
        used = [tensor, *[x for own in in_order([tensor], self._placed) for x in own.inputs]]
        inputs = tuple(dict.fromkeys(self._placed[x] for x in used if x in self._placed))
        self.kernels.append(Kernel(self._address(step or held.step), inputs, (held.source,), "probes"))
        log.debug("kernel %d: %s", len(self.kernels), in_order([tensor], self._placed))
        self._placed[tensor] = held.source
        self.produced.append(held)

    def _address(self, step: Step | None) -> int:
        step = step or self.steps[0]
        return self.inference.tracee.memory.shown(step.piece.callee or step.start.counter)

    def _better_input(self, reread: list[tuple[Placed, Layout]]) -> Layout | None:
        flat = self.input.layout
        alike = (layout for placed, layout in reread if placed.layout == flat and len(flat.shape) == 1)
        return next(alike, None) or arrangements.for_network_input(self.input, reread)

    def _open(self, start: int, position: int) -> bool:
        """The steps that read its results are surveyed again, as those may turn out to be several tensors."""
        step = self.steps[position]
        if step.depth >= MAX_DEPTH or not (step.piece.kind == "call" or step.piece.has_calls):
            return False
        readers = [
            k
            for k, later in enumerate(self.steps)
            if k > position and any(w.overlaps(later.reads) for w in step.writes)
        ]
        stop = min(readers, default=position) + 1
        with self.inference.checkpoints.excursion():
            self._advance(start, position)
            try:
                inner = walk(self.inference, [step.end], step, MAX_OPENED)
                current = holdings.remaining([self.inference.input], self.steps[:position])
                if inner:
                    self.steps[position:stop] = survey(
                        self.inference, [*inner, *self.steps[position + 1 : stop]], current
                    )
            except StrayedError:
                return False
        return bool(inner)

    def _output(self, words: Words) -> Tensor:
        parts = [held for held in self.held if held.words.overlaps([words])]
        index, start = np.full(len(words), -1), 0
        for held in parts:
            own = np.arange(len(held.words)) if held.index is None else held.index
            inside = words.within(held.words.start, held.words.stop)[held.words.mask]
            index[held.words.within(words.start, words.stop)] = start + own[inside]
            start += held.source.buffer.size
        require(parts, "no step was seen to write the output")
        if self.program.launch and self.program.launch.ports:  # their sizes are inferred, and must not be too small
            require(sum(len(held.words) for held in parts) <= len(words), "the end of the output is unclear")
        found = Copy(tuple(held.source for held in parts), index, words.read(self.inference.tracee.memory)).raised()
        return reshape(found.layout.stored(found.tensor), (1, *_squeezed(found.layout.digits)))

    def _failed(self, step: Step, reason: str) -> Graph:
        inputs = tuple({held.source.buffer: held.source for held in self.held}.values())
        unknown = [
            Placed(
                view.buffer,
                Tensor("Unknown", tuple(x.tensor for x in inputs), (1, view.buffer.size)),
                Layout.plain((view.buffer.size,)),
            )
            for view in self.program.outputs
        ]
        self.kernels.append(
            Kernel(self._address(step), inputs, tuple(unknown), "probes", f"{reason}; what follows it was not tried")
        )
        return Graph((self.source,), tuple(placed.tensor for placed in unknown))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:1] if np.prod(shape) == shape[0] else shape


def _can_wait(copy: Copy) -> bool:
    """A concatenation, or a slice of channels, is an operator in its own right."""
    (source, *others), layout = copy.sources, copy.sources[0].layout
    if others or copy.constants is not None:
        return False
    if len(layout.shape) == 1:
        return len(copy.index) >= layout.size // 2
    return bool(
        np.bincount(layout.indices(copy.index) // (layout.size // layout.shape[0]), minlength=layout.shape[0]).all()
    )


def raise_executable(program: Program, runner: Replay) -> Raised:
    view = program.inputs[0]
    result: Graph | Layout = Layout.plain(arrangements.without_batch(view.shape or (view.buffer.size,)))
    with runner.running() as inference, inference.checkpoints.excursion():
        checkpoints = inference.checkpoints
        inference.input.write(inference.tracee.memory, noise(view.buffer.size, 0))
        checkpoints.mark()
        with checkpoints.excursion():
            steps = survey(inference, walk(inference, inference.route), [inference.input])
        restarts = 0 if view.shape is None else MAX_RESTARTS
        while isinstance(result, Layout):
            attempt = _Pass(program, inference, steps, result)
            with checkpoints.excursion():
                result, restarts = attempt.run(final=restarts == MAX_RESTARTS), restarts + 1
        runner.watches = [
            (step.end, [(held.source.buffer, held.words) for held in attempt.produced if held.step is step])
            for step in steps
        ]
    return Raised(result, tuple(attempt.kernels))
