"""Finds a rounding that is spelt out on a float's bits, as it is for a processor with no instruction for it.

Each spelling ends by giving its result the sign of its operand. The code in between is evaluated, and not matched.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from btdsec.tracer.symbolic.arithmetic import OPERATIONS, compute, to_bits, to_float
from btdsec.tracer.symbolic.values import Linear, Node, Value

SIGN, WORD = 0x8000_0000, 0xFFFF_FFFF
ROUNDINGS = ("rint", "floor", "ceil", "trunc")
REACH = 1 << 22  # from twice this on, every float is whole, and some spellings leave those to a test outside
BELOW_HALF = 0x3EFF_FFFF  # a summary has `roundf` as floor(x + 0.5), which in float32 is wrong for this one number
MAX_NODES = 400
_HALVES = np.concatenate([np.arange(1024) / 2, np.add.outer(2.0 ** np.arange(9, 22), [0, 0.5, 1.5]).ravel()])
_SIZES = np.concatenate([_HALVES, 1.37 ** np.arange(-40, 48)])
_POINTS = np.add.outer(to_bits(_SIZES[_SIZES > 0]), [-1, 0, 1]).ravel()
Simplify = Callable[[Value], Value]


class _Foreign(Exception):
    """The code depends on something besides its one operand."""


class _Function:
    """Code as a function of the bits of one float."""

    def __init__(self, plain: Simplify, resolve: Simplify, operand: Value | None, bits: np.ndarray) -> None:
        self._plain, self._resolve, self._done = plain, resolve, {operand: bits}
        self._visited = 0
        self.constants: set[int] = set()

    def __call__(self, value: Any) -> Any:
        value = self._plain(value)
        if isinstance(value, int):
            self.constants.add(value & WORD)
            return np.int64(value)
        if value not in self._done:
            self._visited += 1
            if self._visited > MAX_NODES:
                raise _Foreign
            self._done[value] = self._evaluated(value)
        return self._done[value]

    def _evaluated(self, value: Any) -> Any:
        if (isinstance(value, Linear) or value.reading is value) and (resolved := self._resolve(value)) != value:
            return self(resolved)
        if isinstance(value, Linear):
            return sum((compute("mul", self(node), factor) for node, factor in value.terms), self(value.const))
        op, *args = value.args if value.op == "bitwise" else (value.op.replace("choice", "select"), *value.args)
        if op == "load" and isinstance(args[0], int):
            number, known = args[1].memory.read(np.array([args[0]]), args[2])
            if known[0] and not args[1].memory.segment(args[0] & args[1].memory.mask).writable:
                return self(int(number[0]))
        if op not in OPERATIONS:
            raise _Foreign
        return compute(op, *map(self, args))


def _signed_like(half: Any, plain: Simplify, resolve: Simplify) -> Value | None:
    """x, if the value is the sign bit of x."""
    if type(half) is Node and half.op == "bitwise" and half.args[0] == "and":
        for operand, mask in (half.args[1:], half.args[:0:-1]):
            source = plain(mask)
            if isinstance(source, int) or (type(source) is Node and source.op == "load"):
                try:
                    if _Function(plain, resolve, None, _POINTS)(source) & WORD == SIGN:
                        return plain(operand)
                except _Foreign:
                    pass
    return None


def as_rounding(node: Node, plain: Simplify, resolve: Simplify) -> Node | None:
    """The rounding that an `or` of two words ends, if it has that one's values at ties and beside its own constants."""
    operand = next(filter(None, (_signed_like(plain(half), plain, resolve) for half in node.args[1:])), None)
    if operand is None:
        return None
    try:
        (survey := _Function(plain, resolve, operand, _POINTS[:1]))(node)
        points = np.append(_POINTS, np.add.outer(list(survey.constants), [-1, 0, 1]) & SIGN - 1)
        points = points[(to_float(points) < REACH) & (points != BELOW_HALF)]
        points = np.append(points, points | SIGN)
        values = to_float(_Function(plain, resolve, operand, points)(node))
    except _Foreign:
        return None
    return next((Node(op, operand) for op in ROUNDINGS if (values == to_float(compute(op, points))).all()), None)
