"""Convolutions, products, pools, reductions and normalisations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from btdsec.graph.ir import FLOAT, Shape, constant
from btdsec.interchange import layers, moves
from btdsec.interchange.arithmetic import applied
from btdsec.interchange.layers import Geometry
from btdsec.interchange.onnx.node import Node, Reader, keeping_type
from btdsec.interchange.values import Operand, UnreadableError, Value, fixed, pointwise, varying

# From an input and a weight to their sums of products, and the axis of the weight along which those sums differ.
Product = Callable[[Node, Operand, Operand], tuple[Value, int]]


def _geometry(node: Node, kernel: Shape) -> Geometry:
    node.require("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    ones, automatic, pads = (1,) * len(kernel), node.get("auto_pad", ""), node.get("pads", (0,) * 2 * len(kernel))
    pads = automatic if automatic.startswith("SAME") else pads
    return Geometry(kernel, node.get("strides", ones), node.get("dilations", ones), pads)


def convolution(node: Node, x: Operand, weight: Operand) -> tuple[Value, int]:
    node.require("kernel_shape", weight.shape[2:])
    geometry = _geometry(node, weight.shape[2:])
    return layers.convolved(varying(x), fixed(weight, "weight"), geometry, node.get("group", 1)), 0


def _deconvolution(node: Node, x: Operand, weight: Operand) -> tuple[Value, int]:
    node.require("kernel_shape", weight.shape[2:])
    geometry, source = _geometry(node, weight.shape[2:]), np.array(x.shape[2:])
    full = (source - 1) * geometry.strides + geometry.span + node.get("output_padding", 0)
    if isinstance(geometry.pads, str):
        lengths = np.minimum(source * geometry.strides, full)
    else:
        lengths = full - np.reshape(geometry.pads, (2, -1)).sum(0)
    node.require("output_shape", tuple(lengths.tolist()))
    weight = fixed(weight, "weight")
    return layers.deconvolved(varying(x), weight, geometry, node.get("group", 1), tuple(lengths.tolist())), 1


def matrix_product(node: Node, x: Operand, weight: Operand) -> tuple[Value, int]:
    return varying(layers.multiplied(x, weight)), weight.ndim - 1


def general_product(node: Node, x: Operand, weight: Operand) -> tuple[Value, int]:
    node.get("broadcast")
    x, flipped = moves.transposed(x, (1, 0)) if node.get("transA") else layers.flattened(x, 1), node.get("transB")
    total = varying(layers.multiplied(x, moves.transposed(weight, (1, 0)) if flipped else weight))
    return (total if node.get("alpha", 1) == 1 else pointwise("Mul", total, node.get("alpha"))), int(not flipped)


def per_output(product: Product, vector: Operand, total: Value) -> Operand:
    """A bias or a scale, in the shape that broadcasts against the product's sums."""
    return layers.by_channel(vector, total.ndim) if product in (convolution, _deconvolution) else vector


def _follows_outputs(scale: np.ndarray, axis: int, node: Node) -> bool:
    """Whether each sum has one scale. A grouped ConvTranspose has fewer weights along `axis` than it has outputs."""
    return scale.size == 1 or (scale.size == scale.shape[axis] and not (axis and node.get("group", 1) > 1))


def _weighted(product: Product, node: Node) -> Value:
    x, weight = (node.scope.levels.get(name) for name in node.proto.input[:2])
    total, axis = product(node, node[0], node[1])
    if x and weight and x.scale.size == 1 and _follows_outputs(weight.scale, axis, node):
        total, _ = product(node, x.counts, weight.counts)
        total = pointwise("Mul", total, per_output(product, x.scale.item() * weight.scale.ravel(), total))
        origins = {side.origin: node.scope.tensors[side.origin] for side in (x, weight)}
        node.behind |= {name: origin for name, origin in origins.items() if isinstance(origin, Value)}
    beta = np.array(node.get("beta", 1), FLOAT)
    if (bias := node.optional(2)) is None:
        return total
    return pointwise("Add", total, per_output(product, bias if beta == 1 else applied("Mul", bias, beta), total))


def pool(op: str, node: Node) -> Value:
    node.get("storage_order")  # of the indices, which are not read
    options = {name: node.get(name, 0) for name in ("ceil_mode", "count_include_pad")}
    return layers.pooled(op, node.x, _geometry(node, node.get("kernel_shape")), **options)


def _reduce(op: str, node: Node, x: Operand | None = None) -> Operand:
    x, keep = node[0] if x is None else x, bool(node.get("keepdims", 1))
    everything = () if node.get("noop_with_empty_axes") else range(x.ndim)
    axes = tuple(np.ravel(node.argument("axes", 1, ())).tolist() or everything)
    return layers.reduced(op, x, axes, keep)


def _squares(node: Node) -> Operand:
    return _reduce("ReduceSum", node, applied("Mul", node[0], node[0]))


def _unit_length(node: Node) -> Value:
    node.require("p", 2)
    squares = layers.reduced("ReduceSum", pointwise("Mul", node.x, node.x), [node.get("axis", -1)], True)
    return pointwise("Div", node.x, pointwise("Max", pointwise("Sqrt", squares), 1e-30))


def _softmax(op: str, node: Node) -> Operand:
    axis = node.get("axis", 1 if node.opset < 13 else -1)
    if node.opset >= 13 or np.prod(node.x.shape[axis:]) == node.x.shape[axis]:
        return layers.softmax(op, node.x, axis)
    return moves.reshaped(layers.softmax(op, varying(layers.flattened(node.x, axis)), 1), node.x.shape)


def _channel_norm(op: str, node: Node) -> Value:
    node.require("spatial", 1)
    node.require("training_mode", 0)
    state = [constant(fixed(x, "statistics").reshape(node.x.shape[1])) for x in node.inputs[1:]]
    return layers.layer(op, (layers.maps(node.x), *state), node.x.shape, epsilon=node.get("epsilon", 1e-5))


def _layer_norm(node: Node) -> Value:
    node.require("stash_type", 1)
    y = pointwise("Mul", layers.layer_norm(node.x, node.get("axis", -1), node.get("epsilon", 1e-5)), node[1])
    return y if node.optional(2) is None else pointwise("Add", y, node[2])


def _response_norm(node: Node) -> Value:
    attrs = {name: node.get(name, usual) for name, usual in (("alpha", 1e-4), ("beta", 0.75), ("bias", 1.0))}
    return layers.layer("LRN", (layers.maps(node.x),), node.x.shape, size=int(node.get("size")), **attrs)


def _resize(node: Node) -> Value:
    x, is_old = node.x, node.opset < 11
    for name, usual in (("antialias", 0), ("exclude_outside", 0), ("keep_aspect_ratio_policy", "stretch")):
        node.require(name, usual)
    node.get("cubic_coeff_a"), node.get("extrapolation_value")  # of modes that are refused
    node.require("mode", "nearest", "linear")
    node.require("coordinate_transformation_mode", "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    node.require("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    lengths, axes = np.array(x.shape, float), list(node.get("axes", range(x.ndim)))
    scales = node.argument("scales", 1 if is_old else 2)
    lengths[axes] = lengths[axes] * scales if scales else node.argument("sizes", 3)
    if np.abs(lengths - lengths.round()).max() > 1e-4 or tuple(lengths[:2]) != x.shape[:2]:
        raise UnreadableError("scales the channels, or gives a fraction of a pixel")
    attrs: dict[str, Any] = {"mode": node.get("mode", "nearest")}
    usual = "asymmetric" if is_old else "half_pixel"
    attrs["coordinate_transformation_mode"] = node.get("coordinate_transformation_mode", usual)
    if attrs["mode"] == "nearest":
        attrs["nearest_mode"] = node.get("nearest_mode", "floor" if is_old else "round_prefer_floor")
    return layers.resized(x, lengths[2:].round().astype(int).tolist(), **attrs)


OPERATORS: dict[str, Reader] = {
    **{op: partial(_reduce, op) for op in layers.REDUCTIONS},
    **{op: partial(_softmax, op) for op in ("Softmax", "LogSoftmax")},
    **{op: partial(_channel_norm, op) for op in ("BatchNormalization", "InstanceNormalization")},
    "AveragePool": partial(pool, "AveragePool"),
    "Conv": partial(_weighted, convolution),
    "ConvTranspose": partial(_weighted, _deconvolution),
    "Gemm": partial(_weighted, general_product),
    "GlobalAveragePool": lambda n: layers.reduced("ReduceMean", n.x, range(2, n.x.ndim), True),
    "GlobalMaxPool": lambda n: layers.reduced("ReduceMax", n.x, range(2, n.x.ndim), True),
    "LRN": _response_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _unit_length,
    "MatMul": partial(_weighted, matrix_product),
    "MaxPool": keeping_type(partial(pool, "MaxPool")),
    "ReduceL2": lambda n: applied("Sqrt", _squares(n)),
    "ReduceSumSquare": _squares,
    "Resize": keeping_type(_resize),
    "Upsample": _resize,
}
