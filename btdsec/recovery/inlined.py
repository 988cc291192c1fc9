"""Kernels that are the stages of one function, as in generated C.

A stage is never probed. It cannot be run by itself, and this is where vendors put their own code, whose special cases
probing would pass over.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from btdsec.graph.ir import Graph, Tensor, reshape
from btdsec.raising.audit import Audit, Effort
from btdsec.raising.layouts import candidates
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed, as_float, as_type, sources_of
from btdsec.raising.result import Kernel, Raised, refusal_of
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search import shapes
from btdsec.recovery import caveats, vocabulary
from btdsec.recovery.collector import lasting
from btdsec.recovery.element_types import typed
from btdsec.recovery.sites import Code, Identified, KernelSite, Recogniser, buffers_of
from btdsec.tracer import stored
from btdsec.tracer.errors import BtdsecError, LimitError, UnsupportedError
from btdsec.tracer.program import Buffer, Call, Program, View
from btdsec.tracer.summary import summarise
from btdsec.tracer.summary.accesses.stages import Stage
from btdsec.tracer.summary.formulas.dag import ALIASES

SUMS = np.dtype(np.int32)
SUM_BOUNDS = (-1 << 30, 1 << 30)  # 33,000 products of bytes stay within them, and adding a bias does not wrap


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
        aliases = np.zeros(len(self._summary.writers.stores), np.int64)
        ports = [*[None] * (len(self._stages) - len(self._outputs)), *self._call.outputs]
        kernels, compared = [], set[float]()
        for number, (stage, port) in enumerate(zip(self._stages, ports, strict=True), 1):
            reread: list[tuple[Placed, Layout]] = []
            stated = port.buffer.dtype if port else SUMS if stage.holds_sums else None
            audit = typed(partial(self._audit, stage, regions, aliases), stage.size, stated)
            if port is None and audit.is_constant:  # weights that are packed as it runs; their readers look through
                continue
            view = port or View(Buffer(len(stage.addresses), audit.dtype))
            kernels.append(identify(self._site(stage, view, [*regions], audit, reread)))
            if not final and (better := candidates.for_network_input(regions[0].placed, reread)):
                return better
            compared |= set() if kernels[-1].failure else audit.compared
            aliases[stage.stores] = number * ALIASES
            addresses = number * ALIASES + stage.addresses
            regions.append(Region(int(addresses[0]), kernels[-1].outputs[0], addresses))
        return self._raised(tuple(sources), kernels, compared)

    def _audit(self, stage: Stage, regions: list[Region], aliases: np.ndarray, dtype: np.dtype) -> Audit:
        window = {"dtype": dtype, "until": stage.time, "aliases": aliases.copy(), "effort": self._effort}
        return Audit(self._summary, stage.addresses, [*regions], self._summary.memory, **window)  # type: ignore[arg-type]

    def _site(self, stage: Stage, view: View, regions: list[Region], audit: Audit, reread: list) -> KernelSite:
        """`reread` gets the inputs that the stage takes in another layout than they had."""

        def summarised() -> Identified:
            found = audit.explain(partial(shapes.hypotheses, regions, view.buffer.size))
            pairs = ((old.placed, new.placed.layout) for old, new in zip(regions, found.regions, strict=True))
            reread.extend((placed, layout) for placed, layout in pairs if placed.layout != layout)
            inputs = sources_of(found.tensor, {region.placed.tensor: region.placed for region in regions})
            method = "transcription" if audit.is_transcribed else "summary"
            result = Placed(view.buffer, found.tensor, found.layout, SUM_BOUNDS if stage.holds_sums else None)
            return Identified(method, inputs, (result,), (*audit.recovered,))

        return KernelSite(
            int(self._summary.where(stage.address or self._call.frame.entry), 16),
            (regions[-1].placed,),
            (View(view.buffer),),
            [Recogniser("summary", summarised)],
            lambda: Code(self._summary, regions, self._buffers, audit),
            lambda: stored.at_addresses(self._program, audit.constants_read),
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
