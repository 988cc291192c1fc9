"""A model file's tensors, held in graph tensors.

A file may move its batch axis, lack one, or keep its channels last. A graph keeps the batch first and apart, and its
windows want the channels next. So a `Value` notes where each of the file's axes lies in its tensor. A transpose then
costs nothing, and elements move only when an operator needs them in another order.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from btdsec.graph.ir import FLOAT, Shape, Tensor, constant, elementwise, reshape, transpose
from btdsec.graph.ops import aligned
from btdsec.tracer.limits import TENSOR_RANK, TENSOR_SIZE

Axes = tuple[int, ...]


class UnreadableError(Exception):
    """An operator is used in a way that no graph expresses. The message completes "The operator ..."."""


@dataclass(frozen=True)
class Value:
    tensor: Tensor
    axes: Axes  # for each of the file's axes, the tensor's axis. Where none is 0, the tensor has a batch axis besides

    def __post_init__(self) -> None:
        if min(bounded(self.tensor.shape)) < 1:
            raise UnreadableError("gives an empty tensor")

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape[axis] for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype


Operand = Value | np.ndarray  # an array does not depend on the input


def bounded(shape: Iterable[Any]) -> Shape:
    """The shape in plain integers, if a tensor may be so large."""
    lengths = tuple(map(int, shape))
    TENSOR_RANK.check(len(lengths))
    TENSOR_SIZE.check(FLOAT.itemsize * math.prod(max(abs(length), 1) for length in lengths))
    return lengths


def fixed(x: Operand | None, role: str) -> np.ndarray:
    if not isinstance(x, np.ndarray):
        raise UnreadableError(f"needs a constant for its {role}")
    return x


def varying(x: Operand | None) -> Value:
    if not isinstance(x, Value):
        raise UnreadableError("is applied to a constant")
    return x


def axis_of(axis: int, rank: int) -> int:
    """Counted from the front. Raises IndexError for one that is out of range."""
    return range(rank)[axis]


def row_major(shape: Shape) -> Axes:
    """The file's own order. A first axis of length 1 is the batch."""
    first = int(len(shape) < 2 or shape[0] != 1)
    return tuple(range(first, first + len(shape)))


def stored_shape(shape: Shape, axes: Axes) -> Shape:
    lengths = dict(zip(axes, shape, strict=True))
    return tuple(lengths.get(axis, 1) for axis in range(max(axes, default=0) + 1))


def source(shape: Shape, dtype: np.dtype) -> Value:
    shape = shape or (1,)
    return Value(Tensor("Input", (), stored_shape(shape, row_major(shape)), {}, dtype), row_major(shape))


def port(x: Value) -> Tensor:
    """With its elements in the file's order, behind a batch axis."""
    tensor = held(x, row_major(x.shape))
    return tensor if x.shape else reshape(tensor, (1, 1))


def held(x: Operand, axes: Axes) -> Tensor:
    """The tensor that holds `x` along `axes`. Where those are more than it has, it gains axes as in broadcasting."""
    missing = len(axes) - x.ndim
    shape = stored_shape((1,) * missing + x.shape, axes)
    if isinstance(x, np.ndarray):
        return constant(aligned(x, len(axes)).transpose(np.argsort(axes)).reshape(shape) if x.ndim else x, x.dtype)
    long = [old for _, old in sorted(zip(axes[missing:], x.axes, strict=True)) if x.tensor.shape[old] > 1]
    if long == sorted(long):
        return reshape(x.tensor, shape)
    unit = [axis for axis, length in enumerate(x.tensor.shape) if length == 1]
    if len(shape) != len(x.tensor.shape):
        return reshape(transpose(x.tensor, (*unit, *long)), shape)
    return transpose(x.tensor, tuple((long if length > 1 else unit).pop(0) for length in shape))


def off_batch(x: Value, used: Iterable[int]) -> Value:
    """The same value, with none of the `used` axes held as the batch."""
    if all(x.axes[axis] for axis in used):
        return x
    axes = tuple(axis + 1 for axis in x.axes)
    return Value(held(x, axes), axes)


def layout_for(shape: Shape, operands: Sequence[Operand]) -> Axes:
    """That of the largest operand that can hold a result of this shape, so that the fewest elements move."""
    fitting = [
        x for x in operands if isinstance(x, Value) and x.ndim == len(shape) and stored_shape(shape, x.axes)[0] == 1
    ]
    return max(fitting, key=lambda x: math.prod(x.shape)).axes if fitting else row_major(shape)


def pointwise(op: str, *operands: Operand | float, dtype: Any = None, **attrs: Any) -> Value:
    """An element-wise operator. A number takes the type of the last operand that varies."""
    like = varying(next((x for x in reversed(operands) if isinstance(x, Value)), None)).dtype
    arrays = [x if isinstance(x, Operand) else np.asarray(x, FLOAT if like.kind == "b" else like) for x in operands]
    axes = layout_for(bounded(np.broadcast_shapes(*(x.shape for x in arrays))), arrays)
    tensors = [held(x, axes) for x in arrays]
    return Value(elementwise(op, *tensors, dtype=dtype and np.dtype(dtype), **attrs), axes)


def held_type(dtype: np.dtype) -> np.dtype:
    """The graph computes in float32 on all floats, and on 8-bit and 16-bit integers too."""
    if dtype.kind not in "fiub":
        raise UnreadableError(f"holds the type {dtype.name}")
    return FLOAT if dtype.kind == "f" or (dtype.kind != "b" and dtype.itemsize < 4) else dtype


def cast(x: Operand, dtype: Any) -> Operand:
    if x.dtype == dtype:
        return x
    return x.astype(dtype) if isinstance(x, np.ndarray) else pointwise("Cast", x, dtype=dtype)


def clamped(x: Value, low: float, high: float) -> Value:
    x = pointwise("Max", x, low) if low > -math.inf else x
    return pointwise("Min", x, high) if high < math.inf else x
