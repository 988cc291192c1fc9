"""Integer code as a function of one or two sums, to be evaluated at chosen values of those."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from btdsec.tracer.summary.levels.accumulators import EXACT
from btdsec.tracer.symbolic.arithmetic import compute
from btdsec.tracer.symbolic.memory import Memory


class Step(NamedTuple):
    op: str  # from `arithmetic`, or "gather", "constant" or "variable"
    args: tuple[int, ...]  # the numbers of other steps; a constant's value; a variable's position and its known bits


class Expressions:
    """Equal expressions get one number, so the elements of one channel share what is found out about it."""

    def __init__(self, constants: Memory) -> None:
        self._constants = constants
        self.steps: list[Step] = []
        self._numbers: dict[tuple[str, tuple[int, ...]], int] = {}
        self._swapped: dict[tuple[int, tuple[int, ...]], int] = {}

    def of(self, op: str, *args: int) -> int:
        number = self._numbers.setdefault((op, args), len(self.steps))
        if number == len(self.steps):
            self.steps.append(Step(op, args))
        return number

    def renumbered(self, number: int, positions: tuple[int, ...]) -> int:
        """The expression with each variable at a new position."""
        op, args = self.steps[number]
        if op == "constant" or positions == tuple(range(len(positions))):
            return number
        if (number, positions) not in self._swapped:
            inner = (positions[args[0]], args[1]) if op == "variable" else [self.renumbered(a, positions) for a in args]
            self._swapped[number, positions] = self.of(op, *inner)
        return self._swapped[number, positions]

    def fixed(self, number: int, position: int, value: int) -> int:
        """The expression of two variables with one held at a value, as an expression of the other."""
        return self._of_one(number, 1 - position, lambda _: self.of("constant", value))

    def tied(self, number: int, position: int, offset: int, shift: int) -> int:
        """In the variable at `position` alone, x, where the other is `(x + offset) >> shift`."""
        x = self.of("variable", 0, EXACT)
        other = self.of("sar", self.of("add", x, self.of("constant", offset)), self.of("constant", shift))

        def known_in(bits: int) -> int:
            noise = self.of("shl", self.of("or", x, self.of("constant", 1)), self.of("constant", bits))
            return other if bits == EXACT else self.of("add", other, noise)

        return self._of_one(number, position, known_in)

    def _of_one(self, number: int, kept: int, other: Callable[[int], int]) -> int:
        """With one of two variables replaced. `other` is given the number of its bits that are known."""
        done: dict[int, int] = {}
        for part in self.parts(number):
            op, args = self.steps[part]
            if op == "variable":
                done[part] = self.of(op, 0, args[1]) if args[0] == kept else other(args[1])
            else:
                done[part] = part if op == "constant" else self.of(op, *[done[arg] for arg in args])
        return done[number]

    def parts(self, number: int) -> list[int]:
        """The steps that it needs, each after its operands."""
        seen, todo = {number}, [number]
        while todo:
            op, args = self.steps[todo.pop()]
            new = set() if op in ("constant", "variable") else set(args) - seen
            seen |= new
            todo += new
        return sorted(seen)

    def constants(self, number: int) -> Iterator[int]:
        return (self.steps[part].args[0] for part in self.parts(number) if self.steps[part].op == "constant")

    def outline(self, number: int) -> tuple[str, ...]:
        """Its operations without their constants."""
        return tuple(sorted(op for part in self.parts(number) if (op := self.steps[part].op) != "constant"))

    def evaluate(self, number: int, values: Sequence[np.ndarray]) -> np.ndarray:
        """A variable's unknown upper bits are filled with noise, so that code which uses them fits nothing."""
        done: dict[int, Any] = {}
        for part in self.parts(number):
            op, args = self.steps[part]
            if op == "constant":
                done[part] = np.int64(args[0])
            elif op == "variable":
                x, bits = values[args[0]], args[1]
                done[part] = x if bits == EXACT else x + ((x * 0x2545F491 + 0x3C6EF372 | 1) << bits)
            elif op == "gather":
                size = int(done[args[1]]) if len(args) > 1 else 4
                found, known = self._constants.read(np.asarray(done[args[0]]), size)
                done[part] = np.where(known, found, done[args[0]] * 0x2545F491 >> 7)
            else:
                done[part] = compute(op, *[done[arg] for arg in args])
        return np.broadcast_to(done[number], np.broadcast_shapes(*[x.shape for x in values]))
