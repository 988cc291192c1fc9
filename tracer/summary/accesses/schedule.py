"""When each access happens: trip counts, guards, and one int64 clock that orders all executions."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate

import numpy as np

from btdsec.tracer.arrays import distinct
from btdsec.tracer.errors import LimitError, UnsupportedError
from btdsec.tracer.summary.accesses.addresses import Addresses
from btdsec.tracer.summary.interpreting.interpreter import Interpreter
from btdsec.tracer.symbolic.guards import Guard, as_value
from btdsec.tracer.symbolic.loops import Loop, Resolver, loops_of
from btdsec.tracer.symbolic.memory import Site
from btdsec.tracer.symbolic.numeric import NEVER, Environment, evaluate
from btdsec.tracer.symbolic.slices import Slices
from btdsec.tracer.symbolic.values import DATA, Value, apply, free, negation

MAX_GRID = 1 << 28  # iterations that one address or guard may depend on
MAX_SETTLED = 1 << 18  # the same, for a test to be tried in all of them
MAX_MASKED = 1 << 12  # the same, for the mask of a lane


def holds(conditions: Iterable[Value], env: Environment, shape: tuple[int, ...]) -> np.ndarray:
    result = np.ones(shape, bool)
    for condition in conditions:
        result &= np.not_equal(evaluate(condition, env), 0)
    return result


class Schedule:
    """A loop whose trip count varies is taken at its longest, with a guard on its counter."""

    def __init__(self, interpreter: Interpreter) -> None:
        machine = interpreter.machine
        self._where, self._guards = interpreter.where, machine.guards
        self._load_guards = {load.args[1].tick: guard for load, guard in machine.loads}
        self.trips: dict[Loop, int] = {}
        self.slices, self.addresses = Slices(), Addresses(self.trips, self.grid)
        self.resolve = Resolver(machine.memory.address_bits, self.slices, self.settled, self.addresses.plain)
        self._settled: dict[Value, Value] = {}
        self._outcomes: dict[Value, tuple[list[Loop], np.ndarray]] = {}
        self._grids: dict[tuple[Loop, ...], tuple[Environment, tuple[int, ...]]] = {}
        self.period: dict[Loop, int] = {}
        self._conditions: dict[tuple[Loop | None, Guard], tuple[Value, ...]] = {}
        for loop in machine.loops:
            self.trips[loop] = self._count(loop)
        nested = dict.fromkeys([None, *machine.loops], 0)
        finished = sorted(machine.loops, key=lambda loop: loop.end)
        for loop in finished:
            self.period[loop] = loop.end - loop.start + nested[loop]
            nested[loop.parent] += nested[loop] + (self.trips[loop] - 1) * self.period[loop]
        self._ends = [loop.end for loop in finished]
        self._repeats = [0, *accumulate((self.trips[loop] - 1) * self.period[loop] for loop in finished)]
        self.end = self.time(machine.tick + 1)
        if self.end >= 1 << 62:
            raise LimitError("its loops run for more than the limit of 2^62 steps")

    def time(self, tick: int) -> int:
        """The clock at an access, when all loops around it are in their first iteration."""
        return tick + self._repeats[bisect_right(self._ends, tick)]

    def counters(self, loop: Loop | None, clock: np.ndarray) -> Environment:
        """From the part of the clock that `loop` and those around it contribute. Each loop maps to its own part."""
        env: Environment = {None: np.zeros_like(clock)}
        rest = clock
        for outer in loop.nest if loop else ():
            env[outer.counter], rest = np.divmod(rest, self.period[outer])
            env[outer] = clock - rest
        return env

    @cached_property
    def iterations(self) -> dict[Loop, np.ndarray]:
        """The values of each loop's counter. They are kept, as a loop that fills an arena has millions."""
        return {loop: np.arange(trips) for loop, trips in self.trips.items()}

    def grid(self, loops: list[Loop]) -> tuple[Environment, tuple[int, ...]]:
        shape = tuple(self.trips[loop] for loop in loops)
        if math.prod(shape) > MAX_GRID:
            where = self._where(loops[-1].address)
            raise LimitError(f"the loop at {where} covers more than the limit of {MAX_GRID:,} elements of memory")
        return dict(zip([loop.counter for loop in loops], np.indices(shape, sparse=True), strict=True)), shape

    def sample(self, loop: Loop | None, conditions: tuple[Value, ...], count: int) -> Environment:
        """Up to `count` iterations in which the conditions hold. First and last ones are drawn most often."""
        nest = loop.nest if loop else ()
        trips, rng = np.array([self.trips[outer] for outer in nest], int), np.random.default_rng(0)
        draws = np.clip(rng.integers(-(trips // 4), trips + trips // 4, (count, len(nest))), 0, trips - 1)
        draws[:2] = np.outer([0, 1], trips - 1)
        clocks = distinct(draws @ np.array([self.period[outer] for outer in nest], int))
        return self.counters(loop, clocks[holds(conditions, self.counters(loop, clocks), clocks.shape)])

    def sweep(
        self, loop: Loop | None, conditions: tuple[Value, ...], swept: list[Loop], sample: Environment, limit: int
    ) -> Environment:
        """A sample, plus an iteration for each value of the swept loops' counters, if there are at most `limit`."""
        if not swept or not len(sample[loop]) or math.prod(self.trips[outer] for outer in swept) > limit:
            return sample
        env, _ = self.grid(swept)
        own = np.ravel(sum(env[outer.counter] * self.period[outer] for outer in swept))
        rest = sample[loop] - sum(sample[outer.counter] * self.period[outer] for outer in swept)
        clocks = np.union1d(sample[loop], own + np.resize(rest, len(own)))
        return self.counters(loop, clocks[holds(conditions, self.counters(loop, clocks), clocks.shape)])

    def conditions(self, loop: Loop | None, guard: Guard) -> tuple[Value, ...]:
        """What the counters must satisfy for something under `guard` in `loop` to be able to run."""
        if (loop, guard) not in self._conditions:
            own = [self.resolve(as_value(self._guards.possible(guard, self._depends_on_data)))]
            if loop is not None:
                own.extend(self.conditions(loop.parent, loop.guard))
                if not isinstance(last := self.resolve(loop.last), int):
                    own.append(negation(apply("lt", last, loop.counter)))
            self._conditions[loop, guard] = tuple([value for value in map(self.settled, own) if value != 1])
        return self._conditions[loop, guard]

    def load_conditions(self, site: Site) -> tuple[Value, ...]:
        return self.conditions(site.loop, self._load_guards.get(site.tick, True))

    def settled(self, test: Value) -> Value:
        """1 or 0, if a test of counters has one outcome in all iterations. So have a vectoriser's tests for overlap."""
        if isinstance(test, int) or DATA in free(test):
            return test
        if test not in self._settled:
            loops = loops_of(test)
            is_small = math.prod(self.trips.get(loop, MAX_GRID) for loop in loops) <= MAX_SETTLED
            outcomes = np.not_equal(evaluate(test, self.grid(loops)[0]), 0) if is_small else np.arange(2)
            self._settled[test] = 1 if outcomes.all() else test if outcomes.any() else 0
            if is_small and self._settled[test] is test:
                self._outcomes[test] = loops, np.broadcast_to(outcomes, [self.trips[loop] for loop in loops])
        return self._settled[test]

    def runs(self, conditions: tuple[Value, ...], env: Environment, shape: tuple[int, ...]) -> np.ndarray:
        """`holds`, for iterations within the trip counts. A test that `settled` has tried everywhere is looked up."""
        result = np.ones(shape, bool)
        for test in conditions:
            if known := self._outcomes.get(test):
                result &= known[1][tuple([env[loop.counter] for loop in known[0]])]
            else:
                result &= holds([test], env, shape)
        return result

    def last_holding(self, test: Value, loop: Loop) -> int | None:
        """The last iteration in which a test of counters holds, if that is the same in each run that has one."""
        loops = loops_of(test, loop.counter)
        if loops[-1] is not loop or math.prod(self.trips[outer] for outer in loops) > MAX_MASKED:
            return None
        if (key := tuple(loops)) not in self._grids:  # the lanes of a vector share most of their tests
            self._grids[key] = self.grid(loops)
        outcomes = holds([test], *self._grids[key]).reshape(-1, self.trips[loop])
        taken = np.flatnonzero(outcomes.any(0))
        return int(taken[-1]) if len(taken) and (outcomes[:, taken[-1]] == outcomes.any(1)).all() else None

    def _depends_on_data(self, test: Value) -> bool:
        return DATA in free(self.resolve(test))

    def data_guards(self, loop: Loop | None, guard: Guard) -> list[Value]:
        guards = [guard, *[outer.guard for outer in (loop.nest if loop else ())]]
        return [value for value in map(as_value, guards) if self._depends_on_data(value)]

    def _count(self, loop: Loop) -> int:
        last = self.resolve(loop.last)
        if isinstance(last, int) and last >= 0:
            return last + 1
        conditions = self.conditions(loop.parent, loop.guard)
        varies = DATA in free(last)
        env, shape = self.grid(loops_of(last, *conditions))
        lasts = np.broadcast_to(NEVER if varies else evaluate(last, env), shape)[holds(conditions, env, shape)]
        if (lasts < 0).any():
            problem = "runs a number of times that depends on the data" if varies else "never terminates"
            raise UnsupportedError(f"the loop at {self._where(loop.address)} {problem}")
        return int(lasts.max(initial=0)) + 1
