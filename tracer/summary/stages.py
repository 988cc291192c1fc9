"""Finds the tensors between the layers of a network that was inlined into one function.

Only what a reduction reads is taken for a tensor. Compilers keep such a buffer whole, whereas they forward,
fuse or drop the stores between element-wise layers, which therefore stay inside the formulas.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from btdsec.tracer.summary.memory import Site
from btdsec.tracer.summary.shortcuts import Shortcuts
from btdsec.tracer.summary.values import DATA, Linear, Node, Value, free
from btdsec.tracer.summary.writers import Family, Writers, split_offset

MANY = 3  # loads in one value that make it a reduction; one more outside loops, where tails are forwarded


@dataclass(frozen=True, eq=False)
class Stage:
    span: range  # of addresses
    time: int  # by which it is complete
    stores: np.ndarray  # the positions of those that wrote it last
    address: int  # of the code that finishes it


@dataclass(frozen=True)
class _Source:
    """What a load may see that was there before its loop nest began."""

    varies: bool
    stores: frozenset[int]
    fixed: bool  # its address is a constant, and so are its writers', as with a spill
    inside: bool  # its own loop nest writes there too


class Stages:
    def __init__(
        self, writers: Writers, plain: Shortcuts, loads: list[tuple[Node, Any]], inputs: range, mask: int
    ) -> None:
        self._writers, self._schedule, self._plain, self._mask = writers, writers.schedule, plain, mask
        self._inputs = inputs
        self._guards = {load.args[1].tick: guard for load, guard in loads}
        self._sources: dict[int, _Source] = {}
        self._addresses: dict[tuple, np.ndarray] = {}
        self._flows: dict[int, tuple[list[_Source], bool, list[_Source]]] = {}
        self._dependent: dict[int, int] = {}
        self._levels: dict[int, int] = {}
        self._marked: dict[int, bool] = {}  # to whether a loop reads it as an array

    def _period(self, site: Site) -> tuple[int, int]:
        first, last = (site.nest[0].start, site.nest[0].end) if site.loop else (site.tick, site.tick)
        return self._schedule.time(first), self._schedule.time(last)

    def _source(self, load: Node) -> _Source:
        address, site, _ = load.args
        if site.tick not in self._sources:
            base, offset = split_offset(self._schedule.resolve.address(address))
            key = (site.loop, base, self._schedule.conditions(site.loop, self._guards.get(site.tick, True)))
            if key not in self._addresses:
                self._addresses[key] = (
                    np.zeros(0, int) if DATA in free(base) else Family(self._schedule, *key, [0], -1).addresses()
                )
            addresses = self._addresses[key] + offset & self._mask
            start, end = self._period(site)
            stores, times = self._writers.find(addresses, np.full(len(addresses), end))
            fresh = (addresses >= self._inputs.start) & (addresses < self._inputs.stop) & (stores < 0)
            inside = np.unique(stores[times > start]).tolist()
            outside = np.unique(stores[(stores >= 0) & (times < start)]).tolist()
            if inside:  # scratch or an accumulator; it passes on what its own stores and their predecessors hold
                earlier = (
                    self._writers.find(addresses, np.full(len(addresses), start))[0]
                    if self._carries(load, inside)
                    else stores[:0]
                )
                outside = [*inside, *np.unique(earlier[earlier >= 0]).tolist()]
            fixed = base == 0 and all(
                self._writers.families[self._writers.family_of[store]].base == 0 for store in outside
            )
            self._sources[site.tick] = _Source(bool(fresh.any()), frozenset(outside), fixed, bool(inside))
        return self._sources[site.tick]

    def _carries(self, load: Node, stores: list[int]) -> bool:
        """Whether the load may run before the nest has written its address."""
        return min(self._writers.stores[store].site.tick for store in stores) > load.args[1].tick

    def _loads(self, value: Value) -> tuple[list[Node], bool]:
        """The loads that flow into a value, and whether a loop accumulates them."""
        loads, accumulates, seen, todo = [], False, set(), [value]
        while todo:
            node = self._plain(todo.pop())
            if isinstance(node, Linear):
                todo += [term for term, _ in node.terms]
            if not isinstance(node, Node) or node in seen:
                continue
            seen.add(node)
            if node.op in ("load", "fetch"):
                loads.append(node)
            elif node.op == "phi":
                todo += [node.args[2], node.args[0].following(node)]
                accumulates |= self._plain.accumulates(node)
            elif DATA in node.free or node.op in ("choice", "select") or any(v.op == "phi" for v in node.free):
                todo += [arg for arg in node.args[node.op in ("choice", "select") :] if isinstance(arg, Node | Linear)]
        return loads, accumulates

    def _flow(self, store: int) -> tuple[list[_Source], bool, list[_Source]]:
        if store not in self._flows:
            loads, accumulates = self._loads(self._writers.stores[store].value)
            distinct = {self._schedule.resolve.address(load.args[0]): load for load in loads}
            self._flows[store] = (
                [self._source(load) for load in loads],
                accumulates,
                [self._source(load) for load in distinct.values()],
            )
        return self._flows[store]

    def _visit(self, store: int, reducing: bool, seen: set[tuple[int, bool]]) -> None:
        """Mark what the reductions behind a store read."""
        if (store, reducing) in seen:
            return
        seen.add((store, reducing))
        sources, accumulates, distinct = self._flow(store)
        count = sum(source.varies or any(self._varies(other) for other in source.stores) for source in distinct)
        reducing |= accumulates or count >= MANY + (self._writers.stores[store].site.loop is None)
        reducing |= any(source.inside and self._revisits(store, source) for source in sources)
        for source in sources:
            for other in [other for other in source.stores if self._varies(other)]:
                if reducing and not source.inside:
                    self._marked[other] = self._marked.get(other, False) or not source.fixed
                self._visit(other, reducing and (source.inside or source.fixed), seen)

    def _revisits(self, store: int, source: _Source) -> bool:
        """Whether the store adds to what it, or a later copy of it, stored in an earlier iteration."""
        return max(source.stores) >= store and bool(self._writers.families[self._writers.family_of[store]].revisiting)

    def _varies(self, store: int) -> bool:
        return self._level(store, {}, self._dependent) > 0

    def _level(self, store: int, marked: dict[int, bool], known: dict[int, int]) -> int:
        """0 for a constant; otherwise one more than the marked stores between it and the input."""
        if store not in known:
            known[store] = 0
            sources = self._flow(store)[0]
            levels = [int(source.varies) for source in sources]
            for source in sources:
                cut = not source.inside
                levels += [
                    self._level(other, marked, known) + (cut and marked.get(other, False)) for other in source.stores
                ]
            known[store] = max(levels, default=0)
        return known[store]

    def _span(self, store: int) -> tuple[int, int]:
        family = self._writers.families[self._writers.family_of[store]]
        offset = family.offsets[family.members == store][0]
        low, high = family.span
        return int(low - family.offsets.min() + offset), int(high - family.offsets.max() + offset) + 4

    def _stage(self, span: range, time: int) -> Stage:
        addresses = np.arange(span.start, span.stop, 4)
        stores = np.unique(self._writers.find(addresses, np.full(len(addresses), time))[0])
        stores = stores[stores >= 0]
        looped = [site.nest[0].address for store in stores if (site := self._writers.stores[store].site).loop]
        return Stage(span, time, stores, looped[0] if looped else 0)

    def _add_unread(self) -> None:
        """A pool may skip the last rows of a tensor, which unrolled stores of the same nest write."""
        nests = {self._writers.stores[store].site.nest[:1] for store in self._marked} - {()}
        for family in self._writers.families:
            if family.base != 0 and family.loop and family.loop.nest[:1] in nests:
                for store in family.members.tolist():
                    self._marked.setdefault(store, False)

    def find(self, outputs: list[range]) -> list[Stage]:
        """In the order in which they are finished; the outputs come last."""
        last = [self._stage(span, self._schedule.end) for span in outputs]
        seen: set[tuple[int, bool]] = set()
        for store in [store for stage in last for store in stage.stores.tolist()]:
            self._visit(store, False, seen)
        read = dict(self._marked)
        self._add_unread()
        by_level = defaultdict(list)
        for store in self._marked:
            by_level[self._level(store, read, self._levels)].append((*self._span(store), store))
        stages = []
        for spans in by_level.values():
            for run in _touching(sorted(spans)):
                if any(self._marked[store] for _, _, store in run):
                    time = max(self._period(self._writers.stores[store].site)[1] for _, _, store in run) + 1
                    stages.append(self._stage(range(run[0][0], max(high for _, high, _ in run)), time))
        return sorted(stages, key=lambda stage: stage.time) + last


def _touching(spans: list[tuple[int, int, int]]) -> list[list[tuple[int, int, int]]]:
    runs: list[list[tuple[int, int, int]]] = []
    reach = -1
    for span in spans:
        if span[0] > reach:
            runs.append([])
        runs[-1].append(span)
        reach = max(reach, span[1])
    return runs
