"""NEON instructions that only move lanes, between registers or to and from memory."""

from __future__ import annotations

from collections.abc import Callable

from btdsec.tracer.isa.arm_shared.operands import Vector, concatenated
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.lanes import LaneWords, bytes_from, groups, look_up_bytes, ungroup
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Value, add, sext

Permutation = Callable[[list[LaneWords], list[LaneWords], int], list[LaneWords]]


def _alternating(a: list[LaneWords], b: list[LaneWords]) -> list[LaneWords]:
    return [lane for pair in zip(a, b, strict=True) for lane in pair]


# Each gives one of its two results.
PERMUTATIONS: dict[str, Permutation] = {
    "zip": lambda a, b, part: _alternating(a, b)[part * len(a) :][: len(a)],
    "uzp": lambda a, b, part: (a + b)[part::2],
    "trn": lambda a, b, part: _alternating(a[part::2], b[part::2]),
}


def permuted(m: Machine, name: str, a: Vector, b: Vector, part: int) -> LaneWords:
    return ungroup(PERMUTATIONS[name](groups(a.words(m), a.bits), groups(b.words(m), a.bits), part), a.bits)


def _permute(name: str, part: int) -> Handler:
    return lambda m, i: i.operands[0].put(m, permuted(m, name, i.operands[1], i.operands[2], part))


def move(m: Machine, i: Instruction) -> None:
    """Copies a register or a lane, and repeats it where the target is wider."""
    target, source = i.operands
    if isinstance(target, Vector) and isinstance(source, Vector) and source.size >= 4:
        target.put(m, source.words(m) * (target.size // source.size))
    else:
        target.assign(m, source.lanes(m) * target.count)


def _move_signed(m: Machine, i: Instruction) -> None:
    target, source = i.operands
    target.write(m, sext(source.lanes(m)[0], source.bits))


def _extract(m: Machine, i: Instruction) -> None:
    target, a, b, position = i.operands
    target.put(m, bytes_from(a.words(m) + b.words(m), position.number * a.bits // 8, len(a.names)))


def _reverse(within: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, source = i.operands
        lanes = groups(source.words(m), source.bits)
        target.put(m, ungroup([lanes[k ^ (within // source.bits - 1)] for k in range(len(lanes))], source.bits))

    return execute


def _look_up(*, keeps: bool) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, registers, control = i.operands
        table = concatenated(registers).words(m)
        old: LaneWords = target.words(m) if keeps else [0] * len(target.names)
        target.put(m, [look_up_bytes(table, *pair) for pair in zip(control.words(m), old, strict=True)])

    return execute


def members(registers: tuple[Vector, ...], fields: int) -> list[Vector]:
    """One vector for each field of the structures in memory."""
    each = len(registers) // fields
    return [concatenated(registers[k : k + each]) for k in range(0, len(registers), each)]


def _load_lane(m: Machine, address: Value, bits: int) -> LaneWords:
    return m.load_words(address, bits // 32) if bits >= 32 else [m.load(address, bits // 8)]


def _load_structures(fields: int, *, repeats: bool) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        address = i.operands[1].use(m)
        for field, vector in enumerate(members(i.operands[0], fields)):
            size = vector.bits // 8
            if not repeats and 1 in (fields, vector.count):
                vector.load(m, add(address, field * size))
                continue
            positions = range(field, fields * (1 if repeats else vector.count), fields)
            lanes = [_load_lane(m, add(address, k * size), vector.bits) for k in positions]
            vector.put(m, ungroup(lanes * vector.count if repeats else lanes, vector.bits))

    return execute


def _store_structures(fields: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        address, vectors = i.operands[1].use(m), members(i.operands[0], fields)
        if fields == 1:
            vectors[0].store(m, address)
            return
        elements = [
            vector.element(k) if vector.count > 1 else vector for k in range(vectors[0].count) for vector in vectors
        ]
        for k, element in enumerate(elements):
            element.store(m, add(address, k * element.size))

    return execute


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("mov", "fmov", "dup", "umov"), move),
    "smov": _move_signed,
    "ext": _extract,
    **{f"{name}{part + 1}": _permute(name, part) for name in PERMUTATIONS for part in (0, 1)},
    **{f"rev{bits}": _reverse(bits) for bits in (16, 32, 64)},
    "tbl": _look_up(keeps=False),
    "tbx": _look_up(keeps=True),
    **{f"ld{n}{r}": _load_structures(n, repeats=bool(r)) for n in range(1, 5) for r in ("", "r")},
    **{f"st{n}": _store_structures(n) for n in range(1, 5)},
}
