"""Flags, as the conditions that they answer.

The conditions are eq, lt and le (signed), b and be (unsigned: a borrow, or on x86 a carry), s (negative),
o (overflow) and p (unordered), each also negated by a leading "n". ARM's carry after an addition is nb.
"""

from __future__ import annotations

from collections.abc import Callable

from btdsec.tracer.symbolic.machine import Flags
from btdsec.tracer.symbolic.values import Node, Value, add, apply, negation, sext, sub, zext


def flags(**tests: Callable[[], Value]) -> Flags:
    def holds(name: str) -> Value:
        if name[0] == "n":
            return negation(holds(name[1:]))
        if name in tests:
            return tests[name]()
        if name in ("le", "be"):
            return apply("or", holds("eq"), holds({"le": "lt", "be": "b"}[name]))
        return Node("undefined")

    return holds


def is_zero(value: Value, bits: int) -> Value:
    return apply("zero", zext(value, bits))


def truth_of(word: Value) -> Value | None:
    """The test behind a lane that a comparison has filled with ones or with zeros."""
    is_mask = isinstance(word, Node) and word.op in ("choice", "select") and word.args[1:] in ((-1, 0), (0, -1))
    return (word.args[0] if word.args[1] else negation(word.args[0])) if is_mask and isinstance(word, Node) else None


def is_negative(value: Value, bits: int) -> Value:
    return apply("lt", sext(value, bits), 0)


def less(a: Value, b: Value, bits: int) -> Value:
    return apply("lt", sext(a, bits), sext(b, bits))


def below(a: Value, b: Value, bits: int) -> Value:
    return apply("ltu", zext(a, bits), zext(b, bits))


def of_subtraction(a: Value, b: Value, bits: int) -> Flags:
    return flags(
        eq=lambda: is_zero(sub(a, b), bits),
        lt=lambda: less(a, b, bits),
        le=lambda: negation(less(b, a, bits)),
        b=lambda: below(a, b, bits),
        be=lambda: negation(below(b, a, bits)),
        s=lambda: is_negative(sub(a, b), bits),
        o=lambda: apply("xor", less(a, b, bits), is_negative(sub(a, b), bits)),
    )


def of_addition(a: Value, b: Value, bits: int, *, carry_is_b: bool = True) -> Flags:
    def carry() -> Value:
        return below(add(a, b), a, bits)

    def overflow() -> Value:
        return is_negative(apply("and", apply("xor", add(a, b), a), apply("xor", add(a, b), b)), bits)

    return flags(
        eq=lambda: is_zero(add(a, b), bits),
        lt=lambda: apply("xor", is_negative(add(a, b), bits), overflow()),
        b=lambda: carry() if carry_is_b else negation(carry()),
        s=lambda: is_negative(add(a, b), bits),
        o=overflow,
    )


def of_result(value: Value, bits: int, b: Callable[[], Value] = lambda: 0) -> Flags:
    """After a logical operation, which never overflows."""
    return flags(
        eq=lambda: is_zero(value, bits),
        lt=lambda: is_negative(value, bits),
        s=lambda: is_negative(value, bits),
        b=b,
        o=lambda: 0,
    )


def of_floats(a: Value, b: Value) -> Flags:
    equal, smaller, at_most = Node("feq", a, b), Node("flt", a, b), Node("fle", a, b)
    return flags(
        eq=lambda: 1 if a is b else equal,
        **dict.fromkeys(("lt", "b", "s"), lambda: smaller),
        **dict.fromkeys(("le", "be"), lambda: at_most),
        **dict.fromkeys(("p", "o"), lambda: 0),
    )


def of_borrow(a: Value, b: Value, borrow: Value, bits: int) -> Flags:
    """After a - b - borrow."""
    plain, result = of_subtraction(a, b, bits), sub(sub(a, b), borrow)

    def smaller() -> Value:
        return apply("select", borrow, plain("le"), plain("lt"))

    return flags(
        eq=lambda: is_zero(result, bits),
        lt=smaller,
        b=lambda: apply("select", borrow, plain("be"), plain("b")),
        s=lambda: is_negative(result, bits),
        o=lambda: apply("xor", smaller(), is_negative(result, bits)),
    )
