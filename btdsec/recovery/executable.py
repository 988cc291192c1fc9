"""Kernels that are the steps of a running executable. They offer no formulas, and are found by probing them.

A call is first taken for one kernel. If it is none, it is opened, and the steps inside take its place.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.raising.layouts import candidates
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.probing import live_tensors, spans
from btdsec.raising.probing.kernels import SPILL, Kernels, Results
from btdsec.raising.probing.probe import Identity
from btdsec.raising.result import Kernel, Raised
from btdsec.raising.sampling.sampled_tensor import Mismatch
from btdsec.recovery.sites import KernelSite
from btdsec.tracer.noise import noise
from btdsec.tracer.process.effects import Step
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.survey import survey, walk
from btdsec.tracer.process.tracee import StrayedError
from btdsec.tracer.program import Program
from btdsec.tracer.runners import Runner
from btdsec.tracer.runners.replay import Replay

log = logging.getLogger(__name__)
MAX_DEPTH = 8  # calls and loops around a kernel
MAX_OPENED = 4000  # steps in one call or loop; a loop over layers has fewer, and one over elements more


class _Pass:
    """One attempt at the whole network, under one layout for its input. It refines `steps` in place."""

    def __init__(self, program: Program, inference: Inference, steps: list[Step], layout: Layout) -> None:
        self._program, self._inference, self._steps = program, inference, steps
        self.source = Tensor("Input", (), (1, *layout.digits))
        self._input = Placed(program.inputs[0].buffer, layout.loaded(self.source), layout)
        self.kernels = Kernels(inference, self._input)

    def run(self, *, final: bool) -> tuple[Tensor, ...] | Layout:
        """The outputs; or a better layout for the input, as soon as a layer shows one."""
        steps, start, blamed = self._steps, 0, None
        buffers = [view.buffer for view in self._program.outputs]
        while (first := self._next_needed(start)) is not None:
            try:
                span, results = self._explain(start, first)
            except Mismatch as mismatch:
                blamed = blamed or (steps[first], str(mismatch))  # the outermost call in which nothing was found
                if not self._open(start, first):
                    return self.kernels.failed(*blamed, buffers)
                continue
            layers = [found for _, found in results if isinstance(found, Identity)]
            log.debug("steps %s are %s", span, [in_order([found.tensor])[-3:] for found in layers] or "a copy")
            if not final and (better := self._better_input([pair for found in layers for pair in found.reread])):
                return better
            self._advance(start, span.stop)
            self.kernels.record(steps[start : span.stop], steps[first], results, steps[span.stop :])
            start, blamed = span.stop, None if layers else blamed
        self._advance(start, len(steps))
        self.kernels.record(steps[start:], steps[-1], [], [])
        inferred = bool(self._program.launch and self._program.launch.ports)  # and so perhaps too short
        try:
            return tuple(self.kernels.output(words, whole=inferred) for words in self._inference.outputs)
        except Mismatch as mismatch:
            return self.kernels.failed(steps[-1], str(mismatch), buffers)

    def _next_needed(self, start: int) -> int | None:
        for k, step in enumerate(self._steps[start:], start):
            if any(
                live_tensors.is_needed(words, self._steps[k + 1 :], self._inference.outputs) for words in step.writes
            ):
                return k
        return None

    def _advance(self, start: int, stop: int) -> None:
        self._inference.replay([], [step.end for step in self._steps[start:stop]])
        self._inference.checkpoints.mark()

    def _explain(self, start: int, first: int) -> tuple[range, Results]:
        failure = None
        for span in spans.candidates(self._steps, start, first, self._inference.outputs):
            skipped, steps = self._steps[start : span.start], self._steps[span.start : span.stop]
            results = live_tensors.results_of(steps, self._steps[span.stop :], self._inference.outputs)
            if sum(len(words) >= SPILL for words in results) > 1 and sum(bool(step.writes) for step in steps) > 1:
                continue
            with self._inference.checkpoints.excursion():
                self._advance(start, span.start)
                try:
                    return span, self.kernels.identify(skipped, steps, results)
                except (Mismatch, StrayedError) as cause:
                    log.debug("steps %s are no kernel: %s", span, cause)
                    failure = failure or cause
        raise Mismatch(str(failure))

    def _better_input(self, reread: list[tuple[Placed, Layout]]) -> Layout | None:
        current = self._input.layout
        alike = (layout for placed, layout in reread if placed.layout == current and len(current.shape) == 1)
        return next(alike, None) or candidates.for_network_input(self._input, reread)

    def _open(self, start: int, position: int) -> bool:
        """The steps up to the one that reads its results are surveyed again, as those may be several tensors."""
        steps, step = self._steps, self._steps[position]
        if step.depth >= MAX_DEPTH or not (step.piece.kind == "call" or step.piece.has_calls):
            return False
        readers = (k for k in range(position + 1, len(steps)) if any(w.overlaps(steps[k].reads) for w in step.writes))
        stop, current = next(readers, position) + 1, live_tensors.remaining([self._inference.input], steps[:position])
        with self._inference.checkpoints.excursion():
            self._advance(start, position)
            try:
                if inner := walk(self._inference, [step.end], step, MAX_OPENED):
                    steps[position:stop] = survey(self._inference, [*inner, *steps[position + 1 : stop]], current)
            except StrayedError:
                return False
        return bool(inner)


class Steps:
    """Where a kernel ends shows only in whether it can be identified, so these do their own identifying."""

    def __init__(self, program: Program, runner: Replay, inference: Inference) -> None:
        self._program, self._runner, self._inference = program, runner, inference
        inference.input.write(inference.tracee.memory, noise(program.inputs[0].buffer.size))
        inference.checkpoints.mark()
        with inference.checkpoints.excursion():
            self._steps = survey(inference, walk(inference, inference.route), [inference.input])

    def attempt(self, identify: Callable[[KernelSite], Kernel], layout: Layout, *, final: bool) -> Raised | Layout:
        attempt = _Pass(self._program, self._inference, self._steps, layout)
        with self._inference.checkpoints.excursion():
            result = attempt.run(final=final)
        if isinstance(result, Layout):
            return result
        found = attempt.kernels.behind(result)
        held = [held for _, held in found if held is not None]
        self._runner.watches = [
            (step.end, [(each.source.buffer, each.words) for each in held if each.step is step]) for step in self._steps
        ]
        return Raised(Graph((attempt.source,), result), tuple(kernel for kernel, _ in found))


@contextmanager
def steps_of(program: Program, runner: Runner) -> Iterator[Steps]:
    assert isinstance(runner, Replay)
    with runner.running() as inference, inference.checkpoints.excursion():
        yield Steps(program, runner, inference)
