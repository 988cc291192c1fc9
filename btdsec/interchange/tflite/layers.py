"""Convolutions, products, pools and reductions. TFLite keeps the channels last."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from btdsec.graph.ir import FLOAT, Shape
from btdsec.graph.windows import Window
from btdsec.interchange import layers, moves
from btdsec.interchange.layers import Geometry
from btdsec.interchange.tflite.fixed_point import multiplier_of, rescale, scaled, scaled_by, scaled_once
from btdsec.interchange.tflite.node import Node, Reader
from btdsec.interchange.values import (
    Operand,
    UnreadableError,
    Value,
    axis_of,
    bounded,
    clamped,
    fixed,
    pointwise,
    varying,
)

_SAME = 0  # the other padding is none
_BILINEAR_SLACK = 1 / 32  # on levels, the interpreter steps through the input by a scale that is rounded to 10 bits


def _channels_first(x: Operand) -> Value:
    return varying(moves.transposed(x, (0, 3, 1, 2)))


def _channels_last(x: Value) -> Value:
    return varying(moves.transposed(x, (0, 2, 3, 1)))


def _geometry(node: Node, kernel: Shape, dilates: bool = False) -> Geometry:
    dilations = (node.option("DilationHFactor"), node.option("DilationWFactor")) if dilates else (1, 1)
    pads = "SAME_UPPER" if node.option("Padding") == _SAME else (0, 0, 0, 0)
    return Geometry(kernel, (node.option("StrideH"), node.option("StrideW")), dilations, pads)


def _slack(node: Node, output_axis: int) -> float:
    """With 8-bit weights in a float model, the interpreter rounds the input to 1/127 of its largest element.

    That noise adds up over a sum as the norm of its weights does. This is seven of its standard deviations.
    """
    if node.is_quantised or node.records[1].dtype.kind == "f":
        return 0
    rows = np.moveaxis(fixed(node.real(1), "weight"), output_axis, 0)
    return 2 / 127 * float(np.linalg.norm(rows.reshape(len(rows), -1), axis=1).max())


def _weighted(node: Node, product: Callable[[Operand, np.ndarray], Value], data: int = 0, bias_index: int = 2) -> Value:
    """`product` sums an input and a weight, with the outputs on the last axis. The weight is input 1."""
    has_bias = node.optional(bias_index) is not None and bool(np.prod(node[bias_index].shape))
    if not node.is_quantised:
        node.slack = _slack(node, 3 if node.operator.name == "DEPTHWISE_CONV_2D" else 0)
        total = product(node[data], fixed(node.real(1), "weight"))
        return node.activated(pointwise("Add", total, node.real(bias_index)) if has_bias else total)
    grid, weights = node.grid(data), node.grid(1)
    total = product(grid.counts(node[data]), fixed(weights.counts(node[1]), "weight"))
    bias, is_dense = fixed(node[bias_index], "bias") if has_bias else 0, node.operator.name == "FULLY_CONNECTED"
    # Of the reference kernels, the uint8 convolutions multiply their scales in float32, and the dense one rounds once.
    is_old = node.result.type == "UINT8" and node.operator.name in ("CONV_2D", "DEPTHWISE_CONV_2D")
    scale = weights.scale.ravel().astype(FLOAT if is_old else float)
    factor = (grid.scale * scale).astype(float) / float(node.out.scale)
    return node.activated(scaled_once(total, factor, bias) if is_dense else varying(scaled(total, factor, bias)))


def _convolution(order: tuple[int, ...], node: Node) -> Value:
    def product(x: Operand, weight: np.ndarray) -> Value:
        weight = weight.transpose(order)
        geometry = _geometry(node, weight.shape[2:], dilates=True)
        return _channels_last(layers.convolved(_channels_first(x), weight, geometry, x.shape[3] // weight.shape[1]))

    return _weighted(node, product)


def _deconvolution(node: Node) -> Value:
    def product(x: Operand, weight: np.ndarray) -> Value:
        geometry, lengths = _geometry(node, weight.shape[1:3]), bounded(node.numbers(0)[1:3])
        return _channels_last(
            layers.deconvolved(_channels_first(x), weight.transpose(3, 0, 1, 2), geometry, 1, lengths)
        )

    return _weighted(node, product, data=2, bias_index=3)


def _dense(node: Node) -> Value:
    if node.option("WeightsFormat"):
        raise UnreadableError("has shuffled weights")

    def product(x: Operand, weight: np.ndarray) -> Value:
        rows = x if node.option("KeepNumDims") else moves.reshaped(x, (-1, weight.shape[1]))
        return varying(layers.multiplied(rows, weight.T))

    return _weighted(node, product)


def _batch_product(node: Node) -> Value:
    node.slack = _slack(node, -2 if node.option("AdjY") else -1)
    left, right = (
        moves.transposed(x, (*range(x.ndim - 2), -1, -2)) if node.option(flip) else x
        for x, flip in ((node.real(0), "AdjX"), (node.real(1), "AdjY"))
    )
    return node.from_real(varying(layers.multiplied(left, right)))


def _pool(op: str, node: Node) -> Value:
    geometry = _geometry(node, (node.option("FilterHeight"), node.option("FilterWidth")))
    y = layers.pooled(op, _channels_first(node.x), geometry)
    if op == "AveragePool" and node.is_quantised:
        counts = Window.of(y.tensor).counts(include_pad=False)
        counts = counts if np.ptp(counts) else np.asarray(counts.flat[0])
        y = rescale(pointwise("Mul", y, counts.astype(FLOAT)), counts, 0, scheme="divide")
    return clamped(_channels_last(y), *node.bounds())


def _reduce(op: str, node: Node) -> Operand:
    x, axes, keep = node[0], node.numbers(1), bool(node.option("KeepDims"))
    if not node.is_quantised or op in ("ReduceMax", "ReduceMin"):
        return layers.reduced(op, x, axes, keep)
    count = math.prod(x.shape[axis] for axis in {axis_of(axis, x.ndim) for axis in axes}) if op == "ReduceMean" else 1
    multiplier, exponent = multiplier_of(float(node.grid().scale) / float(node.out.scale))
    spare = min(count.bit_length() - 1, 31 + int(exponent))
    total = layers.reduced("ReduceSum", node.grid().counts(x), axes, keep)
    return node.activated(varying(scaled_by(total, (multiplier << spare) // count, exponent - spare)))


def _softmax(node: Node) -> Value:
    beta = node.option("Beta", 1.0)
    return node.from_real(layers.softmax("Softmax", pointwise("Mul", node.real(), beta), -1))


def _unit_length(node: Node) -> Value:
    x = varying(node.real())
    length = pointwise("Sqrt", layers.reduced("ReduceSum", pointwise("Mul", x, x), [-1], True))
    return node.from_real(pointwise("Div", x, pointwise("Max", length, 1e-6)))


def _resize(mode: str, node: Node) -> Value:
    corners, centres = node.option("AlignCorners"), node.option("HalfPixelCenters")
    if corners and centres:
        raise UnreadableError("aligns both corners and centres")
    origin = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    attrs = {"mode": mode, "coordinate_transformation_mode": origin}
    if mode == "nearest":
        attrs["nearest_mode"] = "round_prefer_ceil" if corners or centres else "floor"
    x = node.x if mode == "nearest" else node.real()
    node.slack = _BILINEAR_SLACK * (mode != "nearest" and node.is_quantised)
    y = _channels_last(layers.resized(_channels_first(x), node.numbers(1), **attrs))
    return y if mode == "nearest" else node.from_real(y)


_REDUCTIONS = {"MEAN": "Mean", "SUM": "Sum", "REDUCE_MAX": "Max", "REDUCE_MIN": "Min", "REDUCE_PROD": "Prod"}
OPERATORS: dict[str, Reader] = {
    **{name: partial(_reduce, f"Reduce{kind}") for name, kind in _REDUCTIONS.items()},
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "BATCH_MATMUL": _batch_product,
    "CONV_2D": partial(_convolution, (0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": partial(_convolution, (3, 0, 1, 2)),
    "FULLY_CONNECTED": _dense,
    "L2_NORMALIZATION": _unit_length,
    "LOG_SOFTMAX": lambda n: n.from_real(layers.softmax("LogSoftmax", varying(n.real()), -1)),
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "RESIZE_BILINEAR": partial(_resize, "linear"),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "SOFTMAX": _softmax,
    "TRANSPOSE_CONV": _deconvolution,
}
