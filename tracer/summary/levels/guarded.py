"""Undoes a clamp that a compiler has turned into a branch around the conversion to a byte and back.

`float(int8(max(x, -128)))` becomes `-128 < x ? float(int8(x)) : -128`. By itself the conversion could wrap around, so
it is read as no level. Under the branch's condition it cannot.
"""

from __future__ import annotations

import numpy as np

from btdsec.tracer.summary.formulas.formula import Formula, Formulas
from btdsec.tracer.summary.formulas.identities import bounded, simplified
from btdsec.tracer.summary.levels.bounds import whole_bounds
from btdsec.tracer.summary.levels.fitting import ENUMERATED
from btdsec.tracer.symbolic.arithmetic import compute


def unwrapped(make: Formulas, choice: Formula) -> Formula:
    """The choice without a conversion that changes nothing in the arm where it stands."""
    if not (term := choice.matches("select")) or not (test := bounded(term.args[0])):
        return choice
    (x, bound, is_floor), arms = test, [*term.args[1:]]
    is_whole, low, high = whole_bounds(x)
    for place, arm in enumerate(arms if is_whole else ()):
        start, stop = (bound.bias, high) if is_floor != place else (low, bound.bias)
        if stop - start <= ENUMERATED and [own.op for own, _ in arm.terms] == ["itof"] and not len(arm.addresses):
            (conversion, weight), values = arm.terms[0], np.arange(int(start), int(stop) + 1)
            results = _converted(conversion.args[0], x, values)
            if results is not None and len(offsets := {*(results - values).tolist()}) == 1:
                arms[place] = make.combined(arm.bias + weight * offsets.pop(), [(x, weight)])
    return choice if (*arms,) == term.args[1:] else simplified(make, "select", term.args[0], *arms)


def _converted(integer: Formula, x: Formula, values: np.ndarray) -> np.ndarray | None:
    """What some integer code gives for these values of x. None if it depends on anything else."""
    if (term := integer.matches("ftoi")) and term.args[0] is x:
        return values
    term = integer.matches("sext", "zext", "add", "clip")
    constants = [arg.bits for arg in term.args[1:]] if term else []
    if not term or None in constants or (inner := _converted(term.args[0], x, values)) is None:
        return None
    return np.asarray(compute(term.op, inner, *constants))
