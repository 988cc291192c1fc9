"""Unfolds the value at some addresses into the operations that computed it.

Each static node is evaluated for many executions at once. What a loop carries, in a register or through
memory, is fetched for all earlier iterations in bulk, so no pattern of reduction has to be matched.

A *row* is always an operation in the DAG that is being built. A *batch* is a set of executions of one loop body,
named by their clocks; evaluating a node for a batch gives one row per execution.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from btdsec.tracer.arrays import distinct
from btdsec.tracer.errors import LimitError
from btdsec.tracer.summary.accesses.copy_propagation import CopyPropagation
from btdsec.tracer.summary.accesses.reaching_stores import WORD, Family, ReachingStores, ranges
from btdsec.tracer.summary.formulas import dag
from btdsec.tracer.summary.formulas.abridging import furthest_addend
from btdsec.tracer.summary.formulas.forwarding import forwarded
from btdsec.tracer.symbolic.arithmetic import FLOAT
from btdsec.tracer.symbolic.loops import Loop
from btdsec.tracer.symbolic.memory import Memory, table_behind
from btdsec.tracer.symbolic.numeric import Environment, evaluate
from btdsec.tracer.symbolic.values import DATA, Linear, Node, Value, free

MAX_OPERATIONS = 30_000_000  # in the formulas of one query
REMEMBERED = 8  # evaluations of a node that a later one is compared with


class _Batch:
    """Executions of one loop body, and the rows of the DAG that its nodes have become."""

    def __init__(self, loop: Loop | None, clocks: np.ndarray, env: Environment) -> None:
        self.loop, self.clocks, self.env, self.count = loop, clocks, env, len(clocks)
        self.done: dict[Value, np.ndarray] = {}
        self._shared: dict[_Batch, tuple[np.ndarray, np.ndarray]] = {}

    def shared_with(self, earlier: _Batch) -> tuple[np.ndarray, np.ndarray]:
        """The positions, here and in an earlier batch of the same loop, of the executions that both have."""
        if earlier not in self._shared:
            theirs = np.minimum(np.searchsorted(earlier.clocks, self.clocks), earlier.count - 1)
            own = np.flatnonzero(earlier.clocks[theirs] == self.clocks)
            self._shared[earlier] = own, theirs[own]
        return self._shared[earlier]


class _Asked(NamedTuple):
    """Clocks as they were asked for, the batch of the distinct ones, and the position of each in it."""

    clocks: np.ndarray
    batch: _Batch
    positions: np.ndarray


class _Loads(NamedTuple):
    """Executions of loads, as columns."""

    rows: np.ndarray
    addresses: np.ndarray
    times: np.ndarray


class _Reached(NamedTuple):
    """The same, with the last store before each: its position in the list of stores, and when it ran."""

    rows: np.ndarray
    addresses: np.ndarray
    times: np.ndarray
    stores: np.ndarray
    written: np.ndarray

    def where(self, chosen: np.ndarray) -> _Reached:
        return self if chosen.all() else _Reached(*[column[chosen] for column in self])


class Unfolding:
    def __init__(
        self,
        writers: ReachingStores,
        propagation: CopyPropagation,
        memory: Memory,
        *,
        aliases: np.ndarray | None,
        shallow: bool,
        brief: bool = False,
    ) -> None:
        self._writers, self._schedule, self._plain, self._memory = writers, writers.schedule, propagation, memory
        self._aliases, self._shallow, self._brief = aliases, shallow, brief
        self._dag = dag.Builder()
        self._forwarded = {} if aliases is None else forwarded(writers.stores, aliases, propagation)
        self._jobs: defaultdict[int, dict[tuple[Value, Loop | None], list[tuple[np.ndarray, np.ndarray]]]]
        self._jobs = defaultdict(dict)
        self._loads: defaultdict[int, list[_Loads]] = defaultdict(list)  # those not yet resolved, by size
        self._executions: dict[int, int] = {}  # from the time of a store to the row of its value
        self._blocks: defaultdict[Node, dict[int, int]] = defaultdict(dict)
        self._partial_sums: set[Node] = set()
        self._recent: _Asked | None = None  # the lanes of a vector come in a row
        self._evaluated: dict[Value, list[tuple[_Batch, np.ndarray]]] = {}

    def run(self, addresses: np.ndarray, until: int, dtype: np.dtype = FLOAT) -> dag.Dag:
        roots = self._load(addresses, np.full(len(addresses), until), dtype.itemsize)
        if dtype == np.float16:
            roots = self._dag.add(dag.CODES["htof"], len(roots), roots)
        while self._loads or self._jobs:
            if self._dag.size > MAX_OPERATIONS:
                raise LimitError(f"its formulas have more than the limit of {MAX_OPERATIONS:,} operations")
            if not self._jobs:
                size, waiting = self._loads.popitem()
                self._resolve(_Loads(*map(np.concatenate, zip(*waiting, strict=True))), size)
                continue
            # Outer loops go first, so that all they ask of an inner body is evaluated together.
            for (value, loop), requests in self._jobs.pop(min(self._jobs)).items():
                rows, clocks = requests[0] if len(requests) == 1 else map(np.concatenate, zip(*requests, strict=True))
                asked = self._recent = self._batched(loop, clocks)
                self._dag.link(rows, self._value(value, asked.batch)[asked.positions])
        return self._dag.finish(roots, self._memory)

    def _batched(self, loop: Loop | None, clocks: np.ndarray) -> _Asked:
        recent = self._recent if self._recent and self._recent.batch.loop is loop else None
        if recent and np.array_equal(recent.clocks, clocks):
            return recent
        unique, positions = np.unique(clocks, return_inverse=True)
        if recent and np.array_equal(recent.batch.clocks, unique):
            return _Asked(clocks, recent.batch, positions)
        return _Asked(clocks, _Batch(loop, unique, self._schedule.counters(loop, unique)), positions)

    def _request(self, rows: np.ndarray, value: Value, loop: Loop | None, clocks: np.ndarray) -> np.ndarray:
        self._jobs[len(loop.nest) if loop else 0].setdefault((self._plain(value), loop), []).append((rows, clocks))
        return rows

    def _later(self, value: Value, loop: Loop | None, clocks: np.ndarray) -> np.ndarray:
        return self._request(self._dag.add(dag.UNKNOWN, len(clocks)), value, loop, clocks)

    def _value(self, value: Value, batch: _Batch) -> np.ndarray:
        value = self._plain(value)
        result = batch.done.get(value)
        if result is None:
            result = self._dag.constant(value, batch.count) if isinstance(value, int) else self._compute(value, batch)
            batch.done[value] = result
        return result

    def _compute(self, value: Any, batch: _Batch) -> np.ndarray:
        if (own := self._forwarded.get(value)) and own.store.site.loop in batch.env:
            addresses = evaluate(self._schedule.resolve.address(own.store.address), batch.env) & self._memory.mask
            rows = self._dag.add(dag.READ, batch.count, addresses + own.offset, own.size)
            return rows if own.size == WORD else self._with_constant(value.op, rows, 8)
        if self._brief and (addend := furthest_addend(value, self._plain, self._schedule.resolve, self._partial_sums)):
            return self._value(addend, batch)
        if type(value) is Node and value.op in _STRUCTURAL:
            return _STRUCTURAL[value.op](self, value, batch)
        if type(value) is not Node or value.reading is value:
            value = self._schedule.resolve(value)
            if DATA not in free(value):
                return self._constant(value, batch)
            if isinstance(value, Linear):
                return self._sum(value, batch)
            if value.op in _STRUCTURAL or value.op == "opaque":
                return self._value(value, batch)
        if value.op not in dag.CODES:
            return self._dag.add(dag.UNKNOWN, batch.count)
        return self._once(value, batch)

    def _constant(self, value: Any, batch: _Batch) -> np.ndarray:
        """One that comes from a table may be a weight, so it keeps its address."""
        if type(value) is Node and value.op in ("zext", "sext") and value.args[1] == 8:  # a lane of packed weights
            value = self._schedule.slices(value)
        table = table_behind(value)
        origin = () if table is None else (1 + (evaluate(table.args[0], batch.env) & self._memory.mask),)
        return self._dag.add(dag.CONSTANT, batch.count, evaluate(value, batch.env), *origin)

    def _once(self, node: Node, batch: _Batch) -> np.ndarray:
        """An execution that is reached twice must be one row, or its operands would seem to have two users."""
        history = self._evaluated.setdefault(node, [])
        known = None
        for earlier, result in history[-REMEMBERED:]:
            if earlier.loop is batch.loop and len((shared := batch.shared_with(earlier))[0]):
                known = np.zeros(batch.count, np.int64) if known is None else known
                known[shared[0]] = result[shared[1]]
        if known is None or not known.all():
            fresh = self._operation(node.op, node.args, batch)
            known = fresh if known is None else np.where(known, known, fresh)
            history.append((batch, known))
        return known

    def _operation(self, op: str, args: tuple[Value, ...], batch: _Batch) -> np.ndarray:
        return self._dag.add(dag.CODES[op], batch.count, *[self._value(arg, batch) for arg in args])

    def _sum(self, value: Linear, batch: _Batch) -> np.ndarray:
        fixed = Linear(frozenset([term for term in value.terms if DATA not in term[0].free]), value.const)
        total = (
            self._dag.add(dag.CONSTANT, batch.count, evaluate(fixed, batch.env))
            if fixed.terms
            else self._value(value.const, batch)
        )
        for node, factor in value.terms - fixed.terms:
            term = self._value(node, batch) if factor == 1 else self._operation("mul", (node, factor), batch)
            total = self._dag.add(dag.CODES["add"], batch.count, total, term)
        return total

    def _bitwise(self, node: Node, batch: _Batch) -> np.ndarray:
        return self._operation(node.args[0], node.args[1:], batch)

    def _choice(self, node: Node, batch: _Batch) -> np.ndarray:
        condition, a, b = node.args
        condition = self._schedule.resolve(condition)
        if DATA in free(condition):
            return self._operation("select", (condition, a, b), batch)
        first = np.not_equal(evaluate(condition, batch.env), 0)
        if first.all() or not first.any():
            return self._value(a if first.all() else b, batch)
        return np.where(first, self._arm(a, batch, first), self._arm(b, batch, ~first))

    def _arm(self, value: Value, batch: _Batch, taken: np.ndarray) -> np.ndarray:
        """A loop that a branch skips is not unfolded there. It would read past the tensor, into other layers."""
        if not self._ends_loop(value := self._plain(value), batch.loop):
            return self._value(value, batch)
        rows, taken = np.zeros(batch.count, np.int64), np.broadcast_to(taken, batch.count)
        rows[taken] = self._later(value, batch.loop, batch.clocks[taken])
        return rows

    def _ends_loop(self, value: Value, outer: Loop | None, depth: int = 2) -> bool:
        """Whether it is what a loop directly inside `outer` leaves, perhaps under further branches."""
        if type(value) is Node and value.op == "choice" and depth:
            return any(self._ends_loop(self._plain(arm), outer, depth - 1) for arm in value.args[1:])
        return type(value) is Node and value.op == "exit" and value.args[0].parent is outer

    def _last(self, loop: Loop, batch: _Batch) -> Any:
        last = self._schedule.resolve(loop.last)
        if DATA in free(last):  # the schedule has found this loop unreachable
            return 0
        return np.minimum(np.maximum(evaluate(last, batch.env), 0), self._schedule.trips[loop] - 1)

    def _exit(self, node: Node, batch: _Batch) -> np.ndarray:
        loop, inner = node.args
        return self._later(inner, loop, batch.env[loop.parent] + self._last(loop, batch) * self._schedule.period[loop])

    def _iteration(self, node: Node, batch: _Batch) -> np.ndarray:
        loop, counter, inner = node.args
        return self._later(inner, loop, batch.env[loop.parent] + counter * self._schedule.period[loop])

    def _phi(self, node: Node, batch: _Batch) -> np.ndarray:
        """Each run of the loop gets a block of rows, one per iteration."""
        loop, _, first = node.args
        if self._shallow and self._plain.accumulates(node):
            return self._later(first, loop.parent, batch.env[loop.parent])
        last = np.broadcast_to(self._last(loop, batch), batch.count)
        runs, position, inverse = np.unique(batch.env[loop.parent], return_index=True, return_inverse=True)
        blocks = self._blocks[node]
        starts = np.array([blocks.get(run, 0) for run in runs.tolist()])
        if (new := starts == 0).any():
            runs, counts = runs[new], last[position[new]] + 1
            starts[new] = self._dag.size + np.cumsum(counts) - counts
            blocks.update(zip(runs.tolist(), starts[new].tolist(), strict=True))
            self._dag.add(dag.UNKNOWN, int(counts.sum()))
            self._request(starts[new], first, loop.parent, runs)
            iteration, run = ranges(np.zeros_like(counts), counts - 1)
            if len(run):
                clocks = runs[run] + iteration * self._schedule.period[loop]
                self._request(starts[new][run] + iteration + 1, loop.following(node), loop, clocks)
        return starts[inverse] + np.minimum(batch.env[loop.counter], last)

    def _fetch(self, node: Node, batch: _Batch) -> np.ndarray:
        address, site, size = node.args
        address = self._schedule.resolve.address(address)
        if DATA in free(address):
            return self._operation("gather", (address,) if size == WORD else (address, size), batch)
        addresses = batch.env[None] + (evaluate(address, batch.env) & self._memory.mask)
        return self._load(addresses, batch.env[site.loop] + self._schedule.time(site.tick), size)

    def _load(self, addresses: np.ndarray, times: np.ndarray, size: int) -> np.ndarray:
        """The rows of zero-extended loads. They read the initial memory, unless `_resolve` links them to a store."""
        rows = self._dag.add(dag.READ, len(addresses), addresses, size)
        self._loads[size].append(_Loads(rows, addresses, times))
        return rows if size == WORD else self._with_constant("zext", rows, 8 * size)

    def _with_constant(self, op: str, rows: np.ndarray, bits: int) -> np.ndarray:
        return self._dag.add(dag.CODES[op], len(rows), rows, self._dag.constant(bits, len(rows)))

    def _resolve(self, loads: _Loads, size: int) -> None:
        """Link each load to the value of the last store before it."""
        stores, written = self._writers.find(loads.addresses, loads.times, size)
        found = _Reached(*loads, stores, written).where(stores >= 0)
        families = self._writers.family_of[found.stores]
        for index in distinct(families):
            family, own = self._writers.families[index], found.where(families == index)
            if family.size != size or not family.is_aligned or (own.addresses % size).any():
                own = self._resolve_parts(own, size, family)
            if self._aliases is not None:
                aliases = self._aliases[own.stores]
                cut, own = own.where(aliases > 0), own.where(aliases == 0)
                reads = self._dag.add(dag.READ, len(cut.rows), cut.addresses + aliases[aliases > 0], size)
                self._dag.link(cut.rows, reads)
            if len(own.rows):
                own = self._resolve_carried(own, size, family)
                self._dag.link(own.rows, self._stored(own.stores, own.written))

    def _counters(self, loads: _Reached, family: Family) -> Environment:
        """The loop counters at the stores that these loads see."""
        return self._schedule.counters(family.loop, loads.written - self._writers.times[loads.stores])

    def _resolve_parts(self, loads: _Reached, size: int, family: Family) -> _Reached:
        """Resolve the loads that do not cover exactly the bytes of their store, and return the others."""
        offsets = loads.addresses - self._writers.starts(family, loads.stores, self._counters(loads, family))
        exact = (offsets == 0) & (size == family.size)
        inside = (offsets >= 0) & (offsets + size <= family.size)
        if self._aliases is not None:  # a tensor's elements are read as they are asked for, however they were stored
            exact |= inside & (self._aliases[loads.stores] > 0)
        if (narrower := inside & ~exact).any():
            self._request_parts(loads.where(narrower), offsets[narrower], size)
        if not inside.all():  # other stores, or the initial memory, supply some of the bytes
            part = loads.where(~inside)
            total = self._load(part.addresses, part.times, 1)
            for byte in range(1, size):
                shifted = self._with_constant("shl", self._load(part.addresses + byte, part.times, 1), 8 * byte)
                total = self._dag.add(dag.CODES["or"], len(total), total, shifted)
            self._dag.link(part.rows, total)
        return loads.where(exact)

    def _request_parts(self, loads: _Reached, offsets: np.ndarray, size: int) -> None:
        """Link loads to the bytes, at these offsets, of the wider values that their stores wrote."""
        keys = loads.stores * WORD + offsets
        for key in distinct(keys).tolist():
            (store, offset), own = divmod(key, WORD), loads.where(keys == key)
            part = self._plain.part(self._writers.effect(store), offset, size)
            self._request(
                own.rows, part, self._writers.stores[store].site.loop, own.written - self._writers.times[store]
            )

    def _resolve_carried(self, loads: _Reached, size: int, family: Family) -> _Reached:
        """Deal with accumulators in memory, as in `for k: y[i] += ...`, and return the loads that remain to be linked.

        There the load in iteration k sees the store of iteration k - 1, whose value holds the load before it. Followed
        link by link, that would take a round per iteration. So all earlier iterations' stores are requested at once,
        or, in a shallow query, skipped: the load is repeated as if it ran in the first iteration.
        """
        if not family.revisiting:
            return loads
        env, remaining = self._counters(loads, family), np.ones(len(loads.rows), bool)
        for loop in family.revisiting:
            period, stored_in = self._schedule.period[loop], env[loop.counter]
            loaded_in = (loads.times - env[loop.parent] - self._schedule.time(loop.start)) // period
            is_carried = (loaded_in > stored_in) & (loaded_in < self._schedule.trips[loop])
            if not is_carried.any():
                continue
            carried = loads.where(is_carried)
            if self._shallow:
                remaining &= ~is_carried
                earlier = carried.times - loaded_in[is_carried] * period
                self._loads[size].append(_Loads(carried.rows, carried.addresses, earlier))
            else:
                self._prefetch(carried, stored_in[is_carried], period)
        return loads.where(remaining)

    def _prefetch(self, loads: _Reached, iterations: np.ndarray, period: int) -> None:
        """Request what each load's store wrote in a loop's iterations before the given one."""
        new = np.array([time not in self._executions for time in loads.written.tolist()])
        stores, iterations = loads.stores[new], iterations[new]
        # A run of the loop, for one store, is known by the time of that store in its first iteration.
        runs, example, run_of = np.unique(
            loads.written[new] - iterations * period, return_index=True, return_inverse=True
        )
        needed = np.zeros(len(runs), int)
        np.maximum.at(needed, run_of, iterations)
        iteration, run = ranges(np.zeros_like(needed), needed)
        self._stored(stores[example][run], runs[run] + iteration * period)

    def _stored(self, stores: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The rows of the values that these stores wrote at these times. Each execution gets one row, once."""
        times, example, execution_of = np.unique(times, return_index=True, return_inverse=True)
        stores = stores[example]  # from here on, one entry per distinct execution
        rows = np.array([self._executions.get(time, 0) for time in times.tolist()], np.int64)
        new = np.flatnonzero(rows == 0)
        new = new[np.argsort(stores[new], kind="stable")]
        rows[new] = self._dag.add(dag.UNKNOWN, len(new))
        self._executions.update(zip(times[new].tolist(), rows[new].tolist(), strict=True))
        positions, starts = np.unique(stores[new], return_index=True)
        for store, own in zip(positions.tolist(), np.split(new, starts[1:]), strict=False):
            clocks = times[own] - self._writers.times[store]
            value, written = self._writers.effect(store), self._writers.stores[store]
            value = value if written.size == WORD else self._plain.part(value, 0, written.size)
            self._request(rows[own], value, written.site.loop, clocks)
        return rows[execution_of]


_STRUCTURAL = {
    "load": Unfolding._fetch,
    "fetch": Unfolding._fetch,
    "phi": Unfolding._phi,
    "exit": Unfolding._exit,
    "iteration": Unfolding._iteration,
    "choice": Unfolding._choice,
    "select": Unfolding._choice,
    "bitwise": Unfolding._bitwise,
}
