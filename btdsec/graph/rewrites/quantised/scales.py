"""A factor on levels, with the zero point before it and the bias after it, is a Dequantize."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Tensor, constant, elementwise
from btdsec.graph.levels import SELECTIONS, bounds, is_whole
from btdsec.graph.ops import scalar, with_constant
from btdsec.graph.rewrites.engine import Usage, with_attrs, with_inputs
from btdsec.graph.runtime import evaluate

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


def drop_requantising(t: Tensor, usage: Usage) -> Tensor | None:
    """Levels that become real numbers only to be pooled or moved, and then the same levels again."""
    x, between = t.inputs[0], list[Tensor]()
    while x.op in SELECTIONS:
        x, between = x.inputs[0], [x, *between]
    if (t.op, x.op) != ("Quantize", "Dequantize") or None in map(scalar, (*t.inputs[1:], *x.inputs[1:])):
        return None
    levels, found = x.inputs[0], bounds(x.inputs[0])
    if found is None or found[1] - found[0] > 255 or x.inputs[1].value.item() < 0:
        return None
    each = np.arange(found[0], found[1] + 1)[None]
    line = Tensor("Input", (), each.shape)
    real = replace(x, inputs=(line, *x.inputs[1:]), shape=each.shape)
    (again,) = evaluate(Graph((line,), (replace(t, inputs=(real, t.inputs[1]), shape=each.shape),)), [each])
    return functools.reduce(lambda y, step: with_inputs(step, y), between, levels) if (again == each).all() else None


def name_relu(t: Tensor, usage: Usage) -> Tensor | None:
    is_relu = t.dtype == FLOAT and with_constant(t, "Max") and scalar(t.inputs[1]) == 0
    return elementwise("Relu", t.inputs[0]) if is_relu else None


RULES = (name_dequantize, absorb_offset, absorb_sign, drop_requantising)
FINISH = (name_relu,)
