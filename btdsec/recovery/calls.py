"""Raises each kernel call in order, and joins the results into one graph."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, cast

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Shape, Tensor, reshape
from btdsec.raising.audit import Audit
from btdsec.raising.layouts import candidates
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.operators.indices import on_integers
from btdsec.raising.probing.copies import Copy
from btdsec.raising.probing.identify import identify
from btdsec.raising.probing.probe import Probe
from btdsec.raising.result import Kernel, Raised, refusal_of
from btdsec.raising.sampling.elements import Elements
from btdsec.raising.sampling.sampled_tensor import Mismatch
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search.explanation import Hypothesis
from btdsec.raising.search.precedents import KernelArguments, Precedents
from btdsec.recovery import caveats
from btdsec.recovery.inlined import raise_inlined
from btdsec.tracer import stored
from btdsec.tracer.errors import LimitError, RunError, UnsupportedError
from btdsec.tracer.program import Buffer, Call, Program, Segment, View
from btdsec.tracer.runners import Runner
from btdsec.tracer.summary import summarise
from btdsec.tracer.summary.audit.accounting import ZeroSkipError
from btdsec.tracer.symbolic.memory import Memory

if TYPE_CHECKING:
    from btdsec.tracer.runners.replay import Replay

log = logging.getLogger(__name__)
SUMMARIES_KEPT = 24  # a network repeats a kernel within a few blocks


def _shape(view: View) -> Shape:
    return (view.buffer.size,) if view.shape is None else candidates.without_batch(view.shape)


def _source(op: str, view: View, inputs: tuple[Tensor, ...] = ()) -> Placed:
    return Placed(
        view.buffer, Tensor(op, inputs, (1, *_shape(view)), {}, view.buffer.dtype), Layout.plain(_shape(view))
    )


class _Network:
    def __init__(self, program: Program, runner: Runner) -> None:
        self.program, self.runner = program, runner
        self.placed: dict[Buffer, Placed] = {view.buffer: _source("Input", view) for view in program.inputs}
        self._summary = lru_cache(SUMMARIES_KEPT)(partial(summarise, program.image))
        self.compared: set[float] = set()
        self.nan_tests: dict[str, None] = {}
        self._special_cases: list[dict[str, str]] = []  # of the current kernel
        self._precedents = Precedents()

    def _contents(self, buffer: Buffer) -> np.ndarray:
        return self.runner.constants()[buffer] if buffer.data is None else buffer.data

    def kernel(self, call: Call) -> Kernel | None:
        inputs = tuple(self.placed[view.buffer] for view in call.inputs if view.buffer in self.placed)
        if not inputs:
            return None
        integers = all(view.buffer.dtype.kind != "f" for view in (*call.inputs, *call.outputs))
        floats = all(
            v.buffer.dtype == FLOAT for v in (*call.outputs, *(v for v in call.inputs if v.buffer in self.placed))
        )
        ways = (
            [("probes", self._on_indices)]
            if integers
            else [("summary", self._summarised), *[("probes", self._probed)] * floats]
        )
        if not integers and all(placed.buffer.dtype.kind != "f" for placed in inputs):
            ways.append(("probes", self._on_indices))  # an attention mask
        reasons, address, refusal = [], call.frame.entry - self.program.image.base, None
        for method, way in ways:
            self._special_cases = []
            try:
                outputs = tuple(way(call, position) for position in range(len(call.outputs)))
            except (Mismatch, UnsupportedError, LimitError, RunError) as error:
                reasons.append(str(error).rstrip("."))
                refusal = refusal or refusal_of(error)
                if refusal and not isinstance(refusal, ZeroSkipError):  # probing would pass over it
                    break
            else:
                return Kernel(address, inputs, outputs, method, special_cases=tuple(self._special_cases))
        outputs = tuple(_source("Unknown", view, tuple(x.tensor for x in inputs)) for view in call.outputs)
        return Kernel(address, inputs, outputs, ways[0][0], ". Running it did not help: ".join(reasons), refusal)

    def _run(self, call: Call, position: int, varying: Sequence[View], contents: Sequence[np.ndarray]) -> np.ndarray:
        given = {view.buffer: array for view, array in zip(varying, contents, strict=True)}
        inputs = [given[view.buffer] if view.buffer in given else self._contents(view.buffer) for view in call.inputs]
        return self.runner.call(call, inputs)[position]

    def _varying(self, call: Call) -> list[View]:
        return list({view.buffer: view for view in call.inputs if view.buffer in self.placed}.values())

    def _on_indices(self, call: Call, position: int) -> Placed:
        varying, output = self._varying(call), call.outputs[position]
        run = partial(self._run, call, position, varying)
        tensor = on_integers([self.stored(view) for view in varying], _shape(output), output.buffer.dtype, run)
        return Placed(output.buffer, reshape(tensor, (1, *_shape(output))), Layout.plain(_shape(output)))

    def _probed(self, call: Call, position: int) -> Placed:
        varying, output = self._varying(call), call.outputs[position]
        sources = [candidates.for_input(self.placed[view.buffer], view.shape and _shape(view))[0] for view in varying]
        fixed = [
            self._contents(v.buffer) for v in call.inputs if v.buffer not in self.placed and v.buffer.dtype == FLOAT
        ]
        layouts = tuple(candidates.for_output(_shape(output), sources))
        run = partial(self._run, call, position, varying)
        found = identify(Probe(tuple(sources), output.buffer.size, run, lambda _: fixed, layouts))
        found = found.raised(layouts) if isinstance(found, Copy) else found
        return Placed(output.buffer, found.tensor, found.layout)

    def _summarised(self, call: Call, position: int) -> Placed:
        output, summary = call.outputs[position], self._summary(call.frame)
        if output.buffer.dtype != np.float32:
            raise Mismatch(f"it writes {output.buffer.dtype}, and only float32 results are recovered")
        arguments = list(zip(call.frame.addresses, call.inputs, strict=False))
        fixed = [
            Segment(at, self._contents(v.buffer).view(np.uint8)) for at, v in arguments if v.buffer not in self.placed
        ]
        constants = Memory([*fixed, *self.program.image.segments], summary.memory.address_bits)
        readings = [
            [
                Region(at, placed)
                for placed in candidates.for_input(self.placed[view.buffer], view.shape and _shape(view))
            ]
            for at, view in arguments
            if view.buffer in self.placed
        ]

        def rounds(elements: Elements) -> Iterator[list[Hypothesis]]:
            for choice in range(max(map(len, readings))):
                regions = tuple(options[min(choice, len(options) - 1)] for options in readings)
                layouts = candidates.for_output(_shape(output), [region.placed for region in regions])
                yield [(regions, layout) for layout in layouts]

        address = call.frame.addresses[len(call.inputs) + position]
        given = [self._contents(v.buffer).reshape(v.shape or -1) for v in call.inputs if v.buffer not in self.placed]
        kernel, passed = (call.frame, position), KernelArguments(readings, given)
        known = self._precedents.explain(kernel, passed)
        addresses = address + 4 * np.arange(output.buffer.size)
        audit = Audit(summary, addresses, [options[0] for options in readings], constants)
        found = audit.explain(rounds, known)
        if known is None and not audit.has_silent_tests:
            self._precedents.add(kernel, passed, found)
        self.compared |= audit.compared
        self.nan_tests |= dict.fromkeys(summary.nan_tests())
        self._special_cases += audit.recovered
        return Placed(output.buffer, found.tensor, found.layout)

    def stored(self, view: View) -> Tensor:
        if view.buffer not in self.placed:
            raise UnsupportedError("The binary holds no neural network: an output does not depend on its input.")
        placed = self.placed[view.buffer]
        return reshape(placed.layout.stored(placed.tensor), (1, *_shape(view)))


def raise_network(program: Program, runner: Runner) -> Raised:
    if program.launch is not None:
        from btdsec.recovery.executable import raise_executable  # it needs Linux

        return raise_executable(program, cast("Replay", runner))
    if program.inlined:
        return raise_inlined(program)
    network = _Network(program, runner)
    inputs = tuple(placed.tensor for placed in network.placed.values())
    kernels = []
    for number, call in enumerate(program.calls, 1):
        log.debug("kernel %d of %d", number, len(program.calls))
        if kernel := network.kernel(call):
            kernels.append(kernel)
            network.placed |= {placed.buffer: placed for placed in kernel.outputs}
    graph = Graph(inputs, tuple(network.stored(view) for view in program.outputs))
    notes, extents = caveats.of_nan_tests(list(network.nan_tests)), stored.of_tensors(program)
    return Raised(graph, tuple(kernels), tuple(notes), frozenset(network.compared), tuple(extents))
