"""What some stores may depend on, as a graph over the code's own values. Its size is that of the code behind them.

The vertices are symbolic values, stores, and *accesses*: the loads of one loop nest whose addresses differ by
constants within one segment. An access depends on each earlier store whose addresses overlap its own, so the graph errs
towards more.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from btdsec.tracer.arrays import distinct
from btdsec.tracer.summary.accesses.addresses import split_offset
from btdsec.tracer.summary.accesses.operands import Operands, varies
from btdsec.tracer.summary.accesses.reachability import reached
from btdsec.tracer.summary.accesses.reaching_stores import WORD
from btdsec.tracer.summary.accesses.schedule import holds
from btdsec.tracer.symbolic.loops import Loop, loops_of
from btdsec.tracer.symbolic.memory import table_behind
from btdsec.tracer.symbolic.numeric import evaluate
from btdsec.tracer.symbolic.values import DATA, LOADS, Node, Value, free

LINEAR = frozenset(["fadd", "fsub", "fmul", "fneg", "htof", "ftoh"])
MAX_GUARDED = 1 << 24  # executions of a load whose guard is looked at
RUN = 8  # constants in a row. The padding beside a row of a tensor is shorter
_NO_STORES = np.zeros(0, np.int64)


@dataclass(eq=False)
class Access:
    nest: Loop | None  # the outermost loop
    base: Value
    loads: list[Node] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    span: range = range(0)
    stores: np.ndarray = field(default_factory=lambda: _NO_STORES)
    words: np.ndarray | None = None
    size: int = WORD  # of its narrowest load


class Dependences:
    """All that the stores at the positions `finals` may depend on, up to the stores that `cuts` marks.

    A store is named by its position in the list of stores, which is also its vertex.
    """

    def __init__(self, operands: Operands, mask: int, finals: Iterable[int], cuts: np.ndarray | None = None) -> None:
        self.operands, self.writers, self.schedule = operands, operands.writers, operands.writers.schedule
        self._mask, self._store_count = mask, len(self.writers.stores)
        self.cuts = np.zeros(self._store_count, bool) if cuts is None else cuts
        self.vertices: dict[Any, int] = {}  # of values and accesses
        self.nonlinear: dict[Node, int] = {}  # to a store that uses it
        self.access_of: dict[Node, Access] = {}
        self._accesses: dict[tuple, Access] = {}
        self._tables: set[Node] = set()  # the integers that are loaded from read-only memory
        self._starts_constants: dict[int, bool] = {}
        self._users: list[int] = []
        self._used: list[int] = []
        self.finals = sorted(finals)
        self.stores = self._reach(self.finals)

    @property
    def accesses(self) -> list[Access]:
        return list(self._accesses.values())

    def runs_once(self, value: Any) -> bool:
        """Whether a simple value is the same in every iteration of every loop."""
        seen, todo = set(), [value]
        while todo:
            if (value := todo.pop()) not in seen and varies(value):
                seen.add(value)
                op = value.op if type(value) is Node else "add"
                if op == "phi" or (op in ("exit", "iteration") and value.args[0].parent is not None):
                    return False
                if value in self.access_of and self.access_of[value].base != 0:
                    return False
                todo += [] if op in ("exit", "iteration") else self.operands.of(value)
        return True

    def reaching(self, vertices: list[int]) -> np.ndarray:
        """Per vertex, whether it may depend on one of these."""
        return reached(self._store_count + len(self.vertices), self._used, self._users, vertices)

    def constants_read(self) -> list[range]:
        """Bounds on the addresses that are read, and that the call never writes."""
        spans = [access.span for access in self._accesses.values() if not len(access.stores)]
        for table in self._tables:
            base, offset = split_offset(self.schedule.resolve.address(table.args[0]))
            low, high = self.schedule.addresses.bounds(base)
            spans.append(range(start := low + offset & self._mask, start + high - low + table.args[2]))
        return spans

    def words(self, access: Access) -> np.ndarray:
        """The ascending addresses of the elements that an access may read."""
        if access.words is None:
            bases = distinct(evaluate(access.base, self.schedule.grid(loops_of(access.base))[0]))
            access.words = distinct(np.add.outer(bases, distinct(access.offsets)) & self._mask & -access.size)
        return access.words

    def are_read(self, access: Access, words: np.ndarray) -> np.ndarray:
        """Which of its words it may read under its guards. Without those, a padded window passes a tensor's end."""
        found, schedule = np.zeros(len(words), bool), self.schedule
        by_conditions = defaultdict(list)
        for load, offset in zip(access.loads, access.offsets, strict=True):
            by_conditions[schedule.load_conditions(load.args[1])].append(offset)
        for conditions, offsets in by_conditions.items():
            loops = loops_of(access.base, *conditions)
            if not conditions or math.prod(schedule.trips[loop] for loop in loops) > MAX_GUARDED:
                return np.ones(len(words), bool)
            env, shape = schedule.grid(loops)
            bases = distinct(np.broadcast_to(evaluate(access.base, env), shape)[holds(conditions, env, shape)])
            found |= np.isin(words, np.add.outer(bases, offsets) & self._mask & -access.size)
        return found

    def period(self, access: Access) -> tuple[int, int]:
        """When its loop nest starts and ends."""
        ticks = (access.nest.start, access.nest.end) if access.nest else (access.loads[0].args[1].tick,) * 2
        return self.schedule.time(ticks[0]), self.schedule.time(ticks[1])

    def starts_constants(self, position: int) -> bool:
        """Whether a store's first reader finds only constants after it, as in weights that are unpacked at run time."""
        if position not in self._starts_constants:
            store, writers = self.writers.stores[position], self.writers
            address = int(evaluate(self.schedule.resolve.address(store.address), {})) & self._mask
            starts = (self.period(access)[0] for access in self._accesses.values() if address in access.span)
            first = min((start for start in starts if start > writers.times[position]), default=0)
            others = writers.find(address + store.size * np.arange(1, RUN + 1), np.full(RUN, first), store.size)[0]
            self._starts_constants[position] = others.min() >= 0 and all(map(self._is_constant, {*others.tolist()}))
        return self._starts_constants[position]

    def _is_constant(self, position: int) -> bool:
        value = self.operands.stored(position)
        if access := self.access_of.get(value):
            segment = value.args[1].memory.segment(access.span.start)
            return not len(access.stores) and segment is not None and not segment.writable
        return not varies(value)

    def _reach(self, finals: list[int]) -> list[int]:
        """The ascending positions of the stores in the graph. Each round follows the last one's loads into memory."""
        seen, fresh = np.zeros(self._store_count, bool), finals
        while fresh:
            seen[fresh] = True
            self._link(grown := self._walk(fresh))
            found = np.concatenate([_NO_STORES, *[access.stores for access in grown]])
            fresh = distinct(found[~seen[found] & ~self.cuts[found]]).tolist()
        for access in self._accesses.values():
            self._used += (stores := access.stores[~self.cuts[access.stores]].tolist())
            self._users += [self.vertices[access]] * len(stores)
        return np.flatnonzero(seen).tolist()

    def _walk(self, stores: list[int]) -> list[Access]:
        """Add the values behind these stores. Returns the accesses that have gained loads."""
        vertices, operands, grown = self.vertices, self.operands, dict[Access, None]()
        for position in stores:
            todo = [(position, (operands.stored(position),))]
            while todo:
                user, values = todo.pop()
                for value in values:
                    if type(value) is int:
                        continue
                    vertex = vertices.get(value)
                    if vertex is None:
                        if not varies(value):
                            self._tables.update(filter(None, [table_behind(value)]))
                            continue
                        vertex = vertices[value] = self._store_count + len(vertices)
                        op = value.op if type(value) is Node else "add"
                        if op in LOADS and (access := self._note_load(value, vertex)):
                            grown[access] = None
                        else:
                            todo.append((vertex, operands.of(value)))
                            if op not in LINEAR and self._is_nonlinear(value):
                                self.nonlinear[value] = position
                    self._users.append(user)
                    self._used.append(vertex)
        return list(grown)

    def _is_nonlinear(self, value: Any) -> bool:
        if type(value) is not Node or value.op in ("phi", "exit", "iteration", "mul", "zext", "sext"):
            return False
        if value.op == "bitwise":  # on counters, it makes a vector of addresses
            return DATA in free(self.schedule.resolve(value))
        return value.op not in ("choice", "select") or DATA in free(self.schedule.resolve(value.args[0]))

    def _note_load(self, load: Node, vertex: int) -> Access | None:
        """The load's access. None for a gather, whose address depends on the data."""
        address, site = self.schedule.resolve.address(load.args[0]), load.args[1]
        base, offset = split_offset(address)
        nest = site.loop and site.loop.nest[0]
        # Weights and activations may move in step, and the stores to one must not count for the other.
        key = (nest, base, site.memory.segment(offset & self._mask)) if base != 0 else (nest or site.tick, offset)
        access = self._accesses.get(key)
        if access is None:
            if DATA in free(base):
                return None
            access = self._accesses[key] = Access(nest, base)
            self.vertices[access] = self._store_count + len(self.vertices)
        access.loads.append(load)
        access.offsets.append(offset)
        access.size = min(access.size, load.args[2])
        self.access_of[load] = access
        self._users.append(vertex)
        self._used.append(self.vertices[access])
        return access

    def _link(self, accesses: list[Access]) -> None:
        """Find the span of each access, and the stores that it may see."""
        writers, (lows, highs), straight = self.writers, self.writers.extents, []
        for access in accesses:
            (low, high), first = self.schedule.addresses.bounds(access.base), min(access.offsets)
            width = max(access.offsets) - first + max([load.args[2] for load in access.loads])
            access.span = range(start := low + first & self._mask, start + high - low + width)
            if access.nest is None:
                straight.append(access)
            else:
                earlier = slice(writers.times.searchsorted(self.schedule.time(access.nest.end)))
                (access.stores,) = ((lows[earlier] < access.span.stop) & (highs[earlier] > start)).nonzero()
        # Outside loops, a load has one writer. These are found together, as unrolled code has many.
        if whole := [access for access in straight if access.size == WORD and writers.has_only_words]:
            rows = np.array([(access.span.start, self.period(access)[0]) for access in whole], np.int64)
            for access, store in zip(whole, writers.find(*rows.T)[0][:, None], strict=True):
                access.stores = store[store >= 0]
        if rest := list(set(straight).difference(whole)):
            rows = np.array([(at, self.period(access)[0]) for access in rest for at in access.span], np.int64)
            ends = np.cumsum([len(access.span) for access in rest])
            for access, found in zip(rest, np.split(writers.find(rows[:, 0], rows[:, 1], 1)[0], ends), strict=False):
                access.stores = distinct(found[found >= 0])
