"""Finds out whether the narrow elements of a stage are signed, unsigned or floats. A store does not say."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from btdsec.graph.ir import FLOAT
from btdsec.raising.audit import Audit, witnesses
from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.summary.formulas.formula import Term

TYPES = {1: ("int8", "uint8"), 2: ("int16", "float16", "uint16"), 4: ("float32",)}


def typed(audit: Callable[[np.dtype], Audit], size: int, stated: np.dtype | None = None) -> Audit:
    """The audit of the type under which the code makes most sense. Read with the wrong sign, a curve jumps."""
    if size == FLOAT.itemsize or stated == np.float16:
        return audit(stated or FLOAT)
    best, least = None, np.inf
    for dtype in sorted(map(np.dtype, TYPES[size]), key=lambda dtype: dtype != stated):
        roughness = _roughness(candidate := audit(dtype))
        if best is None or roughness < least:
            best, least = candidate, roughness
        if not least:
            break
    assert best is not None
    return best


def _roughness(audit: Audit) -> float:
    try:
        terms = [part for part in witnesses.parts(audit.some()) if isinstance(part, Term)]
    except BtdsecError:
        return np.inf
    if any(term.op == "htof" for term in terms):
        return np.inf
    tables = [[entry.bias for entry in term.args[2:]] for term in terms if term.op == "lookup"]
    return sum(float(np.abs(np.diff(table)).sum()) for table in tables)
