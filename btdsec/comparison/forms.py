"""The normal form in which two networks are compared.

A compiler moves factors, terms and transposes about freely. So on the way through a graph those are gathered in an
`Affine`, and become a `Layer` only where something that is not affine reads them. Factors then go into the weights,
all terms into one bias, and all moves into one list of indices.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from btdsec.graph.ir import Shape
from btdsec.graph.ops import aligned, along, compact

PRODUCTS = ("Conv", "ConvTranspose", "Linear")


@dataclass(frozen=True)
class Numbers:
    values: np.ndarray
    step: np.ndarray = field(default_factory=lambda: np.zeros(()))  # of the grid to which each was rounded, or 0

    def times(self, factor: Any) -> Numbers:
        factor = np.asarray(factor, self.values.dtype)
        return self if (factor == 1).all() else Numbers(self.values * factor, self.step * np.abs(factor))


@dataclass(eq=False)
class Layer:
    name: str  # as in model.onnx
    op: str
    shape: Shape
    edges: tuple[Edge, ...]
    form: Hashable = ()  # whatever else must be equal, such as a window
    numbers: dict[str, Numbers] = field(default_factory=dict)
    ranges: set[tuple[float, float]] = field(default_factory=set)  # of the levels to which it is rounded
    reach: float = math.inf  # where a clamp is part of a rounding, the most that its levels can hold
    is_levels: bool = False  # a port of 8 or 16 bits

    @property
    def signature(self) -> Hashable:
        return self.op, math.prod(self.shape), self.form, len(self.edges)


@dataclass(frozen=True, eq=False)
class Edge:
    """`scale * layer.flat[order]`, in the shape of whatever reads it."""

    layer: Layer
    scale: np.ndarray = field(default_factory=lambda: np.ones(()))
    order: np.ndarray | None = None

    @property
    def factor(self) -> float:
        return float(self.scale.item())


@dataclass(frozen=True, eq=False)
class Affine:
    """The sum of `edges`, `bias` and `zero`."""

    shape: Shape
    edges: tuple[Edge, ...]
    bias: Numbers = field(default_factory=lambda: Numbers(np.zeros(())))
    zero: float | None = 0  # the level that stands for 0. An integer input's shows only where it is subtracted
    ranges: frozenset[tuple[float, float]] = frozenset()

    @staticmethod
    def of(layer: Layer, scale: Any = 1.0) -> Affine:
        return Affine(layer.shape, (Edge(layer, compact(np.asarray(scale, float))),))

    @property
    def is_plain(self) -> bool:
        """Whether it is one finished layer, times one number."""
        (edge, *others), bias = self.edges, self.bias
        return not (others or edge.scale.size > 1 or edge.layer.op in PRODUCTS or bias.values.any() or bias.step.any())

    def times(self, factor: np.ndarray) -> Affine:
        x = self.without_zero()
        edges = tuple(replace(edge, scale=compact(np.asarray(edge.scale * factor))) for edge in x.edges)
        return replace(x, edges=edges, bias=x.bias.times(factor))

    def shifted(self, term: Any, step: Any = 0.0) -> Affine:
        if self.zero is None and np.size(term) == 1:
            self.edges[0].layer.ranges.add((np.ravel(term).item(), math.inf))
            return replace(self, zero=0)
        if self.zero and np.all(term == -self.zero):
            return replace(self, zero=0)
        return replace(self, bias=Numbers(np.asarray(self.bias.values + term), np.asarray(self.bias.step + step)))

    def plus(self, other: Affine) -> Affine:
        x, y = self.without_zero(), other.without_zero()
        return replace(x.shifted(y.bias.values, y.bias.step), edges=x.edges + y.edges, ranges=x.ranges | y.ranges)

    def without_zero(self) -> Affine:
        return replace(self, zero=0).shifted(self.zero) if self.zero else replace(self, zero=0)

    def settled(self, name: str) -> Affine:
        """The same value, as a plain one. `name` is for a sum that holds no layer with weights."""
        if self.is_plain:
            self.edges[0].layer.ranges |= self.ranges
            return self
        edges = tuple(_into_weights(edge, self.shape) for edge in self.edges)
        names = [edge.layer.name for edge in edges if edge.layer.op in PRODUCTS]
        total = Layer(" + ".join(names) or name, "Sum", self.shape, edges, (), {"bias": self.bias}, set(self.ranges))
        return replace(Affine.of(total), zero=self.zero)

    def edge(self, name: str) -> Edge:
        return self.without_zero().settled(name).edges[0]

    def moved(self, name: str, shape: Shape, move: Any = None) -> Affine:
        """`move` does to an array what the operator does. A reshape needs none."""
        x = self.settled(name)
        (edge,) = x.edges
        if move is not None:
            every = np.arange(math.prod(edge.layer.shape))
            order = move((every if edge.order is None else edge.order).reshape(x.shape)).ravel()
            edge = replace(edge, order=None if np.array_equal(order, every) else order)
        return replace(x, shape=shape, edges=(edge,))


def _into_weights(edge: Edge, shape: Shape) -> Edge:
    """A product's weights have their outputs first, and take a factor for each."""
    layer = edge.layer
    if layer.op not in PRODUCTS:
        return edge
    axis = len(shape) - 1 if layer.op == "Linear" and shape[-1] == len(layer.numbers["weight"].values) else 1
    if (scale := along(aligned(edge.scale, len(shape)), shape, range(axis, axis + 1))) is None:
        return edge
    weight = layer.numbers["weight"]
    return Edge(replace(layer, numbers={"weight": weight.times(scale.reshape(-1, *(1,) * (weight.values.ndim - 1)))}))
