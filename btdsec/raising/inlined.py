"""Raises a network that is one function, a stage at a time."""

from __future__ import annotations

from functools import partial

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Tensor, reshape
from btdsec.raising import arrangements, shapes
from btdsec.raising.field import Mismatch
from btdsec.raising.kernel import Explanation, Output
from btdsec.raising.layout import Layout
from btdsec.raising.result import Kernel, Placed, Raised, sources_of
from btdsec.raising.scope import Region
from btdsec.tracer.errors import LimitError, UnsupportedError
from btdsec.tracer.program import Buffer, Program
from btdsec.tracer.summary import summarise
from btdsec.tracer.summary.dag import ALIASES
from btdsec.tracer.summary.stages import Stage

MAX_RESTARTS = 3


class _Function:
    def __init__(self, program: Program) -> None:
        (self.call,), self.program = program.calls, program
        views = (*self.call.inputs, *self.call.outputs)
        spans = [
            range(at, at + v.buffer.size * v.buffer.dtype.itemsize)
            for at, v in zip(self.call.frame.addresses, views, strict=True)
        ]
        self.input = spans[0]
        try:
            self.summary = summarise(program.image, self.call.frame, (self.input,))
            self.stages = self.summary.stages(self.input, spans[1:])
        except (UnsupportedError, LimitError) as error:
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
        kernels = []
        for number, stage in enumerate(self.stages, 1):
            own = outputs[stage].buffer if stage in outputs else Buffer(len(stage.addresses), FLOAT)
            kernel, reread = self._kernel(stage, own, regions, aliases)
            if not final and (better := arrangements.for_network_input(regions[0].placed, reread)):
                return better
            kernels.append(kernel)
            aliases[stage.stores] = number * ALIASES
            addresses = number * ALIASES + stage.addresses
            regions.append(Region(int(addresses[0]), kernel.outputs[0], addresses))
        results = []
        for view, kernel in zip(outputs.values(), kernels[-len(outputs) :], strict=True):
            placed = kernel.outputs[0]
            shape = placed.layout.digits if view.shape is None else arrangements.without_batch(view.shape)
            results.append(reshape(placed.layout.stored(placed.tensor), (1, *shape)))
        return Raised(Graph((source,), tuple(results)), tuple(kernels))

    def _kernel(
        self, stage: Stage, buffer: Buffer, regions: list[Region], aliases: np.ndarray
    ) -> tuple[Kernel, list[tuple[Placed, Layout]]]:
        output = Output(
            self.summary, stage.addresses.take, regions, self.summary.memory, until=stage.time, aliases=aliases
        )
        try:
            found, failure = output.explain(partial(shapes.hypotheses, regions, buffer.size)), None
        except (Mismatch, UnsupportedError, LimitError) as error:
            unknown = Tensor("Unknown", (regions[-1].placed.tensor,), (1, buffer.size))
            found, failure = Explanation(unknown, Layout.plain((buffer.size,)), tuple(regions)), str(error)
        placed = Placed(buffer, found.tensor, found.layout)
        pairs = zip(regions, found.regions, strict=True)
        reread = [(old.placed, new.placed.layout) for old, new in pairs if old.placed.layout != new.placed.layout]
        inputs = sources_of(placed.tensor, {region.placed.tensor: region.placed for region in regions})
        address = int(self.summary.where(stage.address or self.call.frame.entry), 16)
        return Kernel(address, inputs, (placed,), failure=failure), reread


def raise_inlined(program: Program) -> Raised:
    function, view = _Function(program), program.inputs[0]
    shape = (view.buffer.size,) if view.shape is None else arrangements.without_batch(view.shape)
    result: Raised | Layout = Layout.plain(shape)
    restarts = 0 if view.shape is None else MAX_RESTARTS
    while isinstance(result, Layout):
        result, restarts = function.raised(result, final=restarts == MAX_RESTARTS), restarts + 1
    return result
