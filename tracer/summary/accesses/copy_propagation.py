"""Skips the nodes that only pass a value on: spills, halves of pairs, and what a loop carries unchanged."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any, TypeGuard

from btdsec.tracer.summary.accesses.functions import Simplifier
from btdsec.tracer.summary.accesses.idioms import as_clamp, as_relu, as_rounding
from btdsec.tracer.summary.accesses.reaching_stores import ReachingStores
from btdsec.tracer.symbolic.substitution import substitute
from btdsec.tracer.symbolic.values import DATA, Linear, Node, Value, add, apply, free, integer
from btdsec.tracer.symbolic.words import choice, field, high, project

_PASSING = frozenset(
    ["spill", "join", "high", "phi", "exit", "choice", "select", "opaque", "field", "deposit", "bitwise"]
)


class CopyPropagation:
    def __init__(self, writers: ReachingStores, mask: int) -> None:
        self._writers, self._mask = writers, mask
        self._simple = Simplifier(self, writers.schedule.resolve)
        self._next: dict[Node, Value] = {}
        self._parts: dict[tuple[Value, int, int], Value] = {}
        self._highs: dict[Any, Value] = {}  # or each spill of a choice would copy all the choices beneath it
        self._in_array: dict[int, bool] = {}
        self._accumulators: dict[Node, bool] = {}

    def __call__(self, value: Value) -> Value:
        """The simplest node for the low word."""
        while type(value) is Node and value.op in _PASSING:
            following = self._next.get(value)
            if following is None:
                self._next[value] = value
                following = self._next[value] = getattr(self, f"_{value.op}")(value, *value.args)
            if following is value:
                break
            value = following
        return value

    @property
    def is_stale(self) -> bool:
        """Whether a word that was taken for a spill has since turned out to lie in an array."""
        return any(self._writers.in_array(address) for address, known in self._in_array.items() if not known)

    def part(self, word: Value, offset: int, size: int) -> Value:
        """Something whose low bytes are the `size` bytes of a word from `offset` on."""
        word, schedule = self(word), self._writers.schedule
        key = word, offset, size
        if key not in self._parts:
            if type(word) is Node and word.op == "load":
                left = word.args[2] - offset  # above those bytes, a load gives zeros
                found: Value = Node("load", add(word.args[0], offset), word.args[1], min(size, left)) if left > 0 else 0
            elif type(word) is Node and word.op == "choice":
                test = schedule.resolve(word.args[0])  # a shuffle's control may be a constant that a loop carries
                arms = [word.args[2 - bool(test)]] * 2 if type(test) is int else word.args[1:]
                found = choice(word.args[0], *[self.part(arm, offset, size) for arm in arms])
            elif type(word) is Node and word.op in ("phi", "exit"):
                found = field(word, 8 * offset, 8 * size)
            else:
                found = schedule.slices.low(schedule.resolve(word), 8 * offset, 8 * size)
            if size == 1 and type(found) is Node and found.op == "select":  # a clamp's bound may be given as a byte
                found = as_clamp(self._simple, *found.args, mask=0xFF) or found  # type: ignore[misc]
            self._parts[key] = found
        return self._parts[key]

    def _spill(self, node: Node, loaded: Node, stored: Value) -> Value:
        address = (loaded.args[0] if loaded.op == "join" else loaded).args[0] & self._mask
        if address not in self._in_array:
            self._in_array[address] = self._writers.in_array(address)
        return loaded if self._in_array[address] else stored

    def _join(self, node: Node, low: Value, upper: Value) -> Value:
        return low

    def _bitwise(self, node: Node, op: str, a: Value, b: Value) -> Value:
        return (op != "xor" and (as_rounding if op == "or" else as_relu)(self._simple, node)) or node

    def _opaque(self, node: Node, phi: Node) -> Value:
        return phi

    def _field(self, node: Node, *args: Any) -> Value:
        return integer(node)

    _deposit = _field

    def _high(self, node: Node, pair: Any) -> Value:
        while type(pair) is Node and pair.op == "spill":
            pair = self._spill(pair, *pair.args)
        if type(pair) is Node and pair.op == "join":
            return pair.args[1]
        if type(pair) is Node and pair.op in ("phi", "exit", "choice"):
            return project(high, pair, seen=self._highs)
        return integer(high(pair))

    def _phi(self, node: Node, loop: Any, location: Any, first: Value) -> Value:
        return first if self(loop.following(node)) is node else node

    def _exit(self, node: Node, loop: Any, inner: Value) -> Value:
        inner = self(inner)
        outside = isinstance(inner, int) or (
            type(inner) is Node and inner.op == "phi" and loop not in inner.args[0].nest
        )
        return inner if outside else self._filled_lane(loop, inner) or node

    def _filled_lane(self, loop: Any, value: Value) -> Value | None:
        """A vector that a loop fills a lane at a time. What it held before is junk, and must not be followed.

        Under a mask, the counters of the loops around it say whether the lane is filled or kept.
        """
        schedule, kept, node = self._writers.schedule, list[Any](), value
        tests: list[tuple[Value, bool]] = []  # each with the outcome that leads on to the new value
        while type(node) is Node and node.op == "choice":
            arms = [self(arm) for arm in node.args[1:]]
            old = [arm for arm in arms if self._carries(loop, arm, value)]
            if len(old) != 1 or DATA in free(test := schedule.resolve(node.args[0])):
                break
            tests.append((test, arms[1] is old[0]))
            kept, node = [*kept, *old], arms[arms[0] is old[0]]
        if len({*kept}) != 1 or not isinstance(schedule.resolve(loop.last), int):
            return None
        fills = reduce(partial(apply, "and"), [apply("select", test, int(way), int(not way)) for test, way in tests])
        if (iteration := schedule.last_holding(fills, loop)) is None:
            return None
        is_filled = schedule.settled(substitute(fills, {loop.counter: iteration}))
        return choice(is_filled, Node("iteration", loop, iteration, node), kept[0].args[2])

    def _carries(self, loop: Any, phi: Value, value: Value) -> TypeGuard[Node]:
        return type(phi) is Node and phi.op == "phi" and phi.args[0] is loop and self(loop.following(phi)) is value

    def _choice(self, node: Node, condition: Value, a: Value, b: Value) -> Value:
        return a if self(a) == self(b) else self._select(node, condition, a, b)

    def _select(self, node: Node, condition: Value, a: Value, b: Value) -> Value:
        clamped = as_clamp(self._simple, condition, a, b)
        return node if clamped is None else clamped

    def accumulates(self, phi: Node) -> bool:
        """Whether what a loop carries is added to in each iteration."""
        if phi not in self._accumulators:
            loop = phi.args[0]
            seen, todo, adds = set(), [loop.following(phi)], False
            while todo and not (adds and phi in seen):
                node = self(todo.pop())
                adds |= type(node) is Linear or (type(node) is Node and node.op in ("fadd", "fsub"))
                if type(node) is Linear:
                    todo += [term for term, factor in node.terms if factor == 1]
                elif type(node) is Node and node not in seen:
                    seen.add(node)
                    if node.op == "phi" and loop in node.args[0].nest:
                        todo += [node.args[2], node.args[0].following(node)]
                    elif node.op in ("fadd", "fsub", "choice", "exit"):
                        todo += node.args[-2:]
                    elif node.op in ("zext", "sext") and node.args[1] >= 32:
                        todo.append(node.args[0])
            self._accumulators[phi] = adds and phi in seen
        return self._accumulators[phi]
