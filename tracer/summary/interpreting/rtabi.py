"""What the helper functions of Arm's run-time ABI mean. A double is taken for the float that is nearest to it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from btdsec.tracer.isa.doubles import narrowed, widened
from btdsec.tracer.runners.rtabi import HELPERS
from btdsec.tracer.symbolic.loops import State
from btdsec.tracer.symbolic.values import Node, Value, add, apply, sext, zext


def _division(op: str) -> Callable[[Value, Value], tuple[Value, Value]]:
    def divide(a: Value, b: Value) -> tuple[Value, Value]:
        quotient = apply(op, a, b)
        return quotient, add(a, apply("mul", quotient, b), -1)

    return divide


def _test(op: str, a: Value, b: Value) -> Value:
    return apply("select", Node(op, a, b), 1, 0)


_MEANINGS: dict[str, Callable[..., Any]] = {
    **{f"[fd]{op}": lambda a, b, op=op: Node(f"f{op}", a, b) for op in ("add", "sub", "mul", "div")},
    **{f"[fd]cmp{op}": lambda a, b, op=op: _test(f"f{op}", a, b) for op in ("eq", "lt", "le")},
    "[fd]rsub": lambda a, b: Node("fsub", b, a),
    "[fd]cmpgt": lambda a, b: _test("flt", b, a),
    "[fd]cmpge": lambda a, b: _test("fle", b, a),
    "[fd]cmpun": lambda a, b: 0,  # NaN is taken never to occur
    "u?[il]2[fd]": lambda a: Node("itof", a),
    "[fd]2u?[il]z": lambda a: Node("ftoi", a),
    "f2d|d2f": lambda a: a,
    "[il]div(mod)?": _division("sdiv"),
    "u[il]div(mod)?": _division("udiv"),
    "lmul": lambda a, b: apply("mul", a, b),
    **{name: lambda a, n, op=op: apply(op, a, n) for name, op in (("llsl", "shl"), ("llsr", "shr"), ("lasr", "sar"))},
}


def _operand(kind: str, registers: Iterator[Value]) -> Value:
    low = next(registers)
    if kind in "fiu":
        return low if kind == "f" else (sext if kind == "i" else zext)(low, 32)
    high = next(registers)
    return narrowed([low, high])[0] if kind == "d" else add(zext(low, 32), apply("shl", high, 32))


def _words(kind: str, value: Value) -> list[Value]:
    return widened([value]) if kind == "d" else [value, apply("sar", value, 32)] if kind in "lq" else [value]


def call(name: str, state: State) -> None:
    helper, registers = HELPERS[name], (state[f"r{number}"] for number in range(4))
    meaning = next(each for pattern, each in _MEANINGS.items() if re.fullmatch(f"aeabi_({pattern})", name))
    result = meaning(*[_operand(kind, registers) for kind in helper.operands])
    values = result if type(result) is tuple else (result,)
    words = [word for kind, value in zip(helper.results, values, strict=False) for word in _words(kind, value)]
    state.update({f"r{number}": word for number, word in enumerate(words)})
