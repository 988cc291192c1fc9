"""Sums, maxima and minima whose terms all have one weight: over whole axes, or over a sliding window."""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce
from typing import Any

import numpy as np

from btdsec.graph.ir import Shape, Tensor, elementwise
from btdsec.raising.operators import windows
from btdsec.raising.operators.convolution import cropped
from btdsec.raising.operators.products import Factor
from btdsec.raising.operators.views import arranged, padded, sliced, view_of
from btdsec.raising.operators.windows import AxisWindow
from btdsec.raising.sampling.sampled_tensor import Mismatch, close, flat, require
from btdsec.raising.sampling.taps import Reduction, Taps, scaled

BINARY = {"Sum": "Add", "Max": "Max", "Min": "Min"}
MAX_SLICES = 64


def _reduced(reduction: Reduction, x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, int]:
    """The reduction of `x`, and by how much that falls short of the sum."""
    count, weight = math.prod(x.shape[axis] for axis in axes), reduction.sample.common_weight()[0]
    op = "Mean" if reduction.op == "Sum" and not close(abs(weight), 1) else reduction.op
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return Tensor(f"Reduce{op}", (x,), shape, {"axes": axes, "keepdims": 1}), count if op == "Mean" else 1


def over_axes(reduction: Reduction) -> Tensor:
    taps, source = reduction.sample, reduction.source_shape
    coordinates = reduction.coordinates(taps)
    whole = np.ptp(coordinates[: taps.counts[0]], axis=0) > 0
    kept = np.where(whole, 0, coordinates)
    require((taps.counts == np.prod(source, where=whole)).all(), "it covers no whole axes")
    require(
        (kept == kept[taps.starts][taps.owner]).all() and len(set(taps.of(0))) == taps.counts[0],
        "it covers no whole axes",
    )
    x, factor = _reduced(reduction, reduction.source, tuple((np.flatnonzero(whole) + 1).tolist()))
    place = reduction.per_element(lambda t: flat(np.where(whole, 0, reduction.coordinates(t)[t.starts]), x.shape[1:]))
    return scaled(view_of(x, place), reduction.per_element(lambda t: t.common_weight() * factor))


def over_pattern(reduction: Reduction) -> Tensor:
    """Over any set of elements that only shifts from one result to the next."""
    reduction.sample.common_weight()
    operand = Factor(reduction)
    operand.check(reduction.sample)
    x = operand.tensor([*operand.axes, None], np.sort(operand.pattern))
    x, factor = _reduced(reduction, x, (len(x.shape) - 1,))
    shape = tuple(length if axis in operand.axes else 1 for axis, length in enumerate(reduction.shape))
    return scaled(arranged(x, operand.axes, shape), reduction.per_element(lambda t: t.common_weight() * factor))


def over_windows(reduction: Reduction) -> Tensor:
    taps, shape, source = reduction.sample, reduction.shape, reduction.source_shape
    require(len(shape) == len(source), "its tensors differ in rank")
    taps.common_weight()
    outputs, inputs = taps.points[taps.owner].T, reduction.coordinates(taps).T
    distinct = np.bincount(np.unique(taps.owner * math.prod(source) + taps.index) // math.prod(source))
    require(reduction.op != "Sum" or (distinct == taps.counts).all(), "it counts an input twice")
    options = [windows.fit(*pair) for pair in zip(outputs, inputs, source, shape, strict=True)]
    for geometry in windows.combinations(options):
        if (_met(geometry, taps.points) == distinct).all():
            spatial = geometry[0].is_identity and len(shape) in (2, 3) and reduction.op != "Min"
            plain = reduction.op == "Max" or all(window.dilation == 1 for window in geometry)
            return (_pool if spatial and plain else _slices)(reduction, geometry)
    raise Mismatch("its inputs lie in no sliding window")


def _met(geometry: tuple[AxisWindow, ...], points: np.ndarray) -> np.ndarray:
    return np.prod([window.used(column).sum(1) for window, column in zip(geometry, points.T, strict=True)], 0)


def _divisor(geometry: tuple[AxisWindow, ...], ends: list[int], points: np.ndarray) -> np.ndarray:
    """The window's size, less what reaches past the padding."""
    pairs = zip(geometry[1:], ends, points.T[1:], strict=True)
    return np.prod([np.minimum(w.size, w.inputs + w.before + end - at * w.stride) for w, end, at in pairs], 0)


def _edges(spatial: tuple[AxisWindow, ...]) -> list[tuple[dict[str, Any], list[int]]]:
    """A pool's attributes, with the padding at the end of each axis."""
    ordinary, symmetric = [window.after for window in spatial], [max(window.before, 0) for window in spatial]
    # ceil_mode explains a last window that reaches further than the padding at the start.
    rounds_up = ordinary != symmetric and all(0 <= w.overhang - w.before < w.stride and w.before >= 0 for w in spatial)
    sizes = tuple(window.size for window in spatial)
    return [
        ({**windows.attributes(spatial, ends), "kernel_shape": sizes, "ceil_mode": ceil}, ends)
        for ends, ceil in [(symmetric, 1)] * rounds_up + [(ordinary, 0)]
    ]


def candidates(source: Tensor, shape: Shape, spatial: tuple[AxisWindow, ...], *, mean: bool) -> list[Tensor]:
    """The pools that have these windows."""
    x, options = cropped(source, spatial), [attrs for attrs, _ in _edges(spatial)]
    if any(max(w.before, w.after) >= w.size or (mean and w.dilation > 1) for w in spatial):
        return []
    if not mean:
        return [Tensor("MaxPool", (x,), (1, *shape), options[0])]
    variants = [*({**attrs, "count_include_pad": 1} for attrs in options), {**options[0], "count_include_pad": 0}]
    return [Tensor("AveragePool", (x,), (1, *shape), attrs) for attrs in variants]


def _pool(reduction: Reduction, geometry: tuple[AxisWindow, ...]) -> Tensor:
    x, shape, edges = cropped(reduction.source, geometry[1:]), (1, *reduction.shape), _edges(geometry[1:])
    if reduction.op == "Max":
        return Tensor("MaxPool", (x,), shape, edges[0][0])
    variants = [({**attrs, "count_include_pad": 1}, partial(_divisor, geometry, ends)) for attrs, ends in edges]
    variants.append(({**edges[0][0], "count_include_pad": 0}, partial(_met, geometry)))
    taps = reduction.sample
    attrs, divisor = min(variants, key=lambda v: len(np.unique((taps.common_weight() * v[1](taps.points)).round(4))))
    return scaled(
        Tensor("AveragePool", (x,), shape, attrs),
        reduction.per_element(lambda t: t.common_weight() * divisor(t.points)),
    )


def _slices(reduction: Reduction, geometry: tuple[AxisWindow, ...]) -> Tensor:
    """A window that no pooling operator has, such as one over channels."""
    require(math.prod(window.size for window in geometry) <= MAX_SLICES, "its window is not a pool's")
    x, neutral = reduction.source, {"Sum": 0.0, "Max": -np.inf, "Min": np.inf}[reduction.op]
    for axis, window in enumerate(geometry, 1):
        x = padded(x, axis, max(window.before, 0), max(window.overhang, 0), neutral)
    parts = []
    for tap in itertools.product(*[range(window.size) for window in geometry]):
        part = x
        for axis, (window, k) in enumerate(zip(geometry, tap, strict=True), 1):
            part = sliced(part, axis, k * window.dilation + max(-window.before, 0), window.outputs, window.stride)
        parts.append(part)
    return scaled(reduce(partial(elementwise, BINARY[reduction.op]), parts), reduction.per_element(Taps.common_weight))


def term_by_term(reduction: Reduction) -> Tensor:
    """A fixed, small number of terms, each a view of the source."""
    count = int(reduction.sample.counts[0])
    require(count <= 8 and (reduction.sample.counts == count).all(), "its sums follow no known pattern")

    def part(k: int) -> Tensor:
        x = view_of(reduction.source, reduction.per_element(lambda taps: taps.index[taps.starts + k]))
        return scaled(x, reduction.per_element(lambda taps: taps.weight[taps.starts + k]))

    return reduce(partial(elementwise, BINARY[reduction.op]), [part(k) for k in range(count)])
