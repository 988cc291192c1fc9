"""Slices, concatenations and gathers that say something simpler."""

from __future__ import annotations

import numpy as np

from btdsec.graph.ir import Tensor
from btdsec.graph.ops import compact, is_constant, scalar, variables
from btdsec.graph.rewrites.engine import Usage, with_inputs


def kept(t: Tensor) -> list[range]:
    """The indices that a Slice keeps, on every axis."""
    ranges = [range(length) for length in t.inputs[0].shape]
    for start, end, axis, step in zip(*(t.attrs[key] for key in ("starts", "ends", "axes", "steps")), strict=True):
        ranges[axis] = ranges[axis][start:end:step]
    return ranges


def sliced(x: Tensor, ranges: list[range]) -> Tensor:
    cut = {axis: r for axis, r in enumerate(ranges) if r != range(x.shape[axis])}
    # A negative end counts from the back, so running off the front needs one that is out of range.
    ends = (r[-1] + 1 if r.step > 0 else r[-1] - 1 if r[-1] else -x.shape[axis] - 1 for axis, r in cut.items())
    attrs = {"starts": tuple(r.start for r in cut.values()), "ends": tuple(ends), "axes": tuple(cut)}
    attrs["steps"] = tuple(r.step for r in cut.values())
    return Tensor("Slice", (x,), tuple(map(len, ranges)), attrs, x.dtype) if cut else x


def simplify_slice(t: Tensor, usage: Usage) -> Tensor | None:
    """A slice of everything, of a slice, or of one part of a concatenation."""
    if t.op != "Slice":
        return None
    (x,), ranges = t.inputs, kept(t)
    if x.op == "Slice":
        pairs = zip(kept(x), ranges, strict=True)
        return sliced(x.inputs[0], [first[r.start :: r.step][: len(r)] for first, r in pairs])
    if x.op == "Concat":
        axis, start = x.attrs["axis"], 0
        r = ranges[axis]
        for part in x.inputs:
            if not is_constant(part) and start <= min(r) and max(r) < start + part.shape[axis]:
                ranges[axis] = range(r.start - start, r.stop - start, r.step)
                return sliced(part, ranges)
            start += part.shape[axis]
    return x if sliced(x, ranges) is x else None


def flatten_concat(t: Tensor, usage: Usage) -> Tensor | None:
    if t.op != "Concat":
        return None
    parts: list[Tensor] = []
    for x in t.inputs:
        nested = x.op == "Concat" and x.attrs["axis"] == t.attrs["axis"] and usage.is_private(x)
        parts += x.inputs if nested else [x]
    return parts[0] if len(parts) == 1 else with_inputs(t, *parts) if len(parts) > len(t.inputs) else None


def concat_as_pad(t: Tensor, usage: Usage) -> Tensor | None:
    """One tensor between blocks of one constant."""
    if t.op != "Concat" or len(variables(t)) != 1:
        return None
    fills = [compact(x.value) for x in t.inputs if is_constant(x)]
    if not fills or any(fill.ndim or fill != fills[0] for fill in fills):
        return None
    (x,), axis = variables(t), t.attrs["axis"]
    pads = np.zeros((2, len(t.shape)), int)
    pads[0, axis] = sum(part.shape[axis] for part in t.inputs[: t.inputs.index(x)])
    pads[1, axis] = t.shape[axis] - x.shape[axis] - pads[0, axis]
    attrs = {"pads": tuple(pads.ravel().tolist()), "mode": "constant", "value": fills[0].item()}
    return Tensor("Pad", (x,), t.shape, attrs, t.dtype)


def gather_as_slice(t: Tensor, usage: Usage) -> Tensor | None:
    """Constant indices that rise in even steps."""
    if t.op != "Gather" or not is_constant(t.inputs[1]) or len(t.inputs[1].shape) != 1:
        return None
    x, axis = t.inputs[0], t.attrs.get("axis", 0)
    indices = (t.inputs[1].value % x.shape[axis]).tolist()
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if step < 1 or indices != list(run := range(indices[0], indices[-1] + 1, step)):
        return None
    return sliced(x, [run if other == axis else range(length) for other, length in enumerate(x.shape)])


def drop_wraparound(t: Tensor, usage: Usage) -> Tensor | None:
    """Gather counts a negative index from the end by itself, so where(i < 0, i + n, i) is just i."""
    if t.op != "Gather" or t.inputs[1].op != "Where":
        return None
    (table, choice), length = t.inputs, t.inputs[0].shape[t.attrs.get("axis", 0)]
    test, wrapped, index = choice.inputs
    if test.op == "Not":
        test, wrapped, index = test.inputs[0], index, wrapped
    if test.op not in ("Less", "LessOrEqual"):
        return None
    strict = test.op == "Less"
    if is_constant(test.inputs[0]):  # 0 <= i, or -1 < i
        (bound, tested), edge, wrapped, index = test.inputs, -strict, index, wrapped
    else:  # i < 0, or i <= -1
        (tested, bound), edge = test.inputs, strict - 1
    wraps = wrapped.op == "Add" and wrapped.inputs[0] is index and scalar(wrapped.inputs[1]) == length
    return with_inputs(t, table, index) if wraps and tested is index and scalar(bound) == edge else None


RULES = (simplify_slice, flatten_concat, concat_as_pad, gather_as_slice, drop_wraparound)
