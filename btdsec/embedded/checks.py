"""The graph against the interpreter: operator by operator, then as a whole.

Each operator runs on the interpreter's own inputs to it, so nothing adds up. Fixed point must then be exact, a rounding
of floats may be one level off, and floats have the usual tolerance. In the whole network one such level moves others,
so there only the size of the error is judged.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from btdsec.graph.ir import Graph, Tensor
from btdsec.graph.runtime import Session
from btdsec.interchange.result import Imported, Key, Step
from btdsec.interchange.values import Value
from btdsec.tracer.program import Buffer, Program
from btdsec.tracer.runners.interpreter import Interpreter
from btdsec.verification import check_network
from btdsec.verification.observations import Observation
from btdsec.verification.tolerance import Difference, compare, sensitivity

_STEP_RUNS = 4
_HALF = 4e-3  # of an operator's largest result, where it computes in float16
_USUAL, _WORST = 0.1, 0.5  # of how far the inputs move an output: the median error and the largest


def check_steps(imported: Imported, program: Program, runs: Sequence[Observation]) -> list[list[Difference]]:
    values = {key: x for step in imported.steps for key, x in (step.inputs | step.outputs).items()}
    assert program.embedded is not None
    wanted = {
        key: Buffer(math.prod(x.shape), imported.types[key])
        for key, x in values.items()
        if key not in program.embedded.inputs
    }
    with Interpreter(program, _exposing([key for key in wanted if key not in program.embedded.outputs])) as reference:
        traces = [
            (
                run.name,
                dict(zip(program.embedded.inputs, run.inputs, strict=True)) | reference.tensors(run.inputs, wanted),
            )
            for run in _varied(runs)
        ]
    with np.errstate(all="ignore"):
        return [list(_check_step(step, traces)) for step in imported.steps]


def _varied(runs: Sequence[Observation]) -> list[Observation]:
    by_kind = {run.name: run for run in reversed(runs) if run.is_finite}
    kinds = ("ordinary", "levels", "large", "pixels")
    return [by_kind[kind] for kind in kinds if kind in by_kind][:_STEP_RUNS]


def _exposing(keys: list[Key]) -> bytes:
    """What makes these tensors outputs of an ONNX model: protobuf merges a message into the one before it."""
    ports = [onnx.ValueInfoProto(name=key) for key in keys if isinstance(key, str)]
    return onnx.ModelProto(graph=onnx.GraphProto(output=ports)).SerializeToString() if ports else b""


def _laid_out(x: Value, flat: np.ndarray) -> np.ndarray:
    return flat.reshape(x.shape).transpose(np.argsort(x.axes)).reshape(x.tensor.shape)


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array.astype(float)).max())


def _check_step(step: Step, traces: list[tuple[str, dict[Key, np.ndarray]]]) -> Iterator[Difference]:
    sources: dict[Tensor, Key] = {x.tensor: key for key, x in step.inputs.items()}
    session = Session(Graph(tuple(sources), tuple(x.tensor for x in step.outputs.values())))
    for name, trace in traces:
        inputs = [_laid_out(step.inputs[key], trace[key]).astype(tensor.dtype) for tensor, key in sources.items()]
        if not all(np.isfinite(x).all() for x in inputs):
            continue
        for index, ((key, x), actual) in enumerate(zip(step.outputs.items(), session(inputs), strict=True)):
            expected = _laid_out(x, trace[key])
            is_half = expected.dtype == np.float16
            expected = expected.astype(np.float32) if expected.dtype.kind == "f" else expected
            found = compare(name, expected, actual, partial(sensitivity, session, inputs, index))
            excused = step.slack * _largest(inputs[0]) + _HALF * is_half * _largest(expected) + step.rounds
            yield replace(found, passed=found.passed or found.absolute <= excused)


def check_whole(network: Graph, runs: Sequence[Observation], is_exact: bool) -> list[Difference]:
    runs = [replace(run, outputs=tuple(map(_widened, run.outputs))) for run in runs]
    found = list(check_network(network, runs))
    if is_exact:
        return found
    count = len(network.outputs)
    for index in range(count):
        answers = np.array([run.outputs[index] for run in runs if run.is_finite], float)
        spread, level = np.ptp(answers, axis=0).max(), np.diff(np.unique(answers)).min(initial=np.inf)
        level = 1.001 * (1 if network.outputs[index].dtype.kind != "f" else level if level < spread else 0)
        is_close = np.median([each.absolute for each in found[index::count]]) <= max(level, _USUAL * spread)
        found[index::count] = [
            replace(each, passed=each.passed or bool(is_close and each.absolute <= max(level, _WORST * spread)))
            for each in found[index::count]
        ]
    return found


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype.kind == "f" else array
