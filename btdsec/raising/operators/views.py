"""Operators that only move elements, found from the index that each element is read from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from btdsec.graph.ir import Shape, Tensor, constant, reshape, transpose
from btdsec.raising.sampling.sampled_tensor import Sampled, flat, index_line, require, unflat

INDEX = np.dtype("int64")
Digit = tuple[int, int]  # length, stride


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def sliced(x: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
    if length == x.shape[axis]:
        return x
    attrs = {"starts": (start,), "ends": (start + step * (length - 1) + 1,), "axes": (axis,), "steps": (step,)}
    return Tensor("Slice", (x,), resized(x.shape, axis, length), attrs, x.dtype)


def padded(x: Tensor, axis: int, before: int, after: int, value: float = 0.0, mode: str = "constant") -> Tensor:
    if not before and not after:
        return x
    zeros = (0,) * len(x.shape)
    attrs = {"pads": resized(zeros, axis, before) + resized(zeros, axis, after), "mode": mode, "value": value}
    return Tensor("Pad", (x,), resized(x.shape, axis, before + x.shape[axis] + after), attrs, x.dtype)


def expanded(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else Tensor("Expand", (x,), shape, {}, x.dtype)


def gathered(x: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    return Tensor(
        "Gather", (x, constant(indices, INDEX)), resized(x.shape, axis, len(indices)), {"axis": axis}, x.dtype
    )


def arranged(x: Tensor, axes: Sequence[int], shape: Shape) -> Tensor:
    """`x` holds these axes of `shape`, in this order and perhaps merged; the others have length 1."""
    axes = [axis for axis in axes if shape[axis] > 1]
    if axes != sorted(axes):
        x = reshape(x, (1, *[shape[axis] for axis in axes]))
        x = transpose(x, (0, *[axes.index(axis) + 1 for axis in sorted(axes)]))
    return reshape(x, (1, *shape))


def view_of(source: Tensor, indices: Sampled[int]) -> Tensor:
    """The tensor whose elements are `source`'s at these flat indices. It may need broadcasting."""
    values = np.array(indices.values)
    if math.prod(source.shape) == math.prod(indices.shape) and (values == flat(indices.points, indices.shape)).all():
        return reshape(source, (1, *indices.shape))
    lines = [index_line(indices, axis) - values[0] for axis in range(len(indices.shape))]
    if (values[0] + sum(line[column] for line, column in zip(lines, indices.points.T, strict=True)) == values).all():
        return view(source, int(values[0] + sum(line[0] for line in lines)), [line - line[0] for line in lines])
    table = np.array(indices.everywhere(range(len(indices.shape))))
    return reshape(view(source, int(table[0]), [table - table[0]]), (1, *indices.shape))


def view(source: Tensor, offset: int, steps: Sequence[np.ndarray]) -> Tensor:
    """Element (i, j, ...) is the source's at flat index `offset + steps[0][i] + steps[1][j] + ...`."""
    steps = [line if line.any() else line[:1] for line in steps]
    shape = tuple(len(line) for line in steps)
    lowest, highest = (offset + sum(extreme(line) for line in steps) for extreme in (np.min, np.max))
    require(lowest >= 0 and highest < math.prod(source.shape), "its reads follow no pattern")
    result = _by_axes(source, offset, steps, gather=False) or _by_digits(source, offset, steps)
    result = result or _by_axes(source, offset, steps, gather=True)
    if result is None:
        table = offset + sum(np.meshgrid(*steps, indexing="ij", sparse=True))
        result = gathered(reshape(source, (1, math.prod(source.shape))), 1, np.ravel(table))
    return reshape(result, (1, *shape))


def _by_axes(source: Tensor, offset: int, steps: Sequence[np.ndarray], *, gather: bool) -> Tensor | None:
    """Each axis runs along one of the source's."""
    picks = list(unflat(np.array([offset]), source.shape).T)
    owners: dict[int, int] = {}
    for axis, line in enumerate(steps):
        coordinates = unflat(offset + line, source.shape).T
        moving = np.flatnonzero(np.ptp(coordinates, axis=1)).tolist()
        if len(moving) > 1 or owners.keys() & moving:
            return None
        for own in moving:
            owners[own], picks[own] = axis, coordinates[own]
    result, nearest = source, []
    for axis, pick in enumerate(picks):
        length, step = source.shape[axis], int(pick[1] - pick[0]) if len(pick) > 1 else 1
        if step > 0 and (np.diff(pick) == step).all():
            result = sliced(result, axis, int(pick[0]), len(pick), step)
        elif axis > 1 and (pick == np.arange(len(pick)) * length // len(pick)).all():
            nearest.append(axis)
        elif edge := _edge_padding(pick, length):
            result = padded(result, axis, *edge[:2], mode=edge[2])
        elif gather:
            result = gathered(result, axis, pick)
        else:
            return None
    if nearest:
        attrs = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        result = Tensor("Resize", (result,), tuple(len(pick) for pick in picks), attrs)
    return arranged(result, [owners[own] for own in sorted(owners)], tuple(len(line) for line in steps))


def _edge_padding(pick: np.ndarray, length: int) -> tuple[int, int, str] | None:
    extra = len(pick) - length
    for mode in ("reflect", "edge") if 0 < extra < 2 * length else ():
        for before in range(extra + 1):
            if (
                max(before, extra - before) < length
                and (np.pad(np.arange(length), (before, extra - before), mode) == pick).all()
            ):
                return before, extra - before, mode
    return None


def digits_of(line: np.ndarray) -> list[Digit] | None:
    """The mixed-radix digits, outermost first, in which a line that starts at 0 is linear."""
    if len(line) == 1:
        return []
    breaks = np.flatnonzero(line != line[1] * np.arange(len(line)))
    length = int(breaks[0]) if len(breaks) else len(line)
    if len(line) % length or (line.reshape(-1, length) != line[::length, None] + line[:length]).any():
        return None
    outer = digits_of(line[::length])
    return None if outer is None else [*outer, (length, int(line[1]))]


def _by_digits(source: Tensor, offset: int, steps: Sequence[np.ndarray]) -> Tensor | None:
    """Reshape, slice, transpose, reshape."""
    digits: list[Digit] = []
    for line in steps:
        own = digits_of(line)
        if own is None:
            return None
        for length, stride in own:  # neighbours that continue each other are one digit
            merges = bool(digits) and digits[-1][1] == length * stride
            digits.append((digits.pop()[0] * length if merges else length, stride))
    order = sorted(range(len(digits)), key=lambda k: -digits[k][1])
    strides = [math.prod(source.shape), *[digits[k][1] for k in order], 1]
    if min(strides) <= 0 or any(outer % inner for outer, inner in pairwise(strides)):
        return None
    shape = tuple(outer // inner for outer, inner in pairwise(strides))
    result = reshape(source, (1, *shape))
    lengths = [*[digits[k][0] for k in order], 1]
    for axis, (start, length) in enumerate(zip(unflat(np.array([offset]), shape)[0].tolist(), lengths, strict=True)):
        if start + length > shape[axis]:
            return None
        result = sliced(result, axis + 1, start, length)
    return arranged(result, order, tuple(length for length, _ in digits))
