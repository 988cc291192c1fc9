"""Two ways of computing one curve are made alike. Two curves that differ anywhere are not."""

import numpy as np
import pytest

from btdsec.raising.sampling.canonical_activations import CanonicalActivations
from btdsec.tracer.summary.formulas.formula import Formulas
from btdsec.tracer.summary.formulas.identities import simplified

FIRST, SECOND = 0x1000, 0x1004


def shifted(make, x, bias):
    return make.sum(bias, (), x.addresses, x.weights, np.full(1, -1))


TESTS = {
    "equal": lambda make, x: make.of("feq", x, make.number(0.5)),
    "near": lambda make, x: make.of("flt", make.of("fabs", shifted(make, x, -3)), make.number(1e-4)),
    "beyond": lambda make, x: make.of("flt", make.number(1e5), x),
}


def respelt(second):
    make = Formulas([FIRST])
    spellings = CanonicalActivations(make)
    relu = spellings(make.of("fmax", make.read(FIRST), make.number(0)))
    return spellings(second(make, make.read(SECOND))).kind == relu.kind


def branching_relu(make, x):
    return make.of("select", make.of("flt", x, make.number(0)), make.number(0), x)


def test_a_branch_is_respelt_as_the_maximum_beside_it():
    assert respelt(branching_relu)


@pytest.mark.parametrize("test", TESTS)
def test_a_special_case_keeps_its_own_spelling(test):
    assert not respelt(
        lambda make, x: make.of("select", TESTS[test](make, x), make.number(99), branching_relu(make, x))
    )


def test_a_hard_swish_whose_3_went_into_the_bias():
    make = Formulas([FIRST])

    def total(bias):
        return make.sum(bias, (), np.array([FIRST, SECOND]), np.array([2.0, -5.0]), np.full(2, -1))

    def plus(x, bias):
        return make.sum(bias, make.as_terms(x, 1.0))

    def gated(x, shifted):
        gate = make.of("fmax", make.of("fmin", shifted, make.number(6)), make.number(0))
        return simplified(make, "fmul", x, gate)

    assert gated(plus(total(0.0), 2.5), plus(total(0.0), 5.5)) is gated(total(2.5), plus(total(2.5), 3.0))
