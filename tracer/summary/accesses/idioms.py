"""Finds roundings and clamps that the compiler has taken apart. Their code is evaluated, and not matched."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np

from btdsec.tracer.summary.accesses.functions import WORD, Evaluation, Simplifier, TooLargeError, replaced
from btdsec.tracer.symbolic.arithmetic import INTEGER, compute, to_bits, to_float
from btdsec.tracer.symbolic.values import Linear, Node, Value, parts

SIGN = 0x8000_0000
ROUNDINGS = ("rint", "floor", "ceil", "trunc")
REACH = 1 << 22  # from twice this on, every float is whole, and some spellings leave those to a test outside
BELOW_HALF = 0x3EFF_FFFF  # a summary has `roundf` as floor(x + 0.5), which in float32 is wrong for this one number
_HALVES = np.concatenate([np.arange(1, 1024) / 2, np.add.outer(2.0 ** np.arange(9, 22), [0, 0.5, 1.5]).ravel()])
_POINTS = np.add.outer(to_bits(np.concatenate([_HALVES, 1.37 ** np.arange(-40, 48)])), [-1, 0, 1]).ravel()


def _is(value: Any, *ops: str) -> TypeGuard[Node]:
    return type(value) is Node and value.op in ops


def _sign_source(simple: Simplifier, half: Any) -> Value | None:
    """x, if the value is the sign bit of x."""
    if _is(half, "bitwise") and half.args[0] == "and":
        for operand, mask in (half.args[1:], half.args[:0:-1]):
            if (simple.constant(mask) or 0) & WORD == SIGN:
                return simple(operand)
    return None


def as_rounding(simple: Simplifier, node: Node) -> Node | None:
    """The rounding that an `or` ends, as on a processor without an instruction for it.

    Each spelling ends by giving its result the sign of its operand. It is tried at ties and beside its own constants.
    """
    operand = next(filter(None, (_sign_source(simple, simple.plain(half)) for half in node.args[1:])), None)
    with suppress(TooLargeError):
        if operand is not None:
            (survey := Evaluation(simple, operand, _POINTS[:1]))(node)
            points = np.append(_POINTS, np.add.outer(list(survey.constants), [-1, 0, 1]) & SIGN - 1)
            points = points[(to_float(points) < REACH) & (points != BELOW_HALF)]
            points = np.append(points, points | SIGN)
            values = to_float(Evaluation(simple, operand, points)(node))
            found = (op for op in ROUNDINGS if not survey.others and (values == to_float(compute(op, points))).all())
            return next((Node(op, operand) for op in found), None)
    return None


def _is_rounded(simple: Simplifier, value: Any, depth: int = 4) -> bool:
    value = simple.plain(value)
    inner = value.args if depth and _is(value, "fadd", "fsub", "fmin", "fmax") else ()
    return _is(value, *ROUNDINGS) or any(_is_rounded(simple, operand, depth - 1) for operand in inner)


def _comparison(test: Any) -> Any:
    """The one comparison of floats that an integer test is made from, as by way of a vector's sign bits."""
    while not _is(test, "flt", "fle"):
        operands = parts(test)[0] if isinstance(test, Linear) else test.args if _is(test, *INTEGER) else ()
        if len(varying := [operand for operand in operands if not isinstance(operand, int)]) != 1:
            return None
        (test,) = varying
    return test


def as_relu(simple: Simplifier, node: Node) -> Node | None:
    """max(x, 0), if an `and` masks x by its own comparison with zero. Left so, each element would undo that anew."""
    for mask, x in (node.args[1:], node.args[:0:-1]):
        mask, x = simple.plain(mask), simple.plain(x)
        if _is(mask, "choice") and mask.args[1:] == (-1, 0) and (comparison := _comparison(mask.args[0])):
            operands = [0 if simple.constant(arg) == 0 else simple.plain(arg) for arg in comparison.args]
            if comparison is mask.args[0] and operands == [0, x]:  # as most are, in each lane of unrolled code
                return Node("fmax", x, 0)
            if operands in ([x, 0], [0, x]):
                is_kept = Evaluation(simple, x, to_bits([-1, 1]))(mask.args[0]) != 0
                return Node("fmax", x, 0) if np.array_equal(is_kept, [False, True]) else None
    return None


def as_clamp(simple: Simplifier, test: Any, first: Value, second: Value, mask: int = WORD) -> Value | None:
    """c < x ? f(x) : f(c) as f(max(x, c)), for a level or a table's index. Jump threading works f(c) out beforehand.

    Only the bits of `mask` count.
    """
    comparison = _comparison(simple.resolve(test))
    for side, (x, limit) in enumerate((comparison.args, comparison.args[::-1]) if comparison else ()):
        if (bound := simple.constant(limit)) is None or not ((is_level := _is_rounded(simple, x)) or bound):
            continue
        x, outcomes = simple(x), Evaluation(simple, comparison, np.array([1, 0]))(test) != 0
        if np.size(outcomes) < 2 or outcomes[0] == outcomes[1]:
            return None
        first, second = (first, second) if outcomes[0] else (second, first)
        with suppress(TooLargeError):
            for (free, fixed), op in (
                ((first, second), ("fmin", "fmax")[side]),
                ((second, first), ("fmax", "fmin")[side]),
            ):
                at = Evaluation(simple, x, np.array([bound, to_bits(to_float(bound) + 1)]))
                own, other = np.atleast_1d(at(free)) & mask, np.atleast_1d(at(fixed)) & mask
                is_same = own[0] == other[0] or np.isclose(to_float(own[0]), to_float(other[0]), 1e-6, 0)
                if is_same and len(other) < len(own) and (is_level or at.reads_table):
                    return replaced(simple, free, x, Node(op, x, bound))
    return None
