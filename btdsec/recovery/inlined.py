"""Kernels that are the stages of one function, as in generated C.

A stage is never probed. It cannot be run by itself, and this is where vendors put their own code, whose special cases
probing would pass over.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress

import numpy as np

from btdsec.graph.ir import Graph, Tensor, reshape
from btdsec.raising.audit import Audit, Effort
from btdsec.raising.layouts import candidates
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed, as_float, as_type, sources_of
from btdsec.raising.result import Kernel, Raised, refusal_of
from btdsec.raising.sampling.scope import Region
from btdsec.recovery import caveats, vocabulary
from btdsec.recovery.collector import lasting
from btdsec.recovery.sites import Code, Identified, KernelSite, Recogniser, buffers_of
from btdsec.recovery.stage_tensors import RaisedStage, StageTensors, placed_stage, raised_stage
from btdsec.recovery.stages_ahead import StagesAhead
from btdsec.recovery.workers import Workers
from btdsec.tracer import stored
from btdsec.tracer.errors import BtdsecError, LimitError, UnsupportedError
from btdsec.tracer.program import Buffer, Call, Program, View
from btdsec.tracer.summary import summarise
from btdsec.tracer.summary.accesses.stages import Stage


def _spans(call: Call) -> tuple[tuple[range, ...], list[range]]:
    """The addresses of a call's inputs, and of its outputs."""
    spans = list(buffers_of(call, lambda _: False).values())
    return tuple(spans[: len(call.inputs)]), spans[len(call.inputs) :]


def check_call(program: Program) -> None:
    """Refuse a function that reads an argument or memory that nobody gave it, since its runs would mean nothing."""
    if program.calls[0].frame.unspecified is not None:
        inputs, outputs = _spans(program.calls[0])
        with suppress(UnsupportedError, LimitError):
            summarise(program.image, program.calls[0].frame, inputs).account_for(outputs)


class Stages:
    def __init__(self, program: Program, exhaustive: bool) -> None:
        (self._call,), self._program = program.calls, program
        self._effort = Effort.EXHAUSTIVE if exhaustive else Effort.MENDING
        self._inputs, self._outputs = _spans(self._call)
        self._buffers = buffers_of(self._call, lambda _: False)
        self._failure: BtdsecError | None = None
        try:
            with lasting():
                self._summary = summarise(program.image, self._call.frame, self._inputs)
                self._stages = self._summary.stages(self._inputs, self._outputs)
                self._summary.account_for(self._outputs)
            self._ports = [*[None] * (len(self._stages) - len(self._outputs)), *self._call.outputs]
        except (UnsupportedError, LimitError) as error:
            self._failure = error

    def attempt(self, identify: Callable[[KernelSite], Kernel], layout: Layout, *, final: bool) -> Raised | Layout:
        layouts = [layout, *[Layout.plain(candidates.shape_of(view)) for view in self._call.inputs[1:]]]
        sources, regions = [], []
        for view, span, own in zip(self._call.inputs, self._inputs, layouts, strict=True):
            sources.append(Tensor("Input", (), (1, *own.digits), {}, view.buffer.dtype))
            regions.append(Region(span.start, Placed(view.buffer, own.loaded(as_float(sources[-1])), own)))
        if self._failure is not None:
            kernel = identify(self._whole(self._failure, regions))
            return Raised(Graph(tuple(sources), tuple(placed.tensor for placed in kernel.outputs)), (kernel,))
        tensors, kernels, compared = StageTensors(self._summary, regions, self._effort), [], set[float]()
        guessed = StageTensors(self._summary, regions, self._effort)
        ahead = StagesAhead(guessed, self._stages, self._ports, self._program.image)
        with closing(Workers([[number] for number in range(len(self._stages))], ahead.answer)) as workers:
            for number, (stage, port) in enumerate(zip(self._stages, self._ports, strict=True)):
                known = ahead.adopted(workers.take(number), tensors)
                audit = tensors.audit(stage, known.dtype) if known else tensors.typed_audit(stage, port)
                if audit is None:
                    continue
                view, found = port or View(Buffer(len(stage.addresses), audit.dtype)), [known] if known else []
                kernels.append(identify(self._site(stage, view, [*tensors.regions], audit, found)))
                reread = [(tensors.regions[n].placed, own) for each in found for n, own in each.reread.items()]
                if not final and (better := candidates.for_network_input(regions[0].placed, reread)):
                    return better
                compared.update(*[each.compared for each in found])
                tensors.add(number, stage, kernels[-1].outputs[0])
        return self._raised(tuple(sources), kernels, compared)

    def _site(
        self, stage: Stage, view: View, regions: list[Region], audit: Audit, found: list[RaisedStage]
    ) -> KernelSite:
        """`found` gets the stage once it is raised, unless it holds a worker's already."""

        def summarised() -> Identified:
            if not found:
                found.append(raised_stage(audit, regions, view.buffer.size))
            (own,), earlier = found, {region.placed.tensor: region.placed for region in regions}
            result = placed_stage(stage, view.buffer, own.tensor, own.layout)
            return Identified(own.method, sources_of(own.tensor, earlier), (result,), own.special_cases)

        return KernelSite(
            int(self._summary.where(stage.address or self._call.frame.entry), 16),
            (regions[-1].placed,),
            (View(view.buffer),),
            [Recogniser("summary", summarised)],
            lambda: Code(self._summary, regions, self._buffers, audit),
            lambda: stored.at_addresses(self._program, found[0].constants_read),
        )

    def _whole(self, failure: BtdsecError, regions: list[Region]) -> KernelSite:
        """The function as one kernel that fails, so that the report and `explain` can say why."""

        def fail() -> Identified:
            raise failure if refusal_of(failure) else type(failure)(f"{failure}. Check target.entry")

        def code() -> Code:
            summary = summarise(self._program.image, self._call.frame, self._inputs)
            addresses, dtype = np.array(self._outputs[0]), self._call.outputs[0].buffer.dtype
            return Code(
                summary, regions, self._buffers, Audit(summary, addresses, regions, summary.memory, dtype=dtype)
            )

        address, inputs = self._call.frame.entry - self._program.image.base, tuple(r.placed for r in regions)
        return KernelSite(address, inputs, self._call.outputs, [Recogniser("summary", fail)], code, tuple)

    def _raised(self, sources: tuple[Tensor, ...], kernels: list[Kernel], compared: set[float]) -> Raised:
        results = []
        for view, kernel in zip(self._call.outputs, kernels[-len(self._outputs) :], strict=True):
            placed = kernel.outputs[0]
            shape = placed.layout.digits if view.shape is None else candidates.shape_of(view)
            results.append(as_type(reshape(placed.layout.stored(placed.tensor), (1, *shape)), view.buffer.dtype))
        notes = caveats.of_nan_tests(self._summary.nan_tests()) + caveats.of_transcriptions(kernels)
        if self._call.frame.unspecified is not None:
            notes += caveats.of_returned(self._program.image, self._call.frame, self._summary)
        extents = stored.merged(extent for kernel in kernels for extent in kernel.stored)
        graph = vocabulary.bounded(Graph(sources, tuple(results)))
        return Raised(graph, tuple(kernels), tuple(notes), frozenset(compared), (*extents,))
