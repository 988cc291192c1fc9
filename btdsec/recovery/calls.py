"""Kernels that the container calls one by one, as TVM's are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import astuple
from functools import lru_cache, partial

import numpy as np

from btdsec.graph import wire
from btdsec.graph.ir import FLOAT, Graph, Shape, Tensor, reshape
from btdsec.raising.audit import Audit
from btdsec.raising.layouts import candidates
from btdsec.raising.layouts.candidates import shape_of
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import NARROW, Placed, as_float, as_type
from btdsec.raising.operators.indices import on_integers
from btdsec.raising.probing.copies import Copy
from btdsec.raising.probing.identify import identify
from btdsec.raising.probing.probe import Probe
from btdsec.raising.result import Kernel, Raised
from btdsec.raising.sampling.elements import Elements
from btdsec.raising.sampling.sampled_tensor import Mismatch, require
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search.explanation import Hypothesis
from btdsec.raising.search.precedents import KernelArguments, Precedents
from btdsec.recovery import caveats
from btdsec.recovery.sites import Code, Identified, KernelSite, Recogniser, buffers_of
from btdsec.recovery.workers import Answer, Workers
from btdsec.tracer import stored
from btdsec.tracer.errors import BtdsecError, UnsupportedError
from btdsec.tracer.program import Buffer, Call, Program, Segment, View
from btdsec.tracer.runners import Runner
from btdsec.tracer.summary import summarise
from btdsec.tracer.symbolic.memory import Memory

SUMMARIES_KEPT = 24  # a network repeats a kernel within a few blocks


def _input(view: View, shape: Shape) -> Tensor:
    return Tensor("Input", (), (1, *shape), {}, view.buffer.dtype)


class Calls:
    def __init__(self, program: Program, runner: Runner) -> None:
        self._program, self._runner = program, runner
        self._sources = {view.buffer: _input(view, shape_of(view)) for view in program.inputs}
        self._placed = {own: Placed(own, as_float(x), Layout.plain(x.shape[1:])) for own, x in self._sources.items()}
        self._summary = lru_cache(SUMMARIES_KEPT)(partial(summarise, program.image))
        self._compared: set[float] = set()
        self._nan_tests: dict[str, None] = {}
        self._precedents = Precedents()
        self._computed: dict[Buffer, np.ndarray] = {}

    def attempt(self, identify: Callable[[KernelSite], Kernel], layout: Layout, *, final: bool) -> Raised:
        """The network. The container states every shape, so no other layout is ever asked for."""
        inputs, kernels = tuple(self._sources.values()), []
        calls, groups = self._varying_calls(), defaultdict(list)
        for number, call in enumerate(calls):
            groups[call.frame].append(number)
        with closing(Workers([*groups.values()], lambda number: self._ahead(calls, number))) as workers:
            for number, call in enumerate(calls):
                kernels.append(identify(self._site(call, workers.take(number))))
                self._placed |= {placed.buffer: placed for placed in kernels[-1].outputs}
        graph = Graph(inputs, tuple(map(self._as_stored, self._program.outputs)))
        notes, extents = caveats.of_nan_tests(list(self._nan_tests)), stored.of_calls(self._program.calls)
        notes += caveats.of_batch(self._program.batch)
        return Raised(graph, tuple(kernels), tuple(notes), frozenset(self._compared), tuple(extents))

    def _varying_calls(self) -> list[Call]:
        """Those that depend on the input. The results of the others are fetched here, as a worker has no runner."""
        varying, calls = set(self._placed), []
        for call in self._program.calls:
            if any(view.buffer in varying for view in call.inputs):
                varying |= {view.buffer for view in call.outputs}
                calls.append(call)
        self._computed = self._runner.constants() if len(calls) < len(self._program.calls) else {}
        return calls

    def _ahead(self, calls: list[Call], number: int) -> Answer | None:
        """In a worker: a kernel's operators, on a guess of the layouts in which its inputs will have been left."""
        source, call = shape_of(self._program.inputs[0]), calls[number]
        for view in (view for earlier in calls[:number] for view in earlier.outputs if view.buffer not in self._placed):
            layout = candidates.likeliest(shape_of(view), source)
            self._placed[view.buffer] = Placed(view.buffer, as_float(_input(view, layout.shape)), layout)
        try:
            found = self._summarised(call, self._inputs(call))
        except (Mismatch, BtdsecError):
            return None
        tensors = [[placed.tensor for placed in side] for side in (found.outputs, found.inputs)]
        rows, outputs, blobs = wire.encoded(tensors[0], tensors[1], self._arrays(call))
        facts = {"rows": rows, "outputs": outputs, "special_cases": found.special_cases}
        facts |= {"compared": [*self._compared], "nan_tests": self._summary(call.frame).nan_tests()}
        return facts | {"layouts": [astuple(placed.layout) for placed in (*found.inputs, *found.outputs)]}, blobs

    def _adopted(self, call: Call, answer: Answer | None) -> Identified:
        """A worker's kernel if its guess was right, and otherwise one that is raised here."""
        inputs = self._inputs(call)
        layouts = [*map(Layout.of, answer[0]["layouts"])] if answer else []
        if answer is None or layouts[: len(inputs)] != [placed.layout for placed in inputs]:
            return self._summarised(call, inputs)
        facts, blobs = answer
        tensors = wire.decoded(facts["rows"], [placed.tensor for placed in inputs], self._arrays(call), blobs)
        columns = zip(call.outputs, facts["outputs"], layouts[len(inputs) :], strict=True)
        outputs = tuple(Placed(view.buffer, tensors[number], layout) for view, number, layout in columns)
        self._compared.update(facts["compared"])
        self._nan_tests |= dict.fromkeys(facts["nan_tests"])
        return Identified("summary", inputs, outputs, tuple(facts["special_cases"]))

    def _inputs(self, call: Call) -> tuple[Placed, ...]:
        return tuple(self._placed[view.buffer] for view in call.inputs if view.buffer in self._placed)

    def _arrays(self, call: Call) -> list[np.ndarray]:
        return [self._contents(view.buffer) for view in self._fixed(call)]

    def _site(self, call: Call, answer: Answer | None) -> KernelSite:
        inputs = self._inputs(call)

        def by_running(way: Callable[[Call, int], Placed]) -> Recogniser:
            positions = range(len(call.outputs))
            return Recogniser("probes", lambda: Identified("probes", inputs, tuple(way(call, p) for p in positions)))

        recognisers = []
        if any(view.buffer.dtype in (FLOAT, *NARROW) for view in (*call.inputs, *call.outputs)):
            recognisers.append(Recogniser("summary", partial(self._adopted, call, answer)))
        if all(view.buffer.dtype == FLOAT for view in call.outputs) and all(p.buffer.dtype == FLOAT for p in inputs):
            recognisers.append(by_running(self._probed))
        if all(placed.buffer.dtype.kind != "f" for placed in inputs):  # an embedding's indices, or a mask
            recognisers.append(by_running(self._on_integers))
        address, extents = call.frame.entry - self._program.image.base, partial(self._extents, call)
        return KernelSite(address, inputs, call.outputs, recognisers, partial(self._code, call), extents)

    def _extents(self, call: Call) -> list[stored.Extent]:
        """The bytes of a call's constants, and of those that other calls computed them from."""
        needed, calls = {view.buffer for view in call.inputs if view.buffer not in self._placed}, [call]
        for other in reversed(self._program.calls) if any(buffer.data is None for buffer in needed) else ():
            if any(view.buffer in needed for view in other.outputs):
                calls.append(other)
                needed |= {view.buffer for view in other.inputs}
        return stored.of_calls(calls)

    def _contents(self, buffer: Buffer) -> np.ndarray:
        return self._computed[buffer] if buffer.data is None else buffer.data

    def _run(self, call: Call, position: int, varying: Sequence[View], contents: Sequence[np.ndarray]) -> np.ndarray:
        given = {view.buffer: array for view, array in zip(varying, contents, strict=True)}
        inputs = [given[view.buffer] if view.buffer in given else self._contents(view.buffer) for view in call.inputs]
        return self._runner.call(call, inputs)[position]

    def _varying(self, call: Call) -> list[View]:
        return list({view.buffer: view for view in call.inputs if view.buffer in self._placed}.values())

    def _fixed(self, call: Call) -> list[View]:
        return [view for view in call.inputs if view.buffer not in self._placed]

    def _readings(self, view: View) -> list[Placed]:
        return candidates.for_input(self._placed[view.buffer], view.shape and shape_of(view))

    def _on_integers(self, call: Call, position: int) -> Placed:
        varying, output = self._varying(call), call.outputs[position]
        run, shape = partial(self._run, call, position, varying), shape_of(output)
        tensor = on_integers(list(map(self._as_stored, varying)), shape, output.buffer.dtype, run)
        return Placed(output.buffer, as_float(reshape(tensor, (1, *shape))), Layout.plain(shape))

    def _probed(self, call: Call, position: int) -> Placed:
        varying, output = self._varying(call), call.outputs[position]
        sources = [self._readings(view)[0] for view in varying]
        fixed = [self._contents(view.buffer) for view in self._fixed(call) if view.buffer.dtype == FLOAT]
        layouts = tuple(candidates.for_output(shape_of(output), sources))
        run = partial(self._run, call, position, varying)
        found = identify(Probe(tuple(sources), output.buffer.size, run, lambda _: fixed, layouts))
        found = found.raised(layouts) if isinstance(found, Copy) else found
        return Placed(output.buffer, found.tensor, found.layout)

    def _regions(self, call: Call) -> list[list[Region]]:
        """For each input that is not constant, the ways in which the kernel may read it."""
        arguments = zip(call.frame.addresses, call.inputs, strict=False)
        varying = [(at, view) for at, view in arguments if view.buffer in self._placed]
        return [[Region(at, placed) for placed in self._readings(view)] for at, view in varying]

    def _audit(self, call: Call, position: int, regions: list[list[Region]]) -> Audit:
        summary, arguments = self._summary(call.frame), zip(call.frame.addresses, call.inputs, strict=False)
        fixed = [(at, view.buffer) for at, view in arguments if view.buffer not in self._placed]
        segments = [Segment(at, self._contents(buffer).view(np.uint8)) for at, buffer in fixed]
        constants = Memory([*segments, *self._program.image.segments], summary.memory.address_bits)
        output, address = call.outputs[position].buffer, call.frame.addresses[len(call.inputs) + position]
        require(output.dtype in (FLOAT, *NARROW), f"it writes {output.dtype}, which is no type of a layer's result")
        addresses = address + output.dtype.itemsize * np.arange(output.size)
        return Audit(summary, addresses, [options[0] for options in regions], constants, dtype=output.dtype)

    def _code(self, call: Call) -> Code:
        summary, regions = self._summary(call.frame), self._regions(call)
        first, buffers = [options[0] for options in regions], buffers_of(call, self._fixed(call).__contains__)
        return Code(summary, first, buffers, self._audit(call, 0, regions))

    def _summarised(self, call: Call, inputs: tuple[Placed, ...]) -> Identified:
        outputs, cases, regions = [], [], self._regions(call)
        passed = KernelArguments(regions, [self._contents(v.buffer).reshape(v.shape or -1) for v in self._fixed(call)])
        for position, output in enumerate(call.outputs):
            audit, known = (
                self._audit(call, position, regions),
                self._precedents.explain((call.frame, position), passed),
            )
            found = audit.explain(partial(_hypotheses, regions, output), known)
            if known is None and not audit.has_silent_tests:
                self._precedents.add((call.frame, position), passed, found)
            if self._program.batch > 1:
                audit.check_other_rows(self._program.batch)
            self._compared |= audit.compared
            cases += audit.recovered
            outputs.append(Placed(output.buffer, found.tensor, found.layout))
        self._nan_tests |= dict.fromkeys(self._summary(call.frame).nan_tests())
        return Identified("summary", inputs, tuple(outputs), tuple(cases))

    def _as_stored(self, view: View) -> Tensor:
        if view.buffer not in self._placed:
            raise UnsupportedError("The binary holds no neural network: an output does not depend on its input.")
        placed = self._placed[view.buffer]
        return as_type(reshape(placed.layout.stored(placed.tensor), (1, *shape_of(view))), view.buffer.dtype)


def _hypotheses(readings: list[list[Region]], output: View, _: Elements) -> Iterator[list[Hypothesis]]:
    for choice in range(max(map(len, readings))):
        regions = tuple(options[min(choice, len(options) - 1)] for options in readings)
        layouts = candidates.for_output(shape_of(output), [region.placed for region in regions])
        yield [(regions, layout) for layout in layouts]
