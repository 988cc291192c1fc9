"""A32 and Thumb operands, parsed from Capstone's text."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from btdsec.tracer.isa.arm_shared.operands import (
    SHIFTS,
    Address,
    Immediate,
    Register,
    Scalar,
    Shifted,
    Vector,
    immediate,
    tokens,
)

ALIASES = {"sb": "r9", "sl": "r10", "fp": "r11", "ip": "r12", "lr": "r14", "sp": "sp", "pc": "pc"}
REGISTERS = {name: Register(own, 32) for name, own in {**{f"r{n}": f"r{n}" for n in range(13)}, **ALIASES}.items()}
_VECTOR = re.compile(r"([sdq])(\d+)(?:\[(\w*)\])?")


def vector(letter: str, number: int, bits: int) -> Vector:
    """The three banks overlap, so all are named by their single-precision words."""
    words = {"s": 1, "d": 2, "q": 4}[letter]
    bits = 32 if letter == "s" else bits
    return Vector(tuple([f"f{words * number + k}" for k in range(words)]), bits, 32 * words // bits)


def _number(text: str) -> Immediate:
    """Signed, so that adding 0xfffffffc is a step of -4."""
    return Immediate((immediate(text).number + (1 << 31)) % (1 << 32) - (1 << 31))


def _offset(parts: list[str], pc: int) -> tuple[Scalar, int]:
    negative = parts[0][0] == "-"
    (offset,) = parse(", ".join(parts).removeprefix("-"), (32,), pc)
    return offset, -1 if negative else 1


def _operand(text: str, bits: int, pc: int) -> Any:
    if text == "pc":
        return Immediate(pc)
    if text in REGISTERS:
        return REGISTERS[text]
    if text[0] == "{":
        return tuple([REGISTERS.get(part) or _operand(part, bits, pc) for part in text[1:-1].split(", ")])
    if text[0] == "[":
        base, *rest = text.strip("[]!").split(", ")
        register = Immediate(pc & -4) if base == "pc" else REGISTERS[base.partition(":")[0]]
        offset, sign = _offset(rest, pc) if rest else (None, 1)
        return Address(register, offset, sign, writes_back=text[-1] == "!")
    if text[-1] == "!":
        return Address(REGISTERS[text[:-1]], writes_back=True)
    if match := _VECTOR.fullmatch(text):
        whole = vector(match[1], int(match[2]), bits)
        return whole.element(int(match[3], 0)) if match[3] else whole
    return immediate(text, bits) if bits == 64 else _number(text)


@lru_cache(maxsize=1 << 16)
def parse(text: str, widths: tuple[int, ...], pc: int) -> tuple[Any, ...]:
    """`widths` gives the lanes of each operand, and its last entry those of the rest.

    Raises KeyError or ValueError for what is not modelled, such as the system's registers.
    """
    operands: list[Any] = []
    parts = tokens(text)
    for position, token in enumerate(parts):
        shift, _, amount = token.partition(" ")
        if position and parts[position - 1][0] == "[":
            return (*operands[:-1], operands[-1].then(*_offset(parts[position:], pc)))
        if shift in SHIFTS:
            operands.append(Shifted(operands.pop(), shift, _operand(amount, 32, pc)))
        else:
            operands.append(_operand(token, widths[min(position, len(widths) - 1)], pc))
    return tuple(operands)
