"""Conditions, general-purpose operations and the procedure call standard (Arm's AAPCS32 and AAPCS64)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from btdsec.tracer.isa import conditions
from btdsec.tracer.isa.arm_shared.operands import Address, Register
from btdsec.tracer.isa.base import Handler, Instruction, InstructionSet
from btdsec.tracer.symbolic.machine import Flags, Machine
from btdsec.tracer.symbolic.values import Value, add, apply, negation, sext, sub, wrap, zext
from btdsec.tracer.symbolic.words import high, join

CONDITIONS = {
    **{"eq": "eq", "ne": "neq", "hs": "nb", "lo": "b", "mi": "s", "pl": "ns", "vs": "o", "vc": "no"},
    **{"hi": "nbe", "ls": "be", "ge": "nlt", "lt": "lt", "gt": "nle", "le": "le"},
}
EXTENSIONS: dict[str, Callable[[Value, int], Value]] = {"s": sext, "u": zext}


def computes(result: Callable[..., Value]) -> Handler:
    """The first operand becomes `result(its width, *the other operands' values)`."""

    def execute(m: Machine, i: Instruction) -> None:
        target = i.operands[0]
        target.write(m, result(target.bits, *[operand.read(m) for operand in i.operands[1:]]))

    return execute


def inverted(value: Value) -> Value:
    return sub(-1, value)


# From the flags before, two values and their width, to the result and the flags after
Arithmetic = Callable[[Machine, Value, Value, int], tuple[Value, Callable[[], Flags]]]


def _with_borrow(m: Machine, a: Value, b: Value, bits: int) -> tuple[Value, Callable[[], Flags]]:
    borrow = m.flags()("b")
    return sub(sub(a, b), borrow), lambda: conditions.of_borrow(a, b, borrow, bits)


def _with_carry(m: Machine, a: Value, b: Value, bits: int) -> tuple[Value, Callable[[], Flags]]:
    carry = m.flags()("nb")
    return add(add(a, b), carry), lambda: conditions.of_borrow(a, inverted(b), negation(carry), bits)


ARITHMETIC: dict[str, Arithmetic] = {
    "add": lambda m, a, b, bits: (add(a, b), lambda: conditions.of_addition(a, b, bits, carry_is_b=False)),
    "sub": lambda m, a, b, bits: (sub(a, b), lambda: conditions.of_subtraction(a, b, bits)),
    "rsb": lambda m, a, b, bits: (sub(b, a), lambda: conditions.of_subtraction(b, a, bits)),
    "adc": _with_carry,
    "sbc": _with_borrow,
    "rsc": lambda m, a, b, bits: _with_borrow(m, b, a, bits),
}
LOGIC: dict[str, Callable[[Value, Value], Value]] = {
    "and": lambda a, b: apply("and", a, b),
    "orr": lambda a, b: apply("or", a, b),
    "eor": lambda a, b: apply("xor", a, b),
    "bic": lambda a, b: apply("and", a, inverted(b)),
    "orn": lambda a, b: apply("or", a, inverted(b)),
}


def arithmetic(name: str, *, sets: bool, writes: bool = True) -> Handler:
    operation = ARITHMETIC[name]

    def execute(m: Machine, i: Instruction) -> None:
        first, (a, b) = i.operands[0], i.operands[-2:]
        result, flags = operation(m, a.read(m), b.read(m), first.bits)
        if sets:
            m.set_flags(flags())
        if writes:
            first.write(m, result)

    return execute


def insert(into: Value, value: Value, shift: Any, width: Any) -> Value:
    if width == 32 and shift in (0, 32):  # a pair of floats is built like this
        return join(into, value) if shift else join(value, high(into))
    return add(apply("and", into, wrap(~(((1 << width) - 1) << shift))), zext(value, width), 1 << shift)


def leading_zeros(value: Value, bits: int) -> Value:
    value, count = zext(value, bits), 0
    total: Value = bits
    while (count := count + 1) <= bits:
        total = sub(total, apply("ltu", (1 << (count - 1)) - 1, value))
    return total


def reversed_fields(value: Value, bits: int, width: int) -> Value:
    total: Value = 0
    for shift in range(0, bits, width):
        total = add(total, zext(apply("shr", value, shift), width), 1 << (bits - width - shift))
    return total


def _divide(op: str, extend: Callable[[Value, int], Value]) -> Handler:
    return computes(lambda bits, a, b: apply("select", zext(b, bits), apply(op, extend(a, bits), extend(b, bits)), 0))


def _extract(extend: Callable[[Value, int], Value]) -> Handler:
    return computes(lambda bits, x, shift, width: extend(apply("shr", x, shift), width))


def _extend(extend: Callable[[Value, int], Value], width: int) -> Handler:
    return computes(lambda bits, x: extend(x, width))


def _bit_field_insert(m: Machine, i: Instruction) -> None:
    target, *source, shift, width = i.operands
    target.write(m, insert(target.read(m), source[0].read(m) if source else 0, shift.number, width.number))


def transfer(method: str) -> Handler:
    """Load or store the operands before the address, one after the other."""

    def execute(m: Machine, i: Instruction) -> None:
        address, offset = i.operands[-1].use(m), 0
        for register in i.operands[:-1]:
            getattr(register, method)(m, add(address, offset))
            offset += register.size

    return execute


def load_narrow(size: int, *, signed: bool) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        address = i.operands[-1].use(m)
        for k, register in enumerate(i.operands[:-1]):
            value = m.load(add(address, k * size), size)
            register.write(m, sext(value, 8 * size) if signed else value)

    return execute


def _store_narrow(size: int) -> Handler:
    return lambda m, i: m.store(i.operands[1].use(m), size, i.operands[0].read(m))


def trap(m: Machine, i: Instruction) -> None:
    m.guard = False


def note_registers(i: Instruction) -> None:
    """Name the register that an instruction advances or overwrites. The stack pointer always comes back."""
    first, last = i.operands[0], i.operands[-1]
    if isinstance(last, Address) and last.writes_back:
        i.steps = last.base.name
    if isinstance(first, Register) and i.mnemonic in ("add", "adds", "sub", "subs") and first == i.operands[1]:
        i.steps = first.name
    elif isinstance(first, Register) and not i.mnemonic.startswith(("st", "cm", "tst")):
        i.sets = first.name
    if i.steps == "sp":
        i.steps = None


HANDLERS: dict[str, Handler] = {
    **{name + s: arithmetic(name, sets=bool(s)) for name in ("add", "sub", "adc", "sbc") for s in ("", "s")},
    "cmp": arithmetic("sub", sets=True, writes=False),
    "cmn": arithmetic("add", sets=True, writes=False),
    "mov": computes(lambda bits, x: x),
    "mvn": computes(lambda bits, x: inverted(x)),
    "mul": computes(lambda bits, a, b: apply("mul", a, b)),
    "sdiv": _divide("sdiv", sext),
    "udiv": _divide("udiv", zext),
    "clz": computes(lambda bits, x: leading_zeros(x, bits)),
    "rbit": computes(lambda bits, x: reversed_fields(x, bits, 1)),
    "rev": computes(lambda bits, x: reversed_fields(x, bits, 8)),
    **dict.fromkeys(("bfi", "bfc"), _bit_field_insert),
    **{f"{sign}bfx": _extract(extend) for sign, extend in EXTENSIONS.items()},
    **{f"{sign}xt{s}": _extend(f, width) for sign, f in EXTENSIONS.items() for s, width in (("b", 8), ("h", 16))},
    "ldr": transfer("load"),
    "str": transfer("store"),
    **{f"ldr{s}{x}": load_narrow(size, signed=bool(s)) for s in ("", "s") for x, size in (("b", 1), ("h", 2))},
    "strb": _store_narrow(1),
    "strh": _store_narrow(2),
    "cbz": lambda m, i: conditions.is_zero(i.operands[0].read(m), i.operands[0].bits),
    "cbnz": lambda m, i: negation(conditions.is_zero(i.operands[0].read(m), i.operands[0].bits)),
}


class CallStandard(InstructionSet):
    def begin(self, machine: Machine, stack: int, arguments: Sequence[Value]) -> None:
        size, spilled = self.address_bits // 8, arguments[len(self.arguments) :]
        stack = stack - size * len(spilled) & -16
        machine.state.update(zip(self.arguments, arguments, strict=False), sp=stack)
        for position, value in enumerate(spilled):
            machine.store(stack + size * position, size, value)

    def invoke(self, machine: Machine, function: Value, arguments: Sequence[Value]) -> None:
        machine.state.update(zip(self.arguments, arguments, strict=False))
        machine.call(function)

    def argument(self, machine: Machine, position: int) -> Value:
        return machine.state[self.arguments[position]]

    def give(self, machine: Machine, result: Value) -> None:
        machine.state[self.result] = result

    def leave(self, machine: Machine) -> None:
        """The return address is in a register, so there is nothing to pop."""
