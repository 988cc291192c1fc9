"""Moving bits between words and registers without deciding what type they have."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from btdsec.tracer.symbolic.values import Node, Value, apply, integer, wrap

WORD = 0xFFFF_FFFF


def _is(value: Value, op: str) -> bool:
    return type(value) is Node and value.op == op


def choice(condition: Value, a: Value, b: Value) -> Value:
    """`a` where the condition is not zero, and `b` elsewhere."""
    if isinstance(condition, int) or a == b:
        return a if condition != 0 else b
    return Node("choice", condition, a, b)


def bitwise(op: str, a: Value, b: Value) -> Value:
    """and, or or xor, on words that may hold floats."""
    if isinstance(a, int) and isinstance(b, int):
        return apply(op, a, b)
    if a == b:
        return 0 if op == "xor" else a
    return Node("bitwise", op, a, b)


def high(value: Value) -> Value:
    """Bits 32 to 63."""
    return value >> 32 & WORD if isinstance(value, int) else Node("high", value)


def join(low: Value, upper: Value) -> Value:
    """Two words as one 64-bit value."""
    return project(_join, low, upper)


def _join(low: Any, upper: Any) -> Value:
    if isinstance(low, int) and isinstance(upper, int):
        return wrap(low & WORD | upper << 32)
    return low if _is(upper, "high") and upper.args[0] == low else Node("join", low, upper)


@dataclass(frozen=True)
class _Field:
    shift: int
    bits: int

    def __call__(self, word: Any) -> Value:
        if isinstance(word, int):
            return word >> self.shift & ((1 << self.bits) - 1)
        if type(word) is not Node:
            return Node("field", word, self.shift, self.bits)
        if word.op == "field" and self.shift + self.bits <= word.args[2]:
            return field(word.args[0], word.args[1] + self.shift, self.bits)
        if word.op == "deposit":
            rest, value, shift, bits = word.args
            if shift <= self.shift and self.shift + self.bits <= shift + bits:
                return field(value, self.shift - shift, self.bits)
            if shift >= self.shift + self.bits or shift + bits <= self.shift:
                return field(rest, self.shift, self.bits)
        return Node("field", word, self.shift, self.bits)


_field = cache(_Field)


def field(word: Value, shift: int, bits: int) -> Value:
    """`bits` bits from bit `shift` on, zero-extended."""
    if type(word) is not Node or word.op in ("phi", "exit"):
        return project(_field(shift, bits), word)
    if word.op not in ("deposit", "choice"):
        return _field(shift, bits)(word)
    # Branches that each fill one lane nest these two without end, and share what lies beneath.
    known = word.fields = word.fields or {}
    if (shift, bits) not in known:
        arms = [field(arm, shift, bits) for arm in word.args[1:]] if word.op == "choice" else []
        known[shift, bits] = found = choice(word.args[0], *arms) if arms else _field(shift, bits)(word)
        if arms and isinstance(found, Node) and found not in arms:  # a lane stays one value, however it is reached
            found.fields = {(at, 8): field(word, shift + at, 8) for at in (0, 8) if bits == 16} | {(0, bits): found}
    return known[shift, bits]


def deposit(word: Value, value: Value, shift: int, bits: int) -> Value:
    """`word` with one field replaced."""
    node = Node("deposit", word, value, shift, bits)
    return integer(node) if isinstance(word, int) and isinstance(value, int) else node


class Projection(NamedTuple):
    """A function of registers or stack slots that a loop carries as though it were a register itself."""

    function: Callable[..., Value]
    sources: tuple[Any, ...]


def _projection(function: Callable[..., Value], sources: tuple[Any, ...]) -> Projection:
    """A field of a field is one field. A loop that carries bytes would otherwise nest them without end."""
    if isinstance(function, _Field) and isinstance(outer := sources[0], Projection):
        part = outer.function
        if isinstance(part, _Field) and function.shift + function.bits <= part.bits:
            return Projection(_field(part.shift + function.shift, function.bits), outer.sources)
    return Projection(function, sources)


def project(function: Callable[..., Value], *values: Any, seen: dict[Any, Value] | None = None) -> Value:
    """`function(*values)`, applied on each path by which the values came.

    A 64-bit counter that is spilled as two words is then still one induction variable.
    """
    first = values[0]
    if type(first) is not Node or first.op not in ("phi", "exit", "choice"):
        return function(*values)
    if not all(_is(value, first.op) and value.args[0] is first.args[0] for value in values):
        return function(*values)
    seen = {} if seen is None else seen
    if values not in seen:
        owner = first.args[0]
        if first.op == "phi":
            seen[values] = owner.carried(_projection(function, tuple([value.args[1] for value in values])))
        else:
            arms = [project(function, *[v.args[i] for v in values], seen=seen) for i in range(1, len(first.args))]
            seen[values] = choice(owner, *arms) if first.op == "choice" else owner.leaving(*arms)
    return seen[values]


def undivided(lanes: list[Any], bits: int) -> Value | None:
    """The word whose fields these are, in order. A loop that carries the word may have carried them for it."""
    first = lanes[0]
    if type(first) is not Node or first.op not in ("field", "exit", "phi"):
        return None
    if not all(_is(lane, first.op) and lane.args[0] is first.args[0] for lane in lanes):
        return None
    owner, fields = first.args[0], [_field(shift, bits) for shift in range(0, 32, bits)]
    if first.op == "field":
        return owner if [_field(*lane.args[1:]) for lane in lanes] == fields else None
    if first.op == "exit":
        inner = undivided([lane.args[1] for lane in lanes], bits)
        return None if inner is None else owner.leaving(inner)
    if isinstance(location := first.args[1], Projection):
        is_whole = [lane.args[1] for lane in lanes] == [Projection(own, location.sources) for own in fields]
        return owner.carried(*location.sources) if is_whole else None
    return None


def is_wide(location: Any) -> bool:
    return isinstance(location, Projection) and location.function is _join
