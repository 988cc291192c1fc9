"""Reads the rows of a collapsed DAG as formulas."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from btdsec.tracer.summary.formulas.dag import CONSTANT, NAMES, READ, UNKNOWN, Dag
from btdsec.tracer.summary.formulas.extremes import untangled
from btdsec.tracer.summary.formulas.formula import Formula, Formulas, Term
from btdsec.tracer.summary.formulas.identities import idle_operand, simplified
from btdsec.tracer.summary.formulas.sums import Sums

MANY = 12
LOWEST, LOWEST_HALF = 0xFF7F_FFFF, 0xC77F_E000  # as float32. A maximum starts from the one of its type


class FormulaReader:
    def __init__(self, dag: Dag, sums: Sums, make: Formulas, *, brief: bool = False) -> None:
        """If `brief`, a sum of many functions keeps only the last."""
        self._dag, self._sums, self._make, self._brief = dag, sums, make, brief
        self._done: dict[int, Formula] = {}
        # The float that a conversion makes of a level. None for any other row.
        self.converted: Callable[[int], Formula | None] = lambda row: None

    def formula(self, row: int) -> Formula:
        if row not in self._done:
            self._done[row] = self._sum(row) if self._sums.linear[row] else self._other(row)
        return self._done[row]

    def _other(self, row: int) -> Formula:
        dag, make, code = self._dag, self._make, self._dag.code[row]
        if code == CONSTANT:
            bits = int(dag.payload[row])
            return make.constant(LOWEST if make.has_halves and bits & 0xFFFF_FFFF == LOWEST_HALF else bits)
        if code == READ:
            return make.read(int(dag.payload[row]))
        if code == UNKNOWN:
            return make.of("unknown")
        if NAMES[code] in ("itof", "or") and (level := self.converted(row)):
            return level
        operands, todo = [], dag.args[::-1, row].tolist()
        while todo:
            operand = todo.pop()
            if NAMES[code] in ("fmax", "fmin") and dag.code[operand] == code:  # flatten a long chain in one pass
                todo += dag.args[:2, operand].tolist()
            elif operand:
                operands.append(self.formula(operand))
        result = simplified(make, NAMES[code], *operands)
        if extreme := untangled(result):
            return simplified(make, extreme[0], *extreme[1])
        if idle := idle_operand(NAMES[code], operands, result):
            make.silenced.update(term for term, _ in idle.terms)
        return result

    def _sum(self, row: int) -> Formula:
        sums, make = self._sums, self._make
        span = slice(sums.starts[row], sums.starts[row + 1])
        rows, weights, bias = sums.terms[span], sums.weights[span], float(sums.bias[row])
        reads = self._dag.code[rows] == READ
        terms, late = [], []
        first = -1 if self._brief and (~reads).sum() > MANY else 0
        others = (column[~reads][first:].tolist() for column in (rows, weights, sums.origins[span]))
        for other, weight, origin in zip(*others, strict=True):
            inner = self.formula(other)
            if inner.bits is not None:
                bias += weight * inner.bias
            elif not sums.linear[other] and len(inner.addresses) == 1 and not inner.terms:
                # A read that an identity has uncovered, or a level less its zero point.
                late.append((inner.anchor, weight * inner.weights[0], origin))
                bias += weight * inner.bias
                make.zero_points.update([int(-inner.bias)] * bool(make.levels))
            elif NAMES[self._dag.code[other]] == "or" and inner.bias >= 1 << 22:  # the large float is taken away again
                terms += [(term, weight * own) for term, own in inner.terms]
                late += [(at, weight * own, origin) for at, own in zip(inner.addresses, inner.weights, strict=True)]
                bias += weight * inner.bias
            else:
                terms += make.as_terms(inner, weight)
                if not weight:
                    make.silenced.update(term for term, _ in inner.terms if not _is_linear(term))
        columns = [self._dag.payload[rows[reads]], weights[reads], sums.origins[span][reads]]
        if late:
            columns = [np.append(column, extra) for column, extra in zip(columns, zip(*late, strict=True), strict=True)]
        return make.sum(bias, terms, *columns)


def _is_linear(term: Term) -> bool:
    return term.op == "shared" and all(_is_linear(inner) for inner, _ in term.args[0].terms)
