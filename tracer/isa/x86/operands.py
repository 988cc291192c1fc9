"""x86-64 operands, parsed from Capstone's Intel syntax, and how they are read and written."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache

from btdsec.tracer.isa.conditions import is_negative
from btdsec.tracer.isa.lanes import LaneWords
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Value, add, apply
from btdsec.tracer.symbolic.words import deposit, field, join

SIZES = {"byte": 1, "word": 2, "dword": 4, "qword": 8, "xmmword": 16, "ymmword": 32, "zmmword": 64}
CANARY = 0x28  # its offset in the thread's control block


@dataclass(frozen=True)
class X86Immediate:
    number: int
    bits = 64

    def read(self, m: Machine) -> Value:
        return self.number


@dataclass(frozen=True)
class X86Register:
    name: str
    bits: int
    shift: int = 0

    def read(self, m: Machine) -> Value:
        return m.state[self.name] if self.bits >= 32 else field(m.state[self.name], self.shift, self.bits)

    def write(self, m: Machine, value: Value) -> None:
        if self.bits < 32:
            value = deposit(m.state[self.name], value, self.shift, self.bits)
        m.state[self.name] = join(value, 0) if self.bits == 32 else value


@dataclass(frozen=True)
class X86Vector:
    lanes: tuple[str, ...]  # all sixteen, whatever the width
    bits: int

    def words(self, m: Machine, count: int | None = None) -> LaneWords:
        state = m.state
        return [state[lane] for lane in self.lanes[: count or self.bits // 32]]

    def put(self, m: Machine, words: LaneWords, *, vex: bool) -> None:
        m.state.update(zip(self.lanes, [*words, *[0] * 16] if vex else words, strict=False))


@dataclass(frozen=True)
class X86Address:
    bits: int
    displacement: int
    registers: tuple[tuple[X86Register | X86Vector, int], ...]
    thread_local: bool = False  # the stack canary, which reads the same each time
    copies: int = 1  # AVX-512 can repeat one lane from memory across a vector

    def at(self, m: Machine) -> Value:
        total: Value = self.displacement
        for register, scale in self.registers:
            if isinstance(register, X86Register):
                total = add(total, m.state[register.name], scale)
        return total

    def read(self, m: Machine) -> Value:
        return 0 if self.thread_local else m.load(self.at(m), self.bits // 8)

    def write(self, m: Machine, value: Value) -> None:
        m.store(self.at(m), self.bits // 8, value)

    def words(self, m: Machine, count: int | None = None) -> LaneWords:
        if self.bits < 32:
            return [self.read(m)]
        return m.load_words(self.at(m), count or self.bits // 32 // self.copies) * self.copies

    def put(self, m: Machine, words: LaneWords, *, vex: bool) -> None:
        m.store_words(self.at(m), words[: self.bits // 32])


@dataclass(frozen=True)
class Mask:
    """An AVX-512 mask. Its bits are kept apart, so each stays a plain condition."""

    name: str

    def flags(self, m: Machine, count: int) -> list[Value]:
        return [m.state[f"{self.name}.{k}"] for k in range(count)]

    def set(self, m: Machine, flags: list[Value]) -> None:
        m.state.update({f"{self.name}.{k}": flags[k] if k < len(flags) else 0 for k in range(64)})


def bits_of(value: Value, count: int) -> list[Value]:
    return [is_negative(value, k + 1) for k in range(count)]


def from_bits(flags: list[Value]) -> Value:
    total: Value = 0
    for k, flag in enumerate(flags):
        total = apply("or", total, apply("shl", flag, k))
    return total


def _registers() -> dict[str, X86Register | X86Vector]:
    table: dict[str, X86Register | X86Vector] = {}
    families = [(f"r{x}x", f"e{x}x", f"{x}x", f"{x}l") for x in "abcd"]
    families += [(f"r{x}", f"e{x}", x, f"{x}l") for x in ("si", "di", "bp", "sp")]
    families += [(f"r{n}", f"r{n}d", f"r{n}w", f"r{n}b") for n in range(8, 16)]
    for family in families:
        table |= {name: X86Register(family[0], bits) for name, bits in zip(family, (64, 32, 16, 8), strict=True)}
    table |= {f"{x}h": X86Register(f"r{x}x", 8, 8) for x in "abcd"}
    for n in range(32):
        lanes = tuple(f"v{n}.{i}" for i in range(16))
        table |= {f"xmm{n}": X86Vector(lanes, 128), f"ymm{n}": X86Vector(lanes, 256), f"zmm{n}": X86Vector(lanes, 512)}
    return table


REGISTERS = _registers()
X86Operand = X86Immediate | X86Register | X86Vector | X86Address | Mask
MASKS = {f"k{n}": Mask(f"k{n}") for n in range(8)}
_ADDRESS = re.compile(r"(?:(\w+) ptr )?(?:(\w\w):)?\[(.*)\](?:\{1to(\d+)\})?")


@lru_cache(maxsize=1 << 16)
def parse(text: str, rip: int = 0) -> X86Operand:
    """Raises KeyError or ValueError for what is not modelled, such as x87's registers."""
    if text in REGISTERS:
        return REGISTERS[text]
    if text in MASKS:
        return MASKS[text]
    match = _ADDRESS.fullmatch(text)
    if match is None:
        return X86Immediate((int(text, 0) + (1 << 63)) % (1 << 64) - (1 << 63))
    displacement, registers = 0, []
    for part in match[3].replace("- ", "+ -").split(" + "):
        name, _, scale = part.partition("*")
        if name in REGISTERS:
            registers.append((REGISTERS[name], int(scale or 1)))
        elif name != "riz":
            displacement += rip if name == "rip" else int(name, 0)
    copies = int(match[4] or 1)
    if match[2] == "fs" and (registers or displacement != CANARY):
        raise ValueError("thread-local variables are not modelled")
    return X86Address(8 * SIZES[match[1] or "qword"] * copies, displacement, tuple(registers), match[2] == "fs", copies)
