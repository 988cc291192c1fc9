"""Addresses in their plainest form, which the trip counts allow and the code alone does not.

A compiler writes `4 * sext(8*i + 5)`, or splits a fused counter by magic divisions and joins it again. Each unrolled
copy of such an access has an expression of its own. As `32*i + 20` they all share one, and are evaluated together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from btdsec.tracer.symbolic.loops import Loop, loops_of
from btdsec.tracer.symbolic.numeric import Environment, evaluate
from btdsec.tracer.symbolic.values import DATA, Linear, Node, Value, add, free, linear, weighted

MAX_FITTED = 1 << 18  # iterations in which an irregular term is evaluated, to see whether it is affine
Grid = Callable[[list[Loop]], tuple[Environment, tuple[int, ...]]]


def split_offset(address: Value) -> tuple[Value, int]:
    """The part of an address that varies, and the constant."""
    if isinstance(address, Linear):
        return Linear(address.terms, 0), address.const
    return (0, address) if isinstance(address, int) else (Linear(frozenset([(address, 1)]), 0), 0)


def _independent(base: Value) -> list[Linear]:
    """The terms of an expression in counters, in groups that share no counter."""
    groups: defaultdict[frozenset, list[tuple[Node, int]]] = defaultdict(list)
    terms = base.terms if isinstance(base, Linear) else ()
    tangled = frozenset().union(*[node.free for node, _ in terms if node.op != "counter"])
    for node, factor in terms:
        groups[tangled if node.free & tangled else node.free].append((node, factor))
    return [Linear(frozenset(group), 0) for group in groups.values()]


class Addresses:
    def __init__(self, trips: dict[Loop, int], grid: Grid) -> None:
        self._trips, self._grid = trips, grid
        self._plain: dict[Value, Value] = {}
        self._bounds: dict[Value, tuple[int, int]] = {}
        self._affine: dict[Linear, Value] = {}

    def plain(self, address: Value) -> Value:
        """An expression that equals the address in every iteration within the trip counts."""
        if type(address) is int:
            return address
        base, offset = split_offset(address)
        if (found := self._plain.get(base)) is None:
            found = self._plain[base] = self._simplified(base)
        return address if found == base else add(found, offset)

    def bounds(self, base: Value) -> tuple[int, int]:
        """The least and the greatest value of an expression in counters."""
        if base not in self._bounds:
            for part in (parts := _independent(base)):
                if part not in self._bounds:
                    self._evaluate(part)
            self._bounds[base] = sum(self._bounds[p][0] for p in parts), sum(self._bounds[p][1] for p in parts)
        return self._bounds[base]

    def _simplified(self, base: Value) -> Value:
        assert isinstance(base, Linear)
        if DATA in free(base) or all(node.op == "counter" for node, _ in base.terms):
            return base
        base, offset = split_offset(weighted([(self._unextended(node), factor) for node, factor in base.terms], 0))
        if self._is_small(base):
            self.bounds(base)
        return weighted([(self._affine.get(part, part), 1) for part in _independent(base)], offset)

    def _unextended(self, node: Node) -> Value:
        """What a node extends to 64 bits, if that never leaves its narrower type."""
        if node.op not in ("sext", "zext"):
            return node
        base, offset = split_offset(inner := self.plain(node.args[0]))
        if not self._is_small(base):
            return node
        (low, high), size = self.bounds(base), 1 << node.args[1]
        least = -size // 2 if node.op == "sext" else 0
        return inner if least <= low + offset and high + offset < least + size else node

    def _is_small(self, base: Value) -> bool:
        sizes = (math.prod(self._trips[loop] for loop in loops_of(part)) for part in _independent(base))
        return max(sizes, default=1) <= MAX_FITTED

    def _evaluate(self, part: Linear) -> None:
        """Note its bounds, and its affine form if it has one. That keeps every counter, so a loop still indexes."""
        env, shape = self._grid(loops := loops_of(part))
        values = np.broadcast_to(evaluate(part, env), shape)
        self._bounds[part] = int(values.min()), int(values.max())
        first, seconds = int(values.flat[0]), np.eye(len(shape), dtype=int)
        strides = [int(values[tuple(at)]) - first if count > 1 else 1 for at, count in zip(seconds, shape, strict=True)]
        form = linear({loop.counter: stride for loop, stride in zip(loops, strides, strict=True)}, first)
        if all(strides) and (evaluate(form, env) == values).all():
            self._affine[part] = form
