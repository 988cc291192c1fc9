"""SSE and AVX instructions that only move lanes (Intel SDM, volume 2)."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.conditions import is_negative, truth_of
from btdsec.tracer.isa.lanes import LaneWords, bytes_from, groups, look_up_bytes, pack, pick, split, ungroup
from btdsec.tracer.isa.x86.forms import binary, halves, put, sources, unary
from btdsec.tracer.isa.x86.operands import REGISTERS, X86Address, X86Register, X86Vector
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Linear, Node, Value, add, apply, sext, zext
from btdsec.tracer.symbolic.words import choice, deposit, join

WIDTHS = {"b": 8, "w": 16, "d": 32, "q": 64}
# Gathers and scatters, with the widths of an index and of a lane
INDEXED = {
    name: (WIDTHS[index], bits)
    for index in "dq"
    for name, bits in {f"{{}}{index}ps": 32, f"p{{}}{index}d": 32, f"{{}}{index}pd": 64, f"p{{}}{index}q": 64}.items()
}


def indexed(lanes: list[Value], index: Value) -> Value:
    return pick(dict(list(enumerate(lanes))[1:]), apply("and", index, len(lanes) - 1), lanes[0])


def _move_low(count: int) -> Handler:
    """movss, movsd, movd and movq"""

    def move(m: Machine, i: Instruction) -> None:
        target, source = i.operands[0], i.operands[-1]
        words = (
            source.words(m, count) if isinstance(source, X86Vector | X86Address) else pack([source.read(m)], 32 * count)
        )
        if isinstance(target, X86Vector):
            merges = i.mnemonic[-2] == "s" and isinstance(source, X86Vector)
            put(m, i, words + (sources(i)[0].words(m)[count:] if merges else [0] * (4 - count)))
        else:
            target.write(m, words[0] if count == 1 else join(*words))

    return move


def _move_half(at: int) -> Handler:
    def move(m: Machine, i: Instruction) -> None:
        if isinstance(i.operands[0], X86Address):
            put(m, i, i.operands[1].words(m)[at : at + 2])
        else:
            words = sources(i)[0].words(m)
            words[at : at + 2] = i.operands[-1].words(m)
            put(m, i, words)

    return move


def broadcast(bits: int) -> Handler:
    def spread(m: Machine, i: Instruction) -> None:
        source = i.operands[1]
        words = pack([source.read(m)], 64) if isinstance(source, X86Register) else source.words(m)
        lane = groups(words, bits)[0]
        put(m, i, ungroup([lane] * (i.operands[0].bits // bits), bits))

    return spread


def _interleave(bits: int, *, upper: bool) -> Handler:
    def result(a: LaneWords, b: LaneWords) -> LaneWords:
        pairs = zip(*[groups(x[2:] if upper else x[:2], bits) for x in (a, b)], strict=True)
        return ungroup([lane for pair in pairs for lane in pair], bits)

    return binary(halves(result))


def _blend(bits: int) -> Handler:
    def result(a: LaneWords, b: LaneWords, imm: int) -> LaneWords:
        pairs = enumerate(zip(groups(a, bits), groups(b, bits), strict=True))
        return ungroup([pair[imm >> k % 8 & 1] for k, pair in pairs], bits)

    return binary(result)


def _mask_width(mask: Any, depth: int = 3) -> int:
    while isinstance(mask, Node) and mask.op in ("phi", "spill"):
        mask = mask.args[-1]
    if isinstance(mask, Node) and mask.op == "deposit":
        # A shift to the left moves the lowest bit of each byte into its sign, so a halfword's two may differ.
        return 8 if isinstance(mask.args[1], Linear) else int(mask.args[3])
    if isinstance(mask, Node) and mask.op in ("bitwise", "choice") and depth:
        return min(_mask_width(operand, depth - 1) for operand in mask.args[1:])
    if isinstance(mask, Node) and mask.op == "load" and isinstance(mask.args[0], int):
        mask = int(mask.args[1].memory.stored(np.array([mask.args[0]]), 4)[0][0])
    return 8 if isinstance(mask, int) and mask & 0x8080_8080 not in (0, 0x8080_8080) else 32


def _blend_by_mask(bits: int) -> Handler:
    """The byte form is read by the lanes in which its mask was made: words, unless it was packed from narrower ones."""

    def word(a: Value, b: Value, mask: Value) -> Value:
        width = _mask_width(mask) if bits == 8 else 32
        lanes = zip(*[split([x], width) for x in (a, b, mask)], strict=True)
        return pack([choice(is_negative(test, width), new, old) for old, new, test in lanes], width)[0]

    def blend(m: Machine, i: Instruction) -> None:
        operands: tuple[Any, ...] = (*sources(i), REGISTERS["xmm0"])
        a, b, mask = (operand.words(m) for operand in operands[:3])
        put(m, i, [word(a[k], b[k], mask[k | (bits == 64)]) for k in range(len(a))])

    return blend


def _shuffle(a: LaneWords, b: LaneWords, imm: int) -> LaneWords:
    return [a[imm & 3], a[imm >> 2 & 3], b[imm >> 4 & 3], b[imm >> 6 & 3]]


def _shuffle_doubles(a: LaneWords, b: LaneWords, imm: int) -> LaneWords:
    return [w for k in range(len(a) // 2) for w in groups((a, b)[k & 1], 64)[k & ~1 | imm >> k & 1]]


def _shuffle_shorts(at: int) -> Handler:
    def result(a: LaneWords, imm: int) -> LaneWords:
        lanes = split(a[at : at + 2], 16)
        return [*a[:at], *pack(_shuffle(lanes, lanes, imm), 16), *a[at + 2 :]]

    return unary(halves(result))


def _permute(a: LaneWords, control: Any) -> LaneWords:
    return _shuffle(a, a, control) if isinstance(control, int) else [indexed(a, index) for index in control]


def _shuffle_bytes(a: LaneWords, control: LaneWords) -> LaneWords:
    return [look_up_bytes(a, apply("and", word, 0x8F8F_8F8F), 0) for word in control]


def _permute_doubles(a: LaneWords, control: Any) -> LaneWords:
    if isinstance(control, int):
        return _shuffle_doubles(a, a, control)
    return [choice(apply("and", control[k & ~1], 2), a[k & ~3 | 2 | k & 1], a[k & ~3 | k & 1]) for k in range(len(a))]


def permuted(table: LaneWords, control: LaneWords, bits: int) -> LaneWords:
    columns = [list(column) for column in zip(*groups(table, bits), strict=True)]
    return ungroup([[indexed(column, index[0]) for column in columns] for index in groups(control, bits)], bits)


def _permute_quads(first: LaneWords, second: Any) -> LaneWords:
    if isinstance(second, int):
        return [first[k & 8 | 2 * (second >> (k & 6) & 3) | k & 1] for k in range(len(first))]
    return permuted(second, first, 64)


def insert_part(a: LaneWords, part: LaneWords, imm: int) -> LaneWords:
    at = imm * len(part) % len(a)
    return [*a[:at], *part, *a[at + len(part) :]]


def extract_part(count: int) -> Handler:
    return unary(lambda a, imm: a[imm * count % len(a) :][:count])


def _permute_halves(a: LaneWords, b: LaneWords, imm: int) -> LaneWords:
    choices = groups(a + b, 128)
    return [word for bits in (imm, imm >> 4) for word in ([0] * 4 if bits & 8 else choices[bits & 3])]


def _insert_float(a: LaneWords, b: LaneWords, imm: int) -> LaneWords:
    a[imm >> 4 & 3] = b[imm >> 6 if len(b) > 1 else 0]
    return [0 if imm >> k & 1 else word for k, word in enumerate(a)]


def _insert(bits: int) -> Handler:
    def insert(m: Machine, i: Instruction) -> None:
        vector, source, position = sources(i)
        lanes = groups(vector.words(m), bits)
        lanes[position.number % len(lanes)] = pack([source.read(m)], max(bits, 32))
        put(m, i, ungroup(lanes, bits))

    return insert


def _extract(bits: int) -> Handler:
    def extract(m: Machine, i: Instruction) -> None:
        target, vector, position = i.operands
        lane = split(vector.words(m), bits)[position.number % (128 // bits)]
        target.write(m, lane)

    return extract


def _extend(extend: Callable[[Value, int], Value], narrow: int, wide: int) -> Handler:
    def widened(lane: Value) -> Value:
        if extend is zext and narrow == 32:
            return join(lane, 0)
        # Branches that each fill one byte use this as a shuffle. As integers, their bytes could not be parted again.
        is_pieced = extend is zext and narrow == 16 and isinstance(lane, Node) and lane.op == "choice"
        return deposit(0, lane, 0, narrow) if is_pieced else extend(lane, narrow)

    def widen(m: Machine, i: Instruction) -> None:
        lanes = split(i.operands[1].words(m), narrow)[: i.operands[0].bits // wide]
        put(m, i, pack(list(map(widened, lanes)), wide))

    return widen


def _masked_move(bits: int) -> Handler:
    def move(m: Machine, i: Instruction) -> None:
        target, mask, source = i.operands
        signs = [lane[-1] for lane in groups(mask.words(m), bits) for _ in lane]
        enabled = [truth_of(word) or is_negative(word, 32) for word in signs]
        if isinstance(target, X86Address):
            for k, (condition, word) in enumerate(zip(enabled, source.words(m), strict=True)):
                m.store_if(condition, add(target.at(m), 4 * k), word)
        else:
            put(m, i, [choice(condition, word, 0) for condition, word in zip(enabled, source.words(m), strict=True)])

    return move


def lane_addresses(m: Machine, operand: X86Address, bits: int) -> list[Value]:
    """Of a gather or a scatter whose indices have this width."""
    [(vector, scale)] = [(part, scale) for part, scale in operand.registers if isinstance(part, X86Vector)]
    base = operand.at(m)
    return [add(base, sext(index, bits), scale) for index in split(vector.words(m), bits)]


def _gather(index_bits: int, bits: int) -> Handler:
    def gather(m: Machine, i: Instruction) -> None:
        target, source, mask = i.operands
        enabled = [is_negative(lane[-1], 32) for lane in groups(mask.words(m), bits)]
        put(m, i, gathered(m, lane_addresses(m, source, index_bits), enabled, groups(target.words(m), bits)))
        mask.put(m, [], vex=True)

    return gather


def gathered(m: Machine, addresses: list[Value], enabled: list[Value], kept: list[LaneWords]) -> LaneWords:
    return [
        choice(on, word, old)
        for address, on, lane in zip(addresses, enabled, kept, strict=False)
        for word, old in zip(m.load_words(address, len(lane)), lane, strict=True)
    ]


def _zero_upper(m: Machine, i: Instruction) -> None:
    m.state.update(_UPPER)


_UPPER = {f"v{n}.{lane}": 0 for n in range(16) for lane in range(4, 16)}
_WHOLE = "movaps movups movapd movupd movdqa movdqu lddqu movntps movntdq"
HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(_WHOLE.split(), unary(lambda a: a)),
    **dict.fromkeys(("movss", "movd"), _move_low(1)),
    **dict.fromkeys(("movsd", "movq"), _move_low(2)),
    **dict.fromkeys(("movlps", "movlpd"), _move_half(0)),
    **dict.fromkeys(("movhps", "movhpd"), _move_half(2)),
    "movlhps": binary(lambda a, b: a[:2] + b[:2]),
    "movhlps": binary(lambda a, b: b[2:] + a[2:]),
    "movsldup": unary(lambda a: [a[k & ~1] for k in range(len(a))]),
    "movshdup": unary(lambda a: [a[k | 1] for k in range(len(a))]),
    "movddup": unary(halves(lambda a: a[:2] * 2)),
    **{f"pbroadcast{suffix}": broadcast(bits) for suffix, bits in WIDTHS.items()},
    **{
        f"broadcast{suffix}": broadcast(bits) for suffix, bits in {"ss": 32, "sd": 64, "f128": 128, "i128": 128}.items()
    },
    **{
        name.format(half): _interleave(bits, upper=half == "h")
        for half in "lh"
        for name, bits in {
            **{"unpck{}ps": 32, "unpck{}pd": 64, "punpck{}bw": 8},
            **{"punpck{}wd": 16, "punpck{}dq": 32, "punpck{}qdq": 64},
        }.items()
    },
    **{name: _blend(bits) for name, bits in {"blendps": 32, "pblendd": 32, "blendpd": 64, "pblendw": 16}.items()},
    **{name: _blend_by_mask(bits) for name, bits in {"blendvps": 32, "pblendvb": 8, "blendvpd": 64}.items()},
    "shufps": binary(halves(_shuffle)),
    "shufpd": binary(_shuffle_doubles),
    **dict.fromkeys(("pshufd", "permilps"), unary(halves(_permute))),
    "permilpd": unary(_permute_doubles),
    "pshuflw": _shuffle_shorts(0),
    "pshufhw": _shuffle_shorts(2),
    "pshufb": binary(halves(_shuffle_bytes)),
    "palignr": binary(halves(lambda a, b, imm: bytes_from(b + a, imm, 4))),
    "psrldq": binary(halves(lambda a, count: bytes_from(a, count, 4))),
    "pslldq": binary(halves(lambda a, count: bytes_from([0] * 4 + a, max(16 - count, 0), 4))),
    **dict.fromkeys(("permps", "permd"), binary(lambda control, a: _permute(a, control))),
    **dict.fromkeys(("permpd", "permq"), unary(_permute_quads)),
    **dict.fromkeys(("perm2f128", "perm2i128"), binary(_permute_halves)),
    **dict.fromkeys(("insertf128", "inserti128"), binary(insert_part)),
    **dict.fromkeys(("extractf128", "extracti128"), extract_part(4)),
    "insertps": binary(_insert_float),
    "extractps": _extract(32),
    **{f"pinsr{suffix}": _insert(bits) for suffix, bits in WIDTHS.items()},
    **{f"pextr{suffix}": _extract(bits) for suffix, bits in WIDTHS.items()},
    **{
        f"pmov{kind}x{a}{b}": _extend(extend, WIDTHS[a], WIDTHS[b])
        for kind, extend in {"z": zext, "s": sext}.items()
        for a, b in ("bw", "bd", "bq", "wd", "wq", "dq")
    },
    **dict.fromkeys(("maskmovps", "pmaskmovd"), _masked_move(32)),
    **dict.fromkeys(("maskmovpd", "pmaskmovq"), _masked_move(64)),
    **{name.format("gather"): _gather(*widths) for name, widths in INDEXED.items()},
    "zeroupper": _zero_upper,
}
