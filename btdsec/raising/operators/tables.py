"""An activation that is kept as a table of floats, at an index that is a float's whole part."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from btdsec.graph.ir import Tensor, constant, elementwise
from btdsec.graph.stored import Stored, WeightAddresses
from btdsec.raising.operators.views import INDEX
from btdsec.raising.sampling.sampled_tensor import Sampled, require
from btdsec.tracer.summary.formulas.formula import Formula, Term
from btdsec.tracer.summary.levels.bounds import whole_bounds
from btdsec.tracer.symbolic.arithmetic import FLOAT_SIZE, INTEGER, compute, to_float
from btdsec.tracer.symbolic.memory import Memory

MAX_ENTRIES = 1 << 16


def _steps(load: Term) -> list[Term]:
    """Those from a load's address down to the first that is no integer operation with a constant."""
    steps, operands = list[Term](), [load.args[0]]
    while len(operands) == 1 and (term := operands[0].term):
        steps.append(term)
        operands = [arg for arg in term.args if arg.bits is None] if term.op in INTEGER else []
    return steps


def is_table(load: Term | Formula) -> bool:
    return isinstance(load, Term) and load.op == "gather" and [step.op for step in _steps(load)[-1:]] == ["ftoi"]


def _addresses(load: Term) -> tuple[int, np.ndarray]:
    """The lowest index, and the address for each from there on."""
    *steps, conversion = _steps(load)
    _, low, high = whole_bounds(conversion.args[0])
    require(high - low < MAX_ENTRIES, "it looks values up at an index that nothing bounds")
    addresses = np.arange(math.trunc(low), math.trunc(high) + 1)
    for step in reversed(steps):
        addresses = compute(step.op, *[addresses if arg.bits is None else arg.bits for arg in step.args])
    return math.trunc(low), addresses


def looked_up(sampled: Sampled[Term], constants: Memory, lift: Callable[[Sampled[Formula]], Tensor]) -> Tensor:
    first, addresses = _addresses(sampled.values[0])
    others = map(_addresses, sampled.values)
    require(
        all(own == first and np.array_equal(at, addresses) for own, at in others), "its elements use different tables"
    )
    bits, known = constants.read(addresses, FLOAT_SIZE)
    require(known.all(), "it looks values up in a tensor that is not constant")
    index = elementwise("Cast", lift(sampled.map(lambda load: _steps(load)[-1].args[0])), dtype=INDEX)
    index = elementwise("Add", index, constant(-first, INDEX)) if first else index
    table = constant(to_float(bits), stored=(Stored(WeightAddresses.of(addresses[None] & constants.mask)),))
    return Tensor("Gather", (table, index), index.shape, {"axis": 0})
