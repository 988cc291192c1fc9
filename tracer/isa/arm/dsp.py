"""The DSP extension, which treats a core register as two halfwords or four bytes (Armv7-M manual, A4.4)."""

from __future__ import annotations

from collections.abc import Callable

from btdsec.tracer.isa.arm_shared.core import EXTENSIONS, computes
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.lanes import Extend, clamp, dot, pack, split
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Value, add, apply, negation, sext, zext
from btdsec.tracer.symbolic.words import choice

GE = [f"ge{byte}" for byte in range(4)]  # the flags that `sel` reads


def _even_bytes(extend: Extend, word: Value) -> list[Value]:
    return [extend(byte, 8) for byte in split([word], 8)[::2]]


def _unpack(extend: Extend) -> Handler:
    return computes(lambda bits, x: pack(_even_bytes(extend, x), 16)[0])


def _unpack_and_add(extend: Extend) -> Handler:
    return computes(lambda bits, a, x: pack(list(map(add, split([a], 16), _even_bytes(extend, x))), 16)[0])


def _dual(a: Value, b: Value, sign: int, crossed: bool) -> Value:
    other = pack(split([b], 16)[::-1], 16)[0] if crossed else b
    first, second = dot([a], [other], 16, 1, sext, sext)
    return add(first, second, sign)


def _dual_product(sign: int, crossed: bool) -> Handler:
    return computes(lambda bits, a, b, total=0: add(total, _dual(a, b, sign, crossed)))


def _long_dual_product(m: Machine, i: Instruction) -> None:
    low, upper, a, b = i.operands
    total = add(add(zext(low.read(m), 32), upper.read(m), 1 << 32), _dual(a.read(m), b.read(m), 1, False))
    low.write(m, total)
    upper.write(m, apply("sar", total, 32))


def _signed_range(bits: int) -> tuple[int, int]:
    return -1 << bits - 1, (1 << bits - 1) - 1


def _parallel(prefix: str, sign: int, width: int) -> Handler:
    """s and u wrap around and set the flags; q and uq saturate."""
    extend, limits = (zext, (0, (1 << width) - 1)) if prefix[0] == "u" else (sext, _signed_range(width))

    def execute(m: Machine, i: Instruction) -> None:
        a, b = (split([operand.read(m)], width) for operand in i.operands[-2:])
        lanes = [add(extend(x, width), extend(y, width), sign) for x, y in zip(a, b, strict=True)]
        if "q" in prefix:
            lanes = [clamp(lane, *limits) for lane in lanes]
        else:
            least = 1 << width if (prefix, sign) == ("u", 1) else 0
            m.state.update({flag: negation(apply("lt", lanes[8 * k // width], least)) for k, flag in enumerate(GE)})
        i.operands[0].write(m, pack(lanes, width)[0])

    return execute


def _select_bytes(m: Machine, i: Instruction) -> None:
    a, b = (split([operand.read(m)], 8) for operand in i.operands[-2:])
    i.operands[0].write(m, pack(list(map(choice, [m.state[flag] for flag in GE], a, b)), 8)[0])


def _saturate_halves(limits: Callable[[int], tuple[int, int]]) -> Handler:
    return computes(lambda bits, n, x: pack([clamp(sext(half, 16), *limits(n)) for half in split([x], 16)], 16)[0])


def _by_halfword(half: int) -> Handler:
    def result(bits: int, a: Value, b: Value, total: Value = 0) -> Value:
        return add(total, apply("sar", apply("mul", sext(a, 32), sext(split([b], 16)[half], 16)), 16))

    return computes(result)


_SIGNS = {"add": 1, "sub": -1}
HANDLERS: dict[str, Handler] = {
    **{f"{sign}xtb16": _unpack(extend) for sign, extend in EXTENSIONS.items()},
    **{f"{sign}xtab16": _unpack_and_add(extend) for sign, extend in EXTENSIONS.items()},
    **{
        f"sm{kind}{name}d{x}": _dual_product(sign, bool(x))
        for kind in "ul"
        for name, sign in {"a": 1, "s": -1}.items()
        for x in ("", "x")
    },
    "smlald": _long_dual_product,
    **{f"sm{name}w{half}": _by_halfword(half == "t") for name in ("ul", "la") for half in "bt"},
    **{
        f"{prefix}{name}{width}": _parallel(prefix, sign, width)
        for prefix in ("s", "u", "q", "uq")
        for name, sign in _SIGNS.items()
        for width in (8, 16)
    },
    **{f"q{name}": _parallel("q", sign, 32) for name, sign in _SIGNS.items()},
    "sel": _select_bytes,
    "ssat16": _saturate_halves(_signed_range),
    "usat16": _saturate_halves(lambda n: (0, (1 << n) - 1)),
    "rev16": computes(lambda bits, x: pack([split([x], 8)[k ^ 1] for k in range(4)], 8)[0]),
}
