"""Symbolic machine values.

A register or a word of memory has no type until it is used, so moves build *raw* nodes that keep every
reading open. `integer` gives the reading as an integer: a linear form over interned nodes, in which equal
sums are equal objects and differences cancel. A value narrower than its container is its low bits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeGuard
from weakref import ref

from btdsec.tracer.symbolic.arithmetic import COMPARISONS, compute

DATA = "data"  # among the free variables of whatever depends on floats or on the contents of a tensor
LOADS = ("load", "fetch")  # a raw load, and its reading as an integer
_ONLY_DATA: frozenset[Any] = frozenset([DATA])
_NONE: frozenset[Any] = frozenset()
_HALF = 1 << 63


class Node:
    __slots__ = ("__weakref__", "args", "fields", "free", "op", "reading")

    def __init__(self, op: str, *args: Any) -> None:
        self.op = op
        self.args = args
        self.free = _ONLY_DATA
        self.reading: Value | None = None
        self.fields: dict[tuple[int, int], Value] | None = None  # those that have been taken from it

    def __repr__(self) -> str:
        """One level of it. `specification` names the operands, and `summary.printing` shows whole values."""
        shown = (f"{arg.op}(…)" if type(arg) is Node else arg if type(arg) in (int, str) else "…" for arg in self.args)
        return f"{self.op}({', '.join(map(str, shown))})"


class Linear(NamedTuple):
    terms: frozenset[tuple[Node, int]]
    const: int


Value: TypeAlias = int | Node | Linear
_interned: dict[tuple[Any, ...], ref[Node]] = {}  # a WeakValueDictionary would take longer than making the nodes


def wrap(number: int) -> int:
    return ((number + (1 << 63)) & 0xFFFF_FFFF_FFFF_FFFF) - (1 << 63)


def variable(op: str, *args: Any) -> Node:
    node = Node(op, *args)
    node.free, node.reading = frozenset([node]), node
    return node


def free(value: Any) -> frozenset[Any]:
    if type(value) is Node:
        return value.free
    if type(value) is Linear:
        return frozenset().union(*[node.free for node, _ in value.terms])
    return _NONE


def interned(op: str, *args: Any, bound: tuple[Node, ...] = ()) -> Node:
    known = _interned.get(key := (op, *args))
    if known is not None and (node := known()) is not None:
        return node
    node, variables = Node(op, *args), _NONE
    _interned[key] = ref(node, partial(_interned.pop, key))
    for arg in args:  # an operand's set is shared where it will do: most nodes add no variable
        if type(arg) is not int and not (own := arg.free if type(arg) is Node else free(arg)) <= variables:
            variables = own if variables <= own else variables | own
    node.free, node.reading = variables.difference(bound) if bound else variables, node
    return node


def parts(value: Value) -> tuple[dict[Node, int], int]:
    if isinstance(value, Linear):
        return dict(value.terms), value.const
    return ({}, value) if isinstance(value, int) else ({value: 1}, 0)


def linear(terms: dict[Node, int], const: int) -> Value:
    kept = [(node, own) for node, factor in terms.items() if (own := factor if abs(factor) < _HALF else wrap(factor))]
    const = wrap(const)
    if not kept:
        return const
    return kept[0][0] if len(kept) == 1 and kept[0][1] == 1 and not const else Linear(frozenset(kept), const)


def add(a: Value, b: Value, scale: int = 1) -> Value:
    """a + scale * b"""
    a, b = integer(a), integer(b)
    if isinstance(b, int):
        if isinstance(a, int):
            return wrap(a + scale * b)
        if isinstance(a, Linear) and (const := wrap(a.const + scale * b)):
            return Linear(a.terms, const)
        if isinstance(a, Node):
            return Linear(frozenset([(a, 1)]), const) if (const := wrap(scale * b)) else a
    (terms, const), (others, other) = parts(a), parts(b)
    for node, factor in others.items():
        terms[node] = terms.get(node, 0) + scale * factor
    return linear(terms, const + scale * other)


def weighted(addends: list[tuple[Value, int]], const: int) -> Value:
    """A sum of values times factors, in one pass."""
    terms: dict[Node, int] = {}
    for addend, scale in addends:
        if isinstance(value := integer(addend), Node):
            terms[value] = terms.get(value, 0) + scale
        elif isinstance(value, Linear):
            const += scale * value.const
            for node, factor in value.terms:
                terms[node] = terms.get(node, 0) + scale * factor
        else:
            const += scale * value
    return linear(terms, const)


def sub(a: Value, b: Value) -> Value:
    return add(a, b, -1)


def truncated(value: Value, bits: int) -> Value:
    """Something simpler with the same low bits."""
    value = integer(value)
    if isinstance(value, int):
        return as_signed(value, bits)
    if isinstance(value, Node) and bits > 1:
        return value.args[0] if value.op in ("zext", "sext") and value.args[1] >= bits else value
    terms, const = parts(value)
    if all(node.op not in ("zext", "sext") and abs(factor) < 1 << (bits - 1) for node, factor in terms.items()):
        return value if abs(const) < 1 << (bits - 1) else linear(terms, as_signed(const, bits))
    result: Value = as_signed(const, bits)
    for node, factor in terms.items():
        widened = node.op in ("zext", "sext") and node.args[1] >= bits
        result = add(result, node.args[0] if widened else node, as_signed(factor, bits))
    return result


def as_signed(number: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return ((number + half) & (2 * half - 1)) - half


def zext(value: Value, bits: int) -> Value:
    if bits >= 64:
        return integer(value)
    value = truncated(value, bits)
    if isinstance(value, int):
        return value & ((1 << bits) - 1)
    return value if _fits(value, bits) else interned("zext", value, bits)


def sext(value: Value, bits: int) -> Value:
    if bits >= 64:
        return integer(value)
    value = truncated(value, bits)
    if isinstance(value, int):
        return as_signed(value, bits)
    is_inside = _is_clip(value) and -1 << bits - 1 <= value.args[1] and value.args[2] < 1 << bits - 1
    return value if is_inside or _fits(value, bits - 1) else interned("sext", value, bits)


def is_either(value: Value) -> TypeGuard[Node]:
    """Whether it chooses between two constants, as a comparison's mask does."""
    return type(value) is Node and value.op == "select" and all(type(arm) is int for arm in value.args[1:])


def _is_clip(value: Value) -> TypeGuard[Node]:
    return type(value) is Node and value.op == "clip"


def _fits(value: Value, bits: int) -> bool:
    if not isinstance(value, Node):
        return isinstance(value, int) and 0 <= value < 1 << bits
    if value.op in ("select", "clip"):
        return all(isinstance(arm, int) and _fits(arm, bits) for arm in value.args[1:])
    return value.op in ("zero", "lt", "ltu", "flt", "fle", "feq") or (value.op == "zext" and value.args[1] <= bits)


def negation(condition: Value) -> Value:
    if isinstance(condition, Node) and condition.op == "select" and condition.args[1:] == (0, 1):
        return condition.args[0]
    return apply("select", condition, 0, 1)


def apply(op: str, *operands: Value) -> Value:
    """An integer operation from `arithmetic.INTEGER`."""
    args = [*map(integer, operands)]
    if op in _SIMPLER and (simpler := _SIMPLER[op](*args)) is not None:
        return simpler
    for arg in args:
        if not isinstance(arg, int):
            return interned(op, *args)
    return int(compute(op, *args))


def _select(condition: Value, a: Value, b: Value) -> Value | None:
    if isinstance(condition, int) or a == b:
        return a if condition != 0 else b
    if (a, b) == (1, 0) and _fits(condition, 1):
        return condition
    if isinstance(condition, Node) and condition.op == "select" and condition.args[1:] == (0, 1):
        return apply("select", condition.args[0], b, a)
    if not isinstance(a, Linear) and not isinstance(b, Linear):
        return None
    # An induction variable that both arms advance must stay outside the choice.
    common = linear(dict(parts(a)[0].items() & parts(b)[0].items()), 0)
    return None if common == 0 else add(common, apply("select", condition, sub(a, common), sub(b, common)))


def _clip(value: Value, low: int, high: int) -> Value | None:
    if type(value) is Node and value.op == "sext" and is_either(mask := value.args[0]):  # a pack narrows a mask
        return apply("select", mask.args[0], *[min(max(as_signed(k, value.args[1]), low), high) for k in mask.args[1:]])
    if _is_clip(value) and value.args[1] <= low <= high <= value.args[2]:
        return apply("clip", value.args[0], low, high)
    return value if low <= 0 and ceiling(value) <= high else None


def ceiling(value: Value) -> int:
    """A bound on a value that is never negative. For any other it is beyond int64."""
    if type(value) is not Node:
        return 1 << 64
    op, args = value.op, value.args
    if op == "and":
        return min((arg for arg in args if isinstance(arg, int) and arg >= 0), default=1 << 64)
    if op == "clip" and args[1] >= 0:
        return args[2]
    if op == "shr" and isinstance(args[1], int) and 0 < args[1] < 64:
        return ceiling(args[0]) >> args[1]
    return (1 << (args[1] if op == "zext" else 8 * args[2] if op in ("fetch", "table") else 64)) - 1


def _zero(a: Value) -> Value | None:
    return negation(a) if isinstance(a, Node) and _fits(a, 1) else None


def _and(a: Value, b: Value) -> Value | None:
    if isinstance(a, int):
        a, b = b, a
    if a == b or (b == 1 and _fits(a, 1)) or (isinstance(b, int) and not ~b & (1 << ceiling(a).bit_length()) - 1):
        return a
    return 0 if b == 0 else None


_SIMPLER: dict[str, Callable[..., Value | None]] = {
    "add": add,
    "zext": zext,
    "sext": sext,
    "select": _select,
    "clip": _clip,
    "zero": _zero,
    "and": _and,
    "or": lambda a, b: a if b == 0 or a == b else b if a == 0 else None,
    "xor": lambda a, b: a if b == 0 else 0 if a == b else sub(-1, a) if b == -1 else None,
    "mul": lambda a, b: add(0, a, b) if isinstance(b, int) else add(0, b, a) if isinstance(a, int) else None,
    "shl": lambda a, n: add(0, a, 1 << n) if isinstance(n, int) and 0 <= n < 64 else None,
    "shr": lambda a, n: a if n == 0 else None,
    "sar": lambda a, n: a if n == 0 else None,
}


def integer(value: Value) -> Value:
    if type(value) is not Node:
        return value
    if value.reading is None:
        read = _READINGS.get(value.op)
        reading = read(*value.args) if read else None
        value.reading = value if reading is None else reading
    return value.reading


def _high(pair: Value) -> Value:
    while isinstance(pair, Node) and pair.op == "spill":
        pair = pair.args[1]
    # An upper word that is known stays known, whatever lay beside it.
    return zext(pair.args[1], 32) if isinstance(pair, Node) and pair.op == "join" else apply("shr", pair, 32)


def _joined(low: Value, high: Value) -> Value:
    """A pair that is spilled and loaded again in each iteration must come back as itself, to be seen as invariant."""
    upper = integer(high)
    if type(upper) is Node and upper.op == "shr" and upper.args == (integer(low), 32):
        return upper.args[0]
    return add(zext(low, 32), upper, 1 << 32)


def _spill(loaded: Node, stored: Value) -> Value:
    words = loaded.args if loaded.op == "join" else (loaded,)
    # A pointer is no element, even in a slot of the stack that holds an array at another time.
    if not words[0].args[1].memory.in_array(words[0].args[0]) or DATA not in free(integer(stored)):
        return integer(stored)
    lower, *upper = (word.args[1].memory.fetched(*word.args) for word in words)
    return add(lower, upper[0], 1 << 32) if upper else lower


def _deposit(word: Value, value: Value, shift: int, bits: int) -> Value:
    return apply("or", apply("and", word, wrap(~(((1 << bits) - 1) << shift))), apply("shl", zext(value, bits), shift))


def is_literal(value: Value) -> bool:
    """Whether a word is an immediate or lies in read-only memory, as far as can be told without reading it."""
    if type(value) is not Node:
        return isinstance(value, int)
    if value.op == "load":
        address, site, _ = value.args
        segment = site.memory.segment(address & site.memory.mask) if isinstance(address, int) else None
        return segment is not None and not segment.writable
    if value.op == "spill" and value.args[0].op == "load":
        address, site, _ = value.args[0].args
        if site.memory.in_array(address):  # a loop may have written over the constant that was put there
            return False
    return value.op in ("spill", "bitwise", "join") and all(map(is_literal, value.args[value.op != "join" :]))


def _compared(op: str, a: Value, b: Value) -> Value | None:
    """A kernel that serves every layer tests its float parameters, and those tests are no branches on the data."""
    numbers = [integer(a), integer(b)] if is_literal(a) and is_literal(b) else [None]
    return int(compute(op, *numbers)) if all(isinstance(number, int) for number in numbers) else None


# A raw node that is not listed, or whose entry gives None, is its own reading: an atom that depends on data.
_READINGS: dict[str, Callable[..., Value | None]] = {
    "spill": _spill,
    "load": lambda address, site, size: site.memory.integer_at(address, site, size),
    "exit": lambda loop, value: loop.at_exit(value),
    "choice": lambda condition, a, b: apply("select", condition, a, b),
    "bitwise": apply,
    "join": _joined,
    "high": _high,
    "field": lambda value, shift, bits: zext(apply("shr", value, shift), bits),
    "deposit": _deposit,
    **{op: partial(_compared, op) for op in COMPARISONS},
}
