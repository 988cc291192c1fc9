"""Gives one activation one spelling.

A loop's vector body and its scalar tail may compute the same curve with differently arranged branches.
Their elements must come out alike, or they would pass for the pieces of a concatenation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from btdsec.tracer.summary.arithmetic import COMPARISONS, REAL
from btdsec.tracer.summary.formula import Formula, Formulas, Term
from btdsec.tracer.summary.sharing import WIDE

_REACH = np.geomspace(1e-2, 1e4, 97)
GRID = np.concatenate([-_REACH, _REACH])
CURVES = {**REAL, **COMPARISONS, "select": np.where, "shared": lambda x: x}
Terms = list[tuple[Term, float]]


class Spellings:
    def __init__(self, make: Formulas) -> None:
        self._make = make
        self._first: Formula | None = None
        self._known: list[tuple[np.ndarray, Terms, Formula]] = []
        self._inputs: dict[Term, Formula | None] = {}

    def __call__(self, formula: Formula) -> Formula:
        self._first = self._first or formula
        if formula.kind == self._first.kind:
            return formula
        if not self._known:
            self._respelt(self._first)
        return self._respelt(formula)

    def _input(self, formula: Formula) -> Formula:
        """The innermost formula of which this one is a function."""
        inputs = {self._term_input(term) for term, _ in formula.terms[:WIDE]}
        if len(formula.addresses) == 1:
            inputs.add(self._make.read(formula.anchor))
        only = inputs.pop() if len(inputs) == 1 and len(formula.addresses) <= 1 else None
        return only or formula

    def _term_input(self, term: Term) -> Formula | None:
        if term not in self._inputs:
            inputs = {self._input(arg) for arg in term.args[:WIDE] if arg.bits is None}
            self._inputs[term] = inputs.pop() if len(inputs) == 1 and term.op in CURVES else None
        return self._inputs[term]

    def _curve(self, terms: Terms, x: Formula) -> np.ndarray:
        def value(formula: Formula) -> np.ndarray:
            if formula is x:
                return GRID
            return formula.bias + formula.weights.sum() * GRID + self._curve(list(formula.terms), x)

        total = np.zeros_like(GRID)
        for term, weight in terms:
            args = [value(arg) for arg in term.args]
            total += weight * (CURVES[term.op].reduce(args) if term.op in ("fmax", "fmin") else CURVES[term.op](*args))
        return total

    def _moved(self, terms: Terms, old: Formula, new: Formula) -> Iterator[tuple[Term, float]]:
        def formula(own: Formula) -> Formula:
            if own is old or own.bits is not None:
                return new if own is old else own
            addresses = np.full(len(own.addresses), new.anchor)
            return self._make.sum(own.bias, self._moved(list(own.terms), old, new), addresses, own.weights, own.origins)

        for term, weight in terms:
            yield self._make.term(term.op, tuple([formula(arg) for arg in term.args])), weight

    def _respelt(self, formula: Formula) -> Formula:
        if not 0 < len(formula.terms) <= WIDE:
            return formula
        groups: defaultdict[Formula | None, Terms] = defaultdict(list)
        for term, weight in formula.terms:
            groups[self._term_input(term)].append((term, weight))
        terms = [
            (self._make.term(term.op, tuple([self._respelt(arg) for arg in term.args])), weight)
            for term, weight in groups.pop(None, [])
        ]
        for x, own in groups.items():
            terms += self._usual(own, x) if x else []
        return self._make.sum(formula.bias, terms, formula.addresses, formula.weights, formula.origins)

    def _usual(self, terms: Terms, x: Formula) -> Terms:
        with np.errstate(all="ignore"):
            curve = self._curve(terms, x)
        for known, spelling, old in self._known:
            finite = np.isfinite(curve) & np.isfinite(known)
            if (
                (old.kind, len(old.addresses) == 1) == (x.kind, len(x.addresses) == 1)
                and finite.mean() > 0.3
                and np.allclose(curve[finite], known[finite], 1e-5, 1e-6)
            ):
                return list(self._moved(spelling, old, x))
        if len(self._known) < WIDE:
            self._known.append((curve, terms, x))
        return terms
