"""The vector instructions that AVX-512 adds, without their masks (Intel SDM, volume 2)."""

from __future__ import annotations

from collections.abc import Callable

from btdsec.tracer.isa import conditions
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.lanes import LaneWords, groups, mask, pack, split
from btdsec.tracer.isa.x86 import doubles, shuffles, vector
from btdsec.tracer.isa.x86.forms import binary, put, unary
from btdsec.tracer.isa.x86.shuffles import WIDTHS, permuted
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Node, Value, apply, negation, sext, zext
from btdsec.tracer.symbolic.words import bitwise


def _truth_table(table: int, inputs: list[Value]) -> Value:
    """Shannon's expansion, spelt with as few operations as the usual tables allow, since the inputs may be floats."""
    size = 1 << len(inputs)
    if table in (0, (1 << size) - 1):
        return -1 if table else 0
    (first, *rest), ones = inputs, (1 << size // 2) - 1
    upper, lower = table >> size // 2, table & ones
    if upper == lower:
        return _truth_table(lower, rest)
    high, low, inverse = _truth_table(upper, rest), _truth_table(lower, rest), bitwise("xor", first, -1)
    if upper == lower ^ ones:
        return bitwise("xor", first, low) if lower else first
    if lower == 0 or upper == 0:
        return bitwise("and", first, high) if upper else bitwise("and", inverse, low)
    if ones in (upper, lower):
        return bitwise("or", first, low) if upper == ones else bitwise("or", inverse, high)
    return bitwise("or", bitwise("and", first, high), bitwise("and", inverse, low))


def _ternary(m: Machine, i: Instruction) -> None:
    *operands, table = i.operands
    put(m, i, [_truth_table(table.number, list(x)) for x in zip(*[x.words(m) for x in operands], strict=True)])


def _permute_two(bits: int, *, indices: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        values = [operand.words(m) for operand in i.operands]
        put(m, i, permuted(values[1 - indices] + values[2], values[indices], bits))

    return execute


def _shuffle_blocks(a: LaneWords, b: LaneWords, imm: int) -> LaneWords:
    count = len(a) // 4
    picked = [groups(a if 2 * k < count else b, 128)[imm // count**k % count] for k in range(count)]
    return [word for block in picked for word in block]


def _align(step: int) -> Handler:
    return binary(lambda a, b, imm: (b + a)[imm * step % len(a) :][: len(a)])


def _narrow(wide: int, narrow: int) -> Handler:
    def result(a: LaneWords) -> LaneWords:
        return pack([lane[0] for lane in groups(a, wide)], narrow)

    return unary(result)


def _compare(test: str, bits: int) -> Handler:
    def result(a: LaneWords, b: LaneWords) -> LaneWords:
        pairs = zip(split(a, bits), split(b, bits), strict=True)
        return pack([mask(conditions.of_subtraction(x, y, bits)(test)) for x, y in pairs], bits)

    return binary(result)


def _test_bits(bits: int, outcome: Callable[[Value], Value]) -> Handler:
    def result(a: LaneWords, b: LaneWords) -> LaneWords:
        pairs = zip(split(a, bits), split(b, bits), strict=True)
        return pack([mask(outcome(conditions.is_zero(apply("and", x, y), bits))) for x, y in pairs], bits)

    return binary(result)


def _to_floats(extend: Callable[[Value, int], Value], bits: int) -> Handler:
    return unary(lambda a: [Node("itof", extend(x, bits)) for x in split(a, bits)])


def _of_width(s: str, bits: int) -> dict[str, Handler]:
    tests = {"lt": "lt", "le": "le", "neq": "neq", "nlt": "nlt", "nle": "nle"}
    unsigned = {"eq": "eq", "lt": "b", "le": "be", "neq": "neq", "nlt": "nb", "nle": "nbe"}
    return {
        **{f"pcmp{name}{s}": _compare(test, bits) for name, test in tests.items()},
        **{f"pcmp{name}u{s}": _compare(test, bits) for name, test in unsigned.items()},
        f"ptestm{s}": _test_bits(bits, negation),
        f"ptestnm{s}": _test_bits(bits, lambda zero: zero),
        f"pmov{s}2m": unary(lambda a: a),
        f"movdqu{bits}": unary(lambda a: a),
    }


def _of_blocks(kind: str) -> dict[str, Handler]:
    sizes = {"32x2": 2, "32x4": 4, "32x8": 8, "64x2": 4, "64x4": 8}
    return {
        **{f"broadcast{kind}{size}": shuffles.broadcast(32 * count) for size, count in sizes.items()},
        **{f"insert{kind}{size}": binary(shuffles.insert_part) for size, count in sizes.items() if count > 2},
        **{f"extract{kind}{size}": shuffles.extract_part(count) for size, count in sizes.items() if count > 2},
        **{f"shuf{kind}{size}": binary(_shuffle_blocks) for size in ("32x4", "64x2")},
    }


_PACKED: dict[str, Handler] = {
    **{name: handler for s, bits in WIDTHS.items() for name, handler in _of_width(s, bits).items()},
    **_of_blocks("f"),
    **_of_blocks("i"),
    **dict.fromkeys(("movdqa32", "movdqa64"), unary(lambda a: a)),
    **{f"p{op}{s}": vector.HANDLERS[f"p{op}"] for op in ("and", "andn", "or", "xor") for s in "dq"},
    **{
        f"{name}{s}": vector.HANDLERS[f"{older}{s}"]
        for name, older in {"rcp14": "rcp", "rsqrt14": "rsqrt", "rndscale": "round"}.items()
        for s in ("ps", "ss")
    },
    **{f"rndscale{s}": doubles.HANDLERS[f"round{s}"] for s in ("pd", "sd")},
    **dict.fromkeys(("pternlogd", "pternlogq"), _ternary),
    **{
        f"perm{kind}2{s}": _permute_two(bits, indices=int(kind == "t"))
        for kind in "it"
        for s, bits in {**WIDTHS, "ps": 32, "pd": 64}.items()
    },
    **{f"perm{s}": binary(lambda control, a, s=s: permuted(a, control, WIDTHS[s])) for s in "bw"},
    "alignd": _align(1),
    "alignq": _align(2),
    **{f"pmov{a}{b}": _narrow(WIDTHS[a], WIDTHS[b]) for a, b in ("qd", "qw", "qb", "dw", "db", "wb")},
    "cvtudq2ps": _to_floats(zext, 32),
    "cvtqq2ps": _to_floats(sext, 64),
    "cvtuqq2ps": _to_floats(zext, 64),
    "cvtusi2ss": vector.from_integer(zext),
    "cvttss2usi": vector.HANDLERS["cvttss2si"],
    "cvttps2udq": vector.HANDLERS["cvttps2dq"],
    "cvttps2qq": lambda m, i: put(
        m, i, pack([Node("ftoi", x) for x in i.operands[1].words(m)], 64)[: i.operands[0].bits // 32]
    ),
}
HANDLERS = {f"v{name}": handler for name, handler in _PACKED.items()}
