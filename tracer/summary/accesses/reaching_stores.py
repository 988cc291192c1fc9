"""Which store last wrote an address before a given time.

A load that follows this link makes scratch buffers, packing and padding vanish from the formulas.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np

from btdsec.tracer.errors import LimitError, UnsupportedError
from btdsec.tracer.summary.accesses.addresses import split_offset
from btdsec.tracer.summary.accesses.schedule import Schedule, holds
from btdsec.tracer.symbolic.loops import Loop, loops_of
from btdsec.tracer.symbolic.memory import Store
from btdsec.tracer.symbolic.numeric import Environment, evaluate
from btdsec.tracer.symbolic.values import DATA, Node, Value, free
from btdsec.tracer.symbolic.words import choice

Key = tuple[Loop | None, Value, tuple[Value, ...]]  # a loop, the varying part of an address, and conditions
WORD = 4  # bytes. No access is wider: the machine splits those that are
MAX_RETREATS = 1 << 28  # executions of stores that one search skips because their guard was false
MAX_MARKING = 4096  # members of a family that mark their addresses one after another
BATCH = 1 << 18  # of those, how many are tried at once


def ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The runs `start, start + 1, ...` joined, and which run each number is from."""
    owner = np.arange(len(counts)).repeat(counts)
    return np.arange(len(owner)) + (starts - counts.cumsum() + counts)[owner], owner


class Family:
    """Stores of one size, loop and guard, whose addresses differ by constants: lanes and unrolled copies."""

    def __init__(
        self,
        schedule: Schedule,
        key: Key,
        members: list[tuple[int, int]],
        times: np.ndarray,
        mask: int,
        size: int = WORD,
    ) -> None:
        self.schedule, self.mask, self.size = schedule, mask, size
        self.loop, self.base, self.conditions = key
        self.members, self.offsets = np.array(members).T  # positions in the list of stores, and their constants
        self.times = times[self.members]
        self.end = schedule.time(self.loop.nest[0].end) if self.loop else int(self.times[-1])
        self._asked = 0  # addresses, over all searches
        self.indexed = loops_of(self.base)
        self.revisiting = [outer for outer in (self.loop.nest if self.loop else ()) if outer not in self.indexed]

    @cached_property
    def _bases(self) -> np.ndarray:
        env, shape = self.schedule.grid(self.indexed)
        return np.broadcast_to(evaluate(self.base, env) + self.offsets[0] & self.mask, shape) - self.offsets[0]

    @cached_property
    def span(self) -> tuple[int, int]:
        """Bounds on the addresses at which the stores begin, under those guards that need no other counters."""
        env, shape = self.schedule.grid(self.indexed)
        own = [condition for condition in self.conditions if free(condition) <= env.keys()]
        bases = self._bases[holds(own, env, shape)] if own else self._bases
        return (int(bases.min() + self.offsets.min()), int(bases.max() + self.offsets.max())) if bases.size else (1, 0)

    @cached_property
    def is_aligned(self) -> bool:
        """Whether each store begins at a multiple of its size."""
        steps, firsts = self.offsets - self.offsets[0], self._bases + self.offsets[0]
        return not (steps % self.size).any() and not np.any(firsts % self.size)

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray]:
        addresses = (self._bases.reshape(-1, 1) + self.offsets).ravel()
        order = np.argsort(addresses, kind="stable")
        return addresses[order], order

    @cached_property
    def _base_table(self) -> tuple[np.ndarray, np.ndarray]:
        order = np.argsort(self._bases, axis=None, kind="stable")
        return self._bases.ravel()[order], order

    def _overlapping(
        self, table: np.ndarray, order: np.ndarray, addresses: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a position in `addresses`, and the position before sorting of a table's store that touches it."""
        first = table.searchsorted(addresses - self.size, "right")
        ends = addresses + size
        hits = np.flatnonzero(table.take(first, mode="clip") < ends)  # few, where a family has many members
        rows, query = ranges(first[hits], table.searchsorted(ends[hits]) - first[hits])
        return hits[query], order[rows]

    def candidates(self, addresses: np.ndarray, size: int = WORD) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each store that touches the `size` bytes at one of the addresses, three columns.

        They are the position in `addresses`, the member, and the indexed loops' part of the clock.
        """
        # A table of every address is as large as the tensor. It pays only once about as many have been asked for.
        self._asked += len(addresses)
        if 4 * self._asked > self._bases.size:
            query, position = self._overlapping(*self._table, addresses, size)
            iteration, member = np.divmod(position, len(self.offsets))
        else:
            pair, iteration = self._overlapping(*self._base_table, (addresses[:, None] - self.offsets).ravel(), size)
            query, member = np.divmod(pair, len(self.offsets))
        clock = np.zeros_like(iteration)
        for loop in reversed(self.indexed):
            iteration, counter = np.divmod(iteration, self.schedule.trips[loop])
            clock += counter * self.schedule.period[loop]
        return query, member, clock

    def last_executions(self) -> tuple[np.ndarray, np.ndarray]:
        """For each iteration of the indexed loops that stores, the varying part of its addresses and its last clock."""
        env, shape = self.schedule.grid(self.indexed)
        period, trips = self.schedule.period, self.schedule.trips
        clock = sum(env[loop.counter] * period[loop] for loop in self.indexed)
        clock += sum((trips[loop] - 1) * period[loop] for loop in self.revisiting)
        runs = holds(self.conditions, env, shape)
        return self._bases[runs], np.broadcast_to(clock, shape)[runs]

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


class _Search(NamedTuple):
    """Stores of one family that may be the last before some loads. The columns have one row per candidate."""

    family: Family
    queries: np.ndarray  # which load
    member: np.ndarray
    fixed: np.ndarray  # the part of the clock that the address settles
    limit: np.ndarray  # the latest clock that is still to be tried


class ReachingStores:
    def __init__(self, stores: list[Store], schedule: Schedule, mask: int) -> None:
        self.stores, self.schedule = stores, schedule
        grouped: defaultdict[tuple[Key, int], list[tuple[int, int]]] = defaultdict(list)
        for position, store in enumerate(stores):
            base, offset = split_offset(schedule.resolve.address(store.address))
            conditions = schedule.conditions(store.site.loop, store.guard)
            if 0 not in conditions:
                key = (store.site.loop, base, conditions)
                grouped[key, store.size].append((position, offset if base != 0 else offset & mask))
        self._effects: dict[int, Value] = {}
        self.families: list[Family] = []
        self.family_of = np.zeros(len(stores), int)
        self.times = np.array([schedule.time(store.site.tick) for store in stores], np.int64)
        for (key, size), members in grouped.items():
            if DATA in free(key[1]):
                raise UnsupportedError("it stores to an address that depends on the data")
            family = Family(schedule, key, members, self.times, mask, size)
            self.family_of[family.members] = len(self.families)
            self.families.append(family)
        self._spans = np.array([family.span for family in self.families], np.int64).reshape(-1, 2)
        sizes = np.array([family.size for family in self.families], np.int64)
        self._spans[:, 1] += np.where(self._spans[:, 0] <= self._spans[:, 1], sizes - 1, 0)  # to their last bytes
        self.has_only_words = bool((sizes == WORD).all())
        self._beginnings = np.array([family.times[0] for family in self.families], np.int64)
        self._bounds = np.sort(self._spans, 0).T
        # The machine tracks a spill only through aligned stores at constant addresses.
        self._arrays = self._spans[[family.base != 0 for family in self.families]]
        for family in (family for family in self.families if family.base == 0):
            rows = zip(family.offsets.tolist(), family.members.tolist(), strict=True)
            if missed := [at for at, member in rows if not self.is_tracked(member)]:
                self.add_arrays([range(at, at + family.size) for at in missed])

    @cached_property
    def extents(self) -> np.ndarray:
        """Two rows: where the addresses of each store start, and where they stop. One that never runs has none."""
        lows, highs = extents = np.zeros((2, len(self.stores)), np.int64)
        for family in self.families:
            if family.span[0] <= family.span[1]:
                lows[family.members] = family.span[0] - family.offsets.min() + family.offsets
                highs[family.members] = family.span[1] - family.offsets.max() + family.offsets + family.size
        return extents

    def among(self, stores: np.ndarray) -> np.ndarray:
        """The ascending positions that occur in a result of `find`, without the -1."""
        occurs = np.zeros(len(self.stores) + 1, bool)
        occurs[stores] = True
        return np.flatnonzero(occurs[:-1])

    def is_tracked(self, position: int) -> bool:
        """Whether a store was aligned, at an address then constant. In a loop that runs once, it may not have been."""
        store = self.stores[position]
        return isinstance(store.address, int) and not store.address % store.size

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
        """Whether the word at this address may be hit by a store that the tracking of spills would miss."""
        return bool(((self._arrays[:, 0] < address + WORD) & (address <= self._arrays[:, 1])).any())

    def is_indexed_in(self, loop: Loop, address: int) -> bool:
        """Whether a store in the loop's own body, at an address that varies, ever hits the word at this one."""
        for family in (family for family in self.families if family.loop is loop and family.base != 0):
            clocks = family.candidates(np.array([address]))[2]
            if holds(family.conditions, self.schedule.counters(loop, clocks), clocks.shape).any():
                return True
        return False

    def find(self, addresses: np.ndarray, before: np.ndarray, size: int = WORD) -> tuple[np.ndarray, np.ndarray]:
        """The position of the last store to any of the `size` bytes at each address, or -1, and when it ran.

        That store may have another size, or begin elsewhere: see `starts`.
        """
        store, time = np.full(len(addresses), -1), np.full(len(addresses), -1)
        starts, ends = self._bounds
        covered = np.flatnonzero(np.searchsorted(starts, addresses + size) > np.searchsorted(ends, addresses))
        covered = covered[np.argsort(addresses[covered])]
        ordered = addresses[covered]
        lows = np.searchsorted(ordered, self._spans[:, 0] - size, "right")
        highs = np.searchsorted(ordered, self._spans[:, 1], "right")
        waiting = []
        settled = -1  # every load has found a store that is at least this late
        # Newest first, so that a buffer's earlier tenants are not searched at all.
        for index in np.flatnonzero((lows < highs) & (self._beginnings < before.max(initial=0)))[::-1].tolist():
            family = self.families[index]
            if family.end <= settled:
                continue
            queries = covered[lows[index] : highs[index]]
            queries = queries[(before[queries] > family.times[0]) & (time[queries] < family.end)]
            if len(queries):
                which, member, clock = family.candidates(addresses[queries], size)
                if not len(which):
                    continue
                queries = queries[which]
                limit = before[queries] - 1 - family.times[member]
                if again := self._advance(store, time, _Search(family, queries, member, clock, limit), 1):
                    waiting.append(again)
                settled = int(time[covered].min())
        width, skipped = 1, 0
        while waiting:
            count = sum(len(search.queries) for search in waiting)
            width = max(min(2 * width, BATCH // count), 1)
            if (skipped := skipped + count * width) > MAX_RETREATS:
                raise LimitError(f"its guards skip more than the limit of {MAX_RETREATS:,} stores before a load")
            waiting = [again for search in waiting if (again := self._advance(store, time, search, width))]
        return store, time

    def find_all(self, addresses: np.ndarray, until: int, size: int = WORD) -> tuple[np.ndarray, np.ndarray]:
        """`find`, for the ascending elements of a whole tensor at one time.

        Where it can, it lets each store mark its own addresses, which needs no sorting and no search.
        """
        start, count, shift = int(addresses[0]), int(addresses[-1] - addresses[0]) // size + 1, size.bit_length() - 1
        near = (self._spans[:, 0] < start + size * count) & (self._spans[:, 1] >= start) & (self._beginnings < until)
        store, time = np.full(count + 1, -1), np.full(count + 1, -1)  # the last is for all that lies outside
        marks, settled = 0, -1
        for family in (self.families[index] for index in np.flatnonzero(near)[::-1].tolist()):
            if family.end <= settled:
                continue
            is_plain = (size == 1 or (family.is_aligned and not start % size)) and family.guarded is None
            if not is_plain or family.end >= until or len(family.members) > MAX_MARKING:
                return self.find(addresses, np.full(len(addresses), until), size)
            bases, clocks = family.last_executions()
            for member, offset, first in zip(family.members, family.offsets, family.times, strict=True):
                times = clocks + first
                for part in range(0, family.size, size):
                    elements = (bases + (offset + part - start)) >> shift
                    elements[(elements < 0) | (elements >= count)] = count
                    np.maximum.at(time, elements, times)
                    store[elements[time[elements] == times]] = member
                    marks += len(elements)
            settled = time[:-1].min() if marks >= count else -1
        elements = slice(count) if len(addresses) == count else (addresses - start) >> shift
        return store[elements], time[elements]

    def starts(self, family: Family, stores: np.ndarray, env: Environment) -> np.ndarray:
        """The addresses at which these members of a family stored, under these counters."""
        return evaluate(family.base, env) + family.offsets[np.searchsorted(family.members, stores)] & family.mask

    def _advance(self, store: np.ndarray, time: np.ndarray, search: _Search, width: int) -> _Search | None:
        """Try each candidate in its `width` latest iterations. Return those that may have run only before them."""
        family, queries, member, fixed, limit = search
        oldest = np.ones(len(queries), bool)
        if width > 1 and family.guarded is not None:
            back = np.tile(np.arange(width), len(queries))
            queries, member, fixed, limit = (np.repeat(column, width) for column in search[1:])
            limit, oldest = limit - back * self.schedule.period[family.guarded], back == width - 1
        clock = family.latest(fixed, limit)
        at = clock + family.times[member]
        keep = (fixed <= limit) & (at > time[queries])
        if not keep.any():
            return None
        queries, member, fixed, clock, at = queries[keep], member[keep], fixed[keep], clock[keep], at[keep]
        env = self.schedule.counters(family.loop, clock) if family.conditions else {}
        ran = self.schedule.runs(family.conditions, env, clock.shape)
        np.maximum.at(time, queries[ran], at[ran])
        best = ran & (time[queries] == at)
        store[queries[best]] = family.members[member[best]]
        if family.guarded is None or not (again := oldest[keep] & (at > time[queries])).any():
            return None
        return _Search(family, queries[again], member[again], fixed[again], env[family.guarded][again] - 1)
