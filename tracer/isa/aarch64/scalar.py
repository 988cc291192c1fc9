"""AArch64's general-purpose instructions (Arm Architecture Reference Manual, part C)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from btdsec.tracer.isa import conditions
from btdsec.tracer.isa.arm_shared import core
from btdsec.tracer.isa.arm_shared.core import CONDITIONS, EXTENSIONS, LOGIC, computes, insert, inverted
from btdsec.tracer.isa.arm_shared.operands import SHIFTS, Shifted
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.symbolic.machine import Flags, Machine
from btdsec.tracer.symbolic.values import Value, add, apply, negation, sext, sub, zext
from btdsec.tracer.symbolic.words import bitwise, choice, high, join


def _logic(name: str, *, sets: bool, writes: bool = True) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        first, (a, b) = i.operands[0], i.operands[-2:]
        if name == "orr" and isinstance(b, Shifted) and (b.op, b.distance(m)) == ("lsl", 32):  # two floats, perhaps
            result = join(a.read(m), bitwise("or", high(a.read(m)), b.source.read(m)))
        else:
            result = LOGIC[name](a.read(m), b.read(m))
        if sets:
            m.set_flags(conditions.of_result(result, first.bits, b=lambda: 1))
        if writes:
            first.write(m, result)

    return execute


def _negate(name: str, *, sets: bool) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, source = i.operands
        result, flags = core.ARITHMETIC[name](m, 0, source.read(m), target.bits)
        if sets:
            m.set_flags(flags())
        target.write(m, result)

    return execute


def _move_keeping(m: Machine, i: Instruction) -> None:
    target, value = i.operands
    piece, shift = (value.source, value.distance(m)) if isinstance(value, Shifted) else (value, 0)
    target.write(m, insert(target.read(m), piece.read(m), shift, 16))


def _extract_and_insert(m: Machine, i: Instruction) -> None:
    target, source, shift, width = i.operands
    value = SHIFTS["lsr"](source.read(m), shift.number, 64) if shift.number else source.read(m)
    target.write(m, insert(target.read(m), value, 0, width.number))


def _shift(op: str) -> Handler:
    return computes(lambda bits, x, n: SHIFTS[op](x, apply("and", n, bits - 1), bits))


def _by_sign(sign: str, extend: Callable[[Value, int], Value]) -> dict[str, Handler]:
    def product(a: Value, b: Value) -> Value:
        return apply("mul", extend(a, 32), extend(b, 32))

    return {
        f"{sign}mull": computes(lambda bits, a, b: product(a, b)),
        f"{sign}mnegl": computes(lambda bits, a, b: sub(0, product(a, b))),
        f"{sign}maddl": computes(lambda bits, a, b, c: add(c, product(a, b))),
        f"{sign}msubl": computes(lambda bits, a, b, c: sub(c, product(a, b))),
        f"{sign}mulh": computes(lambda bits, a, b: apply(f"mulh{sign}", a, b)),
        f"{sign}bfiz": computes(lambda bits, x, shift, width: apply("shl", extend(x, width), shift)),
    }


def select(arms: Callable[..., tuple[Value, Value]]) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, *sources, condition = i.operands
        target.assign(m, [choice(m.flags()(condition), *arms(*[source.lanes(m)[0] for source in sources]))])

    return execute


def _given(nzcv: int) -> Flags:
    n, z, c, v = (nzcv >> bit & 1 for bit in (3, 2, 1, 0))
    return conditions.flags(s=lambda: n, eq=lambda: z, b=lambda: 1 - c, o=lambda: v, lt=lambda: n ^ v)


def compare_if(compare: Callable[[Value, Value, int], Flags]) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        a, b, nzcv, condition = i.operands
        holds, compared = m.flags()(condition), compare(a.lanes(m)[0], b.lanes(m)[0], a.bits)
        m.set_flags(lambda name: apply("select", holds, compared(name), _given(nzcv.number)(name)))

    return execute


def _bit(m: Machine, i: Instruction) -> Value:
    register, position = i.operands[:2]
    return conditions.is_negative(register.read(m), position.number + 1)


def _call(m: Machine, i: Instruction) -> None:
    target = i.operands[0].read(m)
    m.state["x30"] = i.next
    m.call(target)


def _branch(name: str) -> Handler:
    return lambda m, i: m.flags()(name)


def _funnel(bits: int, upper: Value, lower: Value, shift: Any) -> Value:
    return apply("or", apply("shl", upper, bits - shift), apply("shr", zext(lower, bits), shift))


HANDLERS: dict[str, Handler] = {
    **core.HANDLERS,
    **{f"{name[:2]}u{name[2:]}": core.HANDLERS[name] for name in core.HANDLERS if name[:3] in ("ldr", "str")},
    **dict.fromkeys(("ldp", "ldnp"), core.transfer("load")),
    **dict.fromkeys(("stp", "stnp"), core.transfer("store")),
    **dict.fromkeys(("ldrsw", "ldursw", "ldpsw"), core.load_narrow(4, signed=True)),
    **dict.fromkeys(("adr", "adrp", "movz"), core.HANDLERS["mov"]),
    "movn": core.HANDLERS["mvn"],
    "movk": _move_keeping,
    **{name: _logic(name, sets=False) for name in LOGIC},
    **{f"{name}s": _logic(name, sets=True) for name in ("and", "bic")},
    "tst": _logic("and", sets=True, writes=False),
    "eon": computes(lambda bits, a, b: apply("xor", a, inverted(b))),
    **{name + s: _negate(op, sets=bool(s)) for name, op in (("neg", "sub"), ("ngc", "sbc")) for s in ("", "s")},
    **{op: _shift(op) for op in ("lsl", "lsr", "asr", "ror")},
    "extr": computes(_funnel),
    "bfxil": _extract_and_insert,
    "sxtw": computes(lambda bits, x: sext(x, 32)),
    "madd": computes(lambda bits, a, b, c: add(c, apply("mul", a, b))),
    "msub": computes(lambda bits, a, b, c: sub(c, apply("mul", a, b))),
    "mneg": computes(lambda bits, a, b: sub(0, apply("mul", a, b))),
    **{name: handler for sign, extend in EXTENSIONS.items() for name, handler in _by_sign(sign, extend).items()},
    "csel": select(lambda a, b: (a, b)),
    "csinc": select(lambda a, b: (a, add(b, 1))),
    "csinv": select(lambda a, b: (a, inverted(b))),
    "csneg": select(lambda a, b: (a, sub(0, b))),
    "cinc": select(lambda a: (add(a, 1), a)),
    "cinv": select(lambda a: (inverted(a), a)),
    "cneg": select(lambda a: (sub(0, a), a)),
    "cset": select(lambda: (1, 0)),
    "csetm": select(lambda: (-1, 0)),
    "ccmp": compare_if(conditions.of_subtraction),
    "ccmn": compare_if(lambda a, b, bits: conditions.of_addition(a, b, bits, carry_is_b=False)),
    **dict.fromkeys(("b", "br"), lambda m, i: i.operands[0].read(m)),
    **dict.fromkeys(("bl", "blr"), _call),
    **{f"b.{suffix}": _branch(name) for suffix, name in CONDITIONS.items()},
    "tbnz": _bit,
    "tbz": lambda m, i: negation(_bit(m, i)),
}
