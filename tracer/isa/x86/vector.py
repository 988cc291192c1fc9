"""SSE, AVX and FMA instructions that compute (Intel SDM, volume 2)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from itertools import product
from typing import Any

from btdsec.tracer.isa import conditions, lanes
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.lanes import LaneWords, pack, split
from btdsec.tracer.isa.x86.forms import binary, halves, put, sources, unary
from btdsec.tracer.isa.x86.operands import from_bits
from btdsec.tracer.isa.x86.shuffles import WIDTHS
from btdsec.tracer.symbolic.arithmetic import ONE
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Node, Value, add, apply, sext, zext
from btdsec.tracer.symbolic.words import bitwise, choice, join

X86Lane = Callable[..., Value]


def _each(lane: X86Lane) -> Callable[..., LaneWords]:
    return lambda *vectors: [lane(*words) for words in zip(*vectors, strict=True)]


def _floats(name: str, lane: X86Lane) -> dict[str, Handler]:
    return {f"{name}ps": binary(_each(lane)), f"{name}ss": binary(lambda a, b: [lane(a[0], b[0]), *a[1:]])}


def _function(name: str, lane: X86Lane) -> dict[str, Handler]:
    return {
        f"{name}ps": unary(lambda a, *imm: [lane(x, *imm) for x in a]),
        f"{name}ss": binary(lambda a, b, *imm: [lane(b[0], *imm), *a[1:]]),
    }


def _predicate(name: str) -> X86Lane:
    name = name.partition("_")[0]
    test = {"ge": "nlt", "gt": "nle", "nge": "lt", "ngt": "le", "unord": "p", "ord": "np"}.get(name, name)
    if name in ("true", "false"):
        return lambda a, b: -1 if name == "true" else 0
    return lambda a, b: choice(conditions.of_floats(a, b)(test), -1, 0)


def _fused(order: str, suffix: str, *, negated: bool, adds: tuple[str, ...]) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        values = [operand.words(m) for operand in i.operands]
        a, b, c = (values[int(digit) - 1] for digit in order)
        result = values[0][:]
        for k in range(len(result) if suffix == "ps" else 1):
            term = Node("fmul", a[k], b[k])
            result[k] = Node(adds[k % len(adds)], Node("fneg", term) if negated else term, c[k])
        put(m, i, result)

    return execute


def _same_or(constant: int, handler: Handler) -> Handler:
    """Some operations on a register and itself are idioms for a constant, whatever the register holds."""

    def execute(m: Machine, i: Instruction) -> None:
        a, b = sources(i)
        if a == b:
            put(m, i, [constant] * (a.bits // 32))
        else:
            handler(m, i)

    return execute


def integers(op: str, bits: int) -> Handler:
    def result(a: LaneWords, b: LaneWords) -> LaneWords:
        return pack([lanes.INTEGER[op](x, y, bits) for x, y in zip(split(a, bits), split(b, bits), strict=True)], bits)

    return _same_or(-1, binary(result)) if op == "eq" else binary(result)


def _shift(op: str, bits: int) -> Handler:
    def result(a: LaneWords, count: Any) -> LaneWords:
        count = count if isinstance(count, int) else join(*count[:2])
        count = choice(conditions.below(count, bits, 64), count, bits)
        if bits == 64 and count == 32 and op != "sar":  # a shuffle of floats, in disguise
            return [
                word
                for low, upper in zip(a[::2], a[1::2], strict=True)
                for word in ((0, low) if op == "shl" else (upper, 0))
            ]
        return pack([lanes.INTEGER[op](x, count, bits) for x in split(a, bits)], bits)

    return binary(result)


def _widening(extend: Callable[[Value, int], Value]) -> Handler:
    times = _each(lambda x, y: apply("mul", extend(x, 32), extend(y, 32)))
    return binary(lambda a, b: pack(times(a[::2], b[::2]), 64))


def _multiply_high(extend: Callable[[Value, int], Value]) -> Handler:
    times = _each(lambda x, y: apply("sar", apply("mul", extend(x, 16), extend(y, 16)), 16))
    return binary(lambda a, b: pack(times(split(a, 16), split(b, 16)), 16))


def _byte_pairs(a: LaneWords, b: LaneWords) -> LaneWords:
    return pack([lanes.clamp(total, -0x8000, 0x7FFF) for total in lanes.dot(a, b, 8, 2, zext, sext)], 16)


def _accumulated_dot(bits: int, extend: Callable[[Value, int], Value]) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        total, a, b = (operand.words(m) for operand in i.operands)
        put(m, i, _each(add)(total, lanes.dot(a, b, bits, 32 // bits, extend, sext)))

    return execute


def rounded(x: Value, mode: int) -> Value:
    return Node(("rint", "floor", "ceil", "trunc")[0 if mode & 4 else mode & 3], x)


def _rounded_high(a: LaneWords, b: LaneWords) -> LaneWords:
    return pack([apply("sar", add(product, 1 << 14), 15) for product in lanes.dot(a, b, 16, 1, sext, sext)], 16)


def _from_halves(m: Machine, i: Instruction) -> None:
    put(m, i, [Node("htof", half) for half in split(i.operands[1].words(m), 16)[: i.operands[0].bits // 32]])


def _saturating(sign: int, bits: int, *, signed: bool) -> Handler:
    extend, lowest = (sext, -(1 << bits - 1)) if signed else (zext, 0)
    total = _each(
        lambda x, y: lanes.clamp(add(extend(x, bits), extend(y, bits), sign), lowest, lowest + (1 << bits) - 1)
    )
    return binary(lambda a, b: pack(total(split(a, bits), split(b, bits)), bits))


def _saturate(bits: int, lowest: int, highest: int) -> Handler:
    def result(a: LaneWords, b: LaneWords) -> LaneWords:
        return pack([lanes.clamp(sext(x, bits), lowest, highest) for x in split(a + b, bits)], bits // 2)

    return binary(halves(result))


def _sign_bits(bits: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        signs = [conditions.is_negative(lane, bits) for lane in split(i.operands[1].words(m), bits)]
        i.operands[0].write(m, from_bits(signs))

    return execute


def _test(selected: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        a, b = (operand.words(m) for operand in i.operands)

        def none(first: LaneWords) -> Value:
            if first == b and all(tests := list(map(conditions.truth_of, b))):  # it skips a store that is masked anyway
                return m.guards.none_of(tests)
            common = reduce(partial(apply, "or"), _each(partial(apply, "and"))(first, b))
            return apply("zero", apply("and", common, selected))

        m.set_flags(conditions.flags(eq=lambda: none(a), b=lambda: none([apply("xor", x, -1) for x in a])))

    return execute


def _compare(m: Machine, i: Instruction) -> None:
    m.set_flags(conditions.of_floats(*[operand.words(m, 1)[0] for operand in i.operands]))


def from_integer(extend: Callable[[Value, int], Value]) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        rest, source = sources(i)
        put(m, i, [Node("itof", extend(source.read(m), source.bits)), *rest.words(m)[1:]])

    return execute


def _to_integer(lane: X86Lane) -> Handler:
    return lambda m, i: i.operands[0].write(m, lane(i.operands[1].words(m, 1)[0]))


def _horizontal(op: str) -> Handler:
    return binary(halves(lambda a, b: [Node(op, *(a + b)[k : k + 2]) for k in range(0, 8, 2)]))


def _absolute(bits: int) -> Handler:
    lane = _each(lambda x: apply("select", conditions.is_negative(x, bits), add(0, x, -1), x))
    return unary(lambda a: pack(lane(split(a, bits)), bits))


# In the order of their encodings. Without NaN, what follows the underscore makes no difference.
_PREDICATES = """eq lt le unord neq nlt nle ord eq_uq nge ngt false neq_oq ge gt true eq_os lt_oq le_oq unord_s neq_us
nlt_uq nle_uq ord_s eq_us nge_uq ngt_uq false_os neq_os ge_oq gt_oq true_us"""
_ORDERS = ("132", "213", "231")
_BY_LANE = {"mull": "mul", "sllv": "shl", "srlv": "shr", "srav": "sar"}
CONVERSIONS: dict[str, X86Lane] = {"cvtt": partial(Node, "ftoi"), "cvt": lambda x: Node("ftoi", Node("rint", x))}
_TABLES: list[dict[str, Handler]] = [
    *[_floats(name, partial(Node, f"f{name}")) for name in ("add", "sub", "mul", "div", "max", "min")],
    *[_floats(f"cmp{name}", _predicate(name)) for name in _PREDICATES.split()],
    _function("sqrt", partial(Node, "sqrt")),
    # The estimates are taken for exact. The Newton steps that follow them then change nothing.
    _function("rcp", lambda x: Node("fdiv", ONE, x)),
    _function("rsqrt", lambda x: Node("fdiv", ONE, Node("sqrt", x))),
    _function("round", rounded),
]
HANDLERS: dict[str, Handler] = {
    **{name: handler for table in _TABLES for name, handler in table.items()},
    **{
        f"f{'n' * negated}m{name}{order}{suffix}": _fused(order, suffix, negated=negated, adds=(f"f{name}",))
        for negated, name, order, suffix in product((False, True), ("add", "sub"), _ORDERS, ("ps", "ss"))
    },
    **{
        f"fm{odd}{even}{order}ps": _fused(order, "ps", negated=False, adds=(f"f{even}", f"f{odd}"))
        for (odd, even), order in product((("add", "sub"), ("sub", "add")), _ORDERS)
    },
    "addsubps": binary(lambda a, b: [Node(("fsub", "fadd")[k & 1], a[k], b[k]) for k in range(len(a))]),
    "haddps": _horizontal("fadd"),
    "hsubps": _horizontal("fsub"),
    **dict.fromkeys(("comiss", "ucomiss"), _compare),
    "cvtsi2ss": from_integer(sext),
    "cvtdq2ps": unary(_each(lambda x: Node("itof", sext(x, 32)))),
    **{f"{name}ss2si": _to_integer(lane) for name, lane in CONVERSIONS.items()},
    **{f"{name}ps2dq": unary(_each(lane)) for name, lane in CONVERSIONS.items()},
    **{name: binary(_each(partial(bitwise, op))) for op in ("and", "or") for name in (f"{op}ps", f"{op}pd", f"p{op}")},
    **dict.fromkeys(("xorps", "xorpd", "pxor"), _same_or(0, binary(_each(partial(bitwise, "xor"))))),
    **dict.fromkeys(
        ("andnps", "andnpd", "pandn"), binary(_each(lambda a, b: bitwise("and", bitwise("xor", a, -1), b)))
    ),
    **{f"p{name}{s}": integers(op, WIDTHS[s]) for name, op in _BY_LANE.items() for s in "wdq"},
    **{f"pcmp{op}{s}": integers(op, bits) for op in ("eq", "gt") for s, bits in WIDTHS.items()},
    **{
        f"p{op}{s}": integers(op, bits)
        for op in ("add", "sub", "mins", "maxs", "minu", "maxu")
        for s, bits in WIDTHS.items()
    },
    **{
        f"ps{name}{s}": _shift(op, WIDTHS[s])
        for name, op in {"ll": "shl", "rl": "shr", "ra": "sar"}.items()
        for s in "wdq"
    },
    **{f"pabs{suffix}": _absolute(bits) for suffix, bits in WIDTHS.items()},
    "psignd": binary(_each(lambda a, b: apply("mul", a, lanes.clamp(sext(b, 32), -1, 1)))),
    "phaddd": binary(halves(lambda a, b: [add(*(a + b)[k : k + 2]) for k in range(0, 8, 2)])),
    "pmuldq": _widening(sext),
    "pmuludq": _widening(zext),
    "pmaddwd": binary(lambda a, b: lanes.dot(a, b, 16, 2, sext, sext)),
    "pmaddubsw": binary(_byte_pairs),
    "pdpbusd": _accumulated_dot(8, zext),
    "pdpwssd": _accumulated_dot(16, sext),
    "pmulhrsw": binary(_rounded_high),
    "cvtph2ps": _from_halves,
    "cvtps2ph": unary(lambda a, rounding: pack([Node("ftoh", x) for x in a], 16)),
    **{
        f"p{name}{kind}{suffix}": _saturating(sign, WIDTHS[suffix], signed=kind == "s")
        for name, sign in {"add": 1, "sub": -1}.items()
        for kind in ("s", "us")
        for suffix in "bw"
    },
    "pmulhw": _multiply_high(sext),
    "pmulhuw": _multiply_high(zext),
    "packssdw": _saturate(32, -0x8000, 0x7FFF),
    "packusdw": _saturate(32, 0, 0xFFFF),
    "packsswb": _saturate(16, -0x80, 0x7F),
    "packuswb": _saturate(16, 0, 0xFF),
    **{name: _sign_bits(bits) for name, bits in {"movmskps": 32, "movmskpd": 64, "pmovmskb": 8}.items()},
    "ptest": _test(0xFFFF_FFFF),
    "testps": _test(0x8000_0000),
}
