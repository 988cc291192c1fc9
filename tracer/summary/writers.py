"""Which store last wrote an address before a given time.

A load that follows this link makes scratch buffers, packing and padding vanish from the formulas.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

import numpy as np

from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.summary.loops import Loop
from btdsec.tracer.summary.memory import Store
from btdsec.tracer.summary.numeric import evaluate
from btdsec.tracer.summary.schedule import Schedule, holds, loops_of
from btdsec.tracer.summary.values import DATA, Linear, Node, Value, free
from btdsec.tracer.summary.words import choice

Key = tuple[Loop | None, Value, tuple[Value, ...]]  # a loop, the varying part of an address, and conditions
MAX_RETREATS = 256  # executions skipped, per load, because their guard was false


def split_offset(address: Value) -> tuple[Value, int]:
    if isinstance(address, Linear):
        return Linear(address.terms, 0), address.const
    return (0, address) if isinstance(address, int) else (Linear(frozenset([(address, 1)]), 0), 0)


def ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs `start, start + 1, ...` joined, and which run each number is from."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return np.arange(len(owner)) + (starts - np.cumsum(counts) + counts)[owner], owner


class Family:
    """Stores in one loop, under one guard, whose addresses differ by constants: lanes and unrolled copies."""

    def __init__(
        self, schedule: Schedule, key: Key, members: list[tuple[int, int]], times: np.ndarray, mask: int
    ) -> None:
        self.schedule, self.mask = schedule, mask
        self.loop, self.base, self.conditions = key
        self.members, self.offsets = np.array(members).T  # positions in the list of stores, and their constants
        self.times = times[self.members]
        self.end = schedule.time(self.loop.nest[0].end) if self.loop else self.times[-1]
        self.indexed = loops_of(self.base)
        self.revisiting = [outer for outer in (self.loop.nest if self.loop else ()) if outer not in self.indexed]

    @cached_property
    def _bases(self) -> np.ndarray:
        env, shape = self.schedule.grid(self.indexed)
        return np.broadcast_to(evaluate(self.base, env) + self.offsets[0] & self.mask, shape) - self.offsets[0]

    @cached_property
    def span(self) -> tuple[int, int]:
        """Bounds on the addresses, under those guards that need no other counters."""
        env, shape = self.schedule.grid(self.indexed)
        own = [condition for condition in self.conditions if free(condition) <= env.keys()]
        bases = self._bases[holds(own, env, shape)] if own else self._bases
        return (int(bases.min() + self.offsets.min()), int(bases.max() + self.offsets.max())) if bases.size else (1, 0)

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        addresses = (self._bases.reshape(-1, 1) + self.offsets).ravel()
        order = np.argsort(addresses, kind="stable")
        return addresses[order], order

    def candidates(self, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each access to one of the addresses: which, by which member, and its indexed loops' part of the clock."""
        table, order = self._table
        first = np.searchsorted(table, addresses)
        rows, query = ranges(first, np.searchsorted(table, addresses, "right") - first)
        iteration, member = np.divmod(order[rows], len(self.offsets))
        clock = np.zeros_like(iteration)
        for loop in reversed(self.indexed):
            iteration, counter = np.divmod(iteration, self.schedule.trips[loop])
            clock += counter * self.schedule.period[loop]
        return query, member, clock

    def latest(self, clock: np.ndarray, limit: np.ndarray) -> np.ndarray:
        """Add the revisiting loops' part, as large as stays within the limit."""
        for loop in self.revisiting:
            period = self.schedule.period[loop]
            clock = clock + np.minimum((limit - clock) // period, self.schedule.trips[loop] - 1) * period
        return clock

    @cached_property
    def guarded(self) -> Loop | None:
        """The innermost revisiting loop in which an earlier iteration may satisfy the guard."""
        return next((loop for loop in reversed(loops_of(*self.conditions)) if loop in self.revisiting), None)


class Writers:
    def __init__(self, stores: list[Store], schedule: Schedule, mask: int) -> None:
        self.stores, self.schedule = stores, schedule
        grouped: defaultdict[Key, list[tuple[int, int]]] = defaultdict(list)
        for position, store in enumerate(stores):
            base, offset = split_offset(schedule.resolve.address(store.address))
            conditions = schedule.conditions(store.site.loop, store.guard)
            if 0 not in conditions:
                grouped[store.site.loop, base, conditions].append((position, offset if base != 0 else offset & mask))
        self._effects: dict[int, Value] = {}
        self.families: list[Family] = []
        self.family_of = np.zeros(len(stores), int)
        self.times = np.array([schedule.time(store.site.tick) for store in stores], np.int64)
        for key, members in grouped.items():
            if DATA in free(key[1]):
                raise UnsupportedError("it stores to an address that depends on the data")
            family = Family(schedule, key, members, self.times, mask)
            self.family_of[family.members] = len(self.families)
            self.families.append(family)
        self._spans = np.array([family.span for family in self.families], np.int64).reshape(-1, 2)
        self._arrays = self._spans[[family.base != 0 for family in self.families]]

    def effect(self, position: int) -> Value:
        """What the address holds after a store. Under a guard on the data, that may be what it held before."""
        if position not in self._effects:
            store = self.stores[position]
            value, before = store.value, Node("load", store.address, store.site, store.size)
            for guard in self.schedule.data_guards(store.site.loop, store.guard):
                value = choice(guard, value, before)
            self._effects[position] = value
        return self._effects[position]

    def add_arrays(self, spans: list[range]) -> None:
        self._arrays = np.concatenate([self._arrays, [(span.start, span.stop - 1) for span in spans]])

    def in_array(self, address: int) -> bool:
        """Whether a store at a computed address may hit this one, which the tracking of spills would miss."""
        return bool(((self._arrays[:, 0] <= address) & (address <= self._arrays[:, 1])).any())

    def find(self, addresses: np.ndarray, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The position of each last store, or -1, and the time at which it ran."""
        store, time = np.full(len(addresses), -1), np.full(len(addresses), -1)
        starts, ends = np.sort(self._spans, 0).T
        covered = np.flatnonzero(np.searchsorted(starts, addresses, "right") > np.searchsorted(ends, addresses))
        covered = covered[np.argsort(addresses[covered])]
        ordered = addresses[covered]
        lows, highs = np.searchsorted(ordered, self._spans[:, 0]), np.searchsorted(ordered, self._spans[:, 1], "right")
        waiting = []
        for index in np.flatnonzero(lows < highs)[::-1]:
            family, queries = self.families[index], covered[lows[index] : highs[index]]
            # Newest first, so that a buffer's earlier tenants are not searched at all.
            queries = queries[(before[queries] > family.times[0]) & (time[queries] < family.end)]
            if len(queries):
                which, member, clock = family.candidates(addresses[queries])
                queries = queries[which]
                limit = before[queries] - 1 - family.times[member]
                if again := self._advance(store, time, family, queries, member, clock, limit):
                    waiting.append(again)
        for _ in range(MAX_RETREATS):
            if not waiting:
                break
            waiting = [again for search in waiting if (again := self._advance(store, time, *search))]
        return store, time

    def _advance(self, store: np.ndarray, time: np.ndarray, family: Family, *search: np.ndarray) -> tuple | None:
        """Try each candidate's latest execution. Return those that did not run then, but may have earlier."""
        queries, member, fixed, limit = search
        clock = family.latest(fixed, limit)
        at = clock + family.times[member]
        keep = (fixed <= limit) & (at > time[queries])
        if not keep.any():
            return None
        queries, member, fixed, clock, at = queries[keep], member[keep], fixed[keep], clock[keep], at[keep]
        env = self.schedule.counters(family.loop, clock) if family.conditions else {}
        ran = holds(family.conditions, env, clock.shape)
        np.maximum.at(time, queries[ran], at[ran])
        best = ran & (time[queries] == at)
        store[queries[best]] = family.members[member[best]]
        if family.guarded is None or ran.all():
            return None
        return family, queries[~ran], member[~ran], fixed[~ran], env[family.guarded][~ran] - 1
