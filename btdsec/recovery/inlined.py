"""Raises a network that is one function, a stage at a time."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Tensor, reshape
from btdsec.raising.audit import Audit, Effort
from btdsec.raising.layouts import candidates
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed, sources_of
from btdsec.raising.result import Kernel, Raised, refusal_of
from btdsec.raising.sampling.sampled_tensor import Mismatch
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search import shapes
from btdsec.raising.search.explanation import Explanation
from btdsec.recovery import caveats
from btdsec.tracer import stored
from btdsec.tracer.errors import LimitError, SpecialCaseError, StateError, UnsupportedError
from btdsec.tracer.program import Buffer, Call, Program
from btdsec.tracer.summary import summarise
from btdsec.tracer.summary.accesses.stages import Stage
from btdsec.tracer.summary.formulas.dag import ALIASES

MAX_RESTARTS = 3


def _spans(call: Call) -> list[range]:
    """Of its input, and then of its outputs."""
    pairs = zip(call.frame.addresses, (*call.inputs, *call.outputs), strict=True)
    return [range(at, at + view.buffer.size * view.buffer.dtype.itemsize) for at, view in pairs]


def check_call(program: Program) -> None:
    """Refuse a function that reads an argument or memory that nobody gave it, since its runs would mean nothing."""
    if program.inlined and program.calls[0].frame.unspecified is not None:
        source, *outputs = _spans(program.calls[0])
        with suppress(UnsupportedError, LimitError):
            summarise(program.image, program.calls[0].frame, (source,)).account_for(outputs)


class _Function:
    def __init__(self, program: Program, effort: Effort) -> None:
        (self.call,), self.program, self._effort = program.calls, program, effort
        self.input, *self.outputs = _spans(self.call)
        try:
            self.summary = summarise(program.image, self.call.frame, (self.input,))
            self.stages = self.summary.stages(self.input, self.outputs)
            self.summary.account_for(self.outputs)
        except (UnsupportedError, LimitError) as error:
            if refusal_of(error):
                raise
            where = self.call.frame.entry - program.image.base
            raise type(error)(f"The function at {where:#x} cannot be recovered: {error}. Check target.entry.") from None

    def raised(self, layout: Layout, *, final: bool) -> Raised | Layout:
        """Or a better layout for the input, as soon as a layer shows one. The first layers may fit several."""
        buffer = self.call.inputs[0].buffer
        source = Tensor("Input", (), (1, *layout.digits), {}, buffer.dtype)
        regions = [Region(self.input.start, Placed(buffer, layout.loaded(source), layout))]
        aliases = np.zeros(len(self.summary.writers.stores), np.int64)
        outputs = {
            stage: view for stage, view in zip(self.stages[-len(self.call.outputs) :], self.call.outputs, strict=True)
        }
        kernels, audits = [], []
        for number, stage in enumerate(self.stages, 1):
            own = outputs[stage].buffer if stage in outputs else Buffer(len(stage.addresses), FLOAT)
            audit = Audit(
                self.summary,
                stage.addresses,
                [*regions],
                self.summary.memory,
                until=stage.time,
                aliases=aliases.copy(),
                effort=self._effort,
            )
            kernel, reread = self._kernel(stage, own, regions, audit)
            if not final and (better := candidates.for_network_input(regions[0].placed, reread)):
                return better
            kernels.append(kernel)
            audits += [] if kernel.failure else [audit]
            aliases[stage.stores] = number * ALIASES
            addresses = number * ALIASES + stage.addresses
            regions.append(Region(int(addresses[0]), kernel.outputs[0], addresses))
        results = []
        for view, kernel in zip(outputs.values(), kernels[-len(outputs) :], strict=True):
            placed = kernel.outputs[0]
            shape = placed.layout.digits if view.shape is None else candidates.without_batch(view.shape)
            results.append(reshape(placed.layout.stored(placed.tensor), (1, *shape)))
        notes = caveats.of_nan_tests(self.summary.nan_tests()) + caveats.of_transcriptions(kernels)
        if self.call.frame.unspecified is not None:
            notes += caveats.of_returned(self.program.image, self.call.frame, self.summary)
        return Raised(
            Graph((source,), tuple(results)),
            tuple(kernels),
            tuple(notes),
            frozenset(number for audit in audits for number in audit.compared),
            tuple(stored.at_addresses(self.program, self.summary.constants_read(self.outputs))),
        )

    def _kernel(
        self, stage: Stage, buffer: Buffer, regions: list[Region], audit: Audit
    ) -> tuple[Kernel, list[tuple[Placed, Layout]]]:
        refusal = None
        try:
            found, failure = audit.explain(partial(shapes.hypotheses, regions, buffer.size)), None
        except (Mismatch, UnsupportedError, LimitError) as error:
            unknown = Tensor("Unknown", (regions[-1].placed.tensor,), (1, buffer.size))
            found, failure = Explanation(unknown, Layout.plain((buffer.size,)), tuple(regions)), str(error)
            refusal = refusal_of(error)
        placed = Placed(buffer, found.tensor, found.layout)
        pairs = zip(regions, found.regions, strict=True)
        reread = [(old.placed, new.placed.layout) for old, new in pairs if old.placed.layout != new.placed.layout]
        inputs = sources_of(placed.tensor, {region.placed.tensor: region.placed for region in regions})
        address = int(self.summary.where(stage.address or self.call.frame.entry), 16)
        method = "transcription" if audit.is_transcribed else "summary"
        return Kernel(address, inputs, (placed,), method, failure, refusal, tuple(audit.recovered)), reread


def _refused(program: Program, refusal: SpecialCaseError | StateError) -> Raised:
    """The whole function as one kernel that was not recovered, so that the report can say why."""
    source = Tensor("Input", (), (1, program.inputs[0].buffer.size), {}, program.inputs[0].buffer.dtype)
    outputs = tuple(Tensor("Unknown", (source,), (1, view.buffer.size)) for view in program.outputs)
    address = program.calls[0].frame.entry - program.image.base
    return Raised(Graph((source,), outputs), (Kernel(address, (), (), failure=str(refusal), refusal=refusal),))


def raise_inlined(program: Program, *, exhaustive: bool = False) -> Raised:
    view = program.inputs[0]
    try:
        function = _Function(program, Effort.EXHAUSTIVE if exhaustive else Effort.MENDING)
    except (SpecialCaseError, StateError) as refusal:
        return _refused(program, refusal)
    shape = (view.buffer.size,) if view.shape is None else candidates.without_batch(view.shape)
    result: Raised | Layout = Layout.plain(shape)
    restarts = 0 if view.shape is None else MAX_RESTARTS
    while isinstance(result, Layout):
        result, restarts = function.raised(result, final=restarts == MAX_RESTARTS), restarts + 1
    return result
