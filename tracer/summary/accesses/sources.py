"""Which earlier stores flow into each store. Stores are named by their positions in the list of stores."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from btdsec.tracer.arrays import distinct
from btdsec.tracer.memory import Spans
from btdsec.tracer.summary.accesses.copy_propagation import CopyPropagation
from btdsec.tracer.summary.accesses.operands import varies
from btdsec.tracer.summary.accesses.reaching_stores import WORD, Family, ReachingStores
from btdsec.tracer.symbolic.arithmetic import COMPARISONS, INTEGER, REAL
from btdsec.tracer.symbolic.loops import Loop, loops_of
from btdsec.tracer.symbolic.memory import Site
from btdsec.tracer.symbolic.numeric import Environment, evaluate
from btdsec.tracer.symbolic.values import DATA, LOADS, Linear, Node, Value, free

SAMPLED = 512  # executions of a load, to find who wrote what it reads
UNROLLED, SWEPT = 32, 1 << 15  # if those show more stores than the first, up to the second are looked at
TOGETHER, SHARES = 64, 4  # stores that are looked up at once; and lanes that share a sample


@dataclass(frozen=True)
class Source:
    """What one load may see."""

    varies: bool  # the network's input
    stores: frozenset[int]
    fixed: bool  # its address is a constant, and so are its writers', as with a spill
    inside: bool  # its own loop nest writes there too
    size: int  # bytes
    depth: int  # the loops around it


class Inflow(NamedTuple):
    """What goes into one store."""

    sources: list[Source]
    distinct: list[Source]  # one per address
    accumulates: bool
    copies: bool


def _tests(guard: Value) -> list[Value]:
    if isinstance(guard, Node) and guard.op == "select":
        return [test for arg in guard.args for test in _tests(arg)]
    return [guard]


def _share(executions: tuple[np.ndarray, np.ndarray], number: int) -> tuple[np.ndarray, np.ndarray]:
    """Neighbouring lanes divide a large sample between them. Each keeps its first and its last execution."""
    addresses, times = executions
    if len(times) <= SAMPLED // SHARES:
        return executions
    kept = np.r_[0, number % SHARES : len(times) : SHARES, -1]
    return addresses[kept], times[kept]


class Dataflow:
    def __init__(self, writers: ReachingStores, plain: CopyPropagation, inputs: Sequence[range]) -> None:
        self.writers, self._schedule, self._plain, self._inputs = writers, writers.schedule, plain, inputs
        self._is_input = Spans(range(span.start, span.stop) for span in inputs).holds
        self._sources: dict[tuple[Value, int, int], Source] = {}
        self._iterations: dict[tuple, Environment] = {}
        self._floats: dict[int, bool] = {}
        self._sums: dict[int, bool] = {}
        self._flows: dict[int, Inflow] = {}
        self._dependent: dict[int, int] = {}

    def family(self, store: int) -> Family:
        return self.writers.families[self.writers.family_of[store]]

    def nest(self, store: int) -> Loop | None:
        """The outermost loop around a store."""
        return next(iter(self.writers.stores[store].site.nest), None)

    def period(self, site: Site) -> tuple[int, int]:
        """When the loop nest around an access starts and ends."""
        first, last = (site.nest[0].start, site.nest[0].end) if site.loop else (site.tick, site.tick)
        return self._schedule.time(first), self._schedule.time(last)

    def _executions(self, address: Value, site: Site, *, every_address: bool) -> tuple[np.ndarray, np.ndarray]:
        """The addresses and the times of some of a load's executions."""
        key = (site.loop, self._schedule.load_conditions(site))
        if key not in self._iterations:
            self._iterations[key] = self._schedule.sample(*key, SAMPLED)
        env, address = self._iterations[key], self._schedule.resolve.address(address)
        if DATA in free(address):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        if every_address:
            env = self._schedule.sweep(*key, loops_of(address), env, SWEPT)
        addresses = env[None] + (evaluate(address, env) & site.memory.mask)
        return addresses, env[site.loop] + self._schedule.time(site.tick)

    def _source(self, load: Node) -> Source:
        return self._sources_of([load])[0]

    def _sources_of(self, loads: list[Node]) -> list[Source]:
        keys = [(load.args[0], load.args[1].tick, load.args[2]) for load in loads]
        by_size = defaultdict(list)
        for key, load in dict(zip(keys, loads, strict=True)).items():
            if key not in self._sources:
                by_size[key[2]].append(load)
        for alike in by_size.values():
            # An unrolled layer has a store for each element, and a sample of what a loop reads would miss some.
            if unrolled := self._look_up(alike, every_address=False):
                self._look_up(unrolled, every_address=True)
        return [self._sources[key] for key in keys]

    def _look_up(self, loads: list[Node], *, every_address: bool) -> list[Node]:
        """Note the sources of loads of one size. Returns those loads that see very many stores."""
        executions = [self._executions(*load.args[:2], every_address=every_address) for load in loads]
        if len(loads) >= TOGETHER and not every_address:
            executions = [_share(own, number) for number, own in enumerate(executions)]
        addresses, times = map(np.concatenate, zip(*executions, strict=True))
        owner = np.repeat(np.arange(len(loads)), [len(own) for own, _ in executions])
        writers, written = self.writers.find(addresses, times, size := loads[0].args[2])
        starts = np.array([self.period(load.args[1])[0] for load in loads])
        inside, varying = (set(owner[own].tolist()) for own in (written > starts[owner], self._is_input(addresses)))
        found, count = [list[int]() for _ in loads], len(self.writers.stores)
        for pair in distinct((owner * count + writers)[writers >= 0]).tolist():
            found[pair // count].append(pair % count)
        for number, ((address, site, _), stores) in enumerate(zip([load.args for load in loads], found, strict=True)):
            fixed = isinstance(self._schedule.resolve(address), int) and all(self.family(s).base == 0 for s in stores)
            source = Source(number in varying, frozenset(stores), fixed, number in inside, size, len(site.nest))
            self._sources[address, site.tick, size] = source
        return [load for load, stores in zip(loads, found, strict=True) if len(stores) > UNROLLED]

    def _simple(self, value: Value) -> Value:
        """Past copies; and an integer with its packed lanes taken apart, or nothing if only counters make it."""
        value = self._plain(value)
        if type(value) is Linear or (type(value) is Node and value.reading is value and value.op in INTEGER):
            value = self._plain(self._schedule.resolve(value))
            return value if varies(value) else 0
        return value

    def _bare(self, value: Value) -> Value:
        value = self._simple(value)
        return self._bare(value.args[0]) if type(value) is Node and value.op in ("zext", "sext") else value

    def width(self, store: int) -> int:
        """The bytes of each element in what a store writes, as far as its own code shows."""
        if self.holds_floats(store):
            return WORD
        own = self.writers.stores[store]
        value = own.value
        if own.size == 2 and getattr(self._bare(self._plain.part(value, 1, 1)), "op", None) in ("ftoi", "clip"):
            return 1  # its upper byte is a level of its own
        while type(value) is Node and value.op in ("spill", "choice", "join"):
            value = value.args[value.op != "join"]
        if type(value) is Node and value.op == "deposit":
            return min(own.size, value.args[3] // 8)
        copied = self.flow(store).sources[0].stores if self.flow(store).copies else ()
        return min([own.size, *[self.width(other) for other in copied if other < store and self.varies(other)]])

    def is_working_copy(self, store: int, size: int) -> bool:
        """Whether a layer on bytes keeps wider integers there for itself: its input as int16, or its sums as int32."""
        if size == 2:
            return self._inputs[0].step == 1 and not self.holds_floats(store)
        return (size == WORD or self.is_running_sum(store)) and self._holds_sums(store)

    def is_running_sum(self, store: int) -> bool:
        """Whether a store writes the integer that a loop has added up. A byte of that is junk in a lane."""
        value = self._plain(self.writers.stores[store].value)
        while type(value) is Node and value.op == "exit":
            value = self._plain(value.args[1])
        carried = (self._plain(term) for term, _ in value.terms) if isinstance(value, Linear) else ()
        return any(type(term) is Node and term.op == "phi" and self._plain.accumulates(term) for term in carried)

    def _holds_sums(self, store: int) -> bool:
        if store not in self._sums:
            self._sums[store] = False
            self._sums[store] = (
                not self.holds_floats(store)
                and self.width(store) == WORD
                and any(
                    source.size < WORD or any(map(self._holds_sums, source.stores))
                    for source in self.flow(store).sources
                )
            )
        return self._sums[store]

    def holds_floats(self, store: int) -> bool:
        """Whether a float32 reaches a store's value without a conversion. Shuffles move even those byte by byte."""
        if store not in self._floats:
            self._floats[store] = False
            self._floats[store] = self._reaches_float(self.writers.stores[store].value)
        return self._floats[store]

    def _reaches_float(self, value: Value) -> bool:
        seen, todo = set(), [value]
        while todo:
            node = self._simple(todo.pop())
            todo += [term for term, _ in node.terms] if isinstance(node, Linear) else []
            if not isinstance(node, Node) or node in seen or node.op in ("ftoi", "ftoh", *COMPARISONS):
                continue
            seen.add(node)
            if node.op in REAL or node.op in ("itof", "htof"):
                return True
            if node.op in LOADS:
                source = self._source(node)
                if (source.varies and self._inputs[0].step == WORD) or any(map(self.holds_floats, source.stores)):
                    return True
            elif node.op == "phi":
                todo += [node.args[2], node.args[0].following(node)]
            else:
                todo += [arg for arg in node.args[node.op in ("choice", "select") :] if isinstance(arg, Node | Linear)]
        return False

    def _loads(self, todo: list[Value]) -> tuple[list[Node], bool]:
        """The loads that flow into some values, and whether a loop accumulates them."""
        loads, accumulates, seen = [], False, set()
        while todo:
            node = self._simple(todo.pop())
            if isinstance(node, Linear):
                todo += [term for term, _ in node.terms]
            if not isinstance(node, Node) or node in seen:
                continue
            seen.add(node)
            if node.op in LOADS:
                loads.append(node)
                if DATA in free(address := self._schedule.resolve.address(node.args[0])):  # an embedding's row
                    todo.append(address)
            elif node.op == "phi":
                following = self._bare(node.args[0].following(node))
                todo += [node.args[2], following]
                accumulates |= DATA in free(following) and not (isinstance(following, Node) and following.op in LOADS)
                accumulates |= isinstance(following, Node) and following.op == "phi"
            elif DATA in node.free or node.op in ("choice", "select") or any(v.op == "phi" for v in node.free):
                todo += [arg for arg in node.args[node.op in ("choice", "select") :] if isinstance(arg, Node | Linear)]
        return loads, accumulates

    def flow(self, store: int) -> Inflow:
        if store not in self._flows:
            # The lanes of a vector read side by side, and are looked up in one search.
            members = self.family(store).members
            at = int(np.searchsorted(members, store)) // TOGETHER * TOGETHER
            traced = {own: self._traced(own) for own in dict.fromkeys([store, *members[at : at + TOGETHER].tolist()])}
            self._sources_of([load for loads, tested, *_ in traced.values() for load in (*loads, *tested)])
            for own, (loads, tested, accumulates, copies) in traced.items():
                sources, locate = self._sources_of(loads + tested), self._schedule.resolve.address
                located = {locate(load.args[0]): source for load, source in zip(loads, sources, strict=False)}
                self._flows[own] = Inflow(sources, [*located.values()], accumulates, copies)
        return self._flows[store]

    def _traced(self, store: int) -> tuple[list[Node], list[Node], bool, bool]:
        """The loads behind a store's value and those behind its guard; whether it accumulates, and if it copies."""
        own, tested = self.writers.stores[store], list[Node]()
        value = own.value if own.size == WORD else self._plain.part(own.value, 0, own.size)
        loads, accumulates = self._loads([value])
        if not loads or own.size < WORD:  # the bound of a clamp that is written as a branch
            guards = self._schedule.data_guards(own.site.loop, own.guard)
            tested, summed = self._loads([test for guard in guards for test in _tests(guard)])
            accumulates |= summed and own.size < WORD
        return loads, tested, accumulates, loads == [self._bare(value)]

    def varies(self, store: int) -> bool:
        return self.level(store, set(), self._dependent) > 0

    def level(self, store: int, cuts: set[int], known: dict[int, int]) -> int:
        """0 for a constant; otherwise one more than the cuts between it and the input."""
        if store not in known:
            nest, level = self.nest(store), 0
            seen, todo = {store}, [store]
            while todo:  # the stores of one nest may feed each other in a cycle
                for source in set(self.flow(todo.pop()).sources):
                    level = max(level, source.varies)
                    for other in source.stores - seen:
                        seen.add(other)
                        if nest and other not in known and self.nest(other) is nest:
                            todo.append(other)
                        else:
                            level = max(level, self.level(other, cuts, known) + (not source.inside and other in cuts))
            known[store] = int(level)
        return known[store]
