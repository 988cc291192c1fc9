"""The terms of a sum or a maximum: which elements of one tensor each result takes in, and with what weight."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from btdsec.graph.ir import Shape, Tensor, elementwise
from btdsec.raising.sampling.sampled_tensor import Depth, Sampled, close, constant_of, require, unflat


@dataclass(frozen=True)
class Taps:
    """One entry per term, in order of the result that it belongs to."""

    points: np.ndarray
    owner: np.ndarray  # a row of `points`
    index: np.ndarray  # flat, in the source
    weight: np.ndarray
    origin: np.ndarray  # the address of the weight, or -1

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.owner, minlength=len(self.points))

    @cached_property
    def starts(self) -> np.ndarray:
        require(self.counts.all(), "its elements are not all computed alike")
        return np.cumsum(self.counts) - self.counts

    def of(self, row: int) -> np.ndarray:
        """The source's indices for one result, ascending."""
        return np.sort(self.index[self.starts[row] :][: self.counts[row]])

    def common_weight(self) -> np.ndarray:
        first = self.weight[self.starts]
        require(close(self.weight, first[self.owner]).all(), "the terms of one element have different weights")
        return first

    def lowest(self) -> np.ndarray:
        return np.minimum.reduceat(self.index, self.starts)


@dataclass(frozen=True)
class Reduction:
    op: str  # Sum, Max or Min
    source: Tensor
    sampled: Sampled[Any]
    read: Callable[[np.ndarray, Sequence[Any]], Taps]

    @property
    def shape(self) -> Shape:
        return self.sampled.shape

    @property
    def source_shape(self) -> Shape:
        return self.source.shape[1:]

    @cached_property
    def sample(self) -> Taps:
        """The base has all its terms here. In a long weighted sum, the other samples have only a few."""
        return self.read(self.sampled.points, self.sampled.values)

    def at(self, points: np.ndarray, *, deep: Depth = True) -> Taps:
        return self.read(points, self.sampled.fetch(points, deep))

    def coordinates(self, taps: Taps) -> np.ndarray:
        return unflat(taps.index, self.source_shape)

    def per_element(self, measure: Callable[[Taps], np.ndarray]) -> Sampled[Any]:
        def fetch(points: np.ndarray, deep: Depth) -> Sequence[Any]:
            return measure(self.at(points, deep=deep)).tolist()

        return Sampled(self.shape, self.sampled.points, measure(self.sample).tolist(), fetch)


def scaled(x: Tensor, factors: Sampled[float]) -> Tensor:
    factor = constant_of(factors)
    return x if factor.shape == () and close(factor.value, 1, 1e-6) else elementwise("Mul", x, factor)


def rescaled(rule: Callable[[Reduction], Tensor], factor: Callable[[Taps], np.ndarray], reduction: Reduction) -> Tensor:
    """The rule's operator, followed by a constant factor that differs from one position to the next."""

    def read(points: np.ndarray, values: Sequence[Any]) -> Taps:
        taps = reduction.read(points, values)
        factors = factor(taps)
        require(np.isfinite(factors).all() and factors.all(), "its weights have no common factor")
        return replace(taps, weight=taps.weight / factors[taps.owner])

    require(not close(factor(reduction.sample), 1).all(), "its weights have no common factor")
    return scaled(rule(replace(reduction, read=read)), reduction.per_element(factor))
