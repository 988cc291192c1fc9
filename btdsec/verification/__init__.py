"""The recovered operators against the binary: kernel by kernel, then the finished network as a whole."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.ops import PRODUCTS
from btdsec.graph.runtime import Session, evaluate
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.result import Kernel, Raised
from btdsec.tracer.errors import SpecialCaseError, StateError
from btdsec.verification.observations import Observation
from btdsec.verification.ties import NUDGES, Ties, rounds
from btdsec.verification.tolerance import (
    ArrayFunction,
    Difference,
    compare,
    half_drift,
    is_constant,
    logarithm,
    sensitivity,
)

Differences = tuple[Difference, ...]
TIE_MARGIN = 2.01
MEANINGFUL = 0.05  # of the signal: on some input the error must be smaller, whatever rounding excuses


@dataclass(frozen=True)
class Verification:
    kernels: tuple[Kernel, ...]
    by_kernel: tuple[Differences, ...]
    whole: Differences
    runner: str
    inlined: bool
    constant: bool = False  # the binary gave every input one answer
    caveats: tuple[str, ...] = ()

    @property
    def refusal(self) -> SpecialCaseError | StateError | None:
        """Behind a stage that failed, types and shapes are guesses, and sound code can look like a special case."""
        failed = [kernel for kernel in self.kernels if kernel.failure][: 1 if self.inlined else None]
        return next((kernel.refusal for kernel in failed if kernel.refusal), None)

    @property
    def passed(self) -> bool:
        return self.problem is None

    @property
    def problem(self) -> str | None:
        """The first thing that is wrong, as a sentence."""
        if self.refusal:
            return str(self.refusal)
        names = [
            f"Kernel {n + 1} of {len(self.kernels)}, at {kernel.address:#x}," for n, kernel in enumerate(self.kernels)
        ]
        for name, kernel in zip(names, self.kernels, strict=True):
            if kernel.failure:
                advice = f"btdsec explain FILE kernel={self.kernels.index(kernel) + 1} shows how far it got"
                return f"{name} was not recovered: {kernel.failure.rstrip('.')}; {advice}."
        for name, differences in (*zip(names, self.by_kernel, strict=True), ("The whole network", self.whole)):
            for difference in differences:
                if not difference.passed:
                    return f"{name} differs from the binary {difference}."
        if not any(difference.compared for difference in self.whole):
            return "The binary gave no finite output, so there was nothing to compare."
        if self.constant:
            return "The binary gave every input the same answer, so agreeing with it shows nothing."
        if all(difference.relative > MEANINGFUL for difference in self.whole):
            return "Rounding moves the binary's outputs as far as its inputs do, so agreeing with it shows nothing."
        return None

    def of_kernel(self, index: int) -> dict[str, Any]:
        differences = self.by_kernel[index]
        if self.kernels[index].failure:
            return {"status": "not recovered", "error": None}
        if not differences:
            return {"status": "checked with the whole" if self.whole else "not checked", "error": None}
        failed = [difference for difference in differences if not difference.passed]
        shown = failed or [difference for difference in differences if difference.input == "ordinary"] or differences
        return {"status": "differs" if failed else "verified", "error": max(d.relative for d in shown)}


@dataclass(frozen=True)
class Cut:
    """A kernel's own operators, apart from the rest of the graph."""

    inputs: tuple[Placed, ...]
    outputs: tuple[Placed, ...]

    @property
    def graph(self) -> Graph:
        return Graph(tuple(p.tensor for p in self.inputs), tuple(p.tensor for p in self.outputs))


def cut_kernels(raised: Raised) -> Iterator[Cut]:
    earlier: dict[Tensor, Placed] = {}
    for kernel in raised.kernels:
        earlier |= {placed.tensor: placed for placed in kernel.inputs}
        outputs = [placed.tensor for placed in kernel.outputs]
        needed = dict.fromkeys([*(x for tensor in in_order(outputs, earlier) for x in tensor.inputs), *outputs])
        yield Cut(tuple(earlier[tensor] for tensor in needed if tensor in earlier), kernel.outputs)
        earlier |= {placed.tensor: placed for placed in kernel.outputs}


def check_kernels(raised: Raised, observations: Sequence[Observation]) -> tuple[Differences, ...]:
    """Each kernel's operators run on the binary's own inputs to that kernel, so an error shows where it arises."""
    with np.errstate(all="ignore"):
        return tuple(
            () if kernel.failure else tuple(_check_kernel(cut, observations))
            for kernel, cut in zip(raised.kernels, cut_kernels(raised), strict=True)
        )


def _runs(observations: Sequence[Observation]) -> list[Observation]:
    runs = [observation for observation in observations if observation.outputs]
    return runs[:1] + [observation for observation in runs[1:] if observation.is_finite]


def answers_alike(observations: Sequence[Observation]) -> bool:
    return is_constant([np.concatenate(run.outputs) for run in _runs(observations)])


def check_whole(raised: Raised, network: Graph, observations: Sequence[Observation]) -> Differences:
    """The finished network against the binary, with what the binary's own arithmetic excuses."""
    differences = check_network(network, observations, half_steps=_steps(raised.graph) * raised.is_half)
    return _with_ties(without_overflows(differences, raised.graph, observations), raised.graph, observations)


def _steps(graph: Graph) -> int:
    """The operations behind one element, if each layer counts with its longest sum."""
    steps = [tensor for tensor in in_order(graph.outputs, graph.inputs) if tensor.inputs]
    weights = (t.inputs[1].shape[1:] if t.op == "Conv" else t.inputs[0].shape[-1:] for t in steps if t.op in PRODUCTS)
    pooled = (math.prod(t.inputs[0].shape) // math.prod(t.shape) for t in steps)
    return sum(map(math.prod, weights)) + sum(max(count, 1) for count in pooled)


def _with_ties(differences: Differences, raw: Graph, observations: Sequence[Observation]) -> Differences:
    """A level that a tie has changed moves other sums across their edges, so only the size of the effect is known."""
    failed = sorted({difference.run for difference in differences if not difference.passed})
    if not failed or not rounds(raw):
        return differences
    runs = _runs(observations)
    batch = [np.stack(rows) for rows in zip(*(runs[run].inputs for run in failed), strict=True)]
    spreads = [own.reshape(len(failed), -1).max(1) for own in Ties(raw).spread(batch)]
    tied = [not d.passed and d.absolute <= TIE_MARGIN * spreads[d.output][failed.index(d.run)] for d in differences]
    excuse = partial(dataclasses.replace, passed=True, excused=True)
    return tuple(excuse(d) if own else d for d, own in zip(differences, tied, strict=True))


def caveats_of_rounding(whole: Differences, raw: Graph) -> list[str]:
    """Names the differences that were excused: any level of a quantised network, and a large one of any other."""
    least, cause = (0.0, "ties between levels") if rounds(raw) else (MEANINGFUL, "the last bits of its sums")
    runs, excused = {d.run for d in whole}, {d.run for d in whole if d.excused and d.relative > least}
    sentence = (
        f"On {len(excused)} of {len(runs)} inputs the two differ, by no more than {cause} can explain. "
        "A fault that small would not show there."
    )
    return [sentence] * bool(excused)


def check_network(
    graph: Graph, observations: Sequence[Observation], build: ArrayFunction | None = None, *, half_steps: int = 0
) -> Differences:
    """All inputs go through as one batch, which also tries the batch axis.

    `build` is another form of the graph, run on one input at a time, to check in the graph's place.
    """
    runs, session = _runs(observations), Session(graph)
    scales = [logarithm if _is_softmax(output) else np.asarray for output in graph.outputs]

    def scaled(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [scale(output) for scale, output in zip(scales, session(inputs), strict=True)]

    results = session([np.stack(rows) for rows in zip(*(run.inputs for run in runs), runs[0].spare, strict=True)])
    differences = []
    with np.errstate(all="ignore"):
        for row, run in enumerate(runs):
            outputs = build(run.inputs) if build else [batch[row] for batch in results]
            for index, (scale, expected, actual) in enumerate(zip(scales, run.outputs, outputs, strict=True)):
                noise = partial(sensitivity, scaled, run.inputs, index)
                baseline = scale(results[index][-1])
                difference = compare(run.name, scale(expected), scale(actual), noise, baseline, half_steps=half_steps)
                plain = np.abs(actual.ravel().astype(np.float64) - expected)[np.isfinite(expected)]
                differences.append(
                    dataclasses.replace(difference, absolute=float(plain.max(initial=0)), output=index, run=row)
                )
    return tuple(differences)


def without_overflows(differences: Differences, raw: Graph, observations: Sequence[Observation]) -> Differences:
    """Leaves out a failed input on which the binary's own arithmetic, as raised, gives NaN or overflows.

    Fast-math division turns an infinite exponential into NaN.
    A ReLU can turn that NaN into zero before any buffer shows it, while a named activation never overflows.
    """
    failed, runs = {difference.run for difference in differences if not difference.passed} - {0}, _runs(observations)
    spoilt = {run for run in failed if _overflows(raw, runs[run].inputs)}
    return tuple(difference for difference in differences if difference.run not in spoilt)


def _overflows(raw: Graph, inputs: Sequence[np.ndarray]) -> bool:
    powers = tuple(tensor for tensor in in_order(raw.outputs) if tensor.op == "Exp")
    results = evaluate(Graph(raw.inputs, (*powers, *raw.outputs)), inputs)
    return any(np.isnan(y).any() for y in results) or any(np.isinf(y).any() for y in results[: len(powers)])


def _is_softmax(tensor: Tensor) -> bool:
    while tensor.op in ("Reshape", "Transpose"):
        tensor = tensor.inputs[0]
    return tensor.op == "Softmax"


def _check_kernel(cut: Cut, observations: Sequence[Observation]) -> Iterator[Difference]:
    usable = [observation for observation in observations if _covers(observation, cut)]
    if not usable or any(t.op in ("Input", "Unknown") for t in in_order(cut.graph.outputs, cut.graph.inputs)):
        return
    session, ties = Session(cut.graph), Ties(cut.graph, NUDGES[-1:]) if rounds(cut.graph) else None
    is_half = any(placed.buffer.dtype == np.float16 for placed in (*cut.inputs, *cut.outputs))
    for observation in usable:
        inputs = [placed.layout.read(observation.read[placed.buffer]) for placed in cut.inputs]
        if any(np.isnan(value).any() for value in inputs):
            continue  # instruction sets differ on the maximum of a NaN
        for index, (placed, actual) in enumerate(zip(cut.outputs, session(inputs), strict=True)):
            expected = placed.layout.read(observation.written[placed.buffer]).reshape(actual.shape)
            if observation.name != "ordinary" and actual.dtype.kind == "f":
                # Either side may overflow first. Where minus infinity is padding, the ordinary input shows that.
                actual = np.where(np.isfinite(actual) & (expected != -np.inf), actual, expected)
            if ties and not np.array_equal(actual, expected):
                actual = np.where(np.abs(actual - expected) <= 1.001 * ties.spread(inputs)[index], expected, actual)
            noise = partial(sensitivity, session, inputs, index)
            allowances = _half_allowances(cut.graph, inputs) if is_half else {}
            yield compare(observation.name, expected, actual, noise, **allowances)


def _half_allowances(graph: Graph, inputs: Sequence[np.ndarray]) -> dict[str, Any]:
    """What `compare` needs to know of a kernel that computes in float16."""
    steps = in_order(graph.outputs, graph.inputs)
    sums = [tensor for tensor in steps if tensor.op in PRODUCTS]
    pools = [tensor for tensor in steps if tensor.op in ("ReduceMean", "ReduceSum") and tensor not in graph.inputs]
    wanted = (*sums, *[pool.inputs[0] for pool in pools])
    values = evaluate(Graph(graph.inputs, wanted), inputs) if wanted else []
    sizes = [float(np.abs(y).mean()) for y in values[: len(sums)]]
    drifts = [half_drift(x, pool.attrs["axes"]) for pool, x in zip(pools, values[len(sums) :], strict=True)]
    summed = max(filter(math.isfinite, sizes), default=0)
    return {"half_steps": _steps(graph), "summed": summed, "drift": sum(filter(math.isfinite, drifts))}


def _covers(observation: Observation, cut: Cut) -> bool:
    read, written = {placed.buffer for placed in cut.inputs}, {placed.buffer for placed in cut.outputs}
    if not (read and written and read <= observation.read.keys() and written <= observation.written.keys()):
        return False
    return not observation.alone or any(
        written <= {view.buffer for view in call.outputs} and read <= {view.buffer for view in call.inputs}
        for call in observation.alone
        if call.outputs[0].buffer in written
    )
