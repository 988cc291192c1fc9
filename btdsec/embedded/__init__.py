"""From a model that a file embeds to a verified network. The reference is an interpreter, and never the file's code."""

from __future__ import annotations

import logging
import time
from typing import Any

from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from btdsec.binary import Binary
from btdsec.embedded.checks import check_steps, check_whole
from btdsec.graph import specification
from btdsec.graph.ir import Graph
from btdsec.graph.rewrites import simplify
from btdsec.interchange.onnx import read_onnx
from btdsec.interchange.result import Imported, reading
from btdsec.report import stamped
from btdsec.report.record import describe_model, describe_stored, describe_verification
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.program import Embedded, Program
from btdsec.verification import Verification, answers_alike
from btdsec.verification.observations import Observer
from btdsec.verification.tolerance import Difference

log = logging.getLogger(__name__)
_REJECTIONS = tuple(
    kind for kind in vars(onnxruntime_errors).values() if isinstance(kind, type) and issubclass(kind, Exception)
)


def recover(binary: Binary) -> tuple[Graph, dict[str, Any]]:
    """The network and its report, which says whether it passed."""
    program, embedded, started = binary.program, binary.program.embedded, time.perf_counter()
    assert embedded is not None
    log.info("Reading the %s", program.format)
    imported = _read(program, embedded)
    try:
        with reading("graph"):
            specification.check(network := simplify(imported.graph))
        read = time.perf_counter()
        log.info("Verifying against the %s", binary.runner_name)
        verified = _verify(binary, embedded, imported, network)
    except _REJECTIONS as cause:
        raise UnsupportedError(f"The model has no form in standard ONNX operators: {str(cause)[:300]}") from cause
    report = {
        "verdict": verified["summary"],
        "target": binary.target,
        "provenance": [],
        "model": describe_model(network) | {"stored": describe_stored([embedded.weights])},
        "verification": verified,
        "kernels": [],
        "seconds": {"read": round(read - started, 3), "verify": round(time.perf_counter() - read, 3)},
    }
    return network, stamped(report)


def _read(program: Program, embedded: Embedded) -> Imported:
    shapes = [view.shape or () for view in program.inputs]
    if embedded.library == "onnxruntime":
        return read_onnx(embedded.model, shapes[0])
    from btdsec.interchange.tflite import read_tflite  # which needs LiteRT's schema

    return read_tflite(embedded.model, shapes)


def _verify(binary: Binary, embedded: Embedded, imported: Imported, network: Graph) -> dict[str, Any]:
    with Observer(binary.program, binary.runner) as observer:
        runs = observer.results(imported.graph)
    steps = check_steps(imported, binary.program, runs)
    whole = check_whole(network, runs, is_exact=not _inexactness(imported))
    caveats = [*_inexactness(imported), *_omissions(embedded)]
    if answers_alike(runs):
        caveats.append("Every trial input got the same answer, so only the checks of single operators show anything.")
    record = describe_verification(Verification((), (), tuple(whole), binary.runner_name, False))
    problem, checked = _problem(imported, steps, whole), sum(map(bool, steps))
    outcome = f"Not verified. {problem}"
    if problem is None:
        worst = max(each.absolute for each in whole if each.input == "ordinary")
        outcome = (
            f"Verified against {embedded.library}'s interpreter: on ordinary inputs, the outputs differ by up to "
            f"{worst:.2g}. {checked} of {len(steps)} operators were also checked one by one."
        )
    caveats = [embedded.scope, *(caveats if problem is None else ())]
    return record | {
        "passed": problem is None,
        "summary": " ".join([outcome, *caveats]),
        "caveats": caveats,
        "scope": "operators and network",
        "kernels_checked": checked,
    }


def _problem(imported: Imported, steps: list[list[Difference]], whole: list[Difference]) -> str | None:
    names = [f"Operator {step.number}, {step.op}," for step in imported.steps]
    for name, differences in (*zip(names, steps, strict=True), ("The whole network", whole)):
        for difference in differences:
            if not difference.passed:
                return f"{name} differs from the interpreter {difference}."
    if not any(difference.compared for difference in whole):
        return "The interpreter gave no finite output, so there was nothing to compare."
    return None


def _inexactness(imported: Imported) -> list[str]:
    sentences = []
    if rounding := sorted({step.op for step in imported.steps if step.rounds}):
        sentences.append(f"The result of {', '.join(rounding)} is rounded from floats, and may be one level off.")
    if any(step.slack for step in imported.steps):
        sentences.append("The interpreter rounds the inputs of layers with 8-bit weights, and the model does not.")
    if any(dtype.name == "float16" for dtype in imported.types.values()):
        sentences.append("The model computes in float32 where the file says float16.")
    return sentences


def _omissions(embedded: Embedded) -> list[str]:
    sentence = "The model ends at the boxes and scores that go into TFLite_Detection_PostProcess."
    return [sentence] if getattr(embedded.model, "decodes", False) else []
