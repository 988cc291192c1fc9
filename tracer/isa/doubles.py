"""Double precision, which C code slips into through a literal such as 0.1 or a call to `exp`.

A double that an instruction computes is kept as a float in its lower word, with a mark in the upper one. Any other
pair of words is a constant, and is rounded to a float.
"""

from __future__ import annotations

from btdsec.tracer.isa.conditions import is_zero
from btdsec.tracer.isa.lanes import LaneWords, clamp
from btdsec.tracer.symbolic.values import Node, Value, add, apply, sub, zext
from btdsec.tracer.symbolic.words import choice

MARK = 0x7FF4_F10A  # the upper word of a NaN
_TWO_52 = 0x4330_0000  # its upper word
_INFINITY, _BIAS = 0x7F80_0000, (1023 - 127) << 23


def _rounded(low: Value, upper: Value) -> Value:
    magnitude = apply("shr", add(add(zext(low, 32), 1 << 28), zext(upper, 31), 1 << 32), 29)
    return add(clamp(sub(magnitude, _BIAS), 0, _INFINITY), apply("and", upper, 1 << 31))


def _narrowed(low: Value, upper: Value) -> Value:
    computed = is_zero(sub(upper, MARK), 32)
    return low if computed == 1 else choice(computed, low, _rounded(low, upper))


def narrowed(words: LaneWords) -> list[Value]:
    return list(map(_narrowed, words[::2], words[1::2]))


def difference(a: LaneWords, b: LaneWords) -> Value:
    """a - b. To convert an unsigned integer, code puts it into the last bits of 2^52, and takes that away again."""
    converts = apply("select", is_zero(sub(a[1], _TWO_52), 32), is_zero(sub(b[1], _TWO_52), 32), 0)
    exact = 0 if converts == 0 else Node("itof", sub(zext(a[0], 32), zext(b[0], 32)))
    return choice(converts, exact, Node("fsub", *narrowed([*a, *b])))


def widened(floats: list[Value]) -> LaneWords:
    return [word for value in floats for word in (value, MARK)]
