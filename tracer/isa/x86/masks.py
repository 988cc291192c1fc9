"""AVX-512's mask registers: their own instructions, and how they guard or receive any vector operation."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from btdsec.tracer.isa import conditions
from btdsec.tracer.isa.base import Handler, Instruction
from btdsec.tracer.isa.lanes import LaneWords, groups, pack, pick, ungroup
from btdsec.tracer.isa.x86.operands import MASKS, Mask, X86Address, X86Vector, bits_of, from_bits
from btdsec.tracer.isa.x86.shuffles import INDEXED, WIDTHS, gathered, lane_addresses
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Value, add, apply, negation
from btdsec.tracer.symbolic.words import choice

_DECORATION = re.compile(r" \{(k\d)\}( \{z\})?")
_SCALAR = re.compile("v(?!p|broadcast).*s[sd]")
_SCRATCH = tuple(f"scratch.{k}" for k in range(16))
# The width of the lanes that a mask guards, by the first pattern that the mnemonic matches
_LANES = [
    (re.compile(pattern), bits)
    for pattern, bits in (
        ("2m$", 0),
        ("punpck.bw|palignr|(b|8)$(?<!x8)", 8),
        ("punpck.wd|(w|16)$", 16),
        ("punpck.dq|2u?dq$|32", 32),
        ("^v[^p].*sd$|pd$|q$|64|ddup", 64),
        ("", 32),
    )
]


def undecorated(text: str) -> tuple[str, Mask | None, bool]:
    """The operands alone, their mask, and whether the lanes that it leaves out become zero."""
    found = _DECORATION.search(text) if "{" in text else None
    return (_DECORATION.sub("", text), MASKS[found[1]], bool(found[2])) if found else (text, None, False)


def _lane_bits(mnemonic: str) -> int:
    return next(bits for pattern, bits in _LANES if pattern.search(mnemonic)) or WIDTHS[mnemonic[-3]]


def _truth(lane: LaneWords, bits: int) -> Value:
    test = conditions.truth_of(lane[0])
    return conditions.is_negative(lane[-1], min(bits, 32)) if test is None else test


def _merged(flags: list[Value], new: LaneWords, old: LaneWords, bits: int) -> LaneWords:
    lanes = zip(flags, groups(new, bits), groups(old, bits), strict=False)
    chosen = ungroup([[choice(on, *pair) for pair in zip(a, b, strict=True)] for on, a, b in lanes], bits)
    return chosen + new[len(chosen) :]


def _aside(m: Machine, i: Instruction, handler: Handler, bits: int) -> LaneWords:
    """What the instruction would write to a vector register."""
    scratch = X86Vector(_SCRATCH, max(bits, 128))
    scratch.put(m, [], vex=True)
    handler(m, replace(i, operands=(scratch, *i.operands[1:])))
    return [m.state.pop(name) for name in _SCRATCH][: bits // 32]


def apply_to(i: Instruction, mask: Mask | None, zeroes: bool) -> None:
    """Changes what a vector instruction does where it has a mask, or writes one."""
    target = i.operands[0] if i.operands else None
    if mask is None and len(i.operands) == 2 and ("gather" in i.mnemonic or "scatter" in i.mnemonic):
        raise ValueError("it needs a mask")
    if mask is None and not isinstance(target, Mask):
        return
    if own := _OWN.get(i.mnemonic):
        i.operands, i.execute = (*i.operands, mask, zeroes), own
        return
    handler, bits, scalar = i.execute, _lane_bits(i.mnemonic), bool(_SCALAR.fullmatch(i.mnemonic))

    def enabled(m: Machine, size: int) -> list[Value]:
        count = 1 if scalar else size // bits
        return mask.flags(m, count) if mask else [1] * count

    def into_mask(m: Machine, i: Instruction) -> None:
        lanes = groups(_aside(m, i, handler, size := i.operands[1].bits), bits)
        i.operands[0].set(
            m, [apply("select", on, _truth(x, bits), 0) for on, x in zip(enabled(m, size), lanes, strict=False)]
        )

    def into_memory(m: Machine, i: Instruction) -> None:
        words = i.operands[1].words(m) if scalar else _aside(m, i, handler, i.operands[0].bits)
        for k, on in enumerate([on for on in enabled(m, i.operands[0].bits) for _ in range(bits // 32)]):
            m.store_if(on, add(i.operands[0].at(m), 4 * k), words[k])

    def into_vector(m: Machine, i: Instruction) -> None:
        vector = i.operands[0]
        old = [0] * (vector.bits // 32) if zeroes else vector.words(m)
        handler(m, i)
        vector.put(m, _merged(enabled(m, vector.bits), vector.words(m), old, bits), vex=True)

    if isinstance(target, X86Address) and bits < 32:
        raise ValueError("masked stores narrower than a word are not modelled")
    i.execute = (
        into_mask if isinstance(target, Mask) else into_memory if isinstance(target, X86Address) else into_vector
    )


def _gather(index_bits: int, bits: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, source, mask, _ = i.operands
        addresses = lane_addresses(m, source, index_bits)
        target.put(m, gathered(m, addresses, mask.flags(m, 16), groups(target.words(m), bits)), vex=True)
        mask.set(m, [])

    return execute


def _scatter(index_bits: int, bits: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, source, mask, _ = i.operands
        lanes = groups(source.words(m), bits)
        for address, on, lane in zip(lane_addresses(m, target, index_bits), mask.flags(m, 16), lanes, strict=False):
            for k, word in enumerate(lane):
                m.store_if(on, add(address, 4 * k), word)
        mask.set(m, [])

    return execute


def _blend(bits: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, a, b, mask, zeroes = i.operands
        old = [0] * (target.bits // 32) if zeroes else a.words(m)
        target.put(m, _merged(mask.flags(m, target.bits // bits), b.words(m), old, bits), vex=True)

    return execute


def _expand(bits: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, source, mask, zeroes = i.operands
        flags, step, lanes = mask.flags(m, target.bits // bits), bits // 32, source.words(m)
        old = [0] * len(lanes) if zeroes else target.words(m)
        ranks = [total for total in accumulate([0, *flags[:-1]], add) for _ in range(step)]
        spread = [pick(dict(enumerate(lanes[k % step : k + 1 : step])), rank, 0) for k, rank in enumerate(ranks)]
        target.put(m, _merged(flags, spread, old, bits), vex=True)

    return execute


def _read(m: Machine, operand: Any, count: int) -> list[Value]:
    return operand.flags(m, count) if isinstance(operand, Mask) else bits_of(operand.read(m), count)


def _move(count: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, flags = i.operands[0], _read(m, i.operands[1], count)
        if isinstance(target, Mask):
            target.set(m, flags)
        else:
            target.write(m, from_bits(flags))

    return execute


def _on_masks(count: int, result: Callable[..., list[Value]]) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        values = [x.flags(m, count) if isinstance(x, Mask) else x.number for x in i.operands[1:]]
        i.operands[0].set(m, result(*values))

    return execute


_LOGIC: dict[str, Callable[[Value, Value], Value]] = {
    "and": lambda a, b: apply("select", a, b, 0),
    "andn": lambda a, b: apply("select", a, 0, b),
    "or": lambda a, b: apply("select", a, 1, b),
    "xor": lambda a, b: apply("select", a, negation(b), b),
    "xnor": lambda a, b: apply("select", a, b, negation(b)),
}


def _logic(name: str, count: int) -> Handler:
    def lane(a: Value, b: Value) -> Value:  # on itself, it is an idiom for a constant, whatever the mask holds
        return int(name == "xnor") if name[0] == "x" else _LOGIC[name](a, b)

    general, alike = (_on_masks(count, lambda a, b, f=f: list(map(f, a, b))) for f in (_LOGIC[name], lane))
    return lambda m, i: (alike if i.operands[1] == i.operands[2] else general)(m, i)


def _test(count: int, zero: str, carry: Callable[[Value, Value], Value]) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        a, b = (operand.flags(m, count) for operand in i.operands)

        def none(lane: Callable[[Value, Value], Value]) -> Value:
            return negation(reduce(_LOGIC["or"], map(lane, a, b)))

        m.set_flags(conditions.flags(eq=partial(none, _LOGIC[zero]), b=partial(none, carry)))

    return execute


def _spread(bits: int) -> Handler:
    def execute(m: Machine, i: Instruction) -> None:
        target, mask = i.operands
        lanes = [choice(on, -1, 0) for on in mask.flags(m, target.bits // bits) for _ in range(max(bits // 32, 1))]
        target.put(m, pack(lanes, min(bits, 32)), vex=True)

    return execute


def _of_width(s: str, count: int) -> dict[str, Handler]:
    return {
        f"kmov{s}": _move(count),
        f"knot{s}": _on_masks(count, lambda a: list(map(negation, a))),
        f"kshiftr{s}": _on_masks(count, lambda a, n: a[n:]),
        f"kshiftl{s}": _on_masks(count, lambda a, n: ([0] * n + a)[:count]),
        f"kortest{s}": _test(count, "or", lambda a, b: negation(_LOGIC["or"](a, b))),
        f"ktest{s}": _test(count, "and", _LOGIC["andn"]),
        f"vpmovm2{s}": _spread(count),
        **{f"k{name}{s}": _logic(name, count) for name in _LOGIC},
    }


def _unmasked(m: Machine, i: Instruction) -> None:
    """Without a mask, a blend or an expansion copies its last operand."""
    i.operands[0].put(m, i.operands[-1].words(m), vex=True)


_TYPES = {"{}ps": 32, "{}pd": 64, "p{}d": 32, "p{}q": 64}
# These use their mask in a way of their own. It and the zeroing flag follow their operands.
_OWN: dict[str, Handler] = {
    **{f"v{name.format('gather')}": _gather(*widths) for name, widths in INDEXED.items()},
    **{f"v{name.format('scatter')}": _scatter(*widths) for name, widths in INDEXED.items()},
    **{f"v{name.format('blendm')}": _blend(bits) for name, bits in {**_TYPES, "p{}w": 16, "p{}b": 8}.items()},
    **{f"v{name.format('expand')}": _expand(bits) for name, bits in _TYPES.items()},
}
HANDLERS: dict[str, Handler] = {
    **{name: _unmasked for name in _OWN if "gather" not in name},
    **{name: handler for s, count in WIDTHS.items() for name, handler in _of_width(s, count).items()},
    **{f"kunpck{s}": _on_masks(WIDTHS[s[0]], lambda a, b: b + a) for s in ("bw", "wd", "dq")},
}
