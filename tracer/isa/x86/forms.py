"""The operand forms that SSE and AVX instructions share. A table lists each operation once, without its "v"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.lanes import LaneWords
from btdsec.tracer.isa.x86.operands import X86Immediate
from btdsec.tracer.symbolic.machine import Machine


def is_vex(i: Instruction) -> bool:
    return i.mnemonic[0] == "v"


def put(m: Machine, i: Instruction, words: LaneWords) -> None:
    i.operands[0].put(m, words, vex=is_vex(i))


def sources(i: Instruction) -> tuple[Any, ...]:
    """Of an operation on two values: SSE's destination is also its first source."""
    return i.operands[1:] if is_vex(i) else i.operands


def _values(m: Machine, operands: tuple[Any, ...]) -> list[Any]:
    return [operand.number if isinstance(operand, X86Immediate) else operand.words(m) for operand in operands]


def unary(result: Callable[..., LaneWords]) -> Handler:
    """`result(words, [immediate])`"""
    return lambda m, i: put(m, i, result(*_values(m, i.operands[1:])))


def binary(result: Callable[..., LaneWords]) -> Handler:
    """`result(words, words, [immediate])`"""
    return lambda m, i: put(m, i, result(*_values(m, sources(i))))


def halves(result: Callable[..., LaneWords]) -> Callable[..., LaneWords]:
    """AVX repeats most shuffles within each 128-bit half."""

    def whole(*values: Any) -> LaneWords:
        pieces = [[v[at : at + 4] if isinstance(v, list) else v for v in values] for at in range(0, len(values[0]), 4)]
        return [word for piece in pieces for word in result(*piece)]

    return whole
