"""The curve of a formula that is a function of one other formula."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from btdsec.tracer.summary.arithmetic import COMPARISONS, REAL
from btdsec.tracer.summary.formula import Formula, Term

FUNCTIONS: dict[str, Any] = {**REAL, **COMPARISONS, "select": np.where, "shared": lambda x: x}


def curve(terms: Iterable[tuple[Term, float]], x: Formula, grid: np.ndarray) -> np.ndarray:
    """The sum of the terms, where `x` takes these values. It is NaN if they depend on anything else."""
    done: dict[Formula | Term, Any] = {x: grid}
    if x.term is not None:
        done[x.term] = grid

    def of_term(term: Term) -> Any:
        if term not in done:
            function = FUNCTIONS.get(term.op, lambda *args: np.nan)
            args = np.broadcast_arrays(*[of_formula(arg) for arg in term.args])
            done[term] = function.reduce(args) if term.op in ("fmax", "fmin") else function(*args)
        return done[term]

    def of_formula(formula: Formula) -> Any:
        if formula not in done:
            if len(formula.addresses) and not (
                len(x.addresses) == 1 and np.array_equal(formula.addresses, x.addresses)
            ):
                return np.nan
            own = formula.weights.sum() / x.weights[0] * (grid - x.bias) if len(formula.addresses) else 0
            done[formula] = formula.bias + own + sum([weight * of_term(term) for term, weight in formula.terms])
        return done[formula]

    with np.errstate(all="ignore"):
        return sum([weight * of_term(term) for term, weight in terms], np.zeros_like(grid))
