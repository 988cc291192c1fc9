"""A register that a loop carries needs no table where the bits that are used have a closed form."""

import numpy as np
import pytest

from btdsec.tracer.symbolic import numeric
from btdsec.tracer.symbolic.demanded import Demanded
from btdsec.tracer.symbolic.substitution import rebuilt
from btdsec.tracer.symbolic.values import add, apply, interned, variable, zext

STEPS = {
    "a flag in its low byte": (lambda i, x: apply("or", apply("and", x, -256), apply("ltu", i, 3)), 8, True),
    "restored on one path": (lambda i, x: apply("select", apply("ltu", i, 2), x, zext(x, 32)), 32, True),
    "narrowed on one path": (lambda i, x: apply("select", apply("ltu", i, 2), x, zext(x, 8)), 32, False),
    "a true recurrence": (lambda i, x: apply("xor", add(i, x, 3), 5), 8, False),
}


@pytest.mark.parametrize(("step", "bits", "is_closed"), STEPS.values(), ids=STEPS)
def test_the_used_bits_of_a_recurrence(step, bits, is_closed):
    index, counter, register = variable("counter", None), variable("bound"), variable("bound")
    system = rebuilt("system", [None, counter, register, 0x7_1234_5678, step(counter, register)])
    whole = interned("recurrence", index, system)
    used = Demanded()(whole, (1 << bits) - 1)
    assert (used is not whole) == is_closed
    expected, got = (numeric.evaluate(value, {index: np.arange(7)}) & (1 << bits) - 1 for value in (whole, used))
    np.testing.assert_array_equal(got, expected)


def test_a_glance_gives_up_on_nested_tables(monkeypatch):
    def nested(start, depth):
        counter, register = variable("bound"), variable("bound")
        step = apply("xor", nested(register, depth - 1) if depth else add(counter, register, 3), counter)
        return rebuilt("recurrence", [5, rebuilt("system", [None, counter, register, start, step])])

    monkeypatch.setattr(numeric, "GLANCE", 20)
    found = []
    for depth in (0, 2):
        with numeric.glance():
            found.append(nested(1, depth))
    assert found == [nested(1, 0)] and isinstance(nested(1, 2), int)
