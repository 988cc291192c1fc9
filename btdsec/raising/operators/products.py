"""Matrix products. Each axis of the result is classified by which operands it moves."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from btdsec.graph.ir import Shape, Tensor, reshape, transposed_constant, unreshaped
from btdsec.raising.operators import weights
from btdsec.raising.operators.views import arranged, view
from btdsec.raising.sampling.sampled_tensor import along, extended, flat, require, thinned
from btdsec.raising.sampling.taps import Reduction, Taps, scaled
from btdsec.tracer.symbolic.memory import Memory

MAX_MEASURED = 1 << 20  # terms along one axis. A convolution over a tensor of unknown shape has far more


class Factor:
    """A source that every element reads in the same pattern, shifted."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction = reduction
        self.pattern = reduction.sample.index[: reduction.sample.counts[0]]
        require(len(np.unique(self.pattern)) == len(self.pattern), "it counts an input twice")
        self._shifts = {}
        elsewhere = reduction.sample.owner[~np.isin(reduction.sample.index, self.pattern)]
        for axis, length in enumerate(reduction.shape):
            if np.isin(reduction.sampled.line(axis), elsewhere).any():
                few = thinned(length)
                line = extended(few, self._measured(axis, few), length)
                require(line is not None or length * len(self.pattern) <= MAX_MEASURED, "its sums move irregularly")
                self._shifts[axis] = self._measured(axis, np.arange(length)) if line is None else line
        self.axes = list(self._shifts)

    def _measured(self, axis: int, coordinates: np.ndarray) -> np.ndarray:
        """How far the pattern has moved at these places on the line through the base."""
        taps = self.reduction.at(along(self.reduction.sampled.base, {axis: coordinates}))
        require((taps.counts == len(self.pattern)).all(), "its sums differ in length")
        return taps.lowest() - self.pattern.min()

    def shift(self, points: np.ndarray) -> np.ndarray:
        return sum((line[points[:, axis]] for axis, line in self._shifts.items()), np.zeros(len(points), int))

    def check(self, taps: Taps) -> None:
        unshifted = taps.index - self.shift(taps.points)[taps.owner]
        require(np.array_equal(unshifted, np.tile(self.pattern, len(taps.points))), "its sums read unlike patterns")

    def tensor(self, axes: Sequence[int | None], pattern: np.ndarray) -> Tensor:
        """With these axes of the result; None stands for the axis that is summed over."""
        lines = [pattern if axis is None else self._shifts[axis] for axis in axes]
        return view(self.reduction.source, int(sum(line[0] for line in lines)), [line - line[0] for line in lines])


def _lengths(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def dense(reduction: Reduction, constants: Memory) -> Tensor:
    """y[b, o] = sum over k of x[b, k] * w[k, o]"""
    operand, shape, base = Factor(reduction), reduction.shape, reduction.sampled.base
    pattern, own = np.unique(operand.pattern), [axis for axis in range(len(shape)) if axis not in operand.axes]
    features = _lengths(shape, own)

    def column(taps: Taps) -> np.ndarray:
        unshifted = taps.index - operand.shift(taps.points)[taps.owner]
        position = np.minimum(np.searchsorted(pattern, unshifted), len(pattern) - 1)
        require((pattern[position] == unshifted).all(), "its sums read unlike patterns")
        return position

    def used(points: np.ndarray) -> np.ndarray:
        return np.ones((len(points), len(pattern)), bool)

    sharing = weights.Sharing(math.prod(features), len(pattern), lambda at: flat(at[:, own], features), column, used)
    column(reduction.sample)
    if operand.axes:
        sharing.row(reduction.at(along(base, {axis: [0, shape[axis] - 1] for axis in operand.axes})))
    cover = [along(base, {axis: np.arange(shape[axis]) for axis in own})]
    matrix = weights.matrix(reduction, sharing, cover, int(flat(base[own], features)), constants)
    x = operand.tensor([*operand.axes, None], pattern)
    product = Tensor("MatMul", (x, transposed_constant(matrix)), (*x.shape[:-1], sharing.rows))
    return arranged(product, [*operand.axes, *own], shape)


def of_activations(first: Reduction, second: Reduction) -> Tensor:
    """y[b, m, n] = sum over k of a[b, m, k] * b[b, k, n]. The terms of the two reductions pair up in order."""
    a, b, shape = Factor(first), Factor(second), first.shape
    a.check(first.sample)
    b.check(second.sample)
    batch = [axis for axis in a.axes if axis in b.axes]
    rows, columns = ([axis for axis in operand.axes if axis not in batch] for operand in (a, b))
    require(rows or columns, "both operands move together")
    if rows and columns and rows[0] > columns[0]:
        a, b, rows, columns = b, a, columns, rows
    order = np.argsort(a.pattern, kind="stable")
    lead, m, n = (1, *_lengths(shape, batch)), math.prod(_lengths(shape, rows)), math.prod(_lengths(shape, columns))
    left = reshape(a.tensor([*batch, *rows, None], a.pattern[order]), (*lead, m, len(order)))
    right = reshape(b.tensor([*batch, None, *columns], b.pattern[order]), (*lead, len(order), n))
    kept = tuple(length if axis in a.axes + b.axes else 1 for axis, length in enumerate(shape))
    product = arranged(Tensor("MatMul", (left, right), (*lead, m, n)), [*batch, *rows, *columns], kept)
    return scaled(product, first.per_element(Taps.common_weight))


def joined(reads: list[Reduction]) -> list[Reduction]:
    """One sum in place of several that share out one tensor's elements. A compiler reads some from before a copy."""
    if len(reads) < 2 or len({unreshaped(own.source) for own in reads}) > 1:
        return reads
    indices = np.concatenate([own.sample.index[own.sample.owner == 0] for own in reads])
    if not np.array_equal(np.sort(indices), np.arange(math.prod(reads[0].source_shape))):
        return reads

    def read(points: np.ndarray, values: Sequence[Any]) -> Taps:
        parts = [own.read(points, values) for own in reads]
        owner, *rest = map(np.concatenate, zip(*[(p.owner, p.index, p.weight, p.origin) for p in parts], strict=True))
        order = np.argsort(owner, kind="stable")
        return Taps(points, owner[order], *[column[order] for column in rest])

    return [replace(max(reads, key=lambda own: own.sample.counts[0]), read=read)]
