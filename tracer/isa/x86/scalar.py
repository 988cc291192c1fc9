"""General-purpose instructions (Intel SDM, volume 2)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from btdsec.tracer.isa import conditions
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.x86.operands import REGISTERS, X86Address, X86Immediate, X86Register
from btdsec.tracer.symbolic.machine import Flags, Machine
from btdsec.tracer.symbolic.values import Value, add, apply, negation, parts, sext, sub, zext
from btdsec.tracer.symbolic.words import bitwise, choice, field, high

CONDITIONS = {
    **{"e": "eq", "ne": "neq", "l": "lt", "ge": "nlt", "le": "le", "g": "nle", "b": "b", "ae": "nb"},
    **{"be": "be", "a": "nbe", "s": "s", "ns": "ns", "p": "p", "np": "np", "o": "o", "no": "no"},
}


def push(m: Machine, value: Value) -> None:
    m.state["rsp"] = add(m.state["rsp"], -8)
    m.store(m.state["rsp"], 8, value)


def pop(m: Machine) -> Value:
    value = m.load(m.state["rsp"], 8)
    m.state["rsp"] = add(m.state["rsp"], 8)
    return value


def _assign(result: Callable[..., Value]) -> Handler:
    """The first operand becomes `result(machine, *operands)`."""
    return lambda m, i: i.operands[0].write(m, result(m, *i.operands))


def _add(m: Machine, a: Any, b: Any) -> Value:
    x, y = a.read(m), b.read(m)
    m.set_flags(conditions.of_addition(x, y, a.bits))
    return add(x, y)


def _subtract(m: Machine, a: Any, b: Any) -> Value:
    x, y = (0, 0) if a == b else (a.read(m), b.read(m))
    m.set_flags(conditions.of_subtraction(x, y, a.bits))
    return sub(x, y)


def _negate(m: Machine, a: Any) -> Value:
    m.set_flags(conditions.of_subtraction(0, x := a.read(m), a.bits))
    return sub(0, x)


def _step(amount: int) -> Callable[..., Value]:
    def result(m: Machine, a: Any) -> Value:
        after = conditions.of_addition(x := a.read(m), amount, a.bits)
        names = {name: partial(after, name) for name in ("eq", "lt", "s", "o")}
        m.set_flags(conditions.flags(b=partial(m.flags(), "b"), **names))
        return add(x, amount)

    return result


def _with_carry(sign: int) -> Callable[..., Value]:
    def result(m: Machine, a: Any, b: Any) -> Value:
        carry = m.flags()("b")
        x, y = (0, 0) if a == b and sign < 0 else (a.read(m), b.read(m))
        if sign < 0:
            m.set_flags(conditions.of_borrow(x, y, carry, a.bits))
        else:  # x + y + carry = x - ~y - (1 - carry), which borrows exactly where the sum does not carry
            other = conditions.of_borrow(x, sub(-1, y), negation(carry), a.bits)
            names = {name: partial(other, name) for name in ("eq", "lt", "s", "o")}
            m.set_flags(conditions.flags(b=partial(other, "nb"), **names))
        return add(x, add(y, carry), sign)

    return result


def _logic(op: str) -> Callable[..., Value]:
    def result(m: Machine, a: Any, b: Any) -> Value:
        value = 0 if a == b and op == "xor" else apply(op, a.read(m), b.read(m))
        m.set_flags(conditions.of_result(value, a.bits))
        return value

    return result


def _logic_in_place(op: str) -> Handler:
    """A float in memory is negated, or made positive, through its top byte. That is an operation on the word."""

    def execute(m: Machine, i: Instruction) -> Value | None:
        a, b = i.operands
        if op == "or" and isinstance(a, X86Address) and isinstance(b, X86Immediate) and not b.number:
            m.set_flags(conditions.of_result(a.read(m), a.bits))  # it only probes a page of the stack
            return None
        on_sign = isinstance(b, X86Immediate) and b.number & 0xFF == (0x7F if op == "and" else 0x80)
        if not (on_sign and isinstance(a, X86Address) and a.bits == 8 and parts(a.at(m))[1] % 4 == 3):
            return plain(m, i)
        address = add(a.at(m), -3)
        word = bitwise(op, m.load(address, 4), 0x7FFF_FFFF if op == "and" else 0x8000_0000)
        m.store(address, 4, word)
        m.set_flags(conditions.of_result(field(word, 24, 8), 8))
        return None

    plain = _assign(_logic(op))
    return execute


def _and_not(m: Machine, target: Any, a: Any, b: Any) -> Value:
    value = apply("and", sub(-1, a.read(m)), b.read(m))
    m.set_flags(conditions.of_result(value, target.bits))
    return value


def _shifted(op: str, value: Value, count: Value, bits: int) -> Value:
    count = apply("and", count, 63 if bits == 64 else 31)
    if op in ("rol", "ror"):
        count = apply("and", count, bits - 1)
        left = count if op == "rol" else sub(bits, count)
        return apply("or", apply("shl", value, left), apply("shr", zext(value, bits), sub(bits, left)))
    return apply(op, value if op == "shl" else (zext if op == "shr" else sext)(value, bits), count)


def _shift(op: str) -> Callable[..., Value]:
    def result(m: Machine, a: Any, count: Any = None) -> Value:
        value = _shifted(op, a.read(m), count.read(m) if count else 1, a.bits)
        m.set_flags(conditions.flags() if op in ("rol", "ror") else _zero_and_sign(value, a.bits))
        return value

    return result


def _zero_and_sign(value: Value, bits: int) -> Flags:
    return conditions.flags(eq=partial(conditions.is_zero, value, bits), s=partial(conditions.is_negative, value, bits))


def _setting(result: Callable[..., Value]) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        value = result(m, *i.operands)
        m.set_flags(_zero_and_sign(value, i.operands[0].bits))
        i.operands[0].write(m, value)

    return execute


def _count(m: Machine, operand: Any, bits: int) -> Value:
    return apply("and", operand.read(m), 63 if bits == 64 else 31)


def _double_shift(m: Machine, upper: Any, lower: Any, count: Value) -> Value:
    return apply(
        "or", apply("shl", upper.read(m), count), apply("shr", zext(lower.read(m), lower.bits), sub(lower.bits, count))
    )


def _test_bit(m: Machine, i: Instruction) -> None:
    a, position = i.operands
    bit = apply("and", apply("shr", a.read(m), apply("and", position.read(m), a.bits - 1)), 1)
    m.set_flags(conditions.flags(b=lambda: bit))


def _extract_bits(m: Machine, target: Any, source: Any, control: Any) -> Value:
    start, length = zext(control.read(m), 8), zext(apply("shr", control.read(m), 8), 8)
    value = apply("and", apply("shr", zext(source.read(m), source.bits), start), sub(apply("shl", 1, length), 1))
    m.set_flags(conditions.flags(eq=lambda: conditions.is_zero(value, target.bits)))
    return value


def _pair(bits: int) -> tuple[X86Register, X86Register]:
    """Where the low and the high half of a product or a dividend lie."""
    return X86Register("rax", bits), X86Register("rax", 8, 8) if bits == 8 else X86Register("rdx", bits)


def _product(a: Value, b: Value, bits: int, *, signed: bool) -> tuple[Value, Value]:
    extend = sext if signed else zext
    low = apply("mul", extend(a, bits), extend(b, bits))
    return low, apply("mulhs" if signed else "mulhu", a, b) if bits == 64 else apply("shr", low, bits)


def _multiply(m: Machine, i: Instruction) -> None:
    first = i.operands[0]
    m.set_flags(conditions.flags())
    if len(i.operands) > 1:
        first.write(m, apply("mul", *[operand.read(m) for operand in i.operands[-2:]]))
        return
    halves = _product(m.state["rax"], first.read(m), first.bits, signed=i.mnemonic == "imul")
    for register, half in zip(_pair(first.bits), halves, strict=True):
        register.write(m, half)


def _mulx(m: Machine, i: Instruction) -> None:
    upper, lower, source = i.operands
    halves = _product(m.state["rdx"], source.read(m), source.bits, signed=False)
    lower.write(m, halves[0])
    upper.write(m, halves[1])


def _divide(m: Machine, i: Instruction) -> None:
    """Compilers only ever extend the dividend into its high half, so that half is not read."""
    bits, (op, extend) = i.operands[0].bits, ("sdiv", sext) if i.mnemonic == "idiv" else ("udiv", zext)
    dividend, divisor = extend(m.state["rax"], max(bits, 16)), extend(i.operands[0].read(m), bits)
    m.set_flags(conditions.flags())
    quotient = apply(op, dividend, divisor)
    for register, half in zip(_pair(bits), (quotient, sub(dividend, apply("mul", quotient, divisor))), strict=True):
        register.write(m, half)


def _convert(target: str, bits: int, shift: int) -> Handler:
    register: Any = REGISTERS[target]
    return lambda m, i: register.write(m, apply("sar", sext(m.state["rax"], bits), shift))


def _exchange(m: Machine, i: Instruction) -> None:
    a, b = i.operands
    x, y = a.read(m), b.read(m)
    a.write(m, y)
    b.write(m, x)


def _call(m: Machine, i: Instruction) -> None:
    target = i.operands[0].read(m)
    push(m, i.next)
    m.call(target)


def _leave(m: Machine, i: Instruction) -> None:
    m.state["rsp"] = m.state["rbp"]
    m.state["rbp"] = pop(m)


def _repeated(m: Machine, i: Instruction) -> None:
    """rep stos and rep movs"""
    size, target, source = i.operands[0].bits // 8, m.state["rdi"], m.state["rsi"]
    length = add(0, m.state["rcx"], size)
    if "movs" in i.mnemonic:
        m.fill(target, length, lambda offset: m.load(add(source, offset), 4))
        m.state["rsi"] = add(source, length)
    else:
        word = m.state["rax"] if size >= 4 else add(0, zext(m.state["rax"], 8), 0x0101_0101)
        upper = high(word) if size == 8 else word
        m.fill(target, length, lambda offset: choice(apply("and", offset, 4), upper, word))
    m.state["rdi"], m.state["rcx"] = add(target, length), 0


def _conditional(suffix: str, name: str) -> dict[str, Handler]:
    return {
        f"j{suffix}": lambda m, i: m.flags()(name),
        f"set{suffix}": _assign(lambda m, a: m.flags()(name)),
        f"cmov{suffix}": _assign(lambda m, a, b: choice(m.flags()(name), b.read(m), a.read(m))),
    }


def _flagless_shift(op: str) -> Handler:
    return _assign(lambda m, a, b, count: _shifted(op, b.read(m), count.read(m), a.bits))


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("nop", "endbr64", *(f"prefetch{to}" for to in ("t0", "t1", "t2", "w", "nta"))), lambda m, i: None),
    **dict.fromkeys(("mov", "movabs"), _assign(lambda m, a, b: b.read(m))),
    "movzx": _assign(lambda m, a, b: zext(b.read(m), b.bits)),
    **dict.fromkeys(("movsx", "movsxd"), _assign(lambda m, a, b: sext(b.read(m), b.bits))),
    "lea": _assign(lambda m, a, b: b.at(m)),
    "xchg": _exchange,
    "push": lambda m, i: push(m, i.operands[0].read(m)),
    "pop": _assign(lambda m, a: pop(m)),
    "leave": _leave,
    "call": _call,
    "ret": lambda m, i: pop(m),
    "jmp": lambda m, i: i.operands[0].read(m),
    "add": _assign(_add),
    "sub": _assign(_subtract),
    "cmp": lambda m, i: _subtract(m, *i.operands),
    "adc": _assign(_with_carry(1)),
    "sbb": _assign(_with_carry(-1)),
    "inc": _assign(_step(1)),
    "dec": _assign(_step(-1)),
    "neg": _assign(_negate),
    "not": _assign(lambda m, a: sub(-1, a.read(m))),
    **{op: _logic_in_place(op) for op in ("and", "or", "xor")},
    "andn": _assign(_and_not),
    "test": lambda m, i: _logic("and")(m, *i.operands),
    "bt": _test_bit,
    "bzhi": _setting(lambda m, a, b, n: apply("and", b.read(m), sub(apply("shl", 1, zext(n.read(m), 8)), 1))),
    **{op: _assign(_shift(op)) for op in ("shl", "shr", "sar", "rol", "ror")},
    **{f"{op}x": _flagless_shift(op) for op in ("shl", "shr", "sar", "ror")},
    "shld": _setting(lambda m, a, b, n: _double_shift(m, a, b, _count(m, n, a.bits))),
    "shrd": _setting(lambda m, a, b, n: _double_shift(m, b, a, sub(a.bits, _count(m, n, a.bits)))),
    **dict.fromkeys(("imul", "mul"), _multiply),
    "bextr": _assign(_extract_bits),
    "mulx": _mulx,
    **dict.fromkeys(("idiv", "div"), _divide),
    "cbw": _convert("ax", 8, 0),
    "cwde": _convert("eax", 16, 0),
    "cdqe": _convert("rax", 32, 0),
    "cwd": _convert("dx", 16, 15),
    "cdq": _convert("edx", 32, 31),
    "cqo": _convert("rdx", 64, 63),
    **{f"rep {op}{size}": _repeated for op in ("stos", "movs") for size in "bdq"},
    **{key: handler for suffix, name in CONDITIONS.items() for key, handler in _conditional(suffix, name).items()},
}
