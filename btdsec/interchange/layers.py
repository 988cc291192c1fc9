"""Windows, products and reductions. Shapes are in ONNX's order, with the channels before the spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from btdsec.graph.ir import Shape, Tensor, constant
from btdsec.interchange.moves import reshaped, squeezed, unsqueezed
from btdsec.interchange.values import (
    Operand,
    UnreadableError,
    Value,
    axis_of,
    bounded,
    held,
    off_batch,
    pointwise,
    row_major,
    stored_shape,
    varying,
)

REDUCTIONS: dict[str, Any] = {
    "ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceMax": np.max, "ReduceMin": np.min, "ReduceProd": np.prod,
}  # fmt: skip


@dataclass(frozen=True)
class Geometry:
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Shape | str  # all before and then all after, or SAME_UPPER or SAME_LOWER

    def __post_init__(self) -> None:
        if min(*self.kernel, *self.strides, *self.dilations) < 1:
            raise ValueError("a kernel, stride or dilation is not positive")
        bounded(self.span)

    @property
    def span(self) -> np.ndarray:
        return (np.array(self.kernel) - 1) * self.dilations + 1

    def padding(self, lengths: Shape) -> np.ndarray:
        """A row for before and a row for after, around a map of these lengths."""
        if not isinstance(self.pads, str):
            return np.reshape(self.pads, (2, len(lengths)))
        total = np.maximum((np.array(lengths) - 1) // self.strides * self.strides + self.span - lengths, 0)
        return np.array([total // 2, total - total // 2])[:: -1 if self.pads == "SAME_LOWER" else 1]

    def attributes(self, pads: np.ndarray) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "pads": tuple(pads.ravel().tolist())}

    def positions(self, lengths: Shape, ceil_mode: bool = False) -> Shape:
        pads = self.padding(lengths)
        room = lengths + pads.sum(0) - self.span
        steps = -(-room // self.strides) if ceil_mode else room // self.strides
        return bounded(steps + 1 - (ceil_mode & (steps * self.strides >= lengths + pads[0])))


def maps(x: Value) -> Tensor:
    """As a batch of channels."""
    if x.shape[0] != 1:
        raise UnreadableError(f"takes a batch of {x.shape[0]}, where one input at a time is needed")
    return held(x, tuple(range(x.ndim)))


def layer(op: str, inputs: Sequence[Tensor], shape: Sequence[int], **attrs: Any) -> Value:
    return Value(Tensor(op, tuple(inputs), bounded(shape), attrs), tuple(range(len(shape))))


def convolved(x: Value, weight: np.ndarray, geometry: Geometry, groups: int) -> Value:
    if weight.shape[1] * groups != x.shape[1] or len(weight) % groups:
        raise ValueError(f"weights of {list(weight.shape)} do not fit {x.shape[1]} channels")
    attrs = geometry.attributes(geometry.padding(x.shape[2:]))
    shape = (1, len(weight), *geometry.positions(x.shape[2:]))
    return layer("Conv", (maps(x), constant(weight)), shape, **attrs, group=groups)


def deconvolved(x: Value, weight: np.ndarray, geometry: Geometry, groups: int, lengths: Shape) -> Value:
    """`lengths` are those of the result, and settle how much is cut off or added at its end."""
    before = geometry.padding(lengths)[0]
    after = (np.array(x.shape[2:]) - 1) * geometry.strides + geometry.span - before - lengths
    attrs = geometry.attributes(np.array([before, np.maximum(after, 0)]))
    attrs |= {"group": groups, "output_padding": tuple(np.maximum(-after, 0).tolist())}
    return layer("ConvTranspose", (maps(x), constant(weight)), (1, weight.shape[1] * groups, *lengths), **attrs)


def with_bias(x: Value, bias: Operand | None) -> Value:
    return x if bias is None else pointwise("Add", x, by_channel(bias, x.ndim))


def by_channel(vector: Operand, rank: int) -> Operand:
    return reshaped(vector, (-1, *(1,) * (rank - 2)))


def pooled(op: str, x: Value, geometry: Geometry, **options: int) -> Value:
    shape = (*x.shape[:2], *geometry.positions(x.shape[2:], bool(options.get("ceil_mode"))))
    attrs = geometry.attributes(geometry.padding(x.shape[2:])) | {key: 1 for key, on in options.items() if on}
    return layer(op, (maps(x),), shape, kernel_shape=geometry.kernel, **attrs)


def resized(x: Value, lengths: Sequence[int], **attrs: str) -> Value:
    return x if tuple(lengths) == x.shape[2:] else layer("Resize", (maps(x),), (*x.shape[:2], *lengths), **attrs)


def multiplied(left: Operand, right: Operand) -> Operand:
    """As numpy's matmul."""
    if right.ndim == 1:
        return squeezed(multiplied(left, unsqueezed(right, [1])), [-1])
    if left.ndim == 1:
        return squeezed(multiplied(unsqueezed(left, [0]), right), [-2])
    if left.shape[-1] != right.shape[-2]:
        raise ValueError(f"{list(left.shape)} cannot be multiplied by {list(right.shape)}")
    shape = bounded((*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]))
    if isinstance(right, np.ndarray) and right.ndim == 2:
        left = off_batch(varying(left), [-1])
        axes = left.axes if left.axes[-1] == max(left.axes) else row_major(left.shape)
        inputs = (held(left, axes), constant(right))
    else:
        axes = row_major(shape) if len(shape) > 2 else (1, 2)
        inputs = (held(left, axes), held(right, axes))
    return Value(Tensor("MatMul", inputs, stored_shape(shape, axes)), axes)


def reduced(op: str, x: Operand, axes: Sequence[int], keep: bool) -> Operand:
    axes = sorted({axis_of(axis, x.ndim) for axis in axes})
    if isinstance(x, np.ndarray):
        return np.asarray(REDUCTIONS[op](x, tuple(axes), keepdims=keep), x.dtype)
    if op == "ReduceProd":
        raise UnreadableError("is applied to what depends on the input")
    if long := tuple(sorted(x.axes[axis] for axis in axes if x.shape[axis] > 1)):
        shape = tuple(1 if axis in long else length for axis, length in enumerate(x.tensor.shape))
        x = Value(Tensor(op, (x.tensor,), shape, {"axes": long}, x.dtype), x.axes)
    return x if keep or not axes else squeezed(x, axes)


def softmax(op: str, x: Value, axis: int) -> Value:
    x = off_batch(x, [axis])
    return Value(Tensor(op, (x.tensor,), x.tensor.shape, {"axis": x.axes[axis]}), x.axes)


def leaky(x: Value, slope: Operand) -> Value:
    """PReLU, in the terms from which the rewrites name it."""
    return pointwise("Add", pointwise("Max", x, 0), pointwise("Mul", pointwise("Min", x, 0), slope))


def layer_norm(x: Value, axis: int, epsilon: float) -> Value:
    """Over the axes from `axis` on, with no scale or bias."""
    shape = x.shape[axis:]
    axes = row_major(x.shape) if len(shape) < x.ndim else tuple(range(1, x.ndim + 1))
    inputs = (held(x, axes), constant(np.ones(shape)), constant(np.zeros(shape)))
    return Value(Tensor("LayerNormalization", inputs, inputs[0].shape, {"axis": -len(shape), "epsilon": epsilon}), axes)


def flattened(x: Operand, axis: int) -> Operand:
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
