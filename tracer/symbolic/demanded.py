"""Drops the bits of an integer that nothing looks at.

Vector code packs the comparisons of many lanes into one word, then tests one bit of it. Left whole, that
word would make each element's formula depend on its neighbours'. Likewise, a write to the low byte of a
register would seem to depend on whatever the rest of it held.
"""

from __future__ import annotations

from btdsec.tracer.symbolic.substitution import substitute
from btdsec.tracer.symbolic.values import Linear, Node, Value, apply, free, sub, weighted, wrap

ALL = (1 << 64) - 1
MAX_WEIGHT = 1 << 22  # beyond it, a factor is a multiplier that rescales
_TRANSPARENT = frozenset(
    ["recurrence", "or", "xor", "and", "shr", "zext", "sext", "select", "clip", "zero", "lt", "ltu"]
)


def _compared(op: str, args: tuple[Value, ...]) -> int:
    """The bits that decide a comparison: x < 2^k and 2^k - 1 < x ignore the low k, and x < 0 all but the sign."""
    if op == "zero":
        return ALL
    bound = args[1] if isinstance(args[1], int) else args[0] + 1 if isinstance(args[0], int) else 1
    return -(bound & -bound) if bound else 1 << 63 if op == "lt" else ALL


def _is_kept(value: Value, variable: Node, bits: int) -> bool:
    """Whether these bits of a value are the variable's on every path."""
    if type(value) is Node and value.op == "select":
        return all(_is_kept(arm, variable, bits) for arm in value.args[1:])
    if type(value) is Node and value.op in ("zext", "sext") and not bits >> value.args[1]:
        return _is_kept(value.args[0], variable, bits)
    return value is variable


class Demanded:
    def __init__(self) -> None:
        self._done: dict[tuple[Value, int], Value] = {}

    def __call__(self, value: Value, bits: int = ALL) -> Value:
        """Something that agrees with `value` on these bits."""
        bits &= ALL
        if isinstance(value, int) or not bits:
            return wrap(value & bits) if isinstance(value, int) else 0
        if type(value) is Node and value.op not in _TRANSPARENT:
            return value
        found = self._done.get(key := (value, bits))
        if found is None:
            found = self._done[key] = self._sum(value, bits) if isinstance(value, Linear) else self._node(value, bits)
        return found

    def _sum(self, value: Linear, bits: int) -> Value:
        carries = bits if len(value.terms) == 1 and not value.const else (1 << bits.bit_length()) - 1
        addends = []
        for node, factor in value.terms:
            lowest = (factor & -factor).bit_length() - 1
            own = carries if factor == 1 << lowest else (1 << bits.bit_length()) - 1
            # What a multiplier rescales must stay one and the same sum, whichever bits of the product are wanted.
            rescales = abs(factor) > MAX_WEIGHT and abs(factor) != 1 << lowest
            addends.append((self(node, ALL if rescales else own >> lowest), factor))
        return weighted(addends, value.const)

    def _recurrence(self, node: Node, bits: int) -> Value:
        """A closed form, if these bits of a register never change, or owe nothing to its earlier contents."""
        index, (_, counter, variable, start, step, *others) = node.args[0], node.args[1].args
        if others or bits == ALL:
            return node
        if _is_kept(step := self(step, bits), variable, bits):
            return self(start, bits)
        if variable in free(step):
            return node
        return apply("select", apply("lt", 0, index), substitute(step, {counter: sub(index, 1)}), self(start, bits))

    def _node(self, node: Node, bits: int) -> Value:
        op, args = node.op, node.args
        if op in ("or", "xor") or (op == "and" and not isinstance(args[1], int)):
            return apply(op, self(args[0], bits), self(args[1], bits))
        if op == "select":
            return apply(op, self(args[0]), self(args[1], bits), self(args[2], bits))
        if op == "recurrence":
            return self._recurrence(node, bits)
        if op == "clip":
            return apply(op, self(args[0]), *args[1:])
        if op in ("zero", "lt", "ltu"):
            return (
                apply(op, *[self(arg, _compared(op, args)) if not isinstance(arg, int) else arg for arg in args])
                if bits & 1
                else 0
            )
        if not isinstance(args[1], int):
            return node
        x, number = args
        if op in ("and", "shr"):
            return apply(op, self(x, bits & number if op == "and" else bits << number), number)
        sign = 1 << (number - 1) if op == "sext" and bits >> number else 0
        return apply(op, self(x, bits & ((1 << number) - 1) | sign), number)
