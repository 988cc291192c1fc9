"""Reductions over something that the kernel computes itself, such as the exponentials of a softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from btdsec.graph.ir import Tensor, reshape
from btdsec.raising.operators.views import expanded, resized
from btdsec.raising.sampling.sampled_tensor import Depth, Mismatch, Sampled, along, close, flat, require, unflat
from btdsec.raising.sampling.scope import Region, Scope
from btdsec.raising.sampling.taps import Reduction, Taps, scaled
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.summary.formulas.formula import Formula, Term

Group = tuple[tuple[Any, float], ...]  # the terms of a sum, or the formulas of a maximum, with their weights
Lift = Callable[[Sampled[Any]], Tensor]


def _is_read(formula: Formula) -> bool:
    return len(formula.addresses) == 1 and formula.weights[0] == 1 and not formula.terms and not formula.bias


def _taps(region: Region, address: Callable[[Any], int], points: np.ndarray, groups: Sequence[Group]) -> Taps:
    owner = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    addresses = np.array([address(item) for group in groups for item, _ in group], np.int64)
    require(((addresses >= region.address) & (addresses < region.end)).all(), "its terms read different tensors")
    weights = np.array([weight for group in groups for _, weight in group])
    return Taps(points, owner, region.indices(addresses), weights, np.full(len(owner), -1))


def factors(sampled: Sampled[Group], scope: Scope) -> list[Reduction]:
    """The two operands of a sum of products."""

    def address(side: int, term: Term) -> int:
        require(term.op == "fmul" and _is_read(term.args[side]), "it is no product of two tensors")
        return term.args[side].anchor

    regions = [scope.region(address(side, sampled.values[0][0][0])) for side in (0, 1)]
    return [
        Reduction("Sum", r.placed.tensor, sampled, partial(_taps, r, partial(address, side)))
        for side, r in enumerate(regions)
    ]


def _own_reads(item: Formula | Term) -> list[int]:
    """The addresses that an element reads outside any reduction."""
    if isinstance(item, Term):
        kinds = [arg.kind for arg in item.args]
        pools = item.op in ("fmax", "fmin") and len(set(kinds)) < len(kinds)
        return [] if pools else [address for arg in item.args for address in _own_reads(arg)]
    if len(item.addresses) + len(item.terms) > 4:
        return []
    return [*item.addresses.tolist(), *[address for term, _ in item.terms for address in _own_reads(term)]]


def _last_terms(sampled: Sampled[Group]) -> list[Any]:
    """One of the base's many terms, or none. Its like is cheap to read for every other element."""
    with suppress(Mismatch, UnsupportedError):
        last = [item for item, _ in sampled.fetch(sampled.base[None], None)[0]] if sampled.is_thin else []
        return last if set(last) < {item for item, _ in sampled.values[0]} else []
    return []


def anchored(op: str, sampled: Sampled[Group], scope: Scope, lift: Lift) -> Reduction:
    """The reduced tensor takes its shape from the largest tensor that it reads element by element."""
    items = list(dict.fromkeys(item for group in sampled.values for item, _ in group))
    regions = [scope.region(address) for address in _own_reads(items[0])]
    require(regions, "it reduces the results of another reduction")
    region = max(regions, key=lambda region: region.placed.layout.size)

    def address(item: Formula | Term) -> int:
        return next((at for at in _own_reads(item) if region.address <= at < region.end), -1)

    source = region.placed.tensor
    if not all(isinstance(item, Formula) and _is_read(item) for item in items):
        last = _last_terms(sampled)
        base = last[0] if last else sampled.values[0][len(sampled.values[0]) // 2][0]
        items = [base, *[item for item in items if item is not base]]
        indices = _taps(region, address, np.zeros((1, 0)), [tuple((item, 1.0) for item in items)]).index
        known = dict(zip(indices.tolist(), items, strict=True))
        require(len(known) == len(items), "its terms are no function of the element that they read")
        shape = source.shape[1:]

        def fetch(points: np.ndarray, deep: Depth) -> list[Any]:
            wanted = flat(points, shape).tolist()
            for depth in [None] * bool(last) + [False] * sampled.is_thin:
                if not known.keys() >= set(wanted):
                    lines = [along(sampled.base, {axis: np.arange(n)}) for axis, n in enumerate(sampled.shape)]
                    groups = sampled.fetch(np.concatenate(lines), depth)
                    more = _taps(region, address, np.zeros((len(groups), 0)), groups).index.tolist()
                    known.update(zip(more, [item for group in groups for item, _ in group], strict=True))
            require(known.keys() >= set(wanted), "a part of an intermediate tensor is never used")
            return [known[index] for index in wanted]

        source = expanded(lift(Sampled(shape, unflat(indices, shape), items, fetch)), source.shape)
    return Reduction(op, source, sampled, partial(_taps, region, address))


def over_all(op: str, x: Tensor, sampled: Sampled[Group]) -> Tensor:
    """The one group holds exactly the elements of `x`."""
    weights = np.array([weight for _, weight in sampled.values[0]])
    require(close(weights, weights[0]).all(), "the terms of one element have different weights")
    attrs = {"axes": tuple(range(1, len(x.shape))), "keepdims": 1}
    total = reshape(Tensor(f"Reduce{op}", (x,), (1,) * len(x.shape), attrs), (1, *sampled.shape))
    return scaled(total, sampled.map(lambda group: group[0][1]))


def stacked(op: str, sampled: Sampled[Group], lift: Lift) -> Tensor:
    """The terms of each element, in order of address, form one more axis."""
    count = len(sampled.values[0])

    def fetch(points: np.ndarray, deep: Depth) -> list[Any]:
        groups = sampled.fetch(points[:, :-1], True)
        if any(
            len(group) != count or not close(group[k][1], group[0][1])
            for group, k in zip(groups, points[:, -1], strict=True)
        ):
            raise Mismatch("its sums differ in length or weight")
        return [group[k][0] for group, k in zip(groups, points[:, -1].tolist(), strict=True)]

    x = lift(Sampled.of((*sampled.shape, count), fetch, thin=sampled.is_thin))
    last, mean = len(x.shape) - 1, op == "Sum" and close(sampled.values[0][0][1] * count, 1)
    attrs = {"axes": (last,), "keepdims": 1}
    total = Tensor(
        "ReduceMean" if mean else f"Reduce{op}",
        (expanded(x, resized(x.shape, last, count)),),
        resized(x.shape, last, 1),
        attrs,
    )
    return scaled(reshape(total, x.shape[:-1]), sampled.map(lambda group: group[0][1] * (count if mean else 1)))
