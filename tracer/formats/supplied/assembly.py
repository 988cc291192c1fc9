"""Writes small x86-64 functions of loops over float32 arrays, under the System V convention.

An integer is a Python int or an `Expression`, which the function computes as it runs. So one description of a routine
serves both where its sizes are its arguments and where they are known beforehand.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15 = range(16)
ARGUMENTS = (RDI, RSI, RDX, RCX, R8, R9)
SAVED = (RBX, R12, R13, R14, R15)
COUNTERS = (*SAVED, R8, R9, R10)  # a call from inside more than five loops would lose a counter
TEMPORARIES = (RAX, RCX, RDX, R11, RDI)
FRAME = 0x400
FLOAT = 4
CONDITIONS = {"below": 0x2, "==": 0x4, "!=": 0x5, "<": 0xC}  # the low bit negates each
_FOLDED = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv, "==": operator.eq}


@dataclass(frozen=True)
class Expression:
    kind: str  # "register", "frame" (the word at an offset from rbp), "int32", or one in _FOLDED
    first: Integer
    second: Integer = 0

    def __add__(self, other: Integer) -> Integer:
        return combined("+", self, other)

    def __sub__(self, other: Integer) -> Integer:
        return combined("-", self, other)

    def __mul__(self, other: Integer) -> Integer:
        return combined("*", self, other)

    def __rsub__(self, other: Integer) -> Integer:
        return combined("-", other, self)

    __radd__, __rmul__ = __add__, __mul__


Integer = int | Expression


def combined(kind: str, a: Integer, b: Integer) -> Integer:
    if isinstance(a, int) and isinstance(b, int):
        return int(_FOLDED[kind](a, b))
    if kind == "*" and b == 0:
        return 0
    return a if (kind, b) in (("+", 0), ("-", 0), ("*", 1), ("/", 1)) else Expression(kind, a, b)


def int32(value: Integer) -> Expression:
    return Expression("int32", value)


class Routine:
    """xmm0 holds a running sum. xmm1 and xmm2 hold its vector parts, and xmm3 and xmm4 a product."""

    def __init__(self) -> None:
        self.code = bytearray.fromhex("55 4889e5 4881ec") + struct.pack("<i", FRAME)  # push rbp; mov rbp, rsp; sub rsp
        self._used, self._depth, self._is_vector = 0, 0, False
        self._saved = [self._keep(register) for register in SAVED]
        self._arguments = [self._keep(register) for register in ARGUMENTS]
        self.float_arguments = [self._slot(), self._slot()]  # the first two, as bits
        for number, slot in enumerate(self.float_arguments):
            self._at_frame("66", "0fd6", number, slot, wide=False)  # movq

    def finish(self, result: Integer = 0) -> bytes:
        self._evaluate(result)
        for register in (RCX, RDX, RSI, RDI, R8, R9, R10, R11):  # or the summary would work out what loops left there
            self._between("33", register, register)  # xor
        for register, slot in zip(SAVED, self._saved, strict=True):
            self._at_frame("", "8b", register, slot)
        return bytes(self.code) + bytes.fromhex("c9 c3")  # leave; ret

    def emit(self, code: str, form: str = "", *fields: int) -> None:
        self.code += bytes.fromhex(code) + struct.pack(f"<{form}", *fields)

    def argument(self, position: int) -> Expression:
        on_stack = position - len(ARGUMENTS)
        return self._arguments[position] if on_stack < 0 else Expression("frame", 16 + 8 * on_stack)

    def let(self, value: Integer) -> Integer:
        """The value, computed once."""
        if isinstance(value, int) or value.kind == "frame":
            return value
        self._evaluate(value)
        return self._keep(RAX)

    def load(self, address: Integer, size: int = 8) -> Expression:
        """The signed integer at an address."""
        self.point(address)
        self.emit({8: "488b06", 4: "486306", 1: "480fbe06"}[size])  # rax from [rsi]
        return self._keep(RAX)

    def buffer(self, size: int) -> Integer:
        """The address of so many bytes in the frame."""
        for _ in range(0, size, 8):
            self._slot()
        return Expression("register", RBP) - self._used

    def store(self, address: Integer, value: Integer, size: int = 8) -> None:
        self.point(address)
        self._evaluate(value)
        self.emit({8: "488906", 4: "8906", 1: "8806"}[size])  # mov [rsi], rax

    def point(self, address: Integer, register: int = RSI) -> None:
        self._evaluate(address)
        self._between("8b", register, RAX)

    def call(self, target: Integer, *arguments: Integer) -> Expression:
        """The function's integer result."""
        for register, value in [*zip(ARGUMENTS, map(self.let, arguments), strict=False)]:
            self._leaf(register, value)
        self._leaf(RAX, target)
        self.emit("ffd0")  # call rax
        return self._keep(RAX)

    @contextmanager
    def when(self, a: Integer, condition: str, b: Integer) -> Iterator[None]:
        if isinstance(a, int) and isinstance(b, int) and {"<": a < b, "!=": a != b}.get(condition):
            yield
            return
        self._compare(a, b)
        self.emit("0f", "Bi", 0x80 | CONDITIONS[condition] ^ 1, 0)
        start = len(self.code)
        yield
        self.code[start - 4 : start] = struct.pack("<i", len(self.code) - start)

    @contextmanager
    def loop(self, count: Integer) -> Iterator[Integer]:
        """Its counter, from 0."""
        if count == 1:
            yield 0
            return
        register, self._depth = COUNTERS[self._depth], self._depth + 1
        with self.when(0, "<", count):
            self._leaf(register, 0)
            head = len(self.code)
            yield Expression("register", register)
            self._between("ff", 0, register)  # inc
            self._compare(Expression("register", register), count)
            self._repeat(head, "!=")
        self._depth -= 1

    @contextmanager
    def loops(self, *counts: Integer) -> Iterator[list[Integer]]:
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(count)) for count in counts]

    def start_sum(self) -> None:
        self.emit("0f57c0 0f57c9 0f57d2")  # xorps
        self._is_vector = False

    def add_products(self, count: Integer, first: tuple[Integer, Integer], second: tuple[Integer, Integer]) -> None:
        """Add a dot product to the sum. Each operand is an address, and a step in bytes."""
        self.point(first[0], RSI)
        self.point(second[0], RDI)
        if isinstance(count, int) and count >= 16 and first[1] == second[1] == FLOAT:
            self._is_vector = True
            eight = "0f101e 0f1027 0f59dc 0f58cb 0f105e10 0f106710 0f59dc 0f58d3"  # movups, mulps and addps, twice
            self._stepping(count // 8, eight, 8 * FLOAT, 8 * FLOAT)
            count %= 8
        if count != 0:
            self._stepping(count, "f30f101e f30f591f f30f58c3", first[1], second[1])  # movss; mulss; addss

    def end_sum(self) -> None:
        if self._is_vector:  # addps xmm1, xmm2; then its halves, its last two lanes, and xmm0
            self.emit("0f58ca 0f12d1 0f58ca 0f28d1 0fc6d255 f30f58ca f30f58c1")

    def load_float(self, address: Integer) -> None:
        self.point(address)
        self.emit("f30f1006")  # movss xmm0, [rsi]

    def scale(self, bits: Integer) -> None:
        self._evaluate(bits)
        self.emit("660f6ed8 f30f59c3")  # movd xmm3, eax; mulss xmm0, xmm3

    def add_float(self, address: Integer, factor_bits: Integer | None = None) -> None:
        self.point(address)
        self.emit("f30f101e")  # movss xmm3, [rsi]
        if factor_bits is not None:
            self._evaluate(factor_bits)
            self.emit("660f6ee0 f30f59dc")  # movd xmm4, eax; mulss xmm3, xmm4
        self.emit("f30f58c3")  # addss xmm0, xmm3

    def store_float(self, address: Integer) -> None:
        self.point(address)
        self.emit("f30f1106")  # movss [rsi], xmm0

    def _stepping(self, count: Integer, body: str, *steps: Integer) -> None:
        self._leaf(RCX, count)
        head = len(self.code)
        self.emit(body)
        for register, step in zip((RSI, RDI), steps, strict=True):
            if isinstance(step, int):
                self._between("81", 0, register)  # add
                self.emit("", "i", step)
            else:
                self._at_frame("", "03", register, step)
        if count != 1:
            self._between("ff", 1, RCX)  # dec
            self._repeat(head, "!=")

    def _repeat(self, head: int, condition: str) -> None:
        self.emit("0f", "Bi", 0x80 | CONDITIONS[condition], head - len(self.code) - 6)

    def _compare(self, a: Integer, b: Integer) -> None:
        self._evaluate(a)
        self._evaluate(b, 1)
        self._between("3b", RAX, RCX)

    def _evaluate(self, value: Integer, depth: int = 0) -> None:
        """Into the temporary register of that depth. Those before it keep their values."""
        register = TEMPORARIES[depth]
        if isinstance(value, int) or value.kind in ("register", "frame"):
            self._leaf(register, value)
            return
        self._evaluate(value.first, depth)
        if value.kind == "int32":
            self._between("63", register, register)
        else:
            self._evaluate(value.second, depth + 1)
            self._operate(value.kind, register, TEMPORARIES[depth + 1])

    def _operate(self, kind: str, register: int, other: int) -> None:
        if kind in ("/", "==") and register != RAX:
            raise ValueError(f"{kind} must come first in its expression")
        if kind == "/":
            self.emit("4899 48f7f9")  # cqo; idiv rcx
        else:
            self._between({"+": "03", "-": "2b", "*": "0faf", "==": "3b"}[kind], register, other)
            self.emit("0f94c0 0fb6c0" * (kind == "=="))  # sete al; movzx eax, al

    def _leaf(self, register: int, value: Integer) -> None:
        if isinstance(value, int):
            self.emit("", "BBQ", 0x48 | register >> 3, 0xB8 | register & 7, value % (1 << 64))
        elif value.kind == "register" and isinstance(value.first, int):
            self._between("8b", register, value.first)
        else:
            self._at_frame("", "8b", register, value)

    def _between(self, opcode: str, register: int, other: int) -> None:
        self.emit(f"{0x48 | register >> 3 << 2 | other >> 3:x}{opcode}", "B", 0xC0 | (register & 7) << 3 | other & 7)

    def _at_frame(self, prefix: str, opcode: str, register: int, slot: Expression, *, wide: bool = True) -> None:
        if slot.kind != "frame" or not isinstance(slot.first, int):
            raise ValueError(f"{slot} must be computed first")
        rex = f"{0x48 | register >> 3 << 2:x}" * wide
        self.emit(prefix + rex + opcode, "Bi", 0x85 | (register & 7) << 3, slot.first)

    def _slot(self) -> Expression:
        self._used += 8
        if self._used > FRAME:
            raise ValueError("the routine keeps too many values")
        return Expression("frame", -self._used)

    def _keep(self, register: int) -> Expression:
        slot = self._slot()
        self._at_frame("", "89", register, slot)
        return slot
