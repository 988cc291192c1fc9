"""Takes bytes and halfwords back out of the words that hold them.

Integer SIMD packs several elements into a word, and unpacks them with shifts and masks. Left so, each element would
seem to depend on its neighbours. Here a part of a load becomes a narrower load, and a part of a packed word its lane.
"""

from __future__ import annotations

from typing import Any

from btdsec.tracer.symbolic.memory import fetched
from btdsec.tracer.symbolic.values import (
    Linear,
    Node,
    Value,
    add,
    apply,
    ceiling,
    integer,
    interned,
    is_either,
    parts,
    sext,
    weighted,
    zext,
)
from btdsec.tracer.symbolic.words import field

NARROW = 16  # bits. Wider values may be floats, whose sign tricks are left as they are
_REBUILT = frozenset(
    ["mul", "and", "or", "xor", "shl", "shr", "sar", "zext", "sext", "zero", "lt", "ltu", "select", "clip"]
)


def _trailing_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1


class Slices:
    def __init__(self) -> None:
        self._whole: dict[Value, Value] = {}
        self._parts: dict[tuple[Value, int, int], Value] = {}

    def __call__(self, value: Any) -> Value:
        """The same integer, with each narrow part of it taken from where it came."""
        if isinstance(value, int) or (type(value) is Node and (value.op not in _REBUILT or value.reading is not value)):
            return value
        if value not in self._whole:
            self._whole[value] = self._rebuilt(value)
        return self._whole[value]

    def _rebuilt(self, value: Node | Linear) -> Value:
        if isinstance(value, Linear):
            return weighted([(self(node), factor) for node, factor in value.terms], value.const)
        op, args = value.op, value.args
        if op in ("zext", "sext") and args[1] <= NARROW:
            return apply(op, self.low(args[0], 0, args[1]), args[1])
        if op == "and" and args[1] in (0xFF, 0xFFFF):
            return zext(self.low(args[0], 0, args[1].bit_length()), args[1].bit_length())
        if op in ("shr", "sar") and args[1] in (16, 24) and _is_packed(args[0]):  # the top lane of a word
            return apply(args[0].op, self.low(args[0].args[0], args[1], 32 - args[1]), 32 - args[1])
        if op == "or" and (whole := self._from_halves(*args)) is not None:
            return whole
        return apply(op, *map(self, args))

    def _from_halves(self, lower: Value, upper: Value) -> Value | None:
        """A word whose halves were shuffled apart, or a product that was made by one instruction for each half."""
        if not (isinstance(upper, Linear) and [factor for _, factor in upper.terms] == [1 << 16]):
            return None
        half: Any = self.low(upper, 16, 16)
        if _is(half, "shr", "sar") and half.args[1] == 16:
            word = half.args[0]
            if self.low(lower, 0, 16) == self.low(word, 0, 16) and self.low(lower, 16, 16) == 0:
                return zext(word, 32)
        return None

    def low(self, value: Any, shift: int, bits: int) -> Value:
        """Something whose low `bits` bits are those of `value` from bit `shift` on."""
        if isinstance(value, int):
            return value >> shift
        key = value, shift, bits
        if key not in self._parts:
            found = self._of_sum(*key) if isinstance(value, Linear) else self._of_node(*key)
            self._parts[key] = apply("sar", self(value), shift) if found is None else found
        return self._parts[key]

    def _of_node(self, node: Node, shift: int, bits: int) -> Value | None:
        op, args = node.op, node.args
        if op in ("opaque", "exit") and bits <= NARROW and shift + bits <= 32:  # a lane that a loop carries
            lane = field(node if op == "exit" else args[0], shift, bits)
            return Node("opaque", lane) if _is(lane, "phi") else integer(lane)
        if node.reading is not node:
            return None
        if shift and not ceiling(node) >> shift:  # all its bits lie lower, as a narrow load's or a packed lane's do
            return 0
        if op in ("fetch", "table"):
            return _narrower_load(node, shift, bits)
        if op in ("zext", "sext"):
            if shift + bits <= args[1]:
                return self.low(args[0], shift, bits)
            if shift < args[1]:
                return apply(op, self.low(args[0], shift, args[1] - shift), args[1] - shift)
        if op in ("shr", "sar") and isinstance(args[1], int) and 0 <= args[1] <= 64 - shift - bits:
            return self.low(args[0], shift + args[1], bits)
        if op == "and" and isinstance(args[0], int) != isinstance(args[1], int):
            other, mask = args[::-1] if isinstance(args[0], int) else args
            kept = mask >> shift & (1 << bits) - 1
            if not kept & kept + 1:
                width = kept.bit_length()
                return width and (
                    self.low(other, shift, bits) if width == bits else zext(self.low(other, shift, width), width)
                )
        if op in ("and", "or", "xor") or (op == "mul" and not shift):
            a, b = (sext(arg >> shift, bits) if isinstance(arg, int) else self.low(arg, shift, bits) for arg in args)
            if op == "and" and bits <= NARROW and (masked := _masked(a, b, bits) or _masked(b, a, bits)):
                return masked
            if op == "or" and bits == NARROW and (halfword := _adjoining(a, b) or _adjoining(b, a)):
                return halfword
            return apply(op, *((a, b) if hash(a) <= hash(b) or op != "mul" else (b, a)))
        if op == "select":
            return apply(op, self(args[0]), self.low(args[1], shift, bits), self.low(args[2], shift, bits))
        return None

    def _of_sum(self, value: Linear, shift: int, bits: int) -> Value | None:
        if value.const == -1 and [factor for _, factor in value.terms] == [-1]:  # its bits, inverted
            return add(-1, self.low(add(-1, value, -1), shift, bits), -1)
        upper: Value = value.const >> shift
        below, rest = value.const & (1 << shift) - 1, []
        for node, factor in value.terms:
            zeros = _trailing_zeros(factor)
            if zeros < shift <= zeros + _masked_bits(node) and factor == 1 << zeros:
                upper = add(upper, self.low(node, shift - zeros, bits))
            elif zeros < shift:
                rest.append((node, factor))
            elif zeros < shift + bits:
                upper = add(upper, self.low(node, 0, shift + bits - zeros), factor >> shift)
        if not rest:
            return upper
        rest.sort(key=lambda term: _trailing_zeros(term[1]))
        ceilings = [ceiling(node) * factor if factor > 0 else 1 << 64 for node, factor in rest]
        node, factor = rest[-1]
        if factor == 1 << _trailing_zeros(factor) and below + sum(ceilings[:-1]) < factor:  # nothing carries into it
            return add(upper, self.low(node, shift - _trailing_zeros(factor), bits))
        return upper if below + sum(ceilings) < 1 << shift else None


def _is(value: Any, *ops: str) -> bool:
    return type(value) is Node and value.op in ops


def _is_packed(value: Any) -> bool:
    """Whether it is an extended word that was loaded, or put together from lanes."""
    if not _is(value, "zext", "sext") or value.args[1] != 32:
        return False
    word = value.args[0]
    return _is(word, "fetch", "table", "or") or any(factor % 0x100 == 0 for factor in parts(word)[0].values())


def _masked_bits(node: Node) -> int:
    """How many of its low bits a mask has cleared."""
    masks = [arg for arg in node.args if isinstance(arg, int) and arg] if node.op == "and" else []
    return max(map(_trailing_zeros, masks), default=0)


def _masked(mask: Value, lane: Value, bits: int) -> Value | None:
    """The choice that a comparison's mask makes between a lane and zero."""
    if not is_either(mask) or {sext(arm, bits) for arm in mask.args[1:]} != {0, -1}:
        return None
    return apply("select", mask.args[0], *[lane if sext(arm, bits) else 0 for arm in mask.args[1:]])


def _adjoining(lower: Any, upper: Any) -> Value | None:
    """The halfword whose two bytes a shuffle has moved side by side."""
    terms, const = parts(upper)
    if const or list(terms.values()) != [0x100] or not isinstance(lower, Node) or ceiling(lower) > 0xFF:
        return None
    return _halfword(lower, *terms)


def _halfword(first: Any, second: Any) -> Value | None:
    first, second = (x.args[0] if _is(x, "zext") and x.args[1] == 8 else x for x in (first, second))
    if isinstance(first, int) and isinstance(second, int):
        return first & 0xFF | (second & 0xFF) << 8
    if _is(first, "fetch") and first.args[2] == 1 and second is fetched(add(first.args[0], 1), *first.args[1:]):
        return fetched(first.args[0], first.args[1], 2)
    if _is(first, "select") and _is(second, "select") and first.args[0] == second.args[0]:
        a, b = map(_halfword, first.args[1:], second.args[1:])
        return None if a is None or b is None else apply("select", first.args[0], a, b)
    return first if _is(second, "shr", "sar") and second.args == (first, 8) else None


def _narrower_load(load: Node, shift: int, bits: int) -> Value | None:
    address, where, size = load.args
    needed = min(-(-bits // 8), size - shift // 8)
    if shift % 8 and shift % 8 + bits <= 8:  # some bits of one byte, such as its sign
        return apply("shr", _narrower_load(load, shift & -8, 8) or 0, shift % 8)
    if shift % 8 or needed not in (1, 2):
        return None
    address = add(address, shift // 8)
    if load.op == "fetch":
        return fetched(address, where, needed)
    return interned("table", address, where, needed)
