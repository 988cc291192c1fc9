"""NEON on integer lanes and on bits."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from btdsec.tracer.isa.arm_shared.core import EXTENSIONS, insert, inverted, leading_zeros
from btdsec.tracer.isa.arm_shared.forms import ArmLane, across, lanewise, pairwise
from btdsec.tracer.isa.arm_shared.operands import SHIFTS, Vector
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.conditions import is_zero
from btdsec.tracer.isa.lanes import INTEGER, Extend, LaneWords, clamp, dot, mask, pack
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Node, Value, add, apply, negation, sext, sub, zext
from btdsec.tracer.symbolic.words import bitwise, choice


def _flipped(word: Value) -> Value:
    if isinstance(word, Node) and word.op == "choice" and word.args[1:] in ((-1, 0), (0, -1)):
        return choice(word.args[0], word.args[2], word.args[1])
    return bitwise("xor", word, -1)


def _blend(selector: Value, ones: Value, zeros: Value) -> Value:
    if isinstance(selector, Node) and selector.op in ("choice", "select") and selector.args[1:] in ((-1, 0), (0, -1)):
        return choice(selector.args[0], *((ones, zeros) if selector.args[1] else (zeros, ones)))
    return bitwise("or", bitwise("and", ones, selector), bitwise("and", zeros, _flipped(selector)))


def _words(m: Machine, operand: Any, target: Vector) -> LaneWords:
    return operand.words(m) if isinstance(operand, Vector) else pack([operand.read(m)] * target.count, target.bits)


def _on_words(word: ArmLane, arity: int) -> Handler:
    """With too few sources, the target is the first."""

    def execute(m: Machine, i: Instruction) -> None:
        target = i.operands[0]
        target.put(m, list(map(word, *[_words(m, operand, target) for operand in i.operands[-arity:]])))

    return execute


def _exclusive_or(m: Machine, i: Instruction) -> None:
    target, a, b = i.operands
    words: LaneWords = [0] * len(a.names) if a == b else list(map(bitwise, ["xor"] * 4, a.words(m), b.words(m)))
    target.put(m, words)


def _product(a: Value, b: Value) -> Value:
    return apply("mul", a, b)


def _absolute(x: Value) -> Value:
    return apply("select", apply("lt", x, 0), sub(0, x), x)


def _shift_by_lane(right: str) -> ArmLane:
    def lane(x: Value, amount: Value, bits: int) -> Value:
        n = sext(amount, 8)
        return apply("select", apply("lt", n, 0), SHIFTS[right](x, sub(0, n), bits), apply("shl", x, n))

    return lane


def _saturated(sign: str) -> ArmLane:
    """Of a lane that has been extended, where 64 bits hold its value."""
    if sign == "s":
        return lambda x, bits: clamp(x, -1 << (bits - 1), (1 << (bits - 1)) - 1)
    return lambda x, bits: clamp(x, 0, (1 << bits) - 1)


def _rounded_right(x: Value, count: Value) -> Value:
    return add(apply("sar", x, count), apply("and", apply("sar", x, sub(count, 1)), 1))


def _rounding_shift(x: Value, amount: Value) -> Value:
    n = sext(amount, 8)
    return apply("select", apply("lt", n, 0), _rounded_right(x, sub(0, n)), apply("shl", x, n))


def _doubling_high(*, rounds: bool) -> Handler:
    def lane(a: Value, b: Value, bits: int) -> Value:
        return _saturated("s")(apply("sar", add(_product(a, b), rounds << bits - 2), bits - 1), bits)

    return lanewise(lane, extend=sext, sized=True)


def _dot(extend: Extend) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        total, a, b = (operand.words(m) for operand in i.operands)
        i.operands[0].put(m, list(map(add, total, dot(a, b * (len(a) // len(b)), 8, 4, extend, extend))))

    return execute


def _narrowing_shift(source: Extend, sign: str | None, *, rounds: bool) -> Handler:
    def lane(x: Value, n: Value, bits: int) -> Value:
        shifted = _rounded_right(x, n) if rounds else apply("sar", x, n)
        return _saturated(sign)(shifted, bits) if sign else shifted

    return lanewise(lane, extend=source, sized=True)


def _by_sign(sign: str, extend: Callable[[Value, int], Value]) -> dict[str, Handler]:
    right = "asr" if sign == "s" else "lsr"
    extremes: dict[str, ArmLane] = {
        "max": lambda a, b: INTEGER["maxs"](a, b, 64),
        "min": lambda a, b: INTEGER["mins"](a, b, 64),
    }
    long: dict[str, Handler] = {
        **dict.fromkeys(("addl", "addw"), lanewise(add, extend=extend)),
        **dict.fromkeys(("subl", "subw"), lanewise(sub, extend=extend)),
        "mull": lanewise(_product, extend=extend),
        "mlal": lanewise(lambda c, a, b: add(c, _product(a, b)), extend=extend, accumulates=True),
        "mlsl": lanewise(lambda c, a, b: sub(c, _product(a, b)), extend=extend, accumulates=True),
        "shll": lanewise(lambda x, n=0: apply("shl", x, n), extend=extend),
    }
    table: dict[str, Handler] = {
        **{name + half: handler for name, handler in long.items() for half in ("", "2")},
        **{name: lanewise(INTEGER[name + sign], sized=True) for name in extremes},
        **{f"{name}p": pairwise(lane, extend=extend) for name, lane in extremes.items()},
        **{f"{name}v": across(lane, extend=extend) for name, lane in extremes.items()},
        "abd": lanewise(lambda a, b: _absolute(sub(a, b)), extend=extend),
        "hadd": lanewise(lambda a, b: apply("sar", add(a, b), 1), extend=extend),
        "rhadd": lanewise(lambda a, b: _rounded_right(add(a, b), 1), extend=extend),
        "qadd": lanewise(lambda a, b, bits: _saturated(sign)(add(a, b), bits), extend=extend, sized=True),
        "qsub": lanewise(lambda a, b, bits: _saturated(sign)(sub(a, b), bits), extend=extend, sized=True),
        "rshr": lanewise(_rounded_right, extend=extend),
        "rshl": lanewise(_rounding_shift, extend=extend),
        "dot": _dot(extend),
        "addlp": pairwise(add, extend=extend),
        "adalp": pairwise(add, extend=extend, accumulates=True),
        "addlv": across(add, extend=extend),
        "shr": lanewise(SHIFTS[right], sized=True),
        "sra": lanewise(lambda c, x, n, bits: add(c, SHIFTS[right](x, n, bits)), accumulates=True, sized=True),
        "shl": lanewise(_shift_by_lane(right), sized=True),
    }
    return {sign + name: handler for name, handler in table.items()}


def _shift_right_insert(into: Value, x: Value, n: int, bits: int) -> Value:
    return into if n == bits else insert(into, SHIFTS["lsr"](x, n, bits), 0, bits - n)


_NARROWING: dict[str, Handler] = {
    "xtn": lanewise(lambda x: x),
    "shrn": lanewise(lambda x, n, bits: SHIFTS["lsr"](x, n, 2 * bits), sized=True),
    "addhn": lanewise(lambda a, b, bits: apply("shr", add(a, b), bits), sized=True),
    "sqxtn": lanewise(_saturated("s"), extend=sext, sized=True),
    "sqxtun": lanewise(_saturated("u"), extend=sext, sized=True),
    "uqxtn": lanewise(_saturated("u"), extend=zext, sized=True),
    "rshrn": _narrowing_shift(zext, None, rounds=True),
    **{
        name.format(r): _narrowing_shift(source, sign, rounds=bool(r))
        for name, (source, sign) in {"sq{}shrn": (sext, "s"), "sq{}shrun": (sext, "u"), "uq{}shrn": (zext, "u")}.items()
        for r in ("", "r")
    },
    "shll": lanewise(lambda x, n: apply("shl", x, n), extend=zext),
}
HANDLERS: dict[str, Handler] = {
    **{name: handler for sign, extend in EXTENSIONS.items() for name, handler in _by_sign(sign, extend).items()},
    **{name + half: handler for name, handler in _NARROWING.items() for half in ("", "2")},
    "add": lanewise(add),
    "sub": lanewise(sub),
    "mul": lanewise(_product),
    "mla": lanewise(lambda c, a, b: add(c, _product(a, b)), accumulates=True),
    "mls": lanewise(lambda c, a, b: sub(c, _product(a, b)), accumulates=True),
    "sqdmulh": _doubling_high(rounds=False),
    "sqrdmulh": _doubling_high(rounds=True),
    "neg": lanewise(lambda x: sub(0, x)),
    "abs": lanewise(_absolute, extend=sext),
    "clz": lanewise(leading_zeros, sized=True),
    "addp": pairwise(add),
    "addv": across(add),
    "shl": lanewise(SHIFTS["lsl"], sized=True),
    "sli": lanewise(lambda c, x, n, bits: insert(c, x, n, bits - n) if n else x, accumulates=True, sized=True),
    "sri": lanewise(_shift_right_insert, accumulates=True, sized=True),
    **{f"cm{name}": lanewise(INTEGER[name], sized=True) for name in ("eq", "gt", "ge", "hi", "hs")},
    "cmlt": lanewise(lambda a, b, bits: INTEGER["gt"](b, a, bits), sized=True),
    "cmle": lanewise(lambda a, b, bits: INTEGER["ge"](b, a, bits), sized=True),
    "cmtst": lanewise(lambda a, b, bits: mask(negation(is_zero(apply("and", a, b), bits))), sized=True),
    "movi": _on_words(lambda x: x, 1),
    "mvni": _on_words(inverted, 1),
    "mvn": _on_words(_flipped, 1),
    "and": _on_words(lambda a, b: bitwise("and", a, b), 2),
    "orr": _on_words(lambda a, b: bitwise("or", a, b), 2),
    "eor": _exclusive_or,
    "bic": _on_words(lambda a, b: bitwise("and", a, _flipped(b)), 2),
    "orn": _on_words(lambda a, b: bitwise("or", a, _flipped(b)), 2),
    "bsl": _on_words(_blend, 3),
    "bit": _on_words(lambda old, new, selector: _blend(selector, new, old), 3),
    "bif": _on_words(lambda old, new, selector: _blend(selector, old, new), 3),
}

# Beyond 32 bits, these would need more than the 64 in which values are computed.
_SATURATING = re.compile(r"[su]q(add|sub)|uq(xtn|r?shrn)2?|ursh[lr]")
_UP_TO_WORDS = {handler for name, handler in HANDLERS.items() if _SATURATING.fullmatch(name)}


def checked(handler: Handler, operands: tuple[Any, ...]) -> Handler:
    """The handler, if it models lanes of this width. Else a ValueError."""
    if handler in _UP_TO_WORDS and operands[1].bits == 64:
        raise ValueError("64-bit lanes are not modelled")
    return handler
