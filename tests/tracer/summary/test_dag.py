"""A constant mask is folded away only where it keeps or clears a whole word."""

import numpy as np
import pytest

from btdsec.tracer.summary.formulas import dag
from btdsec.tracer.symbolic.memory import Memory


@pytest.mark.parametrize(("mask", "op"), [(0, "constant"), (0xFFFF_FFFF, "read"), (-1 << 32, "and"), (7 << 32, "and")])
def test_a_mask_of_64_bits_is_not_taken_for_its_lower_word(mask, op):
    builder = dag.Builder()
    read = builder.add(dag.READ, 1, np.array([0x1000]), 4)
    built = builder.finish(builder.add(dag.CODES["and"], 1, read, builder.constant(mask, 1)), Memory((), 64))
    assert built.op(built.roots[0]) == op
