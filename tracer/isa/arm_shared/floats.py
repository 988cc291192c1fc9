"""Floating-point arithmetic, scalar and vector."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from btdsec.tracer.isa import conditions
from btdsec.tracer.isa.arm_shared.core import EXTENSIONS
from btdsec.tracer.isa.arm_shared.forms import ArmLane, across, lanewise, pairwise
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.symbolic.arithmetic import ONE, to_bits
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Node, Value
from btdsec.tracer.symbolic.words import choice

HALF, TWO, THREE = (int(to_bits(number)) for number in (0.5, 2, 3))


def _is(value: Value, op: str) -> bool:
    return isinstance(value, Node) and value.op == op


def _times(a: Value, b: Value) -> Value:
    return a if b == ONE else b if a == ONE else Node("fmul", a, b)


def _factors(value: Any) -> list[Any]:
    return list(value.args) if _is(value, "fmul") else [value]


def _divisor(value: Any) -> Any:
    return value.args[1] if _is(value, "fdiv") and value.args[0] == ONE else None


def _reciprocal_step(a: Value, b: Value) -> Value:
    """The estimates are taken for exact, so a Newton step on one multiplies it by 1."""
    return ONE if _divisor(a) is b or _divisor(b) is a else Node("fsub", TWO, _times(a, b))


def _root_step(a: Value, b: Value) -> Value:
    for whole, product in ((a, b), (b, a)):
        factors = [whole, *_factors(product)]
        for estimate in factors:
            if _is(root := _divisor(estimate), "sqrt") and factors.count(estimate) == 2 and root.args[0] in factors:
                return ONE
    return Node("fmul", Node("fsub", THREE, _times(a, b)), HALF)


def _round_away(x: Value) -> Value:
    return choice(Node("flt", x, 0), Node("ceil", Node("fsub", x, HALF)), Node("floor", Node("fadd", x, HALF)))


def _test(name: str, prepare: ArmLane = lambda x: x) -> Handler:
    return lanewise(lambda a, b: choice(conditions.of_floats(prepare(a), prepare(b))(name), -1, 0))


def _to_integer(rounded: ArmLane) -> Handler:
    return lanewise(lambda x, fraction=0: Node("ftoi", rounded(_times(x, int(to_bits(2.0**fraction))))))


def _from_integer(extend: Callable[[Value, int], Value]) -> Handler:
    return lanewise(lambda x, fraction=0: _times(Node("itof", x), int(to_bits(2.0**-fraction))), extend=extend)


def _compare(m: Machine, i: Instruction) -> None:
    m.set_flags(conditions.of_floats(*[operand.lanes(m)[0] for operand in i.operands]))


_BINARY: dict[str, ArmLane] = {
    **{op: partial(Node, op) for op in ("fadd", "fmax", "fmin")},
    **{f"{op}nm": partial(Node, op) for op in ("fmax", "fmin")},
}
_ROUNDING: dict[str, ArmLane] = {
    "a": _round_away,
    **{mode: partial(Node, op) for mode, op in {"m": "floor", "p": "ceil", "n": "rint"}.items()},
}
# From the addend and the product
_FUSED: dict[str, ArmLane] = {
    "fmadd": lambda c, product: Node("fadd", c, product),
    "fmsub": lambda c, product: Node("fsub", c, product),
    "fnmadd": lambda c, product: Node("fsub", Node("fneg", c), product),
    "fnmsub": lambda c, product: Node("fsub", product, c),
}


def _fused(name: str) -> Handler:
    return lanewise(lambda a, b, c: _FUSED[name](c, Node("fmul", a, b)))


def accumulating(name: str) -> Handler:
    return lanewise(lambda c, a, b: _FUSED[name](c, Node("fmul", a, b)), accumulates=True)


HANDLERS: dict[str, Handler] = {
    **{name: lanewise(lane) for name, lane in _BINARY.items()},
    **{f"{name}p": pairwise(lane) for name, lane in _BINARY.items()},
    **{f"{name}v": across(lane) for name, lane in _BINARY.items() if name != "fadd"},
    **{op: lanewise(partial(Node, op)) for op in ("fsub", "fdiv", "fneg", "fabs")},
    **dict.fromkeys(("fcvt", "fcvtl", "fcvtl2", "fcvtn", "fcvtn2"), lanewise(lambda x: x)),
    "fmul": lanewise(_times),
    "fnmul": lanewise(lambda a, b: Node("fneg", _times(a, b))),
    "fabd": lanewise(lambda a, b: Node("fabs", Node("fsub", a, b))),
    "fsqrt": lanewise(partial(Node, "sqrt")),
    **{name: _fused(name) for name in _FUSED},
    "fmla": accumulating("fmadd"),
    "fmls": accumulating("fmsub"),
    "frecpe": lanewise(lambda x: Node("fdiv", ONE, x)),
    "frsqrte": lanewise(lambda x: Node("fdiv", ONE, Node("sqrt", x))),
    "frecps": lanewise(_reciprocal_step),
    "frsqrts": lanewise(_root_step),
    **{f"frint{mode}": lanewise(lane) for mode, lane in _ROUNDING.items()},
    **dict.fromkeys(("frinti", "frintx"), lanewise(_ROUNDING["n"])),
    "frintz": lanewise(partial(Node, "trunc")),
    **{f"fcvt{mode}s": _to_integer(lane) for mode, lane in {**_ROUNDING, "z": lambda x: x}.items()},
    **{f"fcvt{mode}u": _to_integer(lane) for mode, lane in {**_ROUNDING, "z": lambda x: x}.items()},
    **{f"{sign}cvtf": _from_integer(extend) for sign, extend in EXTENSIONS.items()},
    **{f"fcm{name}": _test(test) for name, test in {"ge": "nlt", "gt": "nle"}.items()},
    **{f"fcm{name}": _test(name) for name in ("eq", "le", "lt")},
    **{f"fac{name}": _test(test, partial(Node, "fabs")) for name, test in {"ge": "nlt", "gt": "nle"}.items()},
    **dict.fromkeys(("fcmp", "fcmpe"), _compare),
}
