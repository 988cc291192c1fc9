"""A vector register is a list of 32-bit words. These functions see it as lanes of another width."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from btdsec.tracer.isa.conditions import below, is_zero, less
from btdsec.tracer.symbolic.values import Value, add, apply, integer, negation, sext, sub, zext
from btdsec.tracer.symbolic.words import choice, deposit, field, high, join, undivided

LaneWords = list[Value]
Extend = Callable[[Value, int], Value]


def split(words: LaneWords, bits: int) -> list[Value]:
    if bits == 32:
        return list(words)
    if bits == 64:
        return [join(low, upper) for low, upper in zip(words[::2], words[1::2], strict=True)]
    return [field(word, shift, bits) for word in words for shift in range(0, 32, bits)]


def pack(lanes: list[Value], bits: int) -> LaneWords:
    if bits == 32:
        return lanes
    if bits == 64:
        return [word for lane in lanes for word in (lane, high(lane))]
    count = 32 // bits
    return [_word(lanes[i : i + count], bits) for i in range(0, len(lanes), count)]


def _word(lanes: list[Value], bits: int) -> Value:
    if (whole := undivided(lanes, bits)) is not None:  # a float or a sum that a narrower shuffle moved whole
        return whole
    word: Value = 0
    for i, lane in enumerate(lanes):
        word = deposit(word, lane, i * bits, bits)
    return word


def groups(words: LaneWords, bits: int) -> list[LaneWords]:
    """Lanes as lists of their pieces, so that moving a wide one leaves its words as they are."""
    if bits < 32:
        return [[lane] for lane in split(words, bits)]
    return [words[i : i + bits // 32] for i in range(0, len(words), bits // 32)]


def ungroup(lanes: list[LaneWords], bits: int) -> LaneWords:
    return pack([piece for lane in lanes for piece in lane], min(bits, 32))


def pick(options: dict[int, Value], index: Value, otherwise: Value) -> Value:
    index = integer(index)
    if isinstance(index, int):
        return options.get(index, otherwise)
    for key, option in options.items():
        otherwise = choice(apply("zero", add(index, -key)), option, otherwise)
    return otherwise


def look_up_bytes(table: LaneWords, control: Value, otherwise: Value) -> Value:
    """The four bytes that `control` indexes. Whole words are tried first: the control may not be known yet."""
    options = dict(enumerate(split(table, 8)))
    pairs = zip(split([control], 8), split([otherwise], 8), strict=True)
    bytewise = _word([pick(options, index, old) for index, old in pairs], 8)
    return pick({0x0302_0100 + 0x0404_0404 * k: word for k, word in enumerate(table)}, zext(control, 32), bytewise)


def bytes_from(words: LaneWords, start: int, count: int) -> LaneWords:
    """`count` words from byte `start` on, with zeros past the end."""
    if start % 4 == 0:
        return [*words[start // 4 :], *[0] * count][:count]
    return pack([*split(words, 8)[start:], *[0] * 4 * count][: 4 * count], 8)


def dot(a: LaneWords, b: LaneWords, bits: int, count: int, first: Extend, second: Extend) -> list[Value]:
    """The sums of each `count` neighbouring products of two vectors' lanes."""
    pairs = zip(split(a, bits), split(b, bits), strict=True)
    products = [apply("mul", first(x, bits), second(y, bits)) for x, y in pairs]
    return [reduce(add, products[at : at + count]) for at in range(0, len(products), count)]


def mask(condition: Value) -> Value:
    return apply("select", condition, -1, 0)


def clamp(value: Value, lowest: int, highest: int) -> Value:
    return apply("clip", value, lowest, highest)


# Operations on two integer lanes of a given width
INTEGER: dict[str, Callable[[Value, Value, int], Value]] = {
    "add": lambda a, b, bits: add(a, b),
    "sub": lambda a, b, bits: sub(a, b),
    "mul": lambda a, b, bits: apply("mul", a, b),
    "eq": lambda a, b, bits: mask(is_zero(sub(a, b), bits)),
    "gt": lambda a, b, bits: mask(less(b, a, bits)),
    "ge": lambda a, b, bits: mask(negation(less(a, b, bits))),
    "hi": lambda a, b, bits: mask(below(b, a, bits)),
    "hs": lambda a, b, bits: mask(negation(below(a, b, bits))),
    "mins": lambda a, b, bits: apply("select", less(a, b, bits), a, b),
    "maxs": lambda a, b, bits: apply("select", less(a, b, bits), b, a),
    "minu": lambda a, b, bits: apply("select", below(a, b, bits), a, b),
    "maxu": lambda a, b, bits: apply("select", below(a, b, bits), b, a),
    "shl": lambda a, n, bits: apply("shl", a, zext(n, bits)),
    "shr": lambda a, n, bits: apply("shr", zext(a, bits), zext(n, bits)),
    "sar": lambda a, n, bits: apply("sar", sext(a, bits), zext(n, bits)),
}
