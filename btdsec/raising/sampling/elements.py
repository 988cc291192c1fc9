"""Asks a summary for the formulas of one output's elements, and keeps the answers."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from btdsec.raising.layouts.layout import Layout
from btdsec.raising.sampling.sampled_tensor import Depth, Sampled, centre, flat
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.summary.formulas.formula import Formula, Formulas

LONG_SUM = 48  # weighted terms; beyond this, most samples are taken without their sums' earlier iterations
LONG_SUM_OF_LEVELS = 256  # there it saves less, since the zero point has to be found from whole sums
TERMS_AT_ONCE = 1 << 17
DEAR = 100  # operands in one element's formula; beyond this, the lines of samples are thinned
DEAR_LINE = 1 << 14  # operands on one line, beyond which they are too
Query = Callable[[np.ndarray, Depth], list[Formula]]  # at offsets in the buffer


def _weighted_terms(formula: Formula, seen: set[Formula]) -> int:
    if formula in seen:
        return 0
    seen.add(formula)
    located = formula.weights[formula.origins >= 0]
    own = len(located) if len(located) and np.ptp(located) else 0
    return max([own, *[_weighted_terms(arg, seen) for term, _ in formula.terms for arg in term.args]])


def _operands(formula: Formula) -> set[Formula]:
    """Those of the non-linear terms, each of which is an object to build. Weighted reads are not."""
    seen, todo = {formula}, [formula]
    while todo:
        new = {arg for term, _ in todo.pop().terms for arg in term.args} - seen
        seen |= new
        todo += new
    return seen


def is_dear(formula: Formula) -> bool:
    return len(_operands(formula)) > DEAR


def _is_fitted(formula: Formula) -> bool:
    """Whether a step in it was fitted to the values of a sum, which a part of that sum does not reach."""
    return any(term.op.startswith(("rescale", "lookup")) for own in _operands(formula) for term, _ in own.terms)


class Elements:
    def __init__(self, query: Query, long_sum: float, make: Formulas) -> None:
        self._query, self._long_sum, self._make = query, long_sum, make
        self._deep: dict[int, Formula] = {}
        self._shallow: dict[int, Formula] = {}
        self.longest = 0
        self._long_kinds: set[int] = set()

    @property
    def seen(self) -> list[Formula]:
        return [*self._deep.values(), *self._shallow.values()]

    def _ask(self, answers: dict[int, Formula], offsets: list[int]) -> list[Formula]:
        missing = [offset for offset in dict.fromkeys(offsets) if offset not in answers]
        step = max(TERMS_AT_ONCE // self.longest if self.longest and answers is self._deep else len(missing), 1)
        revisions = self._make.revisions
        for start in range(0, len(missing), step):
            own = missing[start : start + step]
            answers.update(zip(own, self._query(np.array(own), answers is self._deep), strict=True))
        if self._make.revisions != revisions:
            self._deep.clear()
            self._shallow.clear()
            return self._ask(answers, offsets)
        return [answers[offset] for offset in offsets]

    def at(self, offsets: list[int], deep: Depth) -> list[Formula]:
        if deep is None:
            return self._query(np.array(offsets), None)
        if deep or not self._long_kinds:
            formulas = self._ask(self._deep, offsets)
            self.longest = max(self.longest, self._make.filling)
            if len(offsets) == 1 and (length := _weighted_terms(formulas[0], set())) > LONG_SUM:
                self.longest = max(self.longest, length)
                if length > self._long_sum and not _is_fitted(formulas[0]):
                    self._long_kinds.add(formulas[0].kind)
            return formulas
        try:
            quick = dict(zip(offsets, self._ask(self._shallow, offsets), strict=True))
        except UnsupportedError:  # integer code may make sense only of a whole sum, as a carry between two words does
            self._long_sum, self._long_kinds = math.inf, set()
            return self._ask(self._deep, offsets)
        # An element whose last terms all meet padding has to be read in full.
        unlike = [offset for offset, formula in quick.items() if formula.kind not in self._long_kinds]
        quick.update(zip(unlike, self._ask(self._deep, unlike), strict=True))
        return [quick[offset] for offset in offsets]

    def sampled(self, layout: Layout) -> Sampled[Formula]:
        def fetch(points: np.ndarray, deep: Depth) -> list[Formula]:
            return self.at(layout.offsets(flat(points, layout.shape)).tolist(), deep)

        (base,) = fetch(centre(layout.shape)[None], True)
        cost = len(_operands(base))
        thin = cost > DEAR or cost * max(layout.shape) > DEAR_LINE
        return Sampled.of(layout.shape, fetch, thin=thin)
