"""Element-wise operators."""

from __future__ import annotations

import functools
import math

import numpy as np
from onnx import helper

from btdsec.interchange import layers
from btdsec.interchange.arithmetic import FOLDED, TESTS, applied
from btdsec.interchange.moves import reshaped
from btdsec.interchange.onnx.node import Node, Reader, keeping_type
from btdsec.interchange.values import Operand, UnreadableError, Value, cast, clamped, held_type, pointwise


def _plain(op: str) -> Reader:
    def read(node: Node) -> Operand:
        operands = node.operands
        if op not in TESTS and isinstance(node[0], Value) and node.input_type().kind != node[0].dtype.kind:
            raise UnreadableError(f"computes in {node.input_type().name}")  # which would wrap around
        if node.get("broadcast") and (axis := node.get("axis")) is not None:  # before opset 7
            rest = node[0].ndim - axis - node[1].ndim
            operands[1] = reshaped(node[1], (*node[1].shape, *(1,) * rest))
        return applied(op, *operands)

    return read


def _folding(op: str) -> Reader:
    return lambda node: functools.reduce(functools.partial(applied, op), node.operands)


def _mean(node: Node) -> Operand:
    total = functools.reduce(functools.partial(applied, "Add"), node.operands)
    return applied("Div", total, np.array(len(node.inputs), total.dtype))


def _cast(node: Node, dtype: np.dtype) -> Operand:
    node.get("saturate")  # it concerns 8-bit floats
    if isinstance(node[0], np.ndarray):
        return cast(cast(node[0], dtype), held_type(dtype) if dtype.kind == "f" else dtype)
    node.gives(dtype)
    return cast(node[0] if dtype.kind == "f" else cast(node[0], dtype), held_type(dtype))


def _clip(node: Node) -> Operand:
    ends = (("min", 1, -math.inf), ("max", 2, math.inf))
    low, high = (np.ravel(node.argument(*end)).item() for end in ends)
    x = node[0]
    return clamped(x, low, high) if isinstance(x, Value) else np.clip(x, low, high).astype(x.dtype)


def _hard_sigmoid(node: Node) -> Value:
    line = pointwise("Add", pointwise("Mul", node.x, node.get("alpha", 0.2)), node.get("beta", 0.5))
    return clamped(line, 0, 1)


def _prelu(node: Node) -> Value:
    return layers.leaky(node.x, layers.by_channel(node[1], node.x.ndim) if node.opset < 7 else node[1])


def _gelu(node: Node) -> Value:
    node.require("approximate", "none", "tanh")
    return pointwise("Gelu", node.x, **{"approximate": "tanh"} if node.get("approximate") == "tanh" else {})


def _selu(node: Node) -> Value:
    curve = pointwise("Elu", node.x, alpha=node.get("alpha", 1.6732632423543772))
    return pointwise("Mul", curve, node.get("gamma", 1.0507009873554805))


def _dropout(node: Node) -> Operand:
    node.get("ratio"), node.get("seed")
    if node.argument("training_mode", 2):
        raise UnreadableError("is in training mode")
    return node[0]


OPERATORS: dict[str, Reader] = {
    **{op: _plain(op) for op in (*FOLDED, "Erf", "Relu", "Sigmoid", "HardSwish", "Softplus", "Mish")},
    **{op: keeping_type(_folding(op)) for op in ("Max", "Min")},
    "Cast": lambda n: _cast(n, helper.tensor_dtype_to_np_dtype(n.get("to"))),
    "CastLike": lambda n: _cast(n, n.input_type(1)),
    "Clip": keeping_type(_clip),
    "Dropout": _dropout,
    "Elu": lambda n: pointwise("Elu", n.x, alpha=n.get("alpha", 1.0)),
    "Gelu": _gelu,
    "Greater": lambda n: applied("Less", n[1], n[0]),
    "GreaterOrEqual": lambda n: applied("LessOrEqual", n[1], n[0]),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda n: pointwise("LeakyRelu", n.x, alpha=n.get("alpha", 0.01)),
    "Mean": _mean,
    "Pow": lambda n: applied("Pow", n[0], cast(n[1], n[0].dtype)),
    "PRelu": _prelu,
    "Reciprocal": lambda n: applied("Div", np.ones((), n[0].dtype), n[0]),
    "Selu": _selu,
    "Softsign": lambda n: pointwise("Div", n.x, pointwise("Add", pointwise("Abs", n.x), 1)),
    "Sum": _folding("Add"),
}
