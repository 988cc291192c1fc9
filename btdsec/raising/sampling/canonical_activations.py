"""Gives each activation one canonical form.

A loop's vector body and its scalar tail may compute the same curve with differently arranged branches.
Their elements must come out alike, or they would pass for the pieces of a concatenation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, partial

import numpy as np

from btdsec.tracer.breakpoints import around_breakpoints
from btdsec.tracer.summary.formulas.curves import FUNCTIONS, curve, parts_of, switches
from btdsec.tracer.summary.formulas.formula import Formula, Formulas, Term
from btdsec.tracer.summary.formulas.identities import ordered
from btdsec.tracer.summary.formulas.sharing import WIDE

_REACH = np.geomspace(1e-2, 1e4, 97)
GRID = np.concatenate([-_REACH, _REACH])
Terms = list[tuple[Term, float]]


class CanonicalActivations:
    def __init__(self, make: Formulas) -> None:
        self._make = make
        self._first: Formula | None = None
        self._done: dict[Formula, Formula] = {}
        self._same_curve = cache(_same_curve)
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
            self._inputs[term] = inputs.pop() if len(inputs) == 1 and term.op in FUNCTIONS else None
        return self._inputs[term]

    def _moved(self, terms: Terms, old: Formula, new: Formula) -> Terms:
        done = {old: new}

        def formula(own: Formula) -> Formula:
            if own not in done and own.bits is None:
                addresses = np.full(len(own.addresses), new.anchor)
                done[own] = self._make.sum(own.bias, moved(own.terms), addresses, own.weights, own.origins)
            return done.get(own, own)

        def moved(pairs: Iterable[tuple[Term, float]]) -> Terms:
            return [(self._make.term(term.op, tuple(map(formula, term.args))), weight) for term, weight in pairs]

        return moved(terms)

    def _respelt(self, formula: Formula) -> Formula:
        if formula not in self._done:
            self._done[formula] = self._respell(formula)
        return self._done[formula]

    def _respell(self, formula: Formula) -> Formula:
        if not 0 < len(formula.terms) <= WIDE:
            return formula
        groups: defaultdict[Formula | None, Terms] = defaultdict(list)
        for term, weight in formula.terms:
            groups[self._term_input(term)].append((term, weight))
        terms = [
            (self._make.term(term.op, ordered(term.op, tuple([self._respelt(arg) for arg in term.args]))), weight)
            for term, weight in groups.pop(None, [])
        ]
        for x, own in groups.items():
            terms += self._usual(own, x) if x else []
        return self._make.sum(formula.bias, terms, formula.addresses, formula.weights, formula.origins)

    def _usual(self, terms: Terms, x: Formula) -> Terms:
        """These terms, which are a function of `x`, as that function was spelt when it was first seen."""
        values = curve(terms, x, GRID)
        for known, form, old in self._known:
            if (old.kind, len(old.addresses) == 1) == (x.kind, len(x.addresses) == 1) and _agree(values, known):
                usual = self._moved(form, old, x)
                if usual == terms or self._same_curve(tuple(self._moved(terms, x, old)), tuple(form), old):
                    return usual
        if len(self._known) < WIDE:
            self._known.append((values, terms, x))
        return terms


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    finite = np.isfinite(a) & np.isfinite(b)
    return finite.mean() > 0.3 and np.allclose(a[finite], b[finite], 1e-5, 1e-6)


def _same_curve(first: Sequence[tuple[Term, float]], second: Sequence[tuple[Term, float]], x: Formula) -> bool:
    """Whether two functions of `x` agree even where either changes its course. No sample would meet an equality."""
    both = [*first, *second]
    if any(part.op == "feq" and part.args[0] is not part.args[1] for part in parts_of(both, x)):
        return False
    points = around_breakpoints(partial(switches, both, x), GRID)
    return points is not None and _agree(curve(first, x, points), curve(second, x, points))
