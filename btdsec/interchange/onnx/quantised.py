"""Quantised operators, in both of ONNX's forms: roundings around float operators (QDQ), and integer ones (QOperator).

An 8-bit tensor is held as whole floats. Sums of their products are then exact, and a float rescales them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import helper

from btdsec.graph.ir import FLOAT
from btdsec.interchange import layers, moves
from btdsec.interchange.onnx.layers import Product, convolution, general_product, matrix_product, per_output, pool
from btdsec.interchange.onnx.node import Levels, Node, Reader
from btdsec.interchange.values import Operand, UnreadableError, Value, cast, clamped, fixed, pointwise, varying


def _parameter(node: Node, index: int, rank: int = 1, axis: int = 0) -> np.ndarray:
    """A scale or a zero point, which broadcasts along one axis of a tensor."""
    if node.optional(index) is None:
        return np.zeros((), FLOAT)
    value = fixed(node[index], "scale and zero point").astype(FLOAT)
    return value.reshape(()) if value.size == 1 else np.moveaxis(value.reshape(-1, *(1,) * (rank - 1)), 0, axis)


def _centred(node: Node, index: int, zero_index: int, axis: int = 0) -> Operand:
    x = cast(node[index], FLOAT)
    zero = _parameter(node, zero_index, x.ndim, axis)
    return x - zero if isinstance(x, np.ndarray) else pointwise("Add", x, -zero) if zero.any() else x


def _rounded(node: Node, steps: Operand, zero_index: int, axis: int = 0) -> Operand:
    """To the nearest level of the zero point's type."""
    stated = helper.tensor_dtype_to_np_dtype(node.get("output_dtype") or 2)
    dtype = stated if node.optional(zero_index) is None else node.input_type(zero_index)
    if dtype.kind not in "iu" or dtype.itemsize > 2:
        raise UnreadableError(f"rounds to {dtype.name}")
    zero, limits = _parameter(node, zero_index, steps.ndim, axis), np.iinfo(dtype)
    if isinstance(steps, np.ndarray):
        return np.clip(steps.round() + zero, limits.min, limits.max).astype(dtype)
    node.gives(dtype)
    node.rounds = True
    return clamped(pointwise("Add", pointwise("Round", steps), zero), limits.min, limits.max)


def _quantise(node: Node) -> Operand:
    node.require("block_size", 0)
    node.get("saturate")  # it concerns 8-bit floats
    x, axis = node[0], node.get("axis", 1)
    scale = _parameter(node, 1, x.ndim, axis)
    return _rounded(node, x / scale if isinstance(x, np.ndarray) else pointwise("Mul", x, 1 / scale), 2, axis)


def _dequantise(node: Node) -> Operand:
    node.require("block_size", 0)
    axis = node.get("axis", 1)
    counts, scale = _centred(node, 0, 2, axis), _parameter(node, 1, node[0].ndim, axis)
    node.scope.levels[node.proto.output[0]] = Levels(counts, scale, node.proto.input[0])
    return counts * scale if isinstance(counts, np.ndarray) else pointwise("Mul", counts, scale)


def _sums(product: Product, node: Node, x: tuple[int, int], weight: tuple[int, int]) -> Value:
    """`x` and `weight` give the place of an operand among the inputs, and that of its zero point."""
    axis = 0 if product is convolution or node.get("transB") else -1
    return product(node, _centred(node, *x), _centred(node, *weight, axis))[0]


def _integer(product: Product, node: Node) -> Value:
    node.gives(np.dtype("int32"))
    return _sums(product, node, (0, 2), (1, 3))


def _linear(product: Product, node: Node, bias_index: int = 8, scale_index: int = 6) -> Operand:
    total, scale = _sums(product, node, (0, 2), (3, 5)), _parameter(node, 1) * _parameter(node, 4)
    if node.optional(bias_index) is not None:
        total = pointwise("Add", total, per_output(product, cast(node[bias_index], FLOAT), total))
    if node.optional(scale_index) is None:
        return pointwise("Mul", total, per_output(product, np.asarray(scale), total))
    scale = np.asarray(scale / _parameter(node, scale_index))
    return _rounded(node, pointwise("Mul", total, per_output(product, scale, total)), scale_index + 1)


def _real(node: Node, index: int) -> Operand:
    """An input whose scale and zero point follow it."""
    counts, scale = _centred(node, index, index + 2), _parameter(node, index + 1)
    return counts * scale if isinstance(counts, np.ndarray) else pointwise("Mul", counts, scale)


def _in_floats(compute: Callable[[Node], Operand], scale_index: int) -> Reader:
    """onnxruntime's own operators, which its quantiser writes where the standard has none."""

    def read(node: Node) -> Operand:
        node.require("channels_last", 0)
        return _rounded(node, pointwise("Mul", compute(node), 1 / _parameter(node, scale_index)), scale_index + 1)

    return read


def _average_pool(node: Node) -> Value:
    node.inputs[0] = _real(node, 0)
    return pool("AveragePool", node)


_VENDOR: dict[str, Reader] = {
    "DequantizeLinear": _dequantise,
    "QGemm": partial(_linear, general_product, bias_index=6, scale_index=7),
    "QLinearAdd": _in_floats(lambda n: pointwise("Add", _real(n, 0), _real(n, 3)), 6),
    "QLinearAveragePool": _in_floats(_average_pool, 3),
    "QLinearConcat": _in_floats(
        lambda n: moves.joined([_real(n, index) for index in range(2, len(n.inputs), 3)], n.get("axis")), 0
    ),
    "QLinearGlobalAveragePool": _in_floats(
        lambda n: layers.reduced("ReduceMean", varying(_real(n, 0)), range(2, n.x.ndim), True), 3
    ),
    "QLinearLeakyRelu": _in_floats(lambda n: pointwise("LeakyRelu", _real(n, 0), alpha=n.get("alpha", 0.01)), 3),
    "QLinearMul": _in_floats(lambda n: pointwise("Mul", _real(n, 0), _real(n, 3)), 6),
    "QLinearSigmoid": _in_floats(lambda n: pointwise("Sigmoid", _real(n, 0)), 3),
    "QuantizeLinear": _quantise,
}
OPERATORS: dict[str, Reader] = {
    **{f"com.microsoft.{op}": reader for op, reader in _VENDOR.items()},
    "ConvInteger": partial(_integer, convolution),
    "DequantizeLinear": _dequantise,
    "MatMulInteger": partial(_integer, matrix_product),
    "QLinearConv": partial(_linear, convolution),
    "QLinearMatMul": partial(_linear, matrix_product),
    "QuantizeLinear": _quantise,
}
