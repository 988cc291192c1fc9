"""From a graph to its normal form: one rule for each kind of operator."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from btdsec.comparison import products, roundings
from btdsec.comparison.forms import Affine, Edge, Layer, Numbers
from btdsec.comparison.roundings import clamp
from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.names import name_tensors, numbered
from btdsec.graph.ops import is_constant, scalar, variables
from btdsec.graph.rewrites.indexing import kept
from btdsec.graph.rewrites.reductions import long_axes
from btdsec.graph.specification import OPERATORS
from btdsec.graph.windows import Window

Rule = Callable[..., Affine | None]  # of a tensor, its name, and the forms of its inputs that are not constants


@dataclass(frozen=True)
class Network:
    layers: list[Layer]  # each after those that it reads
    rounded: bool  # whether weights or activations are narrower than float32


def normal_form(graph: Graph) -> Network:
    names, order = name_tensors(graph), in_order(graph.outputs, graph.inputs)
    users = Counter([source for tensor in order for source in tensor.inputs] + list(graph.outputs))
    forms = {tensor: _input(tensor, names[tensor], index) for index, tensor in enumerate(graph.inputs)}
    with np.errstate(all="ignore"):
        for tensor in (tensor for tensor in order if not is_constant(tensor)):
            name, inputs = names[tensor], [forms[source] for source in variables(tensor)]
            form = RULES.get(tensor.op, _other)(tensor, name, *inputs) or _other(tensor, name, *inputs)
            forms[tensor] = form.settled(names[tensor]) if users[tensor] > 1 else form
        ports = enumerate(zip(graph.outputs, numbered("output", len(graph.outputs)), strict=True))
        layers = _ordered([_output(tensor, name, index, forms.get(tensor)) for index, (tensor, name) in ports])
    steps = (numbers.step.any() for layer in layers for numbers in layer.numbers.values())
    return Network(layers, any(steps) or any(layer.ranges for layer in layers))


def _is_levels(port: Tensor) -> bool:
    return port.dtype.kind in "iu" and port.dtype.itemsize < 4


def _input(t: Tensor, name: str, index: int) -> Affine:
    form = Affine.of(Layer(name, "Input", t.shape, (), index, is_levels=_is_levels(t)))
    return replace(form, zero=None) if _is_levels(t) else form


def _output(t: Tensor, name: str, index: int, x: Affine | None) -> Layer:
    if x is None:
        return Layer(name, "Output", t.shape, (), index, {"value": Numbers(t.value.astype(float))})
    edge = (replace(x, zero=0) if _is_levels(t) else x).edge(name)
    return Layer(name, "Output", t.shape, (edge,), index, is_levels=_is_levels(t))


def _ordered(outputs: list[Layer]) -> list[Layer]:
    order: dict[Layer, None] = {}
    stack = outputs[::-1]
    while stack:
        waiting = [edge.layer for edge in stack[-1].edges if edge.layer not in order]
        if waiting:
            stack += waiting[::-1]
        else:
            order[stack.pop()] = None
    return list(order)


def _other(t: Tensor, name: str, *inputs: Affine) -> Affine:
    """An operator as it stands. Its constants and its real attributes are numbers, and all else must be equal."""
    roles = (*OPERATORS[t.op].inputs, *(f"part {index}" for index in range(len(t.inputs))))
    pairs = zip(roles, t.inputs, strict=False)
    numbers = {role.rstrip("?*"): Numbers(x.value.astype(float)) for role, x in pairs if is_constant(x)}
    numbers |= {key: Numbers(np.array(value)) for key, value in t.attrs.items() if isinstance(value, float)}
    attrs = {key: np.asarray(value).tolist() for key, value in sorted(t.attrs.items()) if key not in numbers}
    layout = [(is_constant(x), x.shape) for x in t.inputs]
    if not attrs and all(x.shape == t.shape or scalar(x) is not None for x in t.inputs):
        layout = [(is_constant(x), ()) for x in t.inputs]  # element by element, the shape does not matter
    form = repr((attrs, layout, sorted(numbers), t.dtype.name))
    return Affine.of(Layer(name, t.op, t.shape, tuple(x.edge(name) for x in inputs), form, numbers))


def _widened(x: Affine, t: Tensor, name: str) -> Affine:
    return x if x.shape == t.shape else x.moved(name, t.shape, lambda array: np.broadcast_to(array, t.shape))


def _add(t: Tensor, name: str, *inputs: Affine) -> Affine | None:
    if t.dtype.kind != "f":
        return None
    x, *others = (_widened(x, t, name) for x in inputs)
    sign = np.array(-1.0 if t.op == "Sub" else 1.0)
    if others:
        return x.plus(others[0].times(sign))
    if is_constant(t.inputs[0]):
        return x.times(sign).shifted(t.inputs[0].value.astype(float))
    return x.shifted(sign * t.inputs[1].value)


def _multiply(t: Tensor, name: str, *inputs: Affine) -> Affine | None:
    if t.dtype.kind != "f":
        return None
    x, *others = (_widened(x, t, name) for x in inputs)
    if not others:
        return x.times(next(c.value.astype(float) for c in t.inputs if is_constant(c)))
    edges = [each.edge(name) for each in (x, *others)]
    layer = Layer(name, "Mul", t.shape, tuple(Edge(edge.layer, order=edge.order) for edge in edges))
    return Affine.of(layer, math.prod(edge.factor for edge in edges))


def _gated(gate: Rule) -> Rule:
    """x * gate(x). An int8 build rounds between the two."""

    def rule(t: Tensor, name: str, x: Affine) -> Affine | None:
        x = x.without_zero().settled(name)
        factor = gate(t, name, x)
        return None if factor is None else _multiply(t, name, x, factor)

    return rule


def _sigmoid(t: Tensor, name: str, x: Affine) -> Affine:
    return Affine.of(Layer(name, "Sigmoid", t.shape, (x.edge(name),)))


def _hard_sigmoid(t: Tensor, name: str, x: Affine) -> Affine:
    return clamp(
        x.settled(name).times(np.array(t.attrs.get("alpha", 1 / 6))).shifted(t.attrs.get("beta", 0.5)), name, 0, 1
    )


def _bound(t: Tensor, name: str, x: Affine, *others: Affine) -> Affine | None:
    if others or (bound := scalar(t.inputs[1])) is None:
        return None
    return clamp(x, name, *((bound, math.inf) if t.op == "Max" else (-math.inf, bound)))


def _batch_norm(t: Tensor, name: str, x: Affine) -> Affine:
    shape = (-1, *(1,) * (len(t.shape) - 2))
    scale, bias, mean, variance = (state.value.astype(float).reshape(shape) for state in t.inputs[1:])
    factor = scale / np.sqrt(variance + t.attrs["epsilon"])
    return x.times(factor).shifted(bias - mean * factor)


def _homogeneous(x: Affine, name: str, op: str, t: Tensor, form: Any, **numbers: Numbers) -> Affine:
    """For f(a x) = a f(x), where a is positive: the factor moves on to whatever reads the result."""
    edge = x.edge(name)
    inner = Edge(edge.layer, np.sign(edge.scale), edge.order)
    return Affine.of(Layer(name, op, t.shape, (inner,), form, numbers), abs(edge.factor))


def _pool(t: Tensor, name: str, x: Affine) -> Affine:
    window, zero = Window.of(t), x.zero
    if t.op == "AveragePool":
        counts = window.counts(bool(t.attrs.get("count_include_pad")))
        return _homogeneous(x, name, "AveragePool", t, products.window_form(window)).times(
            math.prod(window.kernel) / counts
        )
    x = replace(x, zero=0).settled(name)
    (edge,), source = x.edges, x.edges[0].layer
    if source.op != "Clamp" or edge.order is not None or edge.factor < 0:
        return replace(_homogeneous(x, name, t.op, t, products.window_form(window)), zero=zero)
    pooled = Layer(name, t.op, t.shape, source.edges, products.window_form(window))  # a clamp commutes with it
    return replace(Affine.of(replace(source, shape=t.shape, edges=(Edge(pooled),)), edge.factor), zero=zero)


def _runs(t: Tensor, axes: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """The length and the stride of each axis, with neighbours joined."""
    shape, runs = t.inputs[0].shape, list[tuple[int, int]]()
    for axis in (axis for axis in axes if shape[axis] > 1):
        length, stride = shape[axis], math.prod(shape[axis + 1 :])
        runs.append((length * runs.pop()[0] if runs and runs[-1][1] == length * stride else length, stride))
    return tuple(runs)


def _reduce(t: Tensor, name: str, x: Affine) -> Affine:
    runs = _runs(t, tuple(range(2, len(t.shape))) if t.op.startswith("Global") else long_axes(t))
    if t.op == "ReduceSum":
        return _homogeneous(x, name, "ReduceMean", t, runs).times(np.array(math.prod(n for n, _ in runs)))
    op = {"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"}.get(t.op, t.op)
    return _homogeneous(x, name, op, t, runs)


def _softmax(t: Tensor, name: str, x: Affine) -> Affine:
    return Affine.of(Layer(name, t.op, t.shape, (x.edge(name),), _runs(t, (t.attrs["axis"] % len(t.shape),))))


def _concat(t: Tensor, name: str, *parts: Affine) -> Affine | None:
    if len(parts) < len(t.inputs):
        return None
    zero = parts[0].zero if len({part.zero for part in parts}) == 1 else 0
    edges = [(replace(part, zero=0) if zero else part).edge(name) for part in parts]
    factor, outer = abs(edges[0].factor) or 1, math.prod(t.shape[: t.attrs["axis"]])
    layer = Layer(name, t.op, t.shape, tuple(replace(edge, scale=edge.scale / factor) for edge in edges), outer)
    return replace(Affine.of(layer, factor), zero=zero or 0)


def _gather(t: Tensor, name: str, x: Affine, *others: Affine) -> Affine | None:
    if not is_constant(t.inputs[1]):
        return None
    return x.moved(name, t.shape, lambda array: array.take(t.inputs[1].value, t.attrs.get("axis", 0)))


def _shuffle(t: Tensor, name: str, x: Affine) -> Affine:
    groups = t.attrs["groups"]
    return x.moved(name, t.shape, lambda array: array.reshape(groups, t.shape[1] // groups, -1).swapaxes(0, 1))


def _leaky(t: Tensor, name: str, x: Affine) -> Affine:
    slope = t.inputs[1].value if t.op == "PRelu" else t.attrs["alpha"]
    return _homogeneous(x, name, "LeakyRelu", t, (), slope=Numbers(np.asarray(slope, float)))


RULES: dict[str, Rule] = {
    **products.RULES,
    **roundings.RULES,
    **dict.fromkeys(("Add", "Sub"), _add),
    **dict.fromkeys(("Max", "Min"), _bound),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("LeakyRelu", "PRelu"), _leaky),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"), _reduce),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), _reduce),
    "BatchNormalization": _batch_norm,
    "ChannelShuffle": _shuffle,
    "Clip": lambda t, name, x: clamp(x, name, t.attrs["min"], t.attrs["max"]),
    "Concat": _concat,
    "Expand": lambda t, name, x: _widened(x, t, name),
    "Gather": _gather,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _gated(_hard_sigmoid),
    "Mul": _multiply,
    "Relu": lambda t, name, x: clamp(x, name, 0, math.inf),
    "Reshape": lambda t, name, x: x.moved(name, t.shape),
    "Sigmoid": _sigmoid,
    "Silu": _gated(_sigmoid),
    "Slice": lambda t, name, x: x.moved(name, t.shape, lambda array: array[np.ix_(*kept(t))]),
    "Transpose": lambda t, name, x: x.moved(name, t.shape, lambda array: array.transpose(t.attrs["perm"])),
}
