"""Operators for a small tensor that fits no layer, written down from the formula of every element.

A compiler may keep a hidden layer in registers, or unroll a layer until no two elements look alike. Here the sums of
one depth become a matrix product and their functions an element-wise operator, so nothing is inferred from a sample.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from btdsec.graph.ir import FLOAT, Tensor, constant, elementwise, reshape
from btdsec.raising.operators.lifting import BOOL, COMPARISONS, EXTREMES, OPERATORS
from btdsec.raising.operators.views import INDEX, view
from btdsec.raising.sampling.sampled_tensor import require
from btdsec.raising.sampling.scope import Scope
from btdsec.tracer.summary.formulas.formula import Formula, Term

MAX_WEIGHTS = 1 << 22  # of one matrix, zeros included
MAX_STEPS = 400  # lists of formulas; one that is used at several depths is written down at each


def transcribed(formulas: Sequence[Formula], scope: Scope) -> Tensor:
    """A row that holds the value of each formula."""
    return _Transcriber(scope).sums(tuple(formulas))


class _Transcriber:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._done: dict[tuple[Formula, ...] | tuple[Term, ...], Tensor] = {}

    def sums(self, formulas: tuple[Formula, ...]) -> Tensor:
        if formulas not in self._done:
            require(len(self._done) < MAX_STEPS, "it is too irregular for its size")
            self._done[formulas] = self._sums(formulas)
        return self._done[formulas]

    def _sums(self, formulas: tuple[Formula, ...]) -> Tensor:
        parts, points = [], np.zeros((len(formulas), 0))
        for region in dict.fromkeys(r for formula in formulas for r in self._scope.regions_read(formula)):
            require(region.placed.tensor.dtype == FLOAT, "it does integer arithmetic on its data")
            taps, source = region.taps(points, formulas), reshape(region.placed.tensor, (1, region.placed.layout.size))
            parts.append(_weighted(source, taps.owner, taps.index, taps.weight, len(formulas)))
        if entries := [(row, *pair) for row, formula in enumerate(formulas) for pair in formula.terms]:
            rows, terms, weights = zip(*entries, strict=True)
            source, places = self._terms(terms)
            columns = np.array([places[term] for term in terms])
            parts.append(_weighted(source, np.array(rows), columns, np.array(weights), len(formulas)))
        bias = np.array([formula.bias for formula in formulas])
        return reduce(partial(elementwise, "Add"), parts + [_compact(bias)] * bool(bias.any() or not parts))

    def _terms(self, terms: Sequence[Term]) -> tuple[Tensor, dict[Term, int]]:
        """A row with each term once, and their places in it."""
        alike: defaultdict[tuple, list[Term]] = defaultdict(list)
        for term in dict.fromkeys(terms):
            alike[term.op, *[arg.bits is None for arg in term.args]].append(term)
        rows = tuple(self._applied(tuple(group)) for group in alike.values())
        require(len({row.dtype for row in rows}) == 1, "it does arithmetic on the result of a test")
        places = {term: place for place, term in enumerate(term for group in alike.values() for term in group)}
        return rows[0] if len(rows) == 1 else Tensor(
            "Concat", rows, (1, len(places)), {"axis": 1}, rows[0].dtype
        ), places

    def _applied(self, terms: tuple[Term, ...]) -> Tensor:
        op = terms[0].op
        require(op == "shared" or op in OPERATORS | COMPARISONS | EXTREMES, f"it applies {op}, which no operator does")
        if terms not in self._done:
            args = [self.sums(column) for column in zip(*[term.args for term in terms], strict=True)]
            tests = [arg.dtype == BOOL for arg in args]
            require(tests == [op == "select"] + [False] * (len(args) - 1), "it does arithmetic on the result of a test")
            if op in COMPARISONS:
                self._done[terms] = elementwise(COMPARISONS[op], *args, dtype=BOOL)
            elif op in OPERATORS:
                self._done[terms] = elementwise(OPERATORS[op], *args)
            else:
                self._done[terms] = args[0] if op == "shared" else reduce(partial(elementwise, EXTREMES[op]), args)
        return self._done[terms]


def _compact(values: np.ndarray) -> Tensor:
    return constant(values[0] if (values == values[0]).all() else values)


def _weighted(source: Tensor, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray, count: int) -> Tensor:
    """y[row] = the sum of weight * source[column] over its entries, which are in order of their rows."""
    if np.array_equal(rows, np.arange(count)) and (source.dtype == FLOAT or (weights == 1).all()):
        # A matrix would multiply its zeros with an exponential that has overflowed.
        picked = view(source, int(columns[0]), [(columns - columns[0]).astype(INDEX)])
        return picked if (weights == 1).all() else elementwise("Mul", picked, _compact(weights))
    require(source.dtype == FLOAT, "it does arithmetic on the result of a test")
    require(source.shape[1] * count <= MAX_WEIGHTS, "it is too irregular for its size")
    matrix = np.zeros((source.shape[1], count))
    np.add.at(matrix, (columns, rows), weights)
    return Tensor("MatMul", (source, constant(matrix)), (1, count))
