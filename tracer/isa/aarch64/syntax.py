"""AArch64 operands, parsed from Capstone's text."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import Any

from btdsec.tracer.isa.arm_shared.core import CONDITIONS
from btdsec.tracer.isa.arm_shared.operands import SHIFTS, Address, Register, Shifted, Vector, immediate, tokens

WIDTHS = {"b": 8, "h": 16, "s": 32, "d": 64, "q": 128}
_ELEMENT = re.compile(r"(.*)\[(\w+)\]")


def _vector(number: int, bits: int, count: int) -> Vector:
    names, used = tuple([f"v{number}.{word}" for word in range(4)]), (bits * count + 31) // 32
    return Vector(names[:used], bits, count, names[used:])


def _names() -> dict[str, Any]:
    table: dict[str, Any] = {**CONDITIONS, "xzr": Register(None, 64), "wzr": Register(None, 32)}
    table |= {"sp": Register("sp", 64), "fp": Register("x29", 64), "lr": Register("x30", 64)}
    for n in range(31):
        table |= {f"x{n}": Register(f"x{n}", 64), f"w{n}": Register(f"x{n}", 32, clears=True)}
    for n in range(32):
        for letter, bits in WIDTHS.items():
            table |= {f"{letter}{n}": _vector(n, bits, 1), f"v{n}.{letter}": _vector(n, bits, 128 // bits)}
            table |= {
                f"v{n}.{size // bits}{letter}": _vector(n, bits, size // bits) for size in (64, 128) if bits < 128
            }
        table[f"v{n}.4b"] = _vector(n, 32, 4)  # a dot product's indexed operand: four bytes as one lane
    return table


NAMES = _names()


@lru_cache(maxsize=1 << 16)
def _operand(text: str) -> Any:
    if text in NAMES:
        return NAMES[text]
    if text[0] == "[":
        base, *offset = parse(text.strip("[]!"))
        return Address(base, offset[0] if offset else None, writes_back=text[-1] == "!")
    if match := _ELEMENT.fullmatch(text):
        whole, index = _operand(match[1]), int(match[2], 0)
        return tuple([part.element(index) for part in whole]) if text[0] == "{" else whole.element(index)
    return parse(text[1:-1]) if text[0] == "{" else immediate(text)


@lru_cache(maxsize=1 << 16)
def parse(text: str) -> tuple[Any, ...]:
    """Raises KeyError or ValueError for what is not modelled, such as SVE's and the system's registers."""
    operands: list[Any] = []
    for token in tokens(text):
        shift, _, amount = token.partition(" ")
        if shift in SHIFTS:
            operands.append(Shifted(operands.pop(), shift, immediate(amount or "0")))
        elif operands and isinstance(operands[-1], Address):
            operands.append(operands.pop().then(_operand(token)))
        elif "." in token and token[0] == "#":
            operands.append(immediate(token, operands[0].bits))
        else:
            operands.append(_operand(token))
    return tuple(operands)
