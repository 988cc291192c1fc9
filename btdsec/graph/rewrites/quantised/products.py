"""A convolution or a Linear whose weight lies on a grid becomes an exact sum of integers, and a scale after it.

conv(s * (q - z), t * k) = (s * t) * conv(q - z, k)
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from btdsec.graph.ir import FLOAT, Tensor, constant, elementwise
from btdsec.graph.levels import SELECTIONS, bounds, is_whole
from btdsec.graph.ops import along, compact, is_constant, scalar, with_constant
from btdsec.graph.rewrites.engine import Usage, with_attrs, with_inputs
from btdsec.graph.rewrites.quantised.grids import find_grid
from btdsec.graph.rewrites.quantised.scales import zero_point

_INT8, _INT32, _INT64 = map(np.dtype, ("int8", "int32", "int64"))
_QUANTISED = {"Conv": "QuantConv", "Linear": "QuantLinear"}


@dataclass(frozen=True)
class _Operand:
    """scale * levels + offset"""

    levels: Tensor
    scale: float = 1
    offset: float = 0


def _operand(x: Tensor) -> _Operand:
    """The tensor as an affine function of the earliest tensor, with any views and padding moved to that one."""
    if x.op in ("Add", "Mul") and with_constant(x, x.op) and (c := scalar(x.inputs[1])):
        inner = _operand(x.inputs[0])
        if x.op == "Add":
            return replace(inner, offset=inner.offset + c)
        return _Operand(inner.levels, inner.scale * c, inner.offset * c)
    if x.op == "Dequantize" and len(x.inputs) == 2 and (c := scalar(x.inputs[1])):
        return _Operand(x.inputs[0], c, -c * x.attrs.get("zero_point", 0))
    if x.op in SELECTIONS or x.op == "Pad":
        inner = _operand(x.inputs[0])
        moved = with_inputs(x, inner.levels)
        if x.op == "Pad" and x.attrs.get("mode", "constant") == "constant":
            fill = zero_point(inner.scale, inner.offset - x.attrs.get("value", 0))
            return _Operand(x) if fill is None else replace(inner, levels=with_attrs(moved, value=float(fill)))
        return replace(inner, levels=moved) if inner.scale > 0 else _Operand(x)
    return _Operand(x)


def _as_bytes(x: Tensor) -> tuple[Tensor, float, dict[str, int]]:
    """The layer's input, its scale and the attributes that describe it. It stays as it is unless it holds bytes."""
    operand = _operand(x)
    found, zero = bounds(operand.levels), zero_point(operand.scale, operand.offset)
    if found is None or zero is None or max(found[1], zero) - (low := min(found[0], zero)) > 255:
        return x, 1, {}
    lowest = next((usual for usual in (-128, 0) if usual <= low and max(found[1], zero) <= usual + 255), int(low))
    return operand.levels, operand.scale, {"zero_point": zero, "lowest": lowest}


def _per_output(layer: Tensor, value: np.ndarray) -> np.ndarray | None:
    axis = 1 if layer.op == "QuantConv" else len(layer.shape) - 1
    return along(value, layer.shape, range(axis, axis + 1))


def name_product(t: Tensor, usage: Usage) -> Tensor | None:
    if t.op not in _QUANTISED or t.dtype != FLOAT or not all(map(is_constant, t.inputs[1:])):
        return None
    source, weight, *bias = t.inputs
    is_factor = t.op == "Conv" and math.prod(weight.shape[1:]) == 1
    if is_factor or (grid := find_grid(weight.value)) is None:
        return None
    x, scale, attrs = _as_bytes(source)
    attrs |= {"weight_zero_point": grid.zero_point} if grid.zero_point else {}
    attrs |= {key: value for key, value in t.attrs.items() if key != "output_padding"}
    y = Tensor(_QUANTISED[t.op], (x, constant(grid.stored, _INT8, stored=weight.stored)), t.shape, attrs)
    channels = (-1,) + (1,) * (len(t.shape) - 2) * (t.op == "Conv")
    if np.any((factor := scale * grid.scale) != 1):
        y = elementwise("Dequantize", y, constant(compact(np.reshape(factor, channels))))
    return elementwise("Add", y, constant(bias[0].value.reshape(channels))) if bias else y


def _with_bias(layer: Tensor, value: np.ndarray) -> Tensor | None:
    """The layer plus a constant, if that is whole and one for each channel."""
    if "lowest" not in layer.attrs or not is_whole(value) or (added := _per_output(layer, value)) is None:
        return None
    x, weight, *bias = layer.inputs
    total = added.astype(np.float64) + (bias[0].value if bias else 0)
    if np.abs(total).max() >= 2**30:
        return None
    return with_inputs(layer, x, weight, *([constant(total, _INT32)] if total.any() else []))


def absorb_bias(t: Tensor, usage: Usage) -> Tensor | None:
    """A whole number that is added to the sum, by an Add or by the Rescale after it."""
    if not usage.is_private(t.inputs[0]):
        return None
    if found := with_constant(t, "Add"):
        return _with_bias(*found)
    if t.op == "Rescale" and t.inputs[1].value.any() and (layer := _with_bias(t.inputs[0], t.inputs[1].value)):
        return with_inputs(t, layer, constant(0, _INT64), *t.inputs[2:])
    return None


def absorb_pad(t: Tensor, usage: Usage) -> Tensor | None:
    """conv(pad(q, p) - z) = conv(q - p) with its own padding, plus (p - z) * sum(weight)."""
    pad = t.inputs[0]
    if t.op != "QuantConv" or "lowest" not in t.attrs or pad.op != "Pad":
        return None
    amounts, own = np.reshape(pad.attrs["pads"], (2, -1)), np.array(t.attrs.get("pads", 0))
    if pad.attrs.get("mode", "constant") != "constant" or amounts[:, :2].any() or (amounts < 0).any():
        return None
    layer, pads = _with_zero_point(t, int(pad.attrs.get("value", 0))), tuple((amounts[:, 2:].ravel() + own).tolist())
    return layer and with_attrs(with_inputs(layer, pad.inputs[0], *layer.inputs[1:]), pads=pads)


def _with_zero_point(layer: Tensor, zero: int) -> Tensor | None:
    """The same sums from another zero point, which the bias makes up for. Padding would show the difference."""
    moved, weight = zero - layer.attrs["zero_point"], layer.inputs[1].value
    if not moved:
        return layer
    if any(layer.attrs.get("pads", ())) or not 0 <= zero - layer.attrs["lowest"] <= 255:
        return None
    sums = (weight.reshape(len(weight), -1) - np.int64(layer.attrs.get("weight_zero_point", 0))).sum(axis=1)
    channels = (-1,) + (1,) * (len(layer.shape) - 2) * (layer.op == "QuantConv")
    return _with_bias(with_attrs(layer, zero_point=zero), (moved * sums).reshape(channels))


def match_zero_point(t: Tensor, usage: Usage) -> Tensor | None:
    """The code of a layer without padding may not tell its zero point from its bias. The layer before it does."""
    if "lowest" not in t.attrs or len(t.inputs) < 3:
        return None
    x = t.inputs[0]
    while x.op in SELECTIONS:
        x = x.inputs[0]
    is_known = x.op in ("Rescale", "Quantize") and {"min", "max"} & x.attrs.keys()
    zero = x.attrs.get("zero_point") if is_known else None
    return None if zero in (None, t.attrs["zero_point"]) else _with_zero_point(t, int(zero or 0))


RULES = (name_product, absorb_pad, absorb_bias, match_zero_point)
