"""Which tensors hold whole numbers, and between which bounds."""

from __future__ import annotations

import math

import numpy as np

from btdsec.graph.ir import Tensor
from btdsec.graph.ops import MOVES, is_constant, with_constant
from btdsec.graph.windows import Window

Bounds = tuple[float, float]
SELECTIONS = MOVES | {"Slice", "Expand", "ChannelShuffle", "MaxPool", "GlobalMaxPool", "ReduceMax"}
_ANY = (-math.inf, math.inf)
_ROUNDED = ("Round", "Floor", "Ceil", "Rescale", "Quantize")
_MEANS = ("AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum")
_MAX_DEPTH = 200


def is_whole(value: np.ndarray | float) -> bool:
    return bool(np.array_equal(value, np.round(value)))


def bounds(tensor: Tensor) -> Bounds | None:
    """The least and the greatest value of a tensor of whole numbers. None if it may hold others."""
    known: dict[Tensor, Bounds | None] = {}

    def of(t: Tensor, depth: int) -> Bounds | None:
        if t not in known:
            if _follows_inputs(t):
                parts = [of(x, depth - 1) if depth else None for x in t.inputs]
                known[t] = None if None in parts else _combined(t, [part for part in parts if part])
            elif t.op == "Rescale" and not {"min", "max"} & t.attrs.keys() and (mean := _as_mean(t.inputs[0])):
                known[t] = _of_mean(t, mean[1], of(mean[0], depth - 1) if depth else None)
            else:
                known[t] = _own(t)
        return known[t]

    return of(tensor, _MAX_DEPTH)


def fits(tensor: Tensor, dtype: np.dtype) -> bool:
    """Whether a Cast to the integer type changes no value."""
    found = bounds(tensor) if dtype.kind in "iu" else None
    return found is not None and np.iinfo(dtype).min <= found[0] and found[1] <= np.iinfo(dtype).max


def gain(rescale: Tensor) -> np.ndarray:
    """The real factor that a Rescale stands for."""
    scheme, (multiplier, shift) = rescale.attrs["scheme"], (x.value for x in rescale.inputs[2:])
    if scheme in ("divide", "truncate"):
        return 1 / multiplier
    return multiplier / 2.0 ** (shift + 31 * scheme.startswith("double"))


def _as_mean(total: Tensor) -> tuple[Tensor, np.ndarray] | None:
    """(x, n), if each element is n times a mean of elements of x."""
    pool, count = with_constant(total, "Mul") or (total, np.ones(()))
    if pool.op == "ReduceSum":
        count = count * (math.prod(pool.inputs[0].shape) // math.prod(pool.shape))
    elif pool.op == "AveragePool" and pool.attrs.get("count_include_pad"):
        count = count * Window.of(pool).counts(False) / Window.of(pool).counts(True)
    return (pool.inputs[0], count) if pool.op in _MEANS else None


def _of_mean(rescale: Tensor, count: np.ndarray, inner: Bounds | None) -> Bounds:
    """An average pool needs no clamp, so the code has none."""
    if inner is None or not np.isfinite(inner).all():
        return _ANY
    ends = np.round([(end * count + rescale.inputs[1].value) * gain(rescale) for end in inner], 6)
    zero = rescale.attrs.get("zero_point", 0)
    return math.floor(ends.min()) + zero, math.ceil(ends.max()) + zero


def _follows_inputs(t: Tensor) -> bool:
    if t.op == "Resize":
        return t.attrs["mode"] == "nearest"
    selects = t.op in SELECTIONS or t.op in ("Concat", "Pad")
    return selects or (t.dtype.kind == "f" and t.op in ("Cast", "Add", "Mul", "Max", "Min", "Relu", "Clip"))


def _own(t: Tensor) -> Bounds | None:
    if is_constant(t) or t.op == "Lookup":
        values = t.value if is_constant(t) else t.inputs[1].value
        return (float(values.min()), float(values.max())) if is_whole(values) else None
    if t.dtype.kind in "iu":
        return np.iinfo(t.dtype).min, np.iinfo(t.dtype).max
    if t.op in _ROUNDED or "lowest" in t.attrs:
        return t.attrs.get("min", -math.inf), t.attrs.get("max", math.inf)
    return (-1, 1) if t.op == "Sign" else None


def _combined(t: Tensor, parts: list[Bounds]) -> Bounds | None:
    if t.op == "Pad" and t.attrs.get("mode", "constant") == "constant":
        fill = t.attrs.get("value", 0)
        return (min(parts[0][0], fill), max(parts[0][1], fill)) if is_whole(fill) else None
    if t.op in ("Relu", "Clip"):
        ends = t.attrs.get("min", 0), t.attrs.get("max", math.inf)
        low, high = np.clip(parts[0], *ends).tolist()
        return (low, high) if is_whole(np.array(ends)) else None
    if t.op == "Mul":
        corners = [a * b for a in parts[0] for b in parts[1]]
        return (min(corners), max(corners)) if np.isfinite(corners).all() else _ANY
    lows, highs = zip(*parts, strict=True)
    combine = {"Add": sum, "Max": max, "Min": min}.get(t.op)
    return (combine(lows), combine(highs)) if combine else (min(lows), max(highs))  # type: ignore[operator]
