"""Finds the rows of a DAG that are weighted sums of a quantised tensor's elements.

Machine integers wrap around, and the bits above a value's width may hold anything. So each row has an *ideal* value,
computed without wrapping, and a number of low bits in which the machine agrees with it. An extension whose ideal value
fits its width makes the two agree in all 64.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from btdsec.tracer.arrays import distinct
from btdsec.tracer.summary.accesses.reachability import reached
from btdsec.tracer.summary.formulas.dag import CODES, CONSTANT, READ, Dag, codes_of
from btdsec.tracer.summary.formulas.formula import Levels
from btdsec.tracer.summary.formulas.sums import Edges, summed
from btdsec.tracer.symbolic.demanded import MAX_WEIGHT
from btdsec.tracer.symbolic.values import as_signed

EXACT = 64
MAX_STEPS = 24  # between a load and its place in a sum
ADD, MUL, SHL, ZEXT, SEXT = (CODES[name] for name in ("add", "mul", "shl", "zext", "sext"))
_EXTENDING, _COMMUTING = codes_of("zext", "sext"), codes_of("add", "mul")
_ADDING, _AFFINE = _EXTENDING | codes_of("add"), _EXTENDING | _COMMUTING | codes_of("shl")


class Accumulator(NamedTuple):
    reads: np.ndarray  # rows
    weights: np.ndarray
    origins: np.ndarray
    bias: int
    bits: int


def low_signed(numbers: np.ndarray, bits: np.ndarray | int) -> np.ndarray:
    return numbers << (EXACT - bits) >> (EXACT - bits)


class Accumulators:
    def __init__(self, dag: Dag, tensors: Sequence[Levels]) -> None:
        self._dag, live, size = dag, dag.live, len(dag.code)
        self.low, self.high = np.zeros((2, size), np.int64)  # of a read
        # A row that depends on one read is `scale * read + shift`.
        self._read, self._scale, self._shift, self._bits = np.zeros((4, size), np.int64)
        self._origin = np.full(size, -1)
        reads = live[dag.code[live] == READ]
        for tensor in tensors:
            own = reads[(dag.payload[reads] >= tensor.start) & (dag.payload[reads] < tensor.stop)]
            own = own[dag.size[own] == tensor.size]
            self._read[own], self._scale[own], self._bits[own] = own, 1, 8 * tensor.size
            self.low[own], self.high[own] = tensor.low, tensor.high
        self._follow_reads(live)
        self._collapse(live)
        self._members = ((self._read > 0) | self._sums.linear).data

    @property
    def zero_points(self) -> list[int]:
        """What is taken from the elements before a weight multiplies them."""
        rows = np.flatnonzero((self._origin >= 0) & (self._scale != 0) & (self._dag.code == MUL))
        return distinct(low_signed(-self._shift[rows] // self._scale[rows], 32))[:2].tolist()

    def __contains__(self, row: int) -> bool:
        return bool(self._members[row])

    def total(self, addends: list[int]) -> Accumulator:
        """The sum of some of its rows."""
        if len(addends) == 1 and self._read[row := addends[0]]:
            own = slice(row, row + 1)
            return Accumulator(
                self._read[own], self._scale[own], self._origin[own], int(self._shift[row]), int(self._bits[row])
            )
        sums, bias, bits = self._sums, 0, min([self._bits.item(row) for row in addends])
        todo = [row for row in addends if not self._read[row]]
        columns = [np.array([row for row in addends if self._read[row]], np.int64)]
        while todo:  # a partial sum that others use too is a term of its own
            head = todo.pop()
            terms = sums.terms[sums.starts[head] : sums.starts[head + 1]]
            is_single = self._read[terms] > 0
            columns.append(terms[is_single])
            todo += terms[~is_single].tolist()
            bias += int(sums.bias[head])
        rows = np.concatenate(columns)
        bias, narrowest = bias + int(self._shift[rows].sum()), int(self._bits[rows].min(initial=EXACT))
        bits = min(bits, narrowest) if narrowest < 32 else bits
        bits = min(bits, 32) if abs(bias) >= 1 << 31 else bits
        return Accumulator(self._read[rows], self._scale[rows], self._origin[rows], as_signed(bias, bits), bits)

    def _follow_reads(self, live: np.ndarray) -> None:
        code, (first, second) = self._dag.code, self._dag.args[:2]
        rows = live[_AFFINE[code[live]]]
        swapped = (code[first[rows]] == CONSTANT) & _COMMUTING[code[rows]]
        source, other = np.where(swapped, second[rows], first[rows]), np.where(swapped, first[rows], second[rows])
        waiting = np.stack([rows, source, other])[:, code[other] == CONSTANT]
        for _ in range(MAX_STEPS):
            ready = self._read[waiting[1]] > 0
            if not ready.any():
                break
            self._step(*waiting[:, ready])
            waiting = waiting[:, ~ready]

    def _step(self, rows: np.ndarray, source: np.ndarray, other: np.ndarray) -> None:
        code, number, read = self._dag.code[rows], self._dag.payload[other], self._read[source]
        scale, shift, bits = self._scale[source], self._shift[source], self._bits[source]
        extends, multiplies = (code == ZEXT) | (code == SEXT), (code == MUL) | (code == SHL)
        number = np.where(code == SHL, 1 << np.clip(number, 0, 62), number)
        bits = np.where(~extends & (number >> 31 == 1), np.minimum(bits, 32), bits)  # a negative 32-bit constant
        exact = extends & (bits >= number)
        bits = np.where(extends, np.minimum(bits, number), bits)
        factor = low_signed(np.where(multiplies, number, 1), bits)
        fits = (np.abs(factor) <= MAX_WEIGHT) & (np.abs(scale * factor) <= MAX_WEIGHT)
        scale = low_signed(scale * factor, bits)
        shift = low_signed(shift * factor + np.where(code == ADD, number, 0), bits)
        a, b = scale * self.low[read], scale * self.high[read]
        ends = np.minimum(a, b), np.maximum(a, b)
        span = 1 << np.minimum(bits, 62)
        floor = np.where(code == SEXT, -span // 2, 0)
        moved = (ends[0] + shift - floor & span - 1) + floor - ends[0]  # the shift that puts the lower end in range
        exact &= ends[1] + moved < floor + span
        self._read[rows], self._scale[rows] = np.where(fits, read, 0), scale
        self._shift[rows], self._bits[rows] = np.where(exact, moved, shift), np.where(exact, EXACT, bits)
        weighted = multiplies & (self._origin[source] < 0)
        self._origin[rows] = np.where(weighted, self._dag.origin[other], self._origin[source])

    def _collapse(self, live: np.ndarray) -> None:
        """Additions of such rows, and the extensions that 32-bit code puts between them."""
        dag, size = self._dag, len(self._dag.code)
        code, rest = dag.code, live[self._read[live] == 0]
        needed_whole = np.zeros(size, bool)
        needed_whole[dag.args.take(live[~_ADDING[code[live]]], 1)] = needed_whole[dag.roots] = True
        adds = rest[code[rest] == ADD]
        wraps = rest[_EXTENDING[code[rest]] & (dag.payload[dag.args[1, rest]] >= 32) & ~needed_whole[rest]]
        user = np.concatenate([adds, adds, wraps])
        operand = np.concatenate([dag.args[0, adds], dag.args[1, adds], dag.args[0, wraps]])
        known = (self._read > 0) | (code == CONSTANT)
        known[user] = True
        pure = ~reached(size, operand, user, distinct(operand[~known[operand]]))
        user, operand, wraps = user[pure[user]], operand[pure[user]], wraps[pure[wraps]]
        fixed, ones = code[operand] == CONSTANT, np.ones(len(user))
        large = fixed & (np.abs(dag.payload[operand]) >= 1 << 31)
        addends = np.where(fixed, low_signed(dag.payload[operand], 32), 0).astype(float)
        self._sums = summed(dag.uses, Edges(user, operand, ones, -ones, fixed, addends))
        wrapped = np.concatenate(
            [
                wraps[code[wraps] == ZEXT],
                operand[large | (~fixed & (self._read[operand] > 0) & (self._bits[operand] < EXACT))],
            ]
        )
        passes = code[user] != SEXT  # which restores the upper bits, as the sum fits a word
        self._bits[user] = np.where(reached(size, operand[passes], user[passes], wrapped)[user], 32, EXACT)
