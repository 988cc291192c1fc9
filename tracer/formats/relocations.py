"""The static relocations that compilers leave in object files.

From the x86-64 psABI, and Arm's "ELF for the Arm Architecture" and "ELF for the Arm 64-bit Architecture".
Each rule gives the place's size, and its new contents from the old ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from btdsec.tracer.program import Isa


class RelocationSite(NamedTuple):
    old: int
    value: int  # the symbol's address, plus the addend where the table holds one
    place: int
    slot: int  # the address of the symbol's GOT entry, plus that addend
    got: int


RelocationRule = tuple[int, Callable[[RelocationSite], int]]


def bits(value: int, low: int, count: int) -> int:
    return value >> low & (1 << count) - 1


def signed(value: int, count: int) -> int:
    return value - (bits(value, count - 1, 1) << count)


def gather(word: int, fields: tuple[tuple[int, int], ...]) -> int:
    """The signed immediate that is spread over (position, width) fields, least significant first."""
    value = total = 0
    for position, width in fields:
        value, total = value | bits(word, position, width) << total, total + width
    return signed(value, total)


def scatter(word: int, fields: tuple[tuple[int, int], ...], value: int) -> int:
    for position, width in fields:
        word, value = word & ~((1 << width) - 1 << position) | bits(value, 0, width) << position, value >> width
    return word


def _a64(fields: tuple[tuple[int, int], ...], immediate: Callable[[RelocationSite], int]) -> RelocationRule:
    return 4, lambda s: scatter(s.old, fields, immediate(s))


def _low12(shift: int) -> RelocationRule:
    return _a64(((10, 12),), lambda s: (s.value & 0xFFF) >> shift)


def _move16(shift: int) -> RelocationRule:
    return _a64(((5, 16),), lambda s: s.value >> shift)


def _arm_move(fields: tuple[tuple[int, int], ...], shift: int, relative: bool) -> RelocationRule:
    return 4, lambda s: scatter(s.old, fields, s.value + gather(s.old, fields) - s.place * relative >> shift)


def _arm_branch(s: RelocationSite) -> int:
    return scatter(s.old, ((0, 24),), (s.value - s.place >> 2) + gather(s.old, ((0, 24),)))


def _thumb_branch(s: RelocationSite) -> int:
    def flipped(word: int) -> int:  # J1 and J2 are stored inverted in a forward branch
        return word if bits(word, 10, 1) else word ^ (1 << 27 | 1 << 29)

    fields = ((16, 11), (0, 10), (27, 1), (29, 1), (10, 1))
    return flipped(scatter(s.old, fields, (s.value - s.place >> 1) + gather(flipped(s.old), fields)))


PAGE_FIELDS = ((29, 2), (5, 19))
ARM_MOVE, THUMB_MOVE = ((0, 12), (16, 4)), ((16, 8), (28, 3), (10, 1), (0, 4))
THUMB_BRANCHES = (10, 30)
RULES: dict[Isa, dict[int, RelocationRule]] = {
    "x86-64": {
        1: (8, lambda s: s.value),
        **dict.fromkeys((2, 4), (4, lambda s: s.value - s.place)),  # PC32, PLT32
        **dict.fromkeys((9, 41, 42), (4, lambda s: s.slot - s.place)),  # GOTPCREL
        **dict.fromkeys((10, 11), (4, lambda s: s.value)),
        24: (8, lambda s: s.value - s.place),  # PC64
        **dict.fromkeys((25, 31), (8, lambda s: s.value - s.got)),  # GOTOFF64, PLTOFF64
        26: (4, lambda s: s.value - s.place),  # GOTPC32: its symbol is the table itself
        27: (8, lambda s: s.slot - s.got),  # GOT64
        29: (8, lambda s: s.value - s.place),  # GOTPC64
    },
    "aarch64": {
        257: (8, lambda s: s.value),
        258: (4, lambda s: s.value),
        260: (8, lambda s: s.value - s.place),
        261: (4, lambda s: s.value - s.place),
        **{263 + i: _move16(16 * (i // 2)) for i in range(7)},  # MOVW_UABS_G0 to G3
        275: _a64(PAGE_FIELDS, lambda s: (s.value >> 12) - (s.place >> 12)),
        **{kind: _low12(shift) for kind, shift in ((277, 0), (278, 0), (284, 1), (285, 2), (286, 3), (299, 4))},
        **dict.fromkeys((282, 283), _a64(((0, 26),), lambda s: s.value - s.place >> 2)),  # JUMP26, CALL26
        311: _a64(PAGE_FIELDS, lambda s: (s.slot >> 12) - (s.place >> 12)),
        312: _a64(((10, 12),), lambda s: (s.slot & 0xFFF) >> 3),
    },
    "arm": {
        **dict.fromkeys((0, 40, 42), (4, lambda s: s.old)),  # NONE, V4BX, and PREL31 in unwinding tables
        **dict.fromkeys((2, 38), (4, lambda s: s.old + s.value)),  # ABS32, TARGET1
        **dict.fromkeys((3, 25), (4, lambda s: s.old + s.value - s.place)),  # REL32, BASE_PREL
        26: (4, lambda s: s.old + s.slot - s.got),  # GOT_BREL
        96: (4, lambda s: s.old + s.slot - s.place),  # GOT_PREL
        **dict.fromkeys(THUMB_BRANCHES, (4, _thumb_branch)),
        **dict.fromkeys((28, 29), (4, _arm_branch)),
        **{43 + i: _arm_move(THUMB_MOVE if i & 4 else ARM_MOVE, 16 * (i & 1), bool(i & 2)) for i in range(8)},
    },
}
