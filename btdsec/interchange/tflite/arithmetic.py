"""Element-wise operators."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from btdsec.graph.ir import FLOAT, Tensor, constant
from btdsec.interchange import layers
from btdsec.interchange.arithmetic import applied
from btdsec.interchange.tflite.fixed_point import hard_swish, scaled
from btdsec.interchange.tflite.node import Node, Reader
from btdsec.interchange.values import Operand, Value, cast, clamped, held_type, pointwise, varying

_HEADROOM = 20  # bits by which both terms of a sum are widened
_UNARY = {
    "ABS": "Abs", "CEIL": "Ceil", "COS": "Cos", "EXP": "Exp", "FLOOR": "Floor", "LOG": "Log", "LOGISTIC": "Sigmoid",
    "NEG": "Neg", "ROUND": "Round", "SIN": "Sin", "SQRT": "Sqrt", "TANH": "Tanh",
}  # fmt: skip
_TESTS = {"EQUAL": "Equal", "LESS": "Less", "LESS_EQUAL": "LessOrEqual", "LOGICAL_AND": "And", "LOGICAL_OR": "Or"}


def _in_floats(compute: Callable[..., Operand]) -> Callable[[Node], Operand]:
    def read(node: Node) -> Operand:
        y = compute(*map(node.real, range(len(node.inputs))))
        return node.from_real(y) if isinstance(y, Value) else y

    return read


def _sum(op: str, node: Node) -> Operand:
    if not node.is_quantised:
        return _in_floats(partial(applied, op))(node)
    common, terms = 2 * max(float(node.grid(index).scale) for index in (0, 1)), []
    for index, sign in enumerate((1, -1 if op == "Sub" else 1)):
        term = scaled(node.grid(index).counts(node[index]), float(node.grid(index).scale) / common, 0, _HEADROOM)
        terms.append(term if sign > 0 else -term if isinstance(term, np.ndarray) else pointwise("Mul", term, -1))
    x, other = sorted(terms, key=lambda term: isinstance(term, np.ndarray))
    total, bias = (x, other) if isinstance(other, np.ndarray) else (pointwise("Add", x, other), 0)
    return node.activated(varying(scaled(total, common / (2**_HEADROOM * float(node.out.scale)), bias)))


def _product(node: Node) -> Operand:
    if not node.is_quantised:
        return _in_floats(partial(applied, "Mul"))(node)
    first, second = node.grid(0), node.grid(1)
    counts = pointwise("Mul", first.counts(node[0]), second.counts(node[1]))
    return node.activated(varying(scaled(counts, first.scale * second.scale / node.out.scale)))


def regridded(node: Node, index: int = 0) -> Value:
    """An input's levels on the output's grid."""
    grid, out = node.grid(index), node.out
    if (grid.scale, grid.zero) == (out.scale, out.zero) and grid.low == out.low:
        return varying(node[index])
    return node.activated(varying(scaled(grid.counts(node[index]), float(grid.scale) / float(out.scale))))


def _clamp(low: float, high: float, node: Node) -> Value:
    if not node.is_quantised:
        return clamped(node.x, low, high)
    return clamped(regridded(node), *node.out.level((low, high)).tolist())


def _tabulated(node: Node, curve: Callable[[np.ndarray], Operand]) -> Value:
    """`curve` maps counts to counts."""
    grid, out, x = node.grid(), node.out, node.x.tensor
    counts = np.arange(grid.low, grid.high + 1) - int(grid.zero)
    table = constant(np.clip(np.asarray(curve(counts)) + out.zero, out.low, out.high))
    return Value(Tensor("Lookup", (x, table), x.shape, {"first": grid.low}), node.x.axes)


def _hard_swish(node: Node) -> Value:
    if not node.is_quantised:
        return pointwise("HardSwish", node.x)
    return _tabulated(node, lambda counts: hard_swish(counts, node.grid().scale, node.out.scale))


def _leaky_relu(node: Node) -> Value:
    alpha = np.float32(node.option("Alpha"))
    if not node.is_quantised:
        return pointwise("LeakyRelu", node.x, alpha=float(alpha))
    factors = node.grid().scale / node.out.scale, node.grid().scale * alpha / node.out.scale
    return _tabulated(node, lambda x: np.asarray(scaled(x, np.where(x >= 0, *factors))))


def _prelu(node: Node) -> Value:
    if not node.is_quantised:
        return layers.leaky(node.x, node.real(1))
    grid, slope = node.grid(), node.grid(1)
    counts = grid.counts(node.x)
    above = scaled(pointwise("Max", counts, 0), grid.scale / node.out.scale)
    below = pointwise("Mul", pointwise("Min", counts, 0), slope.counts(node[1]))
    return node.activated(pointwise("Add", above, scaled(below, grid.scale * slope.scale / node.out.scale)))


def _quantise(node: Node) -> Operand:
    if isinstance(node[0], np.ndarray):
        return node.out.level(node.real()).astype(node.result.dtype)
    return node.from_real(node.x) if node.records[0].dtype.kind == "f" else regridded(node)


def _cast(node: Node) -> Operand:
    dtype = node.result.dtype
    if isinstance(node[0], np.ndarray):
        return cast(node[0], dtype)
    return cast(node[0] if dtype.kind == "f" else cast(node[0], dtype), held_type(dtype))


def _gelu(node: Node) -> Value:
    return node.from_real(
        pointwise("Gelu", node.real(), **{"approximate": "tanh"} if node.option("Approximate") else {})
    )


def _squared(x: Operand) -> Operand:
    return applied("Mul", x, x)


OPERATORS: dict[str, Reader] = {
    **{name: _in_floats(partial(applied, op)) for name, op in _UNARY.items()},
    **{name: _in_floats(partial(applied, op)) for name, op in (_TESTS | {"DIV": "Div", "POW": "Pow"}).items()},
    "ADD": partial(_sum, "Add"),
    "CAST": _cast,
    "DEQUANTIZE": lambda n: n.real(),
    "ELU": _in_floats(partial(pointwise, "Elu", alpha=1.0)),
    "GELU": _gelu,
    "GREATER": _in_floats(lambda x, y: applied("Less", y, x)),
    "GREATER_EQUAL": _in_floats(lambda x, y: applied("LessOrEqual", y, x)),
    "HARD_SWISH": _hard_swish,
    "LEAKY_RELU": _leaky_relu,
    "MAXIMUM": lambda n: applied("Max", n[0], n[1]),
    "MINIMUM": lambda n: applied("Min", n[0], n[1]),
    "MUL": _product,
    "PRELU": _prelu,
    "QUANTIZE": _quantise,
    "RELU": partial(_clamp, 0, math.inf),
    "RELU6": partial(_clamp, 0, 6),
    "RELU_0_TO_1": partial(_clamp, 0, 1),
    "RELU_N1_TO_1": partial(_clamp, -1, 1),
    "RSQRT": _in_floats(lambda x: applied("Div", np.ones((), FLOAT), applied("Sqrt", x))),
    "SELECT_V2": lambda n: applied("Where", n[0], n[1], n[2]),
    "SQUARE": _in_floats(_squared),
    "SQUARED_DIFFERENCE": _in_floats(lambda x, y: _squared(applied("Sub", x, y))),
    "SUB": partial(_sum, "Sub"),
}
