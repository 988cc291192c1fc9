"""Operators that only move elements. Each also folds constants, which is how a file computes its shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from btdsec.graph.ir import Shape, Tensor, constant, reshape
from btdsec.graph.rewrites.indexing import sliced
from btdsec.interchange.values import (
    Operand,
    UnreadableError,
    Value,
    axis_of,
    bounded,
    held,
    off_batch,
    port,
    row_major,
    stored_shape,
)


def reshaped(x: Operand, wanted: Sequence[int]) -> Operand:
    """One length may be -1."""
    size, known = math.prod(x.shape), math.prod(int(length) for length in wanted if length != -1)
    shape = bounded(size // known if length == -1 else length for length in wanted)
    if math.prod(shape) != size or min(shape, default=0) < 0:
        raise ValueError(f"{list(x.shape)} does not fit {list(shape)}")
    if isinstance(x, np.ndarray):
        return x.reshape(shape)
    if shape == x.shape:
        return x
    return Value(reshape(port(x), stored_shape(shape, row_major(shape))), row_major(shape))


def squeezed(x: Operand, axes: Sequence[int] | None) -> Operand:
    """With no axes given, all of length 1 go."""
    dropped = {axis_of(axis, x.ndim) for axis in axes} if axes else {a for a, n in enumerate(x.shape) if n == 1}
    return reshaped(x, [length for axis, length in enumerate(x.shape) if axis not in dropped])


def unsqueezed(x: Operand, axes: Sequence[int]) -> Operand:
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.ndim + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshaped(x, shape)


def transposed(x: Operand, perm: Sequence[int]) -> Operand:
    if sorted(axis_of(axis, x.ndim) for axis in perm) != list(range(x.ndim)):
        raise ValueError(f"{list(perm)} is no order of {x.ndim} axes")
    return x.transpose(perm) if isinstance(x, np.ndarray) else Value(x.tensor, tuple(x.axes[axis] for axis in perm))


def cut(x: Operand, parts: dict[int, slice]) -> Operand:
    """Python's slices, by axis."""
    parts = {axis_of(axis, x.ndim): part for axis, part in parts.items()}
    if isinstance(x, np.ndarray):
        return np.asarray(x[tuple(parts.get(axis, slice(None)) for axis in range(x.ndim))])
    ranges = [range(length) for length in x.tensor.shape]
    for axis, part in parts.items():
        ranges[x.axes[axis]] = range(x.shape[axis])[part]
    if not all(ranges):
        raise UnreadableError("gives an empty tensor")
    return Value(sliced(x.tensor, ranges), x.axes)


def split(x: Operand, axis: int, lengths: Sequence[int]) -> list[Operand]:
    if sum(lengths) != x.shape[axis]:
        raise ValueError(f"parts of {list(lengths)} do not make up {x.shape[axis]}")
    ends = np.cumsum(lengths).tolist()
    return [cut(x, {axis: slice(end - length, end)}) for end, length in zip(ends, lengths, strict=True)]


def joined(parts: Sequence[Operand], axis: int) -> Operand:
    parts = [part for part in parts if math.prod(part.shape)] or parts
    axis, shape = axis_of(axis, parts[0].ndim), list(parts[0].shape)
    if len({(part.shape[:axis], part.shape[axis + 1 :], part.ndim) for part in parts}) > 1:
        raise ValueError("its parts differ in shape")
    shape[axis] = sum(part.shape[axis] for part in parts)
    total, lead = bounded(shape), next((part for part in parts if isinstance(part, Value)), None)
    if lead is None:
        return np.concatenate([part for part in parts if isinstance(part, np.ndarray)], axis)
    if len(parts) == 1:
        return lead
    axes = off_batch(lead, [axis]).axes
    tensors = tuple(held(part, axes) for part in parts)
    return Value(Tensor("Concat", tensors, stored_shape(total, axes), {"axis": axes[axis]}, lead.dtype), axes)


def padded(x: Value, before: Sequence[int], after: Sequence[int], mode: str = "constant", fill: float = 0) -> Value:
    used = [axis for axis in range(x.ndim) if before[axis] or after[axis]]
    if not used:
        return x
    x = off_batch(x, used)
    if mode != "constant" and min(x.axes[axis] for axis in used) < 2:  # PyTorch mirrors only behind the channels
        raise UnreadableError(f"pads the channels in the mode {mode}")
    pads = np.zeros((2, len(x.tensor.shape)), int)
    pads[:, list(x.axes)] = before, after
    attrs = {"pads": tuple(pads.ravel().tolist()), "mode": mode, "value": fill}
    return Value(Tensor("Pad", (x.tensor,), bounded(x.tensor.shape + pads.sum(0)), attrs, x.dtype), x.axes)


def expanded(x: Operand, wanted: Sequence[int]) -> Operand:
    shape = bounded(np.broadcast_shapes(x.shape, bounded(wanted)))
    if isinstance(x, np.ndarray):
        return np.broadcast_to(x, shape)
    if math.prod(shape) == math.prod(x.shape):
        return reshaped(x, shape)
    axes = row_major(shape)
    return Value(Tensor("Expand", (held(x, axes),), stored_shape(shape, axes), {}, x.dtype), axes)


def tiled(x: Operand, repeats: Sequence[int]) -> Operand:
    pairs = list(zip(map(int, repeats), x.shape, strict=True))
    apart = reshaped(x, [length for _, own in pairs for length in (1, own)])
    return reshaped(expanded(apart, [length for pair in pairs for length in pair]), [n * own for n, own in pairs])


def gathered(table: Operand, indices: Operand, axis: int) -> Operand:
    axis = axis_of(axis, table.ndim)
    shape: Shape = bounded((*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]))
    if isinstance(indices, Value):
        if axis or isinstance(table, Value):
            raise UnreadableError("looks up something other than the rows of a constant")
        rows = port(indices)
        found = Tensor("Gather", (constant(table, table.dtype), rows), (*rows.shape, *table.shape[1:]), {}, table.dtype)
        return reshaped(Value(found, tuple(range(len(found.shape)))), shape)
    if isinstance(table, np.ndarray):
        return np.asarray(table.take(indices, axis))
    table, places = off_batch(table, [axis]), np.arange(table.shape[axis])[indices.ravel()]
    lengths = stored_shape((*table.shape[:axis], len(places), *table.shape[axis + 1 :]), table.axes)
    inputs = (table.tensor, constant(places, np.dtype("int64")))
    return reshaped(
        Value(Tensor("Gather", inputs, lengths, {"axis": table.axes[axis]}, table.dtype), table.axes), shape
    )


def regrouped(x: Operand, digits: Sequence[int], perm: Sequence[int], shape: Sequence[int]) -> Operand:
    """Split the axes into `digits`, reorder those, and join them again, as from depth to space."""
    return reshaped(transposed(reshaped(x, digits), perm), shape)
