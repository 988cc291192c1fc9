"""Reads the rows of a collapsed DAG as formulas."""

from __future__ import annotations

import numpy as np

from btdsec.tracer.summary.formulas.dag import CONSTANT, NAMES, READ, UNKNOWN, Dag
from btdsec.tracer.summary.formulas.formula import Formula, Formulas, Term
from btdsec.tracer.summary.formulas.identities import idle_operand, simplified
from btdsec.tracer.summary.formulas.sums import Sums


class FormulaReader:
    def __init__(self, dag: Dag, sums: Sums, make: Formulas) -> None:
        self._dag, self._sums, self._make = dag, sums, make
        self._done: dict[int, Formula] = {}

    def formula(self, row: int) -> Formula:
        if row not in self._done:
            self._done[row] = self._sum(row) if self._sums.linear[row] else self._other(row)
        return self._done[row]

    def _other(self, row: int) -> Formula:
        dag, make, code = self._dag, self._make, self._dag.code[row]
        if code == CONSTANT:
            return make.constant(int(dag.payload[row]))
        if code == READ:
            return make.read(int(dag.payload[row]))
        if code == UNKNOWN:
            return make.of("unknown")
        operands, todo = [], dag.args[::-1, row].tolist()
        while todo:
            operand = todo.pop()
            if NAMES[code] in ("fmax", "fmin") and dag.code[operand] == code:  # flatten a long chain in one pass
                todo += dag.args[:2, operand].tolist()
            elif operand:
                operands.append(self.formula(operand))
        result = simplified(make, NAMES[code], *operands)
        if idle := idle_operand(NAMES[code], operands, result):
            make.silenced.update(term for term, _ in idle.terms)
        return result

    def _sum(self, row: int) -> Formula:
        sums, make = self._sums, self._make
        span = slice(sums.starts[row], sums.starts[row + 1])
        rows, weights, bias = sums.terms[span], sums.weights[span], float(sums.bias[row])
        reads = self._dag.code[rows] == READ
        terms, late = [], []
        for other, weight in zip(rows[~reads].tolist(), weights[~reads].tolist(), strict=True):
            inner = self.formula(other)
            if inner.bits is not None:
                bias += weight * inner.bias
            elif (
                not sums.linear[other]
                and len(inner.addresses) == 1
                and inner.weights[0] == 1
                and not inner.bias
                and not inner.terms
            ):
                late.append((inner.anchor, weight, -1))  # a read that an identity has uncovered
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
