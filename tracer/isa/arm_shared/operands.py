"""Operands, and how they are read and written."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from btdsec.tracer.isa.doubles import narrowed, widened
from btdsec.tracer.isa.lanes import LaneWords, pack, split
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Node, Value, add, apply, sext, sub, wrap, zext
from btdsec.tracer.symbolic.words import deposit, field, high, join

tokens = re.compile(r"\[[^\]]*\]!?|\{[^}]*\}(?:\[\w+\])?|[^,\s][^,]*").findall


class Scalar:
    """Counts as one lane where a vector instruction uses it."""

    count = 1

    def read(self, m: Machine) -> Value:
        raise NotImplementedError

    def lanes(self, m: Machine) -> list[Value]:
        return [self.read(m)]


@dataclass(frozen=True)
class Immediate(Scalar):
    number: int
    bits = 64

    def read(self, m: Machine) -> Value:
        return self.number


def immediate(text: str, float_bits: int = 32) -> Immediate:
    text = text.removeprefix("#")
    if "." in text:
        return Immediate(int.from_bytes(struct.pack(">f" if float_bits == 32 else ">d", float(text)), signed=True))
    return Immediate(wrap(int(text, 16 if "x" in text else 10)))


@dataclass(frozen=True)
class Register(Scalar):
    name: str | None  # None for the zero register
    bits: int
    clears: bool = False  # writing it zeroes the upper half of a 64-bit register

    def read(self, m: Machine) -> Value:
        return m.state[self.name] if self.name else 0

    def write(self, m: Machine, value: Value) -> None:
        if self.name:
            m.state[self.name] = join(value, 0) if self.clears else value

    def assign(self, m: Machine, lanes: list[Value]) -> None:
        self.write(m, lanes[0])

    @property
    def size(self) -> int:
        return self.bits // 8

    def load(self, m: Machine, address: Value) -> None:
        self.write(m, m.load(address, self.size))

    def store(self, m: Machine, address: Value) -> None:
        m.store(address, self.size, self.read(m))


def _rotate(value: Value, count: Value, bits: int) -> Value:
    count = apply("and", count, bits - 1)
    return apply("or", apply("shr", zext(value, bits), count), apply("shl", value, sub(bits, count)))


def _extension(extend: Callable[[Value, int], Value], width: int) -> Callable[[Value, Value, int], Value]:
    return lambda x, n, bits: apply("shl", extend(x, width), n)


# Shifting 64 bits by 32 is also how compilers move one float of a pair.
SHIFTS: dict[str, Callable[[Value, Value, int], Value]] = {
    "lsl": lambda x, n, bits: join(0, x) if (n, bits) == (32, 64) else apply("shl", x, n),
    "lsr": lambda x, n, bits: join(high(x), 0) if (n, bits) == (32, 64) else apply("shr", zext(x, bits), n),
    "asr": lambda x, n, bits: apply("sar", sext(x, bits), n),
    "ror": _rotate,
    "msl": lambda x, n, bits: sub(apply("shl", add(x, 1), n), 1),
    **{
        f"{sign}xt{letter}": _extension(extend, width)
        for sign, extend in {"u": zext, "s": sext}.items()
        for letter, width in {"b": 8, "h": 16, "w": 32, "x": 64}.items()
    },
}


@dataclass(frozen=True)
class Shifted(Scalar):
    source: Register | Immediate
    op: str
    amount: Register | Immediate

    def distance(self, m: Machine) -> Value:
        return self.amount.number if isinstance(self.amount, Immediate) else zext(self.amount.read(m), 8)

    def read(self, m: Machine) -> Value:
        return SHIFTS[self.op](self.source.read(m), self.distance(m), self.source.bits)


@dataclass(frozen=True)
class Vector:
    """Some lanes of the floating-point registers: a scalar, one element, a whole register or several."""

    names: tuple[str, ...]  # the words that hold them
    bits: int  # of a lane
    count: int
    cleared: tuple[str, ...] = ()  # the words that a write zeroes
    shift: int | None = None  # of an element that shares its word with others

    @property
    def size(self) -> int:
        return self.bits * self.count // 8

    def element(self, index: int) -> Vector:
        word, shift = divmod(index * self.bits, 32)
        names = self.names[word : word + (self.bits + 31) // 32]
        return Vector(names, self.bits, 1, (), shift if self.bits < 32 else None)

    def words(self, m: Machine) -> LaneWords:
        state = m.state
        return [state[name] for name in self.names]

    def put(self, m: Machine, words: LaneWords) -> None:
        m.state.update(zip(self.names, words, strict=True))
        if self.cleared:
            m.state.update(dict.fromkeys(self.cleared, 0))

    def lanes(self, m: Machine) -> list[Value]:
        if self.size < 4:
            return [field(m.state[self.names[0]], self.shift or 0, self.bits)]
        return split(self.words(m), self.bits)

    def assign(self, m: Machine, lanes: list[Value]) -> None:
        if self.shift is None:
            self.put(m, pack(lanes, self.bits))
        else:
            self.put(m, [deposit(m.state[self.names[0]], lanes[0], self.shift, self.bits)])

    def load(self, m: Machine, address: Value) -> None:
        if self.size < 4:
            self.assign(m, [m.load(address, self.size)])
        else:
            self.put(m, m.load_words(address, len(self.names)))

    def store(self, m: Machine, address: Value) -> None:
        if self.size < 4:
            m.store(address, self.size, self.lanes(m)[0])
        else:
            m.store_words(address, self.words(m))


class Doubles(Vector):
    """Lanes that an instruction computes with in double precision."""

    def lanes(self, m: Machine) -> list[Value]:
        return narrowed(self.words(m))

    def assign(self, m: Machine, lanes: list[Value]) -> None:
        self.put(m, widened(lanes))


class Halves(Vector):
    """Lanes that an instruction computes with in half precision."""

    def lanes(self, m: Machine) -> list[Value]:
        return [Node("htof", lane) for lane in super().lanes(m)]

    def assign(self, m: Machine, lanes: list[Value]) -> None:
        super().assign(m, [Node("ftoh", lane) for lane in lanes])


def as_floats(operands: tuple[Any, ...], *, allows_doubles: bool) -> tuple[Any, ...]:
    widths = {operand.bits for operand in operands if isinstance(operand, Vector)}
    if widths <= {32}:
        return operands
    if not allows_doubles or not widths <= {16, 32, 64}:
        raise ValueError("this precision is not modelled")
    kinds = {16: Halves, 32: Vector, 64: Doubles}
    return tuple([kinds[x.bits](**vars(x)) if isinstance(x, Vector) else x for x in operands])


def concatenated(vectors: tuple[Vector, ...]) -> Vector:
    return replace(
        vectors[0],
        names=tuple([name for vector in vectors for name in vector.names]),
        count=sum(vector.count for vector in vectors),
        cleared=tuple([name for vector in vectors for name in vector.cleared]),
    )


@dataclass(frozen=True)
class Address:
    base: Any
    offset: Scalar | None = None
    sign: int = 1
    writes_back: bool = False
    after: bool = False  # the offset is added after the access

    def use(self, m: Machine) -> Value:
        """The address of the access. Updates the base, if the mode does."""
        base = self.base.read(m)
        moved = base if self.offset is None else add(base, self.offset.read(m), self.sign)
        if self.writes_back:
            self.base.write(m, moved)
        return base if self.after else moved

    def then(self, offset: Scalar, sign: int = 1) -> Address:
        return Address(self.base, offset, sign, writes_back=True, after=True)
