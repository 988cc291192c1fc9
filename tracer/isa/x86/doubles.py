"""SSE2 and FMA on doubles, as the same operations on floats."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product

from btdsec.tracer.isa import conditions
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.doubles import difference, narrowed, widened
from btdsec.tracer.isa.lanes import LaneWords, groups
from btdsec.tracer.isa.x86.forms import binary, put, sources, unary
from btdsec.tracer.isa.x86.vector import CONVERSIONS, rounded
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Node, Value, sext


def _both(name: str, lane: Callable[..., Value], arity: int) -> dict[str, Handler]:
    """`lane` takes the last operands."""

    def one(*pairs: LaneWords) -> Value:
        return difference(*pairs) if name == "sub" else lane(*[narrowed(pair)[0] for pair in pairs])

    def packed(m: Machine, i: Instruction) -> None:
        put(m, i, widened(list(map(one, *[groups(operand.words(m), 64) for operand in i.operands[-arity:]]))))

    def scalar(m: Machine, i: Instruction) -> None:
        result = one(*[operand.words(m, 2) for operand in i.operands[-arity:]])
        put(m, i, widened([result]) + (i.operands if arity == 3 else sources(i))[0].words(m)[2:])

    return {f"{name}pd": packed, f"{name}sd": scalar}


def _fused(order: str, op: str, negated: bool, *values: Value) -> Value:
    a, b, c = (values[int(digit) - 1] for digit in order)
    return Node(op, Node("fneg", Node("fmul", a, b)) if negated else Node("fmul", a, b), c)


def _widen(lane: Callable[[Value], Value]) -> Handler:
    return lambda m, i: put(m, i, widened(list(map(lane, i.operands[1].words(m, i.operands[0].bits // 64)))))


def _from_integer(m: Machine, i: Instruction) -> None:
    rest, source = sources(i)
    put(m, i, widened([Node("itof", sext(source.read(m), source.bits))]) + rest.words(m)[2:])


def _to_integer(lane: Callable[[Value], Value]) -> Handler:
    return lambda m, i: i.operands[0].write(m, lane(narrowed(i.operands[1].words(m, 2))[0]))


def _to_integers(lane: Callable[[Value], Value]) -> Handler:
    return unary(lambda a: [*map(lane, narrowed(a)), *[0, 0] * (len(a) == 4)])


def _compare(m: Machine, i: Instruction) -> None:
    m.set_flags(conditions.of_floats(*[narrowed(operand.words(m, 2))[0] for operand in i.operands]))


_TABLES = [
    *[_both(name, partial(Node, f"f{name}"), 2) for name in ("add", "sub", "mul", "div", "max", "min")],
    _both("sqrt", partial(Node, "sqrt"), 1),
    *[
        _both(f"f{'n' * negated}m{name}{order}", partial(_fused, order, f"f{name}", negated), 3)
        for negated, name, order in product((False, True), ("add", "sub"), ("132", "213", "231"))
    ],
]
HANDLERS: dict[str, Handler] = {
    **{name: handler for table in _TABLES for name, handler in table.items()},
    "cvtss2sd": binary(lambda a, b: widened(b[:1]) + a[2:]),
    "cvtsd2ss": binary(lambda a, b: narrowed(b[:2]) + a[1:]),
    "cvtps2pd": _widen(lambda x: x),
    "cvtdq2pd": _widen(lambda x: Node("itof", sext(x, 32))),
    "cvtpd2ps": unary(lambda a: narrowed(a) + [0, 0] * (len(a) == 4)),
    "cvtsi2sd": _from_integer,
    **{f"{name}sd2si": _to_integer(lane) for name, lane in CONVERSIONS.items()},
    **{f"{name}pd2dq": _to_integers(lane) for name, lane in CONVERSIONS.items()},
    "roundsd": binary(lambda a, b, mode: widened([rounded(narrowed(b[:2])[0], mode)]) + a[2:]),
    "roundpd": unary(lambda a, mode: widened([rounded(x, mode) for x in narrowed(a)])),
    **dict.fromkeys(("comisd", "ucomisd"), _compare),
}
