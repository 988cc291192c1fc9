"""Unfolds the value at some addresses into the operations that computed it.

Each static node is evaluated for many executions at once. What a loop carries, in a register or through
memory, is fetched for all earlier iterations in bulk, so no pattern of reduction has to be matched.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from btdsec.tracer.errors import LimitError
from btdsec.tracer.summary import dag
from btdsec.tracer.summary.arithmetic import REAL
from btdsec.tracer.summary.loops import Loop
from btdsec.tracer.summary.memory import Memory
from btdsec.tracer.summary.numeric import Environment, evaluate
from btdsec.tracer.summary.shortcuts import Shortcuts
from btdsec.tracer.summary.values import DATA, Linear, Node, Value, free
from btdsec.tracer.summary.writers import Family, Writers, ranges

MAX_OPERATIONS = 30_000_000  # in the formulas of one query
_COMPUTED = frozenset(["exit", *REAL])
REMEMBERED = 8  # evaluations of a node that a later one is compared with


class _Rows:
    """Executions of one loop body, and the rows of the DAG that its nodes have become."""

    def __init__(self, loop: Loop | None, clocks: np.ndarray, env: Environment) -> None:
        self.loop, self.clocks, self.env, self.count = loop, clocks, env, len(clocks)
        self.done: dict[Value, np.ndarray] = {}


class Unfolding:
    def __init__(
        self, writers: Writers, shortcuts: Shortcuts, memory: Memory, *, aliases: np.ndarray | None, shallow: bool
    ) -> None:
        self._writers, self._schedule, self._plain, self._memory = writers, writers.schedule, shortcuts, memory
        self._aliases, self._shallow = aliases, shallow
        self._dag = dag.Builder()
        # A result that is stored in a tensor may reach its next user in a register all the same.
        stored = [] if aliases is None else [(writers.stores[i], int(aliases[i])) for i in np.flatnonzero(aliases)]
        self._forwarded = {
            value: (store, alias)
            for store, alias in stored
            if store.guard is True and type(value := shortcuts(store.value)) is Node and value.op in _COMPUTED
        }
        self._jobs: defaultdict[int, dict[tuple[Value, Loop | None], list[tuple[np.ndarray, np.ndarray]]]]
        self._jobs = defaultdict(dict)
        self._loads: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._executions: dict[int, int] = {}  # from the time of a store to the row of its value
        self._blocks: defaultdict[Node, dict[int, int]] = defaultdict(dict)
        self._recent: _Rows | None = None  # the lanes of a vector come in a row
        self._evaluated: dict[Value, list[tuple[_Rows, np.ndarray]]] = {}

    def run(self, addresses: np.ndarray, until: int) -> dag.Dag:
        roots = self._load(addresses, np.full(len(addresses), until), 4)
        while self._loads or self._jobs:
            if self._dag.size > MAX_OPERATIONS:
                raise LimitError(f"its formulas have more than the limit of {MAX_OPERATIONS:,} operations")
            if not self._jobs:
                self._resolve_loads()
                continue
            # Outer loops go first, so that all they ask of an inner body is evaluated together.
            for (value, loop), requests in self._jobs.pop(min(self._jobs)).items():
                rows, clocks = (np.concatenate(column) for column in zip(*requests, strict=True))
                clocks, inverse = np.unique(clocks, return_inverse=True)
                self._dag.link(rows, self._value(value, self._rows(loop, clocks))[inverse])
        return self._dag.finish(roots, self._memory)

    def _rows(self, loop: Loop | None, clocks: np.ndarray) -> _Rows:
        if not (self._recent and self._recent.loop is loop and np.array_equal(self._recent.clocks, clocks)):
            self._recent = _Rows(loop, clocks, self._schedule.counters(loop, clocks))
        return self._recent

    def _request(self, rows: np.ndarray, value: Value, loop: Loop | None, clocks: np.ndarray) -> np.ndarray:
        self._jobs[len(loop.nest) if loop else 0].setdefault((self._plain(value), loop), []).append((rows, clocks))
        return rows

    def _later(self, value: Value, loop: Loop | None, clocks: np.ndarray) -> np.ndarray:
        return self._request(self._dag.add(dag.UNKNOWN, len(clocks)), value, loop, clocks)

    def _value(self, value: Value, rows: _Rows) -> np.ndarray:
        value = self._plain(value)
        result = rows.done.get(value)
        if result is None:
            result = rows.done[value] = self._compute(value, rows)
        return result

    def _compute(self, value: Any, rows: _Rows) -> np.ndarray:
        if value in self._forwarded:
            store, alias = self._forwarded[value]
            if store.site.loop in rows.env:
                addresses = evaluate(self._schedule.resolve.address(store.address), rows.env) & self._memory.mask
                return self._dag.add(dag.READ, rows.count, addresses + alias, 4)
        if type(value) is Node and value.op in _STRUCTURAL:
            return _STRUCTURAL[value.op](self, value, rows)
        if type(value) is not Node or value.reading is value:
            value = self._schedule.resolve(value)
            if DATA not in free(value):
                return self._dag.add(dag.CONSTANT, rows.count, evaluate(value, rows.env))
            if isinstance(value, Linear):
                return self._sum(value, rows)
            if value.op in _STRUCTURAL or value.op == "opaque":
                return self._value(value, rows)
        if value.op not in dag.CODES:
            return self._dag.add(dag.UNKNOWN, rows.count)
        return self._once(value, rows)

    def _once(self, node: Node, rows: _Rows) -> np.ndarray:
        """An execution that is reached twice must be one row, or its operands would seem to have two users."""
        history = self._evaluated.setdefault(node, [])
        known: Any = 0
        for earlier, result in history[-REMEMBERED:]:
            if earlier.loop is rows.loop:
                position = np.minimum(np.searchsorted(earlier.clocks, rows.clocks), earlier.count - 1)
                known = np.where(earlier.clocks[position] == rows.clocks, result[position], known)
        if isinstance(known, int) or not known.all():
            fresh = self._operation(node.op, node.args, rows)
            known = fresh if isinstance(known, int) else np.where(known, known, fresh)
            history.append((rows, known))
        return known

    def _operation(self, op: str, args: tuple[Value, ...], rows: _Rows) -> np.ndarray:
        return self._dag.add(dag.CODES[op], rows.count, *[self._value(arg, rows) for arg in args])

    def _sum(self, value: Linear, rows: _Rows) -> np.ndarray:
        fixed = Linear(frozenset([term for term in value.terms if DATA not in term[0].free]), value.const)
        total = self._dag.add(dag.CONSTANT, rows.count, evaluate(fixed, rows.env))
        for node, factor in value.terms - fixed.terms:
            term = self._value(node, rows) if factor == 1 else self._operation("mul", (node, factor), rows)
            total = self._dag.add(dag.CODES["add"], rows.count, total, term)
        return total

    def _bitwise(self, node: Node, rows: _Rows) -> np.ndarray:
        return self._operation(node.args[0], node.args[1:], rows)

    def _choice(self, node: Node, rows: _Rows) -> np.ndarray:
        condition, a, b = node.args
        condition = self._schedule.resolve(condition)
        if DATA in free(condition):
            return self._operation("select", (condition, a, b), rows)
        first = np.not_equal(evaluate(condition, rows.env), 0)
        if first.all() or not first.any():
            return self._value(a if first.all() else b, rows)
        return np.where(first, self._value(a, rows), self._value(b, rows))

    def _last(self, loop: Loop, rows: _Rows) -> Any:
        last = self._schedule.resolve(loop.last)
        if DATA in free(last):  # the schedule has found this loop unreachable
            return 0
        return np.minimum(np.maximum(evaluate(last, rows.env), 0), self._schedule.trips[loop] - 1)

    def _exit(self, node: Node, rows: _Rows) -> np.ndarray:
        loop, inner = node.args
        return self._later(inner, loop, rows.env[loop.parent] + self._last(loop, rows) * self._schedule.period[loop])

    def _iteration(self, node: Node, rows: _Rows) -> np.ndarray:
        loop, counter, inner = node.args
        return self._later(inner, loop, rows.env[loop.parent] + counter * self._schedule.period[loop])

    def _phi(self, node: Node, rows: _Rows) -> np.ndarray:
        """Each run of the loop gets a block of rows, one per iteration."""
        loop, _, first = node.args
        if self._shallow and self._plain.accumulates(node):
            return self._later(first, loop.parent, rows.env[loop.parent])
        last = np.broadcast_to(self._last(loop, rows), rows.count)
        runs, position, inverse = np.unique(rows.env[loop.parent], return_index=True, return_inverse=True)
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
        return starts[inverse] + np.minimum(rows.env[loop.counter], last)

    def _fetch(self, node: Node, rows: _Rows) -> np.ndarray:
        address, site, size = node.args
        address = self._schedule.resolve.address(address)
        if DATA in free(address):
            return self._operation("gather", (address,), rows)
        addresses = rows.env[None] + (evaluate(address, rows.env) & self._memory.mask)
        return self._load(addresses, rows.env[site.loop] + self._schedule.time(site.tick), size)

    def _load(self, addresses: np.ndarray, times: np.ndarray, size: Any) -> np.ndarray:
        result = self._dag.add(dag.READ, len(addresses), addresses, size)
        self._loads.append((result, addresses, times))
        return result

    def _resolve_loads(self) -> None:
        rows, addresses, times = (np.concatenate(column) for column in zip(*self._loads, strict=True))
        self._loads = []
        stores, written = self._writers.find(addresses, times)
        found = np.flatnonzero(stores >= 0)
        if self._aliases is not None:
            cut, found = (found[(self._aliases[stores[found]] > 0) == wanted] for wanted in (True, False))
            self._dag.link(rows[cut], self._dag.add(dag.READ, len(cut), addresses[cut] + self._aliases[stores[cut]], 4))
        families = self._writers.family_of[stores[found]]
        for index in np.unique(families):
            own = found[families == index]
            family, clocks = self._writers.families[index], written[own] - self._writers.times[stores[own]]
            env = self._schedule.counters(family.loop, clocks)
            direct = np.ones(len(own), bool)
            for loop, carried, skipped in self._carried(family, env, times[own]):
                if self._shallow:
                    direct &= ~carried
                    self._loads.append((rows[own[carried]], addresses[own[carried]], times[own[carried]] - skipped))
                else:
                    self._prefetch(stores[own[carried]], written[own[carried]], env[loop.counter][carried], loop)
            self._dag.link(rows[own[direct]], self._stored(stores[own[direct]], written[own[direct]]))

    def _carried(self, family: Family, env: Environment, times: np.ndarray) -> Any:
        """Per loop, the loads that read what an earlier iteration stored, and the time since its first iteration."""
        for loop in family.revisiting:
            period = self._schedule.period[loop]
            iteration = (times - env[loop.parent] - self._schedule.time(loop.start)) // period
            carried = (iteration > env[loop.counter]) & (iteration < self._schedule.trips[loop])
            if carried.any():
                yield loop, carried, iteration[carried] * period

    def _prefetch(self, stores: np.ndarray, times: np.ndarray, iterations: np.ndarray, loop: Loop) -> None:
        new = np.array([time not in self._executions for time in times.tolist()])
        period = self._schedule.period[loop]
        stores, iterations, firsts = stores[new], iterations[new], (times - iterations * period)[new]
        firsts, position, inverse = np.unique(firsts, return_index=True, return_inverse=True)
        counts = np.zeros(len(firsts), int)
        np.maximum.at(counts, inverse, iterations)
        iteration, run = ranges(np.zeros_like(counts), counts)
        self._stored(stores[position][run], firsts[run] + iteration * period)

    def _stored(self, stores: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The rows of the values that these executions of stores wrote."""
        times, position, inverse = np.unique(times, return_index=True, return_inverse=True)
        rows = np.array([self._executions.get(time, 0) for time in times.tolist()], np.int64)
        new = np.flatnonzero(rows == 0)
        new = new[np.argsort(stores[position[new]], kind="stable")]
        rows[new] = self._dag.add(dag.UNKNOWN, len(new))
        self._executions.update(zip(times[new].tolist(), rows[new].tolist(), strict=True))
        indices, starts = np.unique(stores[position[new]], return_index=True)
        for index, own in zip(indices.tolist(), np.split(new, starts[1:]), strict=False):
            loop = self._writers.stores[index].site.loop
            self._request(rows[own], self._writers.effect(index), loop, times[own] - self._writers.times[index])
        return rows[inverse]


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
