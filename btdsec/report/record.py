"""The parts of report.json that decompiling writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.names import name_tensors
from btdsec.graph.ops import is_constant, scalar, variables
from btdsec.graph.windows import Window
from btdsec.raising.result import Raised
from btdsec.report.formula import KernelFormulas
from btdsec.tracer.errors import SpecialCaseError
from btdsec.tracer.runners.base import INDEPENDENT_RUNNERS
from btdsec.tracer.stored import Extent
from btdsec.verification import Verification, cut_kernels

_ROUNDINGS = {
    "even": "ties to even",
    "away": "ties away from zero",
    "up": "ties up",
    "floor": "rounded down",
    "truncate": "truncated",
}
_SCHEMES = {
    "double": "double rounding",
    "double_up": "double rounding with ties up",
    "single": "single rounding",
    "floor": "rounded down",
    "divide": "rounded division",
    "truncate": "truncated division",
}


def describe_model(graph: Graph) -> dict[str, Any]:
    names, order = name_tensors(graph), in_order(graph.outputs, graph.inputs)
    layers = [tensor for tensor in order if not is_constant(tensor)]

    def port(tensor: Tensor) -> dict[str, Any]:
        return {"name": names[tensor], "shape": [int(length) for length in tensor.shape], "dtype": tensor.dtype.name}

    return {
        "inputs": [port(tensor) for tensor in graph.inputs],
        "outputs": [port(tensor) for tensor in graph.outputs],
        "parameters": sum(tensor.value.size for tensor in order if is_constant(tensor)),
        "operators": dict(Counter(tensor.op for tensor in layers).most_common()),
        "layers": [
            port(t)
            | {"op": t.op, "detail": _detail(t), "inputs": [names[source] for source in variables(t)]}
            | ({"scheme": scheme} if (scheme := _scheme(t)) else {})
            for t in layers
        ],
    }


def describe_stored(extents: Sequence[Extent]) -> list[dict[str, Any]]:
    return [{"file": str(path), "offset": span.start, "bytes": len(span)} for path, span in extents]


def describe_kernels(raised: Raised) -> list[dict[str, Any]]:
    formulas, rows = KernelFormulas(), []
    for kernel, cut in zip(raised.kernels, cut_kernels(raised), strict=True):
        own = [] if kernel.failure else in_order(cut.graph.outputs, cut.graph.inputs)
        rows.append(
            {
                "address": f"{kernel.address:#x}",
                "method": kernel.method,
                "operators": [tensor.op for tensor in own if tensor.inputs],
                "formula": formulas.of(cut.graph) if not kernel.failure and cut.outputs else None,
                "shapes": [[int(length) for length in placed.tensor.shape] for placed in kernel.outputs],
                "failure": kernel.failure,
                "stored": describe_stored(kernel.stored),
            }
        )
    return rows


def describe_verification(verification: Verification) -> dict[str, Any]:
    ordinary = [difference for difference in verification.whole if difference.input == "ordinary"]
    kinds = dict.fromkeys(difference.input for difference in verification.whole)
    absolute = max((difference.absolute for difference in ordinary), default=None)
    relative = max((difference.relative for difference in ordinary), default=None)
    refused = verification.refusal.cases if isinstance(verification.refusal, SpecialCaseError) else []
    recovered = [case for kernel in verification.kernels for case in kernel.special_cases]
    caveats = _caveats(verification, recovered) if verification.passed else []
    return {
        "passed": verification.passed,
        "summary": " ".join([_summary(verification, relative), *caveats]),
        "max_abs_error": absolute,
        "relative_error": relative,
        "caveats": caveats,
        "special_cases": [*refused, *recovered],
        "independent_loader": verification.runner in INDEPENDENT_RUNNERS,
        "runner": verification.runner,
        "scope": "network" if verification.inlined else "kernels and network",
        "kernels_checked": sum(map(bool, verification.by_kernel)),
        "inputs": [
            {
                "kind": kind,
                "passed": all(difference.passed for difference in group),
                "max_abs_error": max(difference.absolute for difference in group),
                "relative_error": max(difference.relative for difference in group),
            }
            for kind in kinds
            for group in [[difference for difference in verification.whole if difference.input == kind]]
        ],
    }


def _caveats(verification: Verification, recovered: list[dict[str, str]]) -> list[str]:
    caveats = [
        f"The model reproduces a special case at {case['address']}, on the condition {case['condition']}, for "
        f"{case['elements']}. It may be a hidden trigger."
        for case in recovered
    ]
    probed = [k for k in verification.kernels if k.method == "probes" and k.outputs[0].tensor.dtype.kind == "f"]
    if probed:
        caveats.append(
            f"{len(probed)} of {len(verification.kernels)} kernels were identified by running them. Their code was "
            "not audited, so a special case that no trial input set off is not in the model."
        )
    return [*caveats, *verification.caveats]


def _summary(verification: Verification, error: float | None) -> str:
    total, checked = len(verification.kernels), sum(map(bool, verification.by_kernel))
    if problem := verification.problem:
        recovered = sum(not kernel.failure for kernel in verification.kernels)
        others = f" {recovered} of {total} kernels were recovered." if 0 < recovered < total else ""
        return f"Not verified. {problem}{others}"
    scope = f"{checked} of {total} kernels were also checked one by one"
    if verification.inlined:
        scope = "Its layers are inlined, so only the whole network could be checked"
    return f"Verified: on ordinary inputs, the error is {error:.1e} of what the input moves the outputs by. {scope}."


def _scheme(tensor: Tensor) -> str | None:
    """How a layer of a quantised network rounds, in words."""
    if tensor.op == "Quantize":
        return f"float, {_ROUNDINGS[tensor.attrs['rounding']]}"
    if tensor.op != "Rescale":
        return None
    is_shift = tensor.attrs["scheme"] in ("single", "floor") and scalar(tensor.inputs[2]) == 1
    return f"{'bare shift' if is_shift else 'fixed point'}, {_SCHEMES[tensor.attrs['scheme']]}"


def _detail(tensor: Tensor) -> str:
    if scheme := _scheme(tensor):
        return scheme + (f", zero point {zero}" if (zero := tensor.attrs.get("zero_point")) else "")
    if tensor.op not in ("Conv", "ConvTranspose", "QuantConv", "MaxPool", "AveragePool"):
        return ""
    window, groups = Window.of(tensor), tensor.attrs.get("group", 1)
    words = ["x".join(map(str, window.kernel))]
    for name, values in (("stride", window.strides), ("dilation", window.dilations)):
        if max(values) > 1:
            words.append(f"{name} {values[0] if len(set(values)) == 1 else 'x'.join(map(str, values))}")
    return ", ".join(words + [f"{groups} groups"] * (groups > 1))
