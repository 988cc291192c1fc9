"""Path conditions as binary decision diagrams, so that paths which meet again simplify to true."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeAlias

from btdsec.tracer.symbolic.values import Node, Value, apply, integer


class Decision:
    __slots__ = ("high", "low", "rank", "test", "value")

    def __init__(self, test: Value, rank: int, high: Guard, low: Guard) -> None:
        self.test, self.rank, self.high, self.low = test, rank, high, low
        self.value: Value | None = None


Guard: TypeAlias = bool | Decision


def as_value(guard: Guard) -> Value:
    if isinstance(guard, bool):
        return int(guard)
    if guard.value is None:
        guard.value = apply("select", guard.test, as_value(guard.high), as_value(guard.low))
    return guard.value


def _cofactors(guard: Guard, rank: int) -> tuple[Guard, Guard]:
    return (guard.high, guard.low) if isinstance(guard, Decision) and guard.rank == rank else (guard, guard)


class Guards:
    """The diagrams of one kernel. Later tests lie nearer the root, so extending a path costs one node."""

    def __init__(self) -> None:
        self._nested: dict[Node, Guard] = {}
        self._compound: dict[Value, Guard] = {}
        self._ranks: dict[Value, int] = {}
        self._unique: dict[tuple[int, Guard, Guard], Decision] = {}
        self._results: dict[tuple[Guard, ...], Guard] = {}

    def of(self, condition: Value) -> Guard:
        test = integer(condition)
        if isinstance(test, int):
            return test != 0
        if test in self._compound:
            return self._compound[test]
        if isinstance(test, Node) and test.op == "select" and test.args[1:] == (0, 1):
            return self.negate(self.of(test.args[0]))
        self._ranks.setdefault(test, len(self._ranks))
        return self._decision(test, True, False)

    def none_of(self, conditions: Sequence[Any]) -> Value:
        """A test that none of them holds. As a guard it stays made of those, so it drops out beside any one."""
        guard = self.negate(reduce(self.either, map(self.of, conditions)))
        self._compound[as_value(guard)] = guard
        return as_value(guard)

    def nested(self, value: Value) -> Guard:
        """The diagram of a condition that is made of choices, in which a test that decides nothing drops out."""
        if isinstance(value, Node) and value.op == "select":
            if value not in self._nested:
                self._nested[value] = self.choose(*map(self.nested, value.args))
            return self._nested[value]
        return self.of(value)

    def _decision(self, test: Value, high: Guard, low: Guard) -> Guard:
        if high is low:
            return high
        key = (self._ranks[test], high, low)
        if key not in self._unique:
            self._unique[key] = Decision(test, *key)
        return self._unique[key]

    def choose(self, f: Guard, g: Guard, h: Guard) -> Guard:
        """if f then g else h"""
        if isinstance(f, bool) or g is h:
            return g if f else h
        if g is True and h is False:
            return f
        if (f, g, h) not in self._results:
            top = max((x for x in (f, g, h) if isinstance(x, Decision)), key=lambda x: x.rank)
            highs, lows = zip(*[_cofactors(x, top.rank) for x in (f, g, h)], strict=True)
            self._results[f, g, h] = self._decision(top.test, self.choose(*highs), self.choose(*lows))
        return self._results[f, g, h]

    def negate(self, f: Guard) -> Guard:
        return self.choose(f, False, True)

    def both(self, f: Guard, g: Guard) -> Guard:
        return self.choose(f, g, False)

    def either(self, f: Guard, g: Guard) -> Guard:
        return self.choose(f, True, g)

    def given(self, f: Guard, care: Guard) -> Guard:
        """Something small that equals `f` wherever `care` holds: Coudert and Madre's restrict."""
        if isinstance(f, bool) or isinstance(care, bool):
            return f
        if (f, care) not in self._results:
            high, low = _cofactors(care, f.rank)
            if care.rank > f.rank:
                result = self.given(f, self.either(care.high, care.low))
            elif low is False or high is False:
                result = self.given(f.high, high) if low is False else self.given(f.low, low)
            else:
                result = self._decision(f.test, self.given(f.high, high), self.given(f.low, low))
            self._results[f, care] = result
        return self._results[f, care]

    def possible(self, f: Guard, unknown: Callable[[Value], bool]) -> Guard:
        """Where `f` holds for some outcome of the tests that are `unknown`."""
        done: dict[Guard, Guard] = {True: True, False: False}

        def visit(g: Guard) -> Guard:
            if g not in done and isinstance(g, Decision):
                high, low = visit(g.high), visit(g.low)
                done[g] = self.either(high, low) if unknown(g.test) else self._decision(g.test, high, low)
            return done[g]

        return visit(f)
