"""A pool over a layer that the same kernel computes window by window, and never stores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from btdsec.raising.operators.nested import Group, Lift
from btdsec.raising.operators.views import expanded
from btdsec.raising.operators.windows import AxisWindow
from btdsec.raising.sampling.sampled_tensor import Depth, Mismatch, Sampled, along, flat, require
from btdsec.raising.sampling.taps import Reduction, Taps
from btdsec.tracer.summary.formulas.formula import Formula, Term

Geometry = tuple[AxisWindow, AxisWindow]


def _place(item: Formula | Term) -> int:
    """The first and the last address of its first sum. Together they grow with its place, even beside padding."""
    while isinstance(item, Term) or not len(item.addresses):
        item = next(arg for arg in item.args if arg.anchor) if isinstance(item, Term) else item.terms[0][0]
    return int(item.addresses[0] + item.addresses[-1])


def _windows(sampled: Sampled[Group], axis: int, size: int, across: int) -> AxisWindow:
    """Along one axis, from how many items the edges lack and how many a window shares with its neighbour."""
    length, middle = sampled.shape[axis], int(sampled.base[axis])
    points = along(sampled.base, {axis: [0, length - 1, middle, max(middle - 1, 0)]})
    first, last, own, before = ({item for item, _ in group} for group in sampled.fetch(points, True))
    stride, padding = size - len(own & before) // across * (middle > 0), size - len(first) // across
    require(0 <= padding < size and stride > 0, "its terms lie in no sliding window")
    return AxisWindow((length - 1) * stride - padding + len(last) // across, length, size, stride, 1, padding)


def _geometries(sampled: Sampled[Group]) -> Iterator[Geometry]:
    count = len(sampled.values[0])
    for height in sorted((n for n in range(1, count + 1) if count % n == 0), key=lambda n: abs(n * n - count)):
        width = count // height
        try:
            yield _windows(sampled, 1, height, width), _windows(sampled, 2, width, height)
        except Mismatch:
            continue


def _met(window: AxisWindow, output: int) -> range:
    start = output * window.stride - window.before
    return range(max(start, 0), min(start + window.size, window.inputs))


def over_windows(op: str, sampled: Sampled[Group], lift: Lift) -> Reduction:
    require(len(sampled.shape) == 3, "its tensors are not maps with channels")
    failure = Mismatch("its terms lie in no sliding window")
    for geometry in _geometries(sampled):
        try:
            return _pool(op, sampled, lift, geometry)
        except Mismatch as mismatch:
            failure = mismatch
    raise failure


def _pool(op: str, sampled: Sampled[Group], lift: Lift, geometry: Geometry) -> Reduction:
    shape = (sampled.shape[0], *(window.inputs for window in geometry))

    def places(point: np.ndarray, group: Group) -> list[range]:
        met = list(map(_met, geometry, point[1:].tolist()))
        require(math.prod(map(len, met)) == len(group), "its terms lie in no sliding window")
        return met

    def fetch(points: np.ndarray, deep: Depth) -> list[Any]:
        rows = (
            np.minimum((column + w.before) // w.stride, w.outputs - 1)
            for w, column in zip(geometry, points.T[1:], strict=True)
        )
        outputs, items = np.stack([points[:, 0], *rows], 1), []
        for point, output, group in zip(points.tolist(), outputs, sampled.fetch(outputs, True), strict=True):
            down, across = places(output, group)
            ordered = sorted((item for item, _ in group), key=_place)
            items.append(ordered[(point[1] - down.start) * len(across) + point[2] - across.start])
        return items

    def read(points: np.ndarray, groups: Sequence[Group]) -> Taps:
        boxes = [
            along(point, dict(enumerate(places(point, group), 1))) for point, group in zip(points, groups, strict=True)
        ]
        owner = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        weights = np.array([weight for group in groups for _, weight in group])
        return Taps(points, owner, flat(np.concatenate(boxes), shape), weights, np.full(len(owner), -1))

    read(sampled.points, sampled.values).common_weight()
    return Reduction(op, expanded(lift(Sampled.of(shape, fetch)), (1, *shape)), sampled, read)
