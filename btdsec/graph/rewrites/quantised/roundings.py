"""A rounding, with the factor before it and the zero point and the clamp around it, is one operator."""

from __future__ import annotations

import math

from btdsec.graph.ir import FLOAT, Tensor, constant
from btdsec.graph.levels import bounds, fits, is_whole
from btdsec.graph.ops import MOVES, scalar, with_constant
from btdsec.graph.rewrites.engine import Usage, with_attrs, with_inputs

_MAX_ZERO_POINT = 2**15


def _number(t: Tensor, op: str) -> float | None:
    """c, if the tensor is `op(x, c)` for one number c."""
    return scalar(t.inputs[1]) if with_constant(t, op) else None


def _level(t: Tensor, op: str) -> int | None:
    number = _number(t, op)
    return int(number) if number is not None and math.isfinite(number) and is_whole(number) else None


def _of_size(floor: Tensor) -> tuple[Tensor, str] | None:
    """(x, rounding), if the tensor is floor(|x|) or floor(|x| + 0.5)."""
    if floor.op != "Floor":
        return None
    (size,), rounding = floor.inputs, "truncate"
    if _number(size, "Add") == 0.5:
        size, rounding = size.inputs[0], "away"
    return (size.inputs[0], rounding) if size.op == "Abs" else None


def _rounding(t: Tensor) -> tuple[Tensor, str] | None:
    if t.op == "Round":
        return t.inputs[0], "even"
    if t.op == "Floor" and not _of_size(t):
        (x,) = t.inputs
        return (x.inputs[0], "up") if _number(x, "Add") == 0.5 else (x, "floor")
    if [x.op for x in (t, *t.inputs)] == ["Where", "Less", "Ceil", "Floor"]:
        (x, zero), (below,), (above,) = (operand.inputs for operand in t.inputs)
        halves = (_number(below, "Add"), _number(above, "Add")) == (-0.5, 0.5)
        return (x, "away") if halves and scalar(zero) == 0 and below.inputs[0] is above.inputs[0] is x else None
    for sign, floor in (t.inputs, t.inputs[::-1]) if t.op == "Mul" else ():
        if sign.op == "Sign" and (found := _of_size(floor)) and found[0] is sign.inputs[0]:
            return found
    return None


def _clamp(t: Tensor) -> tuple[float, float] | None:
    """The bounds of a clamp to whole numbers."""
    if t.op in ("Relu", "Clip"):
        low, high = t.attrs.get("min", 0), t.attrs.get("max", math.inf)
        return (low, high) if is_whole(low) and is_whole(high) else None
    if t.op in ("Max", "Min") and (level := _level(t, t.op)) is not None:
        return (level, math.inf) if t.op == "Max" else (-math.inf, level)
    return None


def _limits(t: Tensor) -> tuple[float, float]:
    return t.attrs.get("min", -math.inf), t.attrs.get("max", math.inf)


def _within(t: Tensor, inner: tuple[float, float], outer: tuple[float, float]) -> Tensor:
    """The operator with the bounds of one clamp after another."""
    low, high = (min(max(end, outer[0]), outer[1]) for end in inner)
    return with_attrs(t, **{key: int(end) for key, end in (("min", low), ("max", high)) if math.isfinite(end)})


def name_quantize(t: Tensor, usage: Usage) -> Tensor | None:
    """round(clamp(x * s + z)) = clamp(round(x * s + z)), if the clamp's bounds are whole."""
    if t.dtype != FLOAT or (found := _rounding(t)) is None:
        return None
    (x, rounding), clamps, scale = found, list[tuple[float, float]](), constant(1)
    attrs: dict[str, object] = {"rounding": rounding}
    while clamp := _clamp(x):
        x, clamps = x.inputs[0], [clamp, *clamps]
    if (zero := _level(x, "Add")) and abs(zero) <= _MAX_ZERO_POINT:
        x, attrs = x.inputs[0], attrs | {"zero_point": zero, "zero_first": 1}
    if x.op in ("Mul", "Div") and with_constant(x, x.op):
        (x, scale), attrs = x.inputs, attrs | ({"divide": 1} if x.op == "Div" else {})
    named = Tensor("Quantize", (x, scale), t.shape, attrs)
    for clamp in clamps:
        named = _within(named, _limits(named), clamp)
    return named


def absorb_tail(t: Tensor, usage: Usage) -> Tensor | None:
    """A clamp, or a zero point. What is added to levels that fit a byte already is the next layer's zero point."""
    x = t.inputs[0]
    if x.op not in ("Rescale", "Quantize") or not usage.is_private(x):
        return None
    if clamp := _clamp(t):
        return _within(x, _limits(x), clamp)
    zero, (low, high) = _level(t, "Add"), _limits(x)
    least, most = bounds(x) or (low, high)
    is_stored = (least >= -128 and most == 127) or (least >= 0 and most == 255 and zero != -128)
    if not zero or abs(zero) > _MAX_ZERO_POINT or "zero_point" in x.attrs or is_stored:
        return None
    return _within(with_attrs(x, zero_point=zero), (low + zero, high + zero), (-math.inf, math.inf))


def drop_clamp(t: Tensor, usage: Usage) -> Tensor | None:
    """One that no level can reach."""
    clamp = _clamp(t)
    found = clamp and bounds(t.inputs[0])
    return t.inputs[0] if clamp and found and clamp[0] <= found[0] and found[1] <= clamp[1] else None


def drop_round_trip(t: Tensor, usage: Usage) -> Tensor | None:
    """Levels that one kernel stores as integers, and the next one reads."""
    stored = t.inputs[0]
    if t.op == stored.op == "Cast" and stored.inputs[0].dtype == t.dtype and fits(stored.inputs[0], stored.dtype):
        return stored.inputs[0]
    return None


def sink_past_table(t: Tensor, usage: Usage) -> Tensor | None:
    """table[move(x)] = move(table[x])."""
    move = t.inputs[0]
    if t.op != "Lookup" or move.op not in MOVES or not usage.is_private(move):
        return None
    (x,) = move.inputs
    return with_inputs(move, Tensor("Lookup", (x, t.inputs[1]), x.shape, t.attrs, t.dtype))


RULES = (name_quantize, absorb_tail, drop_clamp, drop_round_trip, sink_past_table)
