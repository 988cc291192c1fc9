"""The general-purpose instructions of A32 and Thumb-2 (Arm Architecture Reference Manual, part F)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from btdsec.tracer.isa import conditions
from btdsec.tracer.isa.arm import dsp
from btdsec.tracer.isa.arm_shared import core
from btdsec.tracer.isa.arm_shared.core import EXTENSIONS, LOGIC, computes, insert, inverted
from btdsec.tracer.isa.arm_shared.operands import Address, Immediate, Register, Shifted
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.lanes import clamp
from btdsec.tracer.symbolic.demanded import MAX_WEIGHT
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Node, Value, add, apply, negation, sext, sub, zext
from btdsec.tracer.symbolic.words import WORD, high, join

STACK = Address(Register("sp", 32), writes_back=True)
_UNARY: dict[str, Callable[..., Value]] = {"mov": lambda x: x, "mvn": inverted}


def _borrow(m: Machine, operand: Any) -> Callable[[], Value]:
    """The opposite of the carry after a logical operation, which its last operand's shift sets."""
    before = m.flags()
    if isinstance(operand, Immediate) and not 0 <= operand.number < 256:  # it depends on the encoding
        return lambda: Node("undefined")
    if not isinstance(operand, Shifted):
        return lambda: before("b")
    x, n, op = operand.source.read(m), operand.distance(m), operand.op

    def borrow() -> Value:
        if op == "lsl":
            out = apply("shr", apply("shl", x, n), 32)
        else:
            position = apply("and", sub(n, 1), 31) if op == "ror" else sub(n, 1)
            out = apply("sar", (sext if op == "asr" else zext)(x, 32), position)
        return apply("select", n, negation(apply("and", out, 1)), before("b"))

    return borrow


def _logic(operation: Callable[..., Value], arity: int, *, sets: bool, writes: bool = True) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        result = operation(*[operand.read(m) for operand in i.operands[-arity:]])
        if sets:
            before, plain = m.flags(), conditions.of_result(result, 32)
            m.set_flags(
                conditions.flags(
                    eq=lambda: plain("eq"),
                    s=lambda: plain("s"),
                    b=_borrow(m, i.operands[-1]),
                    o=lambda: before("o"),
                    lt=lambda: apply("xor", plain("s"), before("o")),
                )
            )
        if writes:
            i.operands[0].write(m, result)

    return execute


def _product(extend: Callable[[Value, int], Value], a: Value, b: Value) -> Value:
    return apply("mul", extend(a, 32), extend(b, 32))


def _multiply_long(extend: Callable[[Value, int], Value], addend: Callable[[Value, Value], Value]) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        low, upper, a, b = i.operands
        factors = [extend(operand.read(m), 32) for operand in (a, b)]
        total = add(apply("mul", *factors), before := addend(low.read(m), upper.read(m)))
        # The low word of a multiplier's product is kept whole, or the multiplier would spread over its operand's terms.
        rescales = any(isinstance(factor, int) and abs(factor) > MAX_WEIGHT for factor in factors)
        low.write(m, apply("and", total, WORD) if rescales else total)
        upper.write(m, apply("sar", total, 32) if rescales or isinstance(before, int) else high(total))

    return execute


def _multiply_high(sign: int, rounding: int) -> Handler:
    return computes(
        lambda bits, a, b, c=0: apply("sar", add(add(rounding, c, 1 << 32), _product(sext, a, b), sign), 32)
    )


def _multiply_halves(first: int, second: int) -> Handler:
    def result(bits: int, a: Value, b: Value, c: Value = 0) -> Value:
        return add(c, apply("mul", sext(apply("shr", a, first), 16), sext(apply("shr", b, second), 16)))

    return computes(result)


def _extend_and_add(extend: Callable[[Value, int], Value], width: int) -> Handler:
    return computes(lambda bits, a, b: add(a, extend(b, width)))


def _move_top(m: Machine, i: Instruction) -> None:
    target, value = i.operands
    target.write(m, add(zext(target.read(m), 16), value.read(m), 1 << 16))


def multiple(method: str, *, up: bool, skip: int = 0) -> Handler:
    """Load or store a list of registers, above or below the base, with `skip` bytes added to each address."""

    def execute(m: Machine, i: Instruction) -> None:
        base, registers = i.operands[0] if len(i.operands) == 2 else STACK, i.operands[-1]
        pointer = base.base if isinstance(base, Address) else base
        start, size = pointer.read(m), registers[0].size
        end = add(start, size * len(registers), 1 if up else -1)
        for k, register in enumerate(registers):
            getattr(register, method)(m, add(start if up else end, skip + k * size))
        if isinstance(base, Address):
            pointer.write(m, end)

    return execute


def _call(m: Machine, i: Instruction) -> None:
    target = i.operands[0].read(m)
    m.state["r14"] = i.next
    m.call(target)


def _pack(bits: int, bottom: Value, top: Value) -> Value:
    return insert(top, bottom, 0, 16)


_MODES = {"": (True, 0), "ib": (True, 4), "db": (False, 0), "da": (False, 4)}
_ADDENDS: dict[str, Callable[[Value, Value], Value]] = {
    "mull": lambda low, upper: 0,
    "mlal": lambda low, upper: join(low, upper),
}
HANDLERS: dict[str, Handler] = {
    **core.HANDLERS,
    **dsp.HANDLERS,
    **{name + s: core.arithmetic(name, sets=bool(s)) for name in ("rsb", "rsc") for s in ("", "s")},
    **{name + s: _logic(operation, 2, sets=bool(s)) for name, operation in LOGIC.items() for s in ("", "s")},
    **{f"{name}s": _logic(operation, 1, sets=True) for name, operation in _UNARY.items()},
    "tst": _logic(LOGIC["and"], 2, sets=True, writes=False),
    "teq": _logic(LOGIC["eor"], 2, sets=True, writes=False),
    "muls": _logic(lambda a, b: apply("mul", a, b), 2, sets=True),
    "movt": _move_top,
    "mla": computes(lambda bits, a, b, c: add(c, apply("mul", a, b))),
    "mls": computes(lambda bits, a, b, c: sub(c, apply("mul", a, b))),
    **{
        s + name: _multiply_long(extend, addend)
        for s, extend in EXTENSIONS.items()
        for name, addend in _ADDENDS.items()
    },
    "umaal": _multiply_long(zext, lambda low, upper: add(zext(low, 32), zext(upper, 32))),
    **{
        f"smm{name}{r}": _multiply_high(sign, 1 << 31 if r else 0)
        for name, sign in {"ul": 1, "la": 1, "ls": -1}.items()
        for r in ("", "r")
    },
    **{
        f"sm{name}{a}{b}": _multiply_halves(16 * (a == "t"), 16 * (b == "t"))
        for name in ("ul", "la")
        for a in "bt"
        for b in "bt"
    },
    **{f"{s}xta{x}": _extend_and_add(f, width) for s, f in EXTENSIONS.items() for x, width in (("b", 8), ("h", 16))},
    "usat": computes(lambda bits, n, x: clamp(sext(x, 32), 0, (1 << n) - 1)),
    "ssat": computes(lambda bits, n, x: clamp(sext(x, 32), -1 << (n - 1), (1 << (n - 1)) - 1)),
    "pkhbt": computes(_pack),
    "pkhtb": computes(lambda bits, top, bottom: _pack(bits, bottom, top)),
    "ldrd": core.transfer("load"),
    "strd": core.transfer("store"),
    **{f"ldm{mode}": multiple("load", up=up, skip=skip) for mode, (up, skip) in _MODES.items()},
    **{f"stm{mode}": multiple("store", up=up, skip=skip) for mode, (up, skip) in _MODES.items()},
    "pop": multiple("load", up=True),
    "push": multiple("store", up=False),
    **dict.fromkeys(("b", "bx"), lambda m, i: i.operands[0].read(m)),
    **dict.fromkeys(("bl", "blx"), _call),
}
