"""Reads the rows of a collapsed DAG as formulas."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from btdsec.tracer.summary.formulas.abridging import MANY, leading_reads
from btdsec.tracer.summary.formulas.dag import READ, Dag
from btdsec.tracer.summary.formulas.extremes import untangled
from btdsec.tracer.summary.formulas.formula import Formula, Formulas, Term
from btdsec.tracer.summary.formulas.identities import idle_operand, simplified
from btdsec.tracer.summary.formulas.sums import Sums

LOWEST, LOWEST_HALF = 0xFF7F_FFFF, 0xC77F_E000  # as float32. A maximum starts from the one of its type


class _Addends(NamedTuple):
    """Some of the terms of all sums. Those of row r lie from `starts[r]` to `starts[r + 1]` in each column."""

    starts: memoryview
    columns: tuple[np.ndarray, np.ndarray, np.ndarray]  # what is added, its weight, and that weight's origin

    @staticmethod
    def of(sums: Sums, chosen: np.ndarray, added: np.ndarray) -> _Addends:
        starts = np.append(0, np.cumsum(chosen)).take(sums.starts)
        return _Addends(starts.data, (added[chosen], sums.weights[chosen], sums.origins[chosen]))


class FormulaReader:
    def __init__(self, dag: Dag, sums: Sums, make: Formulas, *, brief: bool = False) -> None:
        """If `brief`, a sum of many functions keeps only the one that reads furthest."""
        self._dag, self._make, self._brief = dag, make, brief
        self._linear, self._biases, reads = (
            sums.linear.data,
            sums.bias.astype(float, copy=False).data,
            dag.code[sums.terms] == READ,
        )
        self._reads = _Addends.of(sums, reads, dag.payload[sums.terms])
        self._others = _Addends.of(sums, ~reads, sums.terms)
        self._done: dict[int, Formula] = {}
        # The float that a conversion makes of a level. None for any other row.
        self.converted: Callable[[int], Formula | None] = lambda row: None
        self.chosen: Callable[[Formula], Formula] = lambda choice: choice  # with the levels that its test uncovers

    def formula(self, row: int) -> Formula:
        found = self._done.get(row)
        if found is None:
            found = self._done[row] = self._sum(row) if self._linear[row] else self._other(row)
        return found

    @cached_property
    def _leads(self) -> np.ndarray:
        return leading_reads(self._dag, self._others.columns[0])

    def _other(self, row: int) -> Formula:
        dag, make, op = self._dag, self._make, self._dag.op(row)
        if op == "constant":
            bits = dag.number(row)
            return make.constant(LOWEST if make.has_halves and bits & 0xFFFF_FFFF == LOWEST_HALF else bits)
        if op == "read":
            return make.read(dag.number(row))
        if op == "unknown":
            return make.of("unknown")
        if op in ("itof", "or") and (level := self.converted(row)):
            return level
        operands, todo = [], dag.operands(row)[::-1]
        while todo:
            operand = todo.pop()
            if op in ("fmax", "fmin") and dag.op(operand) == op:  # flatten a long chain in one pass
                todo += dag.operands(operand)
            else:
                operands.append(self.formula(operand))
        result = simplified(make, op, *operands)
        if extreme := untangled(result):
            return simplified(make, extreme[0], *extreme[1])
        if idle := idle_operand(op, operands, result):
            make.silenced.update(term for term, _ in idle.terms)
        return self.chosen(result) if op in ("select", "itof") else result

    def _sum(self, row: int) -> Formula:
        make, bias, terms, late = self._make, self._biases[row], [], []
        start, stop = self._others.starts[row], self._others.starts[row + 1]
        if self._brief and stop - start > MANY:
            start += int(self._leads[start:stop].argmax())
            stop = start + 1
        span = slice(start, stop)
        for other, weight, origin in zip(*[column[span].tolist() for column in self._others.columns], strict=True):
            inner = self.formula(other)
            if inner.bits is not None:
                bias += weight * inner.bias
            elif not self._linear[other] and len(inner.addresses) == 1 and not inner.terms:
                # A read that an identity has uncovered, or a level less its zero point.
                late.append((inner.anchor, weight * inner.weights[0], origin))
                bias += weight * inner.bias
                make.zero_points.update([int(-inner.bias)] * bool(make.levels))
            elif inner.bias >= 1 << 22 and self._dag.op(other) == "or":  # the large float is taken away again
                terms += [(term, weight * own) for term, own in inner.terms]
                late += [(at, weight * own, origin) for at, own in zip(inner.addresses, inner.weights, strict=True)]
                bias += weight * inner.bias
            else:
                terms += make.as_terms(inner, weight)
                if not weight:
                    make.silenced.update(term for term, _ in inner.terms if not _is_linear(term))
        start, stop = self._reads.starts[row], self._reads.starts[row + 1]
        columns = [column[start:stop] for column in self._reads.columns] if late or start < stop else []
        if late:
            columns = [np.concatenate(pair) for pair in zip(columns, zip(*late, strict=True), strict=True)]
        return make.sum(bias, terms, *columns)


def _is_linear(term: Term) -> bool:
    return term.op == "shared" and all(_is_linear(inner) for inner, _ in term.args[0].terms)
