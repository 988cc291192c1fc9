"""A piece of code as a function of one float, to be evaluated or rebuilt."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from btdsec.tracer.symbolic.arithmetic import INTEGER, OPERATIONS, compute, to_bits
from btdsec.tracer.symbolic.values import DATA, LOADS, Linear, Node, Value, apply, free, weighted
from btdsec.tracer.symbolic.words import choice

WORD = 0xFFFF_FFFF
MAX_NODES = 400


class TooLargeError(Exception):
    """The code has more than MAX_NODES steps, so it is no small function of one number."""


class Simplifier(NamedTuple):
    plain: Callable[[Value], Value]  # skips copies
    resolve: Callable[[Value], Value]  # gives an integer in terms of counters

    def __call__(self, value: Any) -> Any:
        value = self.plain(value)
        if isinstance(value, Linear) or (type(value) is Node and value.reading is value):
            resolved = self.resolve(value)
            return value if self.plain(resolved) == value else self(resolved)
        return value

    def constant(self, value: Any) -> int | None:
        """The bits of an immediate, or of a word in read-only memory."""
        value = self(value)
        if type(value) is Node and value.op == "load" and isinstance(value.args[0], int):
            address, site, size = value.args
            segment = site.memory.segment(address & site.memory.mask)
            return (
                None if segment is None or segment.writable else int(site.memory.read(np.array([address]), size)[0][0])
            )
        return value if isinstance(value, int) else None


def _step(node: Node) -> tuple[str, tuple[Any, ...]]:
    return (node.args[0], node.args[1:]) if node.op == "bitwise" else (node.op.replace("choice", "select"), node.args)


class Evaluation:
    """The values of code where `operand` has these bits. Anything else that it reads gets an arbitrary float."""

    def __init__(self, simple: Simplifier, operand: Value, bits: np.ndarray) -> None:
        self._simple, self._done, self._visited = simple, {operand: bits}, 0
        self.constants: set[int] = set()
        self.others: list[Node] = []
        self.reads_table = False

    def __call__(self, value: Any) -> Any:
        if (number := self._simple.constant(value := self._simple(value))) is not None:
            self.constants.add(number & WORD)
            return np.int64(number)
        if value not in self._done:
            self._visited += 1
            if self._visited > MAX_NODES:
                raise TooLargeError
            self._done[value] = self._evaluated(value)
        return self._done[value]

    def _evaluated(self, value: Any) -> Any:
        if isinstance(value, Linear):
            return sum((compute("mul", self(node), factor) for node, factor in value.terms), self(value.const))
        op, args = _step(value)
        if op in OPERATIONS:
            return compute(op, *map(self, args))
        if op in LOADS and DATA in free(address := self._simple.resolve(args[0])) and np.size(at := self(address)) > 1:
            self.reads_table = True
            return args[1].memory.read(at, args[2])[0]
        self.others.append(value)
        return to_bits([0.3 + 0.618 * len(self.others) % 1])


def replaced(simple: Simplifier, root: Value, old: Value, new: Value) -> Value:
    """The code with one operand in place of another. The parts that do not use it stay the same nodes."""
    done = {old: new}

    def visit(value: Any) -> Value:
        if (value := simple(value)) not in done:
            done[value] = value if isinstance(value, int) else rebuilt(value)
        return done[value]

    def rebuilt(value: Any) -> Value:
        if isinstance(value, Linear):
            return weighted([(visit(node), factor) for node, factor in value.terms], value.const)
        op, args = _step(value)
        if op in LOADS and DATA in free(address := simple.resolve(args[0])) and visit(address) != simple(address):
            return Node("load", visit(address), *args[1:])
        if op not in OPERATIONS or (operands := list(map(visit, args))) == [simple(arg) for arg in args]:
            return value
        if value.op == "choice":
            return choice(*operands)
        return apply(op, *operands) if value.op in INTEGER else Node(value.op, *value.args[: -len(args)], *operands)

    return visit(root)
