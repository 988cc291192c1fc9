"""A factor on levels, with the zero point before it and the bias after it, is a Dequantize."""

from __future__ import annotations

import math

from btdsec.graph.ir import FLOAT, Tensor, constant, elementwise
from btdsec.graph.levels import bounds, is_whole
from btdsec.graph.ops import scalar, with_constant
from btdsec.graph.rewrites.engine import Usage, with_attrs, with_inputs

_OFF_LEVEL = 2e-4  # of a level: an offset is zero_point * scale, rounded to float32 a few times


def zero_point(scale: float, offset: float) -> int | None:
    """The whole z with scale * q + offset = scale * (q - z), if there is one."""
    zero = -offset / scale if scale else math.nan
    return round(zero) if abs(zero) < 512 and abs(zero - round(zero)) < _OFF_LEVEL else None


def name_dequantize(t: Tensor, usage: Usage) -> Tensor | None:
    found = with_constant(t, "Mul")
    if not found or t.dtype != FLOAT or is_whole(found[1]) or bounds(x := found[0]) is None:
        return None
    if with_constant(x, "Add") and (offset := scalar(x.inputs[1])) and abs(offset) < 2**24:
        return elementwise("Dequantize", x.inputs[0], t.inputs[1], zero_point=-int(offset))
    return elementwise("Dequantize", *t.inputs)


def absorb_offset(t: Tensor, usage: Usage) -> Tensor | None:
    """An offset that is a whole number of levels is a zero point that was multiplied out. Any other is a bias."""
    found = with_constant(t, "Add")
    if not found or (x := found[0]).op != "Dequantize" or len(x.inputs) > 2:
        return None
    scale, offset = scalar(x.inputs[1]), scalar(t.inputs[1])
    if scale and offset and not x.attrs and "lowest" not in x.inputs[0].attrs and (zero := zero_point(scale, offset)):
        return with_attrs(x, zero_point=zero)
    return with_inputs(x, *x.inputs, t.inputs[1]) if usage.is_private(x) else None


def absorb_sign(t: Tensor, usage: Usage) -> Tensor | None:
    """A sigmoid is written with exp(-x), and the compiler has put that sign into the scale."""
    found = with_constant(t, "Mul")
    if not found or (x := found[0]).op != "Dequantize" or scalar(t.inputs[1]) != -1 or not usage.is_private(x):
        return None
    return with_inputs(x, x.inputs[0], *(constant(-c.value) for c in x.inputs[1:]))


def name_relu(t: Tensor, usage: Usage) -> Tensor | None:
    is_relu = t.dtype == FLOAT and with_constant(t, "Max") and scalar(t.inputs[1]) == 0
    return elementwise("Relu", t.inputs[0]) if is_relu else None


RULES = (name_dequantize, absorb_offset, absorb_sign)
FINISH = (name_relu,)
