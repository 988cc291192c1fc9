"""The differences between two normal forms.

The networks are the same if every layer has a partner of the same kind, with the same numbers, that reads the partners
of its inputs. That is an induction over the layers, and rests on no sample.

Integer code does not say what one level is worth, and ReLU(2x) = 2 ReLU(x). So each pair may have a *unit*: the first
network's values there, over the second's. Weights settle it, and it must come out as 1 at a curve or a float output.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from btdsec.comparison.forms import PRODUCTS, Edge, Layer, Numbers
from btdsec.comparison.normalising import Network
from btdsec.comparison.numbers import FITTED, Gap, fitted_ratio, gap
from btdsec.comparison.pairing import COMMUTATIVE, pair_layers
from btdsec.graph.ops import compact

_SCALING = ("Sum", "Concat", "Clamp", "LeakyRelu", "MaxPool", "AveragePool", "ReduceMean", "ReduceMax", "ReduceMin")


@dataclass(frozen=True)
class Change:
    first: str | None  # the layer's name in each network, if it has one there
    second: str | None
    what: str  # "structure", or the numbers that differ, such as "weight"
    detail: str
    gap: Gap | None = None

    def __str__(self) -> str:
        renamed = self.first and self.second and self.first != self.second
        return f"{self.first or self.second}{f' ({self.second} in B)' if renamed else ''}: {self.detail}"


def changes(first: Network, second: Network, *, fit_units: bool) -> list[Change]:
    checker = _Checker(first, second, fit_units)
    found = [change for layer in first.layers for change in checker.check(layer)]
    found += [
        Change(None, layer.name, "structure", f"{_described(layer)} is only in B")
        for layer in second.layers
        if layer not in checker.partners
    ]
    # One layer of a model may be several here, as a convolution and its bias are.
    return list({(change.first, change.second, change.what): change for change in found[::-1]}.values())[::-1]


def _described(layer: Layer) -> str:
    op = "a sum or bias" if layer.op == "Sum" else layer.op
    if layer.op == "Clamp":
        op = "a clamp from {:.6g} to {:.6g}".format(*(layer.numbers[end].values for end in ("low", "high")))
    weight = f" with weights {list(layer.numbers['weight'].values.shape)}" if layer.op in PRODUCTS else ""
    return f"{op}{weight} giving {list(layer.shape[1:])}"


class _Checker:
    def __init__(self, first: Network, second: Network, fit_units: bool) -> None:
        self.pairs = pair_layers(first.layers, second.layers)
        self.partners = set(self.pairs.values())
        self.units: dict[Layer, float] = {}
        self.fit_units, self.slack = fit_units, FITTED * (first.rounded or second.rounded)
        self.both_round = all(any(layer.ranges for layer in side.layers) for side in (first, second))
        # Against a float port, an integer one has a unit of its own. The first bias tells an input's.
        self.is_free = {
            a: fit_units and a.is_levels != b.is_levels for a, b in self.pairs.items() if a.op in ("Input", "Output")
        }
        self.awaits_unit = any(free for layer, free in self.is_free.items() if layer.op == "Input")

    def check(self, a: Layer) -> Iterator[Change]:
        if (b := self.pairs.get(a)) is None:
            yield Change(a.name, None, "structure", f"{_described(a)} is only in A")
            return
        if a.signature != b.signature:
            kinds = _described(a), _described(b)
            detail = "is {} in A, and {} in B".format(*kinds) if len(set(kinds)) > 1 else "has another window or axis"
            yield Change(a.name, b.name, "structure", detail)
            return
        edges = self._edge_pairs(a, b)
        if wiring := next(filter(None, (self._wiring(*pair) for pair in edges)), None):
            yield Change(a.name, b.name, "structure", wiring)
        if self.both_round and a.ranges != b.ranges:
            yield Change(a.name, b.name, "rounding", f"has the levels {sorted(a.ranges)} in A, {sorted(b.ranges)} in B")
        self.units[a] = self._unit(a, b, edges) if self.fit_units else 1.0
        for role, found in self._gaps(a, b, edges):
            if found:
                yield Change(a.name, b.name, role, _sentence(role, found), found)

    def _edge_pairs(self, a: Layer, b: Layer) -> list[tuple[Edge, Edge]]:
        if a.op not in COMMUTATIVE:
            return list(zip(a.edges, b.edges, strict=True))
        left, pairs = list(b.edges), []
        for edge in sorted(a.edges, key=lambda edge: edge.layer not in self.pairs):
            other = min(left, key=lambda o: (o.layer is not self.pairs.get(edge.layer), not _same_order(edge, o)))
            left.remove(other)
            pairs.append((edge, other))
        return pairs

    def _wiring(self, edge: Edge, other: Edge) -> str | None:
        if self.pairs.get(edge.layer) is other.layer:
            return None if _same_order(edge, other) else f"reads the elements of {edge.layer.name} in another order"
        if edge.layer in self.pairs and other.layer in self.partners:  # otherwise that input is reported itself
            return f"reads {edge.layer.name} in A, and {other.layer.name} in B"
        return None

    def _unit(self, a: Layer, b: Layer, edges: list[tuple[Edge, Edge]]) -> float:
        units = [self.units.get(edge.layer, 1.0) for edge, _ in edges]
        if a.op in PRODUCTS:
            return units[0] * fitted_ratio(*_weights(a, b))
        if a.op == "Mul":
            return math.prod(units)
        if not (a.op in _SCALING and edges) and not (a.op == "Output" and self.is_free[a]):
            return 1.0
        unit = units[0] * fitted_ratio(*_alike(Numbers(edges[0][0].scale), a, Numbers(edges[0][1].scale), b))
        if self.awaits_unit and a.op == "Sum" and a.numbers["bias"].values.any():
            ratio = fitted_ratio(*_alike(a.numbers["bias"], a, b.numbers["bias"], b)) / unit
            self.units, self.awaits_unit = {layer: old * ratio for layer, old in self.units.items()}, False
            return unit * ratio
        return unit

    def _gaps(self, a: Layer, b: Layer, edges: list[tuple[Edge, Edge]]) -> Iterator[tuple[str, Gap | None]]:
        unit = self.units[a]
        if a.op in PRODUCTS:
            first, second = _weights(a, b)
            yield "weight", gap(first, second.times(unit / self.units.get(a.edges[0].layer, 1.0)), is_weight=True)
            return
        for edge, other in edges if a.op != "Mul" else ():
            ratio = unit / self.units.get(edge.layer, 1.0)
            yield "factor", gap(*_alike(Numbers(edge.scale), a, Numbers(other.scale * ratio), b), slack=self.slack)
        for role, first in a.numbers.items():
            second = b.numbers[role].times(unit if a.op in ("Sum", "Clamp") else 1)
            if role == "high":  # beyond the last level, a bound makes no difference
                reach = min(a.reach, b.reach * unit)
                first, second = (replace(x, values=np.minimum(x.values, reach)) for x in (first, second))
            if a.op in ("Sum", "LeakyRelu"):
                first, second = _alike(first, a, second, b)
            yield role, gap(first, second, slack=self.slack)


def _same_order(edge: Edge, other: Edge) -> bool:
    if edge.order is None or other.order is None:
        return edge.order is other.order
    return np.array_equal(edge.order, other.order)


def _weights(a: Layer, b: Layer) -> tuple[Numbers, Numbers]:
    first, second = a.numbers["weight"], b.numbers["weight"]
    if first.values.shape == second.values.shape:
        return first, second
    step = np.broadcast_to(second.step, second.values.shape).reshape(first.values.shape)
    return first, Numbers(second.values.reshape(first.values.shape), step)


def _alike(first: Numbers, a: Layer, second: Numbers, b: Layer) -> tuple[Numbers, Numbers]:
    """Numbers that broadcast against two layers of one size, in one shape."""
    if a.shape != b.shape:
        second = Numbers(*(compact(np.broadcast_to(x, b.shape).reshape(a.shape)) for x in (second.values, second.step)))
    arrays = [x.squeeze() for x in np.broadcast_arrays(first.values, first.step, second.values, second.step)]
    return Numbers(*arrays[:2]), Numbers(*arrays[2:])


def _sentence(role: str, found: Gap) -> str:
    values = f"{found.first:.6g} in A and {found.second:.6g} in B"
    if found.total == 1:
        return f"its {role} is {values}"
    if found.changed == 1:
        return f"1 of {found.total:,} values of its {role} differs: {list(found.index)} is {values}"
    return (
        f"{found.changed:,} of {found.total:,} values of its {role} differ, by {100 * found.relative:.2g}% of its "
        f"norm. The furthest, {list(found.index)}, is {values}"
    )
