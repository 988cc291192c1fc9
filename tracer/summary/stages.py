"""Finds the tensors between the layers of a network that was inlined into one function.

Only what a reduction reads is taken for a tensor. Compilers keep such a buffer whole, whereas they forward,
fuse or drop the stores between element-wise layers, which therefore stay inside the formulas.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from btdsec.tracer.summary.formula import NO_ADDRESSES
from btdsec.tracer.summary.memory import Site
from btdsec.tracer.summary.numeric import Environment, evaluate
from btdsec.tracer.summary.shortcuts import Shortcuts
from btdsec.tracer.summary.values import DATA, Linear, Node, Value, free
from btdsec.tracer.summary.writers import Family, Writers

Run = list[tuple[int, int, int]]  # stores, each after the lowest and the highest address that it writes
SAMPLED = 512  # executions of a load, to find who wrote what it reads
MAX_PADDING = 1 << 14  # constants between two rows or channels of a tensor
MANY = 3  # loads in one value that make it a reduction; one more outside loops, where tails are forwarded


@dataclass(frozen=True, eq=False)
class Stage:
    addresses: np.ndarray  # of its elements, ascending; constant padding between them is left out
    time: int  # by which it is complete
    stores: np.ndarray  # the positions of those that wrote it last
    address: int  # of the code that finishes it


@dataclass(frozen=True)
class _Source:
    """What one load may see."""

    varies: bool  # the network's input
    stores: frozenset[int]
    fixed: bool  # its address is a constant, and so are its writers', as with a spill
    inside: bool  # its own loop nest writes there too


class _Flow(NamedTuple):
    """What goes into one store."""

    sources: list[_Source]
    distinct: list[_Source]  # one per address
    accumulates: bool


def _tests(guard: Value) -> list[Value]:
    return (
        [test for arg in guard.args for test in _tests(arg)]
        if isinstance(guard, Node) and guard.op == "select"
        else [guard]
    )


class Stages:
    def __init__(
        self, writers: Writers, plain: Shortcuts, loads: list[tuple[Node, Any]], inputs: range, mask: int
    ) -> None:
        self._writers, self._schedule, self._plain, self._mask = writers, writers.schedule, plain, mask
        self._inputs = inputs
        self._guards = {load.args[1].tick: guard for load, guard in loads}
        self._sources: dict[int, _Source] = {}
        self._iterations: dict[tuple, Environment] = {}
        self._flows: dict[int, _Flow] = {}
        self._dependent: dict[int, int] = {}
        self._readers: defaultdict[int, set[tuple]] = defaultdict(set)  # the nests whose reductions read a store
        self._marked: dict[int, bool] = {}  # to whether a loop reads it as an array

    def _period(self, site: Site) -> tuple[int, int]:
        first, last = (site.nest[0].start, site.nest[0].end) if site.loop else (site.tick, site.tick)
        return self._schedule.time(first), self._schedule.time(last)

    def _executions(self, address: Value, site: Site) -> tuple[np.ndarray, np.ndarray]:
        """The addresses and the times of some of a load's executions."""
        key = (site.loop, self._schedule.conditions(site.loop, self._guards.get(site.tick, True)))
        if key not in self._iterations:
            self._iterations[key] = self._schedule.sample(*key, SAMPLED)
        env, address = self._iterations[key], self._schedule.resolve.address(address)
        if DATA in free(address):
            return NO_ADDRESSES, NO_ADDRESSES
        return env[None] + (evaluate(address, env) & self._mask), env[site.loop] + self._schedule.time(site.tick)

    def _family(self, store: int) -> Family:
        return self._writers.families[self._writers.family_of[store]]

    def _source(self, load: Node) -> _Source:
        address, site, _ = load.args
        if site.tick not in self._sources:
            addresses, times = self._executions(address, site)
            writers, written = self._writers.find(addresses, times)
            stores = np.unique(writers[writers >= 0]).tolist()
            inside = (written > self._period(site)[0]).any()
            varies = bool(((addresses >= self._inputs.start) & (addresses < self._inputs.stop)).any())
            fixed = isinstance(self._schedule.resolve(address), int) and all(self._family(s).base == 0 for s in stores)
            self._sources[site.tick] = _Source(varies, frozenset(stores), fixed, bool(inside))
        return self._sources[site.tick]

    def _loads(self, values: list[Value]) -> tuple[list[Node], bool]:
        """The loads that flow into a value, and whether a loop accumulates them."""
        loads, accumulates, seen, todo = [], False, set(), values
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
                following = self._plain(node.args[0].following(node))
                accumulates |= isinstance(following, Node) and following.op not in ("load", "zext", "sext")
            elif DATA in node.free or node.op in ("choice", "select") or any(v.op == "phi" for v in node.free):
                todo += [arg for arg in node.args[node.op in ("choice", "select") :] if isinstance(arg, Node | Linear)]
        return loads, accumulates

    def _flow(self, store: int) -> _Flow:
        if store not in self._flows:
            own = self._writers.stores[store]
            loads, accumulates = self._loads([own.value])
            tested = self._loads(
                [test for guard in self._schedule.data_guards(own.site.loop, own.guard) for test in _tests(guard)]
            )[0]
            distinct = {self._schedule.resolve.address(load.args[0]): self._source(load) for load in loads}
            self._flows[store] = _Flow(
                [self._source(load) for load in loads or tested], list(distinct.values()), accumulates
            )
        return self._flows[store]

    def _visit(self, store: int, reducing: bool, seen: set[tuple[int, bool]]) -> None:
        """Mark what the reductions behind a store read."""
        reducing |= self._copies(store)
        if (store, reducing) in seen:
            return
        seen.add((store, reducing))
        sources, distinct, accumulates = self._flow(store)
        count = sum(source.varies or any(self._varies(other) for other in source.stores) for source in distinct)
        reducing |= accumulates or count >= MANY + (self._writers.stores[store].site.loop is None)
        reducing |= any(source.inside and self._revisits(store, source) for source in sources)
        for source in sources:
            for other in [other for other in source.stores if self._varies(other)]:
                if reducing and not source.inside:
                    self._marked[other] = self._marked.get(other, False) or not source.fixed
                    self._readers[other].add(self._writers.stores[store].site.nest[:1])
                self._visit(other, reducing and (source.inside or source.fixed), seen)

    def _copies(self, store: int) -> bool:
        """What a loop copies is whole too. As a tensor of its own, one branch of a concatenation stays apart."""
        value, sources = self._plain(self._writers.stores[store].value), self._flow(store).sources
        looped = self._family(store).base != 0 and isinstance(value, Node) and value.op == "load"
        return looped and store in self._marked and not sources[0].inside

    def _revisits(self, store: int, source: _Source) -> bool:
        """Whether the store adds to what it, or a later copy of it, stored in an earlier iteration."""
        return max(source.stores) >= store and bool(self._family(store).revisiting)

    def _varies(self, store: int) -> bool:
        return self._level(store, set(), self._dependent) > 0

    def _level(self, store: int, cuts: set[int], known: dict[int, int]) -> int:
        """0 for a constant; otherwise one more than the cuts between it and the input."""
        if store not in known:
            nest, level = self._writers.stores[store].site.nest[:1], 0
            seen, todo = {store}, [store]
            while todo:  # the stores of one nest may feed each other in a cycle
                for source in set(self._flow(todo.pop()).sources):
                    level = max(level, source.varies)
                    for other in source.stores - seen:
                        seen.add(other)
                        if nest and other not in known and self._writers.stores[other].site.nest[:1] == nest:
                            todo.append(other)
                        else:
                            cut = not source.inside and other in cuts
                            level = max(level, self._level(other, cuts, known) + cut)
            known[store] = int(level)
        return known[store]

    def _span(self, store: int) -> tuple[int, int]:
        family = self._family(store)
        offset = family.offsets[family.members == store][0]
        low, high = family.span
        return int(low - family.offsets.min() + offset), int(high - family.offsets.max() + offset) + 4

    def _stage(self, span: range, during: range | None = None) -> Stage:
        """With no time given it is an output, which owns all of its span."""
        addresses, time = np.arange(span.start, span.stop, 4), during.stop if during else self._schedule.end
        writers, times = self._writers.find(addresses, np.full(len(addresses), time))
        stores = np.unique(writers[(writers >= 0) & (times >= (during.start if during else 0))])
        if during:
            stores = stores[[self._varies(store) for store in stores.tolist()]]
            addresses = addresses[np.isin(writers, stores)]
        looped = [site.nest[0].address for store in stores if (site := self._writers.stores[store].site).loop]
        return Stage(addresses, time, stores, looped[0] if looped else 0)

    def _is_padding(self, gap: range, store: int) -> bool:
        if len(gap) > MAX_PADDING:
            return False
        end = self._period(self._writers.stores[store].site)[1]
        writers = np.unique(self._writers.find(np.array(gap), np.full(len(gap), end))[0]).tolist()
        return all(writer >= 0 and not self._varies(writer) for writer in writers)

    def _touching(self, spans: Run) -> list[Run]:
        runs, reach = [[spans[0]]], spans[0][1]
        for low, high, store in spans[1:]:
            if low > reach and not self._is_padding(range(reach, low, 4), store):
                runs.append([])
            runs[-1].append((low, high, store))
            reach = max(reach, high)
        return runs

    def _add_unread(self) -> None:
        """A pool may skip the last rows of a tensor, which unrolled stores of the same nest write."""
        nests = {self._writers.stores[store].site.nest[:1] for store in self._marked} - {()}
        for family in self._writers.families:
            if family.base != 0 and family.span[0] <= family.span[1] and family.loop and family.loop.nest[:1] in nests:
                for store in family.members.tolist():
                    self._marked.setdefault(store, False)

    def find(self, outputs: list[range]) -> list[Stage]:
        """In the order in which they are finished; the outputs come last."""
        last = [self._stage(span) for span in outputs]
        seen: set[tuple[int, bool]] = set()
        for store in [store for stage in last for store in stage.stores.tolist()]:
            self._visit(store, False, seen)
        for family in {self._family(store) for store, looped in self._marked.items() if looped}:
            if family.base != 0:  # lanes and unrolled copies
                self._marked |= dict.fromkeys(family.members.tolist(), True)
        cuts = {store for store, looped in self._marked.items() if looped}
        self._add_unread()
        stages = self._cluster(cuts)
        # A stage holds stores that no reduction was seen to read, and what follows it is a level further for them too.
        while more := {store for stage in stages for store in stage.stores.tolist()} - cuts:
            cuts |= more
            stages = self._cluster(cuts)
        return stages + last

    def _cluster(self, cuts: set[int]) -> list[Stage]:
        """Marked stores of one level that touch each other."""
        levels: dict[int, int] = {}
        by_level = defaultdict(list)
        for store in sorted(filter(self._varies, self._marked)):
            by_level[self._level(store, cuts, levels)].append((*self._span(store), store))
        runs = [run for spans in by_level.values() for run in self._touching(sorted(spans))]
        joined: list[Run] = []
        for run in sorted(run for run in runs if any(self._marked[store] for _, _, store in run)):
            before = next((other for other in joined if self._continues(other, run)), None)
            if before is None:
                joined.append(run)
            else:
                before.extend(run)
        stages = []
        for run in joined:
            starts, ends = zip(*[self._period(self._writers.stores[s].site) for _, _, s in run], strict=True)
            span = range(run[0][0], max(high for _, high, _ in run))
            stages.append(self._stage(span, range(min(starts), max(ends) + 1)))
        return sorted([stage for stage in stages if len(stage.addresses)], key=lambda stage: stage.time)

    def _continues(self, first: Run, second: Run) -> bool:
        """The pieces of a concatenation may be of different levels. They adjoin, have one reader, and are unrelated."""
        if max(high for _, high, _ in first) != second[0][0]:
            return False
        a, b = ({store for _, _, store in run} for run in (first, second))
        if not set().union(*[self._readers[s] for s in a]) & set().union(*[self._readers[s] for s in b]):
            return False
        return all(self._level(max(later), earlier, {}) == 1 for earlier, later in ((a, b), (b, a)))
