"""The normal form of layers with weights: outputs first, no taps that only meet padding, and the bias apart."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from btdsec.comparison.forms import PRODUCTS, Affine, Edge, Layer, Numbers
from btdsec.graph.ir import Tensor
from btdsec.graph.ops import is_constant, per_channel
from btdsec.graph.windows import Window

_FEWEST_HALVES = 16  # fewer float32 numbers may all be float16 ones by design, as 0.5 and 2 are


def window_form(window: Window) -> Hashable:
    """Without what makes no difference: the stride to no second window, and the dilation of one tap."""
    strides = np.where(np.array(window.target) > 1, window.strides, 1)
    dilations = np.where(np.array(window.kernel) > 1, window.dilations, 1)
    rows = np.array([window.source, window.target, window.kernel, strides, dilations, window.before]).T.tolist()
    return tuple(tuple(row) for row in rows if row != [1, 1, 1, 1, 1, 0])


def _stored(t: Tensor) -> tuple[Numbers, Numbers]:
    """The weight and the bias."""
    weight, bias = t.inputs[1].value.astype(np.float32), t.inputs[2].value if t.inputs[2:] else np.zeros(1)
    if t.op.startswith("Quant"):
        zero = np.reshape(t.attrs.get("weight_zero_point", 0), (-1, *(1,) * (weight.ndim - 1))).astype(np.float32)
        return Numbers(weight - zero, np.ones(())), Numbers(bias.astype(float), np.ones(()))
    if weight.size < _FEWEST_HALVES or not np.array_equal(weight.astype(np.float16), weight):
        return Numbers(weight), Numbers(bias.astype(float))
    steps = (np.spacing(np.abs(x).astype(np.float16)).astype(np.float32) for x in (weight, bias))
    return Numbers(weight, next(steps)), Numbers(bias.astype(float), next(steps))


def _each(numbers: Numbers, change: Callable[[np.ndarray], np.ndarray]) -> Numbers:
    step = change(np.broadcast_to(numbers.step, numbers.values.shape)) if numbers.step.size > 1 else numbers.step
    return Numbers(change(numbers.values), step)


def _cropped(weight: Numbers, window: Window) -> tuple[Numbers, Window]:
    """No code shows a tap that never meets the input."""
    kept = []
    for axis, length in enumerate(window.source):
        taps = np.arange(window.kernel[axis])[:, None] * window.dilations[axis] - window.before[axis]
        places = taps + np.arange(window.target[axis]) * window.strides[axis]
        used = np.flatnonzero(((places >= 0) & (places < length)).any(axis=1)).tolist() or [0]
        kept.append(slice(used[0], used[-1] + 1))
    before = tuple(n - part.start * gap for n, part, gap in zip(window.before, kept, window.dilations, strict=True))
    weight = _each(weight, lambda array: array[(slice(None), slice(None), *kept)])
    return weight, replace(window, kernel=weight.values.shape[2:], before=before)


def _input_scales(x: Affine, name: str, weight: Numbers, groups: int) -> tuple[Edge, Numbers]:
    """A factor on the input goes into the weights, and so does one for each channel."""
    edge, (outputs, inputs, *taps) = x.edges[0], weight.values.shape
    is_bare = len(x.edges) == 1 and edge.layer.op not in PRODUCTS and not (x.zero or x.bias.values.any())
    scale = per_channel(edge.scale, x.shape) if is_bare and edge.scale.size > 1 and taps else None
    if scale is None:
        edge = x.edge(name)
        return Edge(edge.layer, order=edge.order), weight.times(edge.factor)
    scale = np.repeat(scale.reshape(groups, inputs), outputs // groups, axis=0)
    return Edge(edge.layer, order=edge.order), weight.times(scale.reshape(outputs, inputs, *(1,) * len(taps)))


def _product(t: Tensor, name: str, x: Affine, *others: Affine) -> Affine | None:
    if others or is_constant(t.inputs[0]):
        return None
    (weight, bias), op, groups = _stored(t), t.op.removeprefix("Quant"), t.attrs.get("group", 1)
    x, form = x.shifted(-t.attrs["zero_point"]) if "zero_point" in t.attrs else x, tuple[Hashable, ...]()
    if op != "Linear":
        bias, window = _each(bias, lambda array: array.reshape(-1, *(1,) * (len(t.shape) - 2))), Window.of(t)
        if op == "Conv":
            weight, window = _cropped(weight, window)
        else:
            weight = _each(weight, lambda array: _outputs_first(array, groups))
            window = replace(window, source=window.target, target=window.source)
        form = (window_form(window), groups)
        is_factor = weight.values[0].size == 1 and x.shape == t.shape and groups == t.shape[1]  # one for each channel
        if is_factor and not (weight.step.any() or any(window.before) or max(window.strides) > 1):
            return x.times(weight.values[:, 0].astype(float)).shifted(bias.values)
    edge, weight = _input_scales(x, name, weight, groups)
    if op == "Conv" and groups == 1 and math.prod(t.shape[2:]) == 1 and window.kernel == window.source:
        op, form, weight = "Linear", (), _each(weight, lambda array: array.reshape(len(array), -1))
    layer = Layer(
        name, op, t.shape, (edge,), (weight.values.shape[0], weight.values[0].size, *form), {"weight": weight}
    )
    return replace(Affine.of(layer), bias=bias)


def _outputs_first(weight: np.ndarray, groups: int) -> np.ndarray:
    inputs, outputs, *kernel = weight.shape
    return weight.reshape(groups, -1, outputs, *kernel).swapaxes(1, 2).reshape(-1, inputs // groups, *kernel)


RULES = dict.fromkeys((*PRODUCTS, "QuantConv", "QuantLinear"), _product)
