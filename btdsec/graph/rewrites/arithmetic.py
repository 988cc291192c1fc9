"""Identities of arithmetic. They leave a constant as the second operand of an Add, Mul, Max or Min."""

from __future__ import annotations

import itertools
from functools import partial, reduce
from typing import Any

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Tensor, constant, elementwise, reshaped_constant, transposed_constant
from btdsec.graph.ops import BROADCASTING, HUGE, compact, is_constant, scalar, variables, with_constant
from btdsec.graph.rewrites.engine import Usage, with_inputs
from btdsec.graph.runtime import evaluate

_ROUNDING = 2e-6
_COMBINE = {"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}


def scaled(x: Tensor, scale: Any, shift: Any = 0) -> Tensor:
    """scale * x + shift, without the steps that do nothing."""
    if np.any(np.float32(scale) != 1):
        x = elementwise("Mul", x, constant(scale))
    return elementwise("Add", x, constant(shift)) if np.any(shift) else x


def fold_constants(t: Tensor, usage: Usage) -> Tensor | None:
    if not t.inputs or variables(t) or t.op == "Unknown":
        return None
    if t.op == "Reshape":
        return reshaped_constant(t.inputs[0], t.shape)
    if t.op == "Transpose":
        return transposed_constant(t.inputs[0], t.attrs["perm"])
    return constant(evaluate(Graph((), (t,)), [])[0], t.dtype)


def shrink_operands(t: Tensor, usage: Usage) -> Tensor | None:
    """Broadcasting makes an Expand, or a constant's repeats, unnecessary."""
    if t.op not in BROADCASTING:
        return None
    for index, x in enumerate(t.inputs):
        small = constant(compact(x.value), x.dtype) if is_constant(x) else x.inputs[0] if x.op == "Expand" else x
        inputs = (*t.inputs[:index], small, *t.inputs[index + 1 :])
        if small.shape != x.shape and np.broadcast_shapes(*(y.shape for y in inputs)) == t.shape:
            return with_inputs(t, *inputs)
    return None


def normal_form(t: Tensor, usage: Usage) -> Tensor | None:
    """c + x = x + c;  x - c = x + (-c);  x / c = x * (1 / c);  -x = x * (-1)."""
    if t.op in _COMBINE and is_constant(t.inputs[0]):
        return with_inputs(t, *t.inputs[::-1])
    if t.dtype != FLOAT:
        return None
    if found := with_constant(t, "Sub"):
        return elementwise("Add", found[0], constant(-found[1]))
    if (found := with_constant(t, "Div")) and found[1].all():
        return elementwise("Mul", found[0], constant(1 / found[1]))
    return scaled(t.inputs[0], -1) if t.op == "Neg" else None


def drop_neutral(t: Tensor, usage: Usage) -> Tensor | None:
    """x + 0 = x * 1 = x ** 1 = max(x, -inf) = min(x, inf) = x."""
    if not t.inputs or (t.inputs[0].shape, t.inputs[0].dtype) != (t.shape, t.dtype):
        return None
    if t.op in ("Cast", "Expand"):
        return t.inputs[0]
    c = scalar(t.inputs[-1])
    if c is None:
        return None
    neutral = {"Add": c == 0, "Mul": c == 1, "Pow": c == 1, "Max": c < -HUGE, "Min": c > HUGE}
    return t.inputs[0] if neutral.get(t.op) else None


def merge_constants(t: Tensor, usage: Usage) -> Tensor | None:
    """(x + a) + b = x + (a + b), and likewise for Mul, Max and Min."""
    outer = with_constant(t, t.op) if t.op in _COMBINE else None
    inner = outer and with_constant(outer[0], t.op)
    if not (outer and inner and usage.is_private(outer[0])):
        return None
    merged = _COMBINE[t.op](inner[1], outer[1])
    return (
        elementwise(t.op, inner[0], constant(merged, t.dtype))
        if merged.size <= max(inner[1].size, outer[1].size)
        else None
    )


def merge_scalars(t: Tensor, usage: Usage) -> Tensor | None:
    """Constants that vary by channel stay apart for now, as they may be a BatchNorm's."""
    if t.op in _COMBINE and t.inputs[0].op == t.op and None not in (scalar(t.inputs[1]), scalar(t.inputs[0].inputs[1])):
        return merge_constants(t, usage)
    return None


def factor_out(t: Tensor, usage: Usage) -> Tensor | None:
    """x * c + y * (k c) = (x + y * k) * c, for a vector c. It is then one weight again, as it is in the file."""
    addends = _addends(t, usage) if t.op == "Add" and t.dtype == FLOAT else []
    weighted = [x for x in addends if x.op == "Mul" and is_constant(x.inputs[1]) and scalar(x.inputs[1]) is None]
    for first, second in itertools.combinations([x for x in weighted if usage.is_private(x)], 2):
        (x, c), (y, other) = first.inputs, second.inputs
        ratio = np.median(other.value / c.value) if c.shape == other.shape else np.nan
        if np.isfinite(ratio) and np.allclose(other.value, ratio * c.value, _ROUNDING, 0):
            product = elementwise("Mul", elementwise("Add", x, scaled(y, ratio)), c)
            rest = [addend for addend in addends if addend not in (first, second)]
            return reduce(partial(elementwise, "Add"), rest, product)
    return None


def _addends(t: Tensor, usage: Usage, depth: int = 4) -> list[Tensor]:
    is_inner = (depth and x.op == "Add" and usage.is_private(x) for x in t.inputs)
    parts = (_addends(x, usage, depth - 1) if inner else [x] for x, inner in zip(t.inputs, is_inner, strict=True))
    return [addend for part in parts for addend in part]


def subtract(t: Tensor, usage: Usage) -> Tensor | None:
    """x + y * (-1) = x - y."""
    if t.op == "Add":
        for x, y in (t.inputs, t.inputs[::-1]):
            if y.op == "Mul" and scalar(y.inputs[1]) == -1:
                return elementwise("Sub", x, y.inputs[0])
    return None


RULES = (fold_constants, normal_form, shrink_operands, drop_neutral, merge_scalars)
FINISH = (subtract,)
