"""The normal form of quantised code, which is the real arithmetic that it approximates.

A rounding leaves only the range of its levels. A range that starts at the zero point is also a ReLU.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from btdsec.comparison.forms import Affine, Edge, Layer, Numbers
from btdsec.graph.ir import Tensor

_KEEPING_SIGN = ("Concat", "MaxPool", "Mul", "ReduceMax", "ReduceMin", "ReduceMean", "Sum", "AveragePool")


def _is_never_negative(edge: Edge, depth: int = 8) -> bool:
    layer = edge.layer
    if (edge.scale < 0).any() or not depth:
        return False
    if layer.op == "Clamp":
        return bool(layer.numbers["low"].values >= 0)
    if layer.op in _KEEPING_SIGN and all((numbers.values >= 0).all() for numbers in layer.numbers.values()):
        return all(_is_never_negative(inner, depth - 1) for inner in layer.edges)
    return layer.op in ("Sigmoid", "Softmax", "Exp")


def clamp(x: Affine, name: str, low: float, high: float) -> Affine:
    """One layer for clamps in a row, and none for a ReLU that changes nothing."""
    zero, x = x.zero or 0, replace(x, zero=0).settled(name)
    (edge,), factor = x.edges, abs(x.edges[0].factor) or 1
    low, high = (low - zero) / factor, (high - zero) / factor
    if low <= 0 and high == math.inf and _is_never_negative(edge):
        return replace(x, zero=zero)
    inner = Edge(edge.layer, np.sign(edge.scale), edge.order)
    if edge.layer.op == "Clamp" and edge.order is None and edge.factor > 0:
        bounds = [edge.layer.numbers[end].values for end in ("low", "high")]
        (low, high), inner = np.clip(bounds, low, high), edge.layer.edges[0]
    numbers = {"low": Numbers(np.array(low, float)), "high": Numbers(np.array(high, float))}
    return replace(Affine.of(Layer(name, "Clamp", x.shape, (inner,), (), numbers), factor), zero=zero)


def _rounded(t: Tensor, name: str, x: Affine) -> Affine:
    zero = t.attrs.get("zero_point", 0)
    low, high = t.attrs.get("min", -math.inf) - zero, t.attrs.get("max", math.inf) - zero
    # An input's range says what the network is meant for, as pixels from 0 to 1.
    if low == 0 and not (x.is_plain and x.edges[0].layer.op == "Input"):
        x = clamp(x, name, 0, math.inf)
        if (layer := x.edges[0].layer).op == "Clamp":  # the end of the range may stand in for a ReLU6's
            layer.reach = min(layer.reach, (high - 0.5) / x.edges[0].factor)
    return replace(x, zero=zero, ranges=x.ranges | {(low, high)})


def _quantise(t: Tensor, name: str, x: Affine) -> Affine:
    scale = t.inputs[1].value.astype(float)
    return _rounded(t, name, x.times(1 / scale if t.attrs.get("divide") else scale))


def _dequantise(t: Tensor, name: str, x: Affine) -> Affine:
    x = x.shifted(-t.attrs.get("zero_point", 0)).times(t.inputs[1].value.astype(float))
    return x.shifted(t.inputs[2].value.astype(float)) if t.inputs[2:] else x


def _rescale(t: Tensor, name: str, x: Affine) -> Affine:
    (bias, multiplier, shift), scheme = (c.value.astype(float) for c in t.inputs[1:]), t.attrs["scheme"]
    divides, doubles = scheme in ("divide", "truncate"), scheme.startswith("double")
    factor = 1 / multiplier if divides else multiplier / 2 ** (shift + 31 * doubles)
    return _rounded(t, name, x.shifted(bias).times(np.asarray(factor)))


def _cast(t: Tensor, name: str, x: Affine) -> Affine | None:
    """To a float, or from levels to the integer type that holds them."""
    if t.dtype.kind == "f":
        return x if t.dtype.itemsize >= 4 else replace(x, ranges=x.ranges | {(-math.inf, math.inf)})
    zero, fits = x.zero or 0, t.dtype.kind in "iu" and t.inputs[0].dtype.kind == "f"
    fits = fits and any(np.iinfo(t.dtype).min <= a + zero and b + zero <= np.iinfo(t.dtype).max for a, b in x.ranges)
    return x if fits else None


RULES: dict[str, Callable[[Tensor, str, Affine], Affine | None]] = {
    "Cast": _cast,
    "Dequantize": _dequantise,
    "Quantize": _quantise,
    "Rescale": _rescale,
}
