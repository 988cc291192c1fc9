"""Means and global pools."""

from __future__ import annotations

import math

import numpy as np

from btdsec.graph.ir import Tensor, reshape, transpose
from btdsec.graph.ops import REDUCTIONS, scalar
from btdsec.graph.rewrites.engine import Usage
from btdsec.graph.windows import Window

_GLOBAL = {"ReduceMean": "GlobalAveragePool", "ReduceMax": "GlobalMaxPool"}


def reduced(op: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return Tensor(op, (x,), shape, {"axes": tuple(sorted(axes))}, x.dtype)


def long_axes(t: Tensor) -> tuple[int, ...]:
    """The axes that a reduction shortens."""
    shape = t.inputs[0].shape
    return tuple(sorted(axis % len(shape) for axis in t.attrs["axes"] if shape[axis] > 1))


def sum_as_mean(t: Tensor, usage: Usage) -> Tensor | None:
    """sum(x) * (1 / n) = sum(x * (1 / n)) = mean(x)."""
    if t.op == "Mul" and t.inputs[0].op == "ReduceSum":
        total, x, factor = t.inputs[0], t.inputs[0].inputs[0], scalar(t.inputs[1])
    elif t.op == "ReduceSum" and t.inputs[0].op == "Mul":
        total, x, factor = t, t.inputs[0].inputs[0], scalar(t.inputs[0].inputs[1])
    else:
        return None
    if factor is None or not math.isclose(factor * math.prod(x.shape[a] for a in long_axes(total)), 1, rel_tol=3e-7):
        return None
    return reshape(reduced("ReduceMean", x, long_axes(total)), t.shape) if long_axes(total) else None


def pool_as_reduction(t: Tensor, usage: Usage) -> Tensor | None:
    """One window that covers the whole map."""
    if t.op not in ("MaxPool", "AveragePool") or math.prod(t.shape[2:]) > 1:
        return None
    window = Window.of(t)
    if window.kernel != window.source or any(window.before) or (window.span != window.kernel).any():
        return None
    return reduced("ReduceMax" if t.op == "MaxPool" else "ReduceMean", t.inputs[0], tuple(range(2, len(t.shape))))


def reduce_earlier(t: Tensor, usage: Usage) -> Tensor | None:
    """Before a move, or together with the reduction before it."""
    if t.op not in REDUCTIONS:
        return None
    (x,), axes = t.inputs, long_axes(t)
    if not axes or len(t.shape) != len(x.shape):
        return reshape(reduced(t.op, x, axes) if axes else x, t.shape)
    if x.op == t.op and usage.is_private(x):
        return reduced(t.op, x.inputs[0], (*axes, *long_axes(x)))
    if x.op == "Transpose":
        perm = tuple(x.attrs["perm"])
        return transpose(reduced(t.op, x.inputs[0], tuple(perm[axis] for axis in axes)), perm)
    if x.op == "Reshape" and axes == tuple(range(axes[0], axes[-1] + 1)):
        starts = np.cumprod((1, *x.inputs[0].shape)).tolist()
        low, high = math.prod(x.shape[: axes[0]]), math.prod(x.shape[: axes[-1] + 1])
        if low in starts and high in starts:
            source_axes = tuple(range(max(starts.index(low), 1), starts.index(high)))
            return reshape(reduced(t.op, x.inputs[0], source_axes), t.shape)
    return None


def name_global_pool(t: Tensor, usage: Usage) -> Tensor | None:
    if t.op in _GLOBAL and len(t.shape) in (3, 4) and len(t.shape) == len(t.inputs[0].shape):
        spatial = tuple(axis for axis, length in enumerate(t.inputs[0].shape) if axis > 1 and length > 1)
        if long_axes(t) == spatial:
            return Tensor(_GLOBAL[t.op], t.inputs, t.shape)
    return None


def drop_reduced_axes(t: Tensor, usage: Usage) -> Tensor | None:
    if t.op != "Reshape" or t.inputs[0].op not in REDUCTIONS or not usage.is_private(t.inputs[0]):
        return None
    total = t.inputs[0]
    axes = long_axes(total)
    if t.shape != tuple(length for axis, length in enumerate(total.inputs[0].shape) if axis not in axes):
        return None
    return Tensor(total.op, total.inputs, t.shape, {"axes": axes, "keepdims": 0}, t.dtype)


RULES = (sum_as_mean, pool_as_reduction, reduce_earlier)
FINISH = (name_global_pool, drop_reduced_axes)
