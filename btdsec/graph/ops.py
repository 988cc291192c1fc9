"""Families of operators, and questions about constants.

Three operators stand for a few ONNX nodes each, since PyTorch and people know them as one: Linear (x, weight as
[out, in], optional bias), Silu and ChannelShuffle (groups). A reduction with `keepdims=0` drops its axes.
"""

from __future__ import annotations

import numpy as np

from btdsec.graph.ir import Shape, Tensor

ACTIVATIONS = frozenset(
    {"Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "Silu", "HardSigmoid", "HardSwish"}
    | {"Gelu", "Elu", "Softplus", "Mish"}
)
ARITHMETIC = frozenset(
    {"Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "Neg", "Abs", "Exp", "Log", "Sqrt", "Erf", "Floor", "Ceil"}
    | {"Round", "Sin", "Cos", "Sign", "Less", "LessOrEqual", "Equal", "Not", "And", "Or", "Where", "Cast"}
)
ELEMENTWISE = ACTIVATIONS | ARITHMETIC
BROADCASTING = ELEMENTWISE | {"Rescale", "Quantize", "Dequantize"}
REDUCTIONS = frozenset({"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"})
MOVES = frozenset({"Reshape", "Transpose"})
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Linear", "MatMul", "QuantConv", "QuantLinear"})
QUANTISED = frozenset({"QuantConv", "QuantLinear", "Rescale", "Quantize", "Dequantize", "Lookup"})
SCHEMES = ("double", "double_up", "single", "floor", "divide", "truncate")  # of a Rescale
ROUNDINGS = ("even", "away", "up", "floor", "truncate")  # of a Quantize

# Compilers start a maximum from the lowest finite float, or from minus infinity.
HUGE = 1e38
_TILE = 256


def is_constant(tensor: Tensor) -> bool:
    return tensor.op == "Constant"


def variables(tensor: Tensor) -> list[Tensor]:
    """The inputs that are not constants."""
    return [source for source in tensor.inputs if not is_constant(source)]


def scalar(tensor: Tensor) -> float | None:
    return tensor.value.item() if is_constant(tensor) and tensor.value.size == 1 else None


def with_constant(tensor: Tensor, op: str) -> tuple[Tensor, np.ndarray] | None:
    """(x, c) if the tensor is `op(x, c)` for a constant c that does not widen x."""
    if tensor.op == op and is_constant(tensor.inputs[1]) and tensor.inputs[0].shape == tensor.shape:
        return tensor.inputs[0], tensor.inputs[1].value
    return None


def aligned(value: np.ndarray, rank: int) -> np.ndarray:
    """With the leading axes that broadcasting would add."""
    return value.reshape((1,) * (rank - value.ndim) + value.shape)


def compact(value: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to the same values."""
    for axis in range(value.ndim):
        first = value[(slice(None),) * axis + (slice(1),)]
        if value.shape[axis] > 1 and (value == first).all():
            value = first
    while value.ndim and value.shape[0] == 1:
        value = value.reshape(value.shape[1:])
    return value


def along(value: np.ndarray, shape: Shape, axes: range) -> np.ndarray | None:
    """The constant with just the given axes of `shape`, or None if it varies along another."""
    value = aligned(value, len(shape))
    if any(length > 1 and axis not in axes for axis, length in enumerate(value.shape)):
        return None
    return np.broadcast_to(value.reshape(value.shape[axes.start : axes.stop]), shape[axes.start : axes.stop])


def per_channel(value: np.ndarray, shape: Shape) -> np.ndarray | None:
    return along(value, shape, range(1, 2)) if len(shape) > 1 else None


def contiguous(value: np.ndarray) -> np.ndarray:
    """Row-major and aligned, copied only if need be."""
    if value.ndim != 2 or value.flags.c_contiguous:
        return np.require(value, requirements=["C", "A"])
    # numpy transposes a large matrix several times slower, as every element misses the cache.
    copy = np.empty(value.shape, value.dtype)
    for row in range(0, value.shape[0], _TILE):
        for column in range(0, value.shape[1], _TILE):
            tile = np.s_[row : row + _TILE, column : column + _TILE]
            copy[tile] = value[tile]
    return copy
