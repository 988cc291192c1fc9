"""Formulas that mean the same must be the same object, however the code arranged them."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from btdsec.raising.sampling.sampled_tensor import Sampled
from btdsec.tracer.summary.formulas.formula import Formulas
from btdsec.tracer.summary.formulas.identities import simplified
from btdsec.tracer.summary.levels.guarded import unwrapped

MEANINGS = {"flt": np.less, "fmax": np.maximum, "fmin": np.minimum, "select": np.where, "shared": np.asarray}
BOUNDS = st.sampled_from([-2.0, 0.0, 1.0])
TESTS = st.tuples(st.just("flt"), st.just("x"), BOUNDS) | st.tuples(st.just("flt"), BOUNDS, st.just("x"))
CHOICES = st.recursive(
    st.just("x") | BOUNDS,
    lambda inner: (
        st.tuples(st.just("select"), TESTS, inner, inner) | st.tuples(st.sampled_from(["fmax", "fmin"]), inner, BOUNDS)
    ),
    max_leaves=6,
)


def test_a_mean_is_taken_away_alike_whether_it_or_its_sum_is_shared():
    make, addresses, nowhere = Formulas([0, 64]), np.arange(0, 32, 4), np.full(8, -1)

    def centred(inner, outer):
        mean = make.sum(0.0, (), addresses, np.full(8, inner), nowhere)
        return make.sum(0.0, make.as_terms(mean, -outer), addresses[:1], np.ones(1), nowhere[:1])

    assert centred(0.125, 1) is centred(1.0, 0.125)
    assert centred(0.125, 1) is not centred(0.25, 1)


def test_a_residual_that_was_carried_into_both_arms_of_a_clamp():
    make = Formulas(())
    residual, six = make.read(64), make.number(6)
    x = simplified(make, "fmax", make.read(4), make.number(0))
    arms = (make.combined(0, [(residual, 1), (arm, 1)]) for arm in (x, six))
    found = simplified(make, "select", simplified(make, "flt", x, six), *arms)
    assert found is make.combined(0, [(residual, 1), (simplified(make, "fmin", x, six), 1)])


def test_a_clamp_whose_ends_were_tested_in_both_orders():
    make = Formulas(())
    x, zero, six = make.read(4), make.number(0), make.number(6)
    above, below = simplified(make, "flt", zero, x), simplified(make, "flt", x, six)
    floored = simplified(make, "select", below, simplified(make, "fmax", x, zero), six)
    found = simplified(make, "select", above, capped := simplified(make, "fmin", x, six), floored)
    assert found is simplified(make, "fmax", capped, zero)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(CHOICES)
def test_nested_tests_against_constants_keep_their_value(tree):
    make, points = Formulas(()), np.arange(-3, 3.5, 0.5)

    def built(node):
        if isinstance(node, tuple):
            return simplified(make, node[0], *map(built, node[1:]))
        return make.read(4) if node == "x" else make.number(node)

    def meant(node):
        if isinstance(node, tuple):
            return MEANINGS[node[0]](*map(meant, node[1:]))
        return points if node == "x" else np.full_like(points, node)

    def value(formula):
        terms = (weight * reduce_term(term) for term, weight in formula.terms)
        return formula.bias + formula.weights.sum() * points + sum(terms)

    def reduce_term(term):
        args = list(map(value, term.args))
        return reduce(MEANINGS[term.op], args) if term.op in ("fmax", "fmin") else MEANINGS[term.op](*args)

    np.testing.assert_array_equal(value(built(tree)), meant(tree))


@pytest.mark.parametrize(("weight", "shape"), [(np.nextafter(0.1, 1), (1,)), (0.1001, (5,))])
def test_a_broadcast_shows_through_the_last_bit_of_a_double(weight, shape):
    make = Formulas(())

    def fetch(points, _):
        return [make.scaled(make.of("tanh", make.read(4)), weight if at == 2 else 0.1) for (at,) in points]

    assert Sampled.of((5,), fetch).narrowed().shape == shape


@pytest.mark.parametrize(("top", "fits"), [(127, True), (128, False)])
def test_a_clamp_that_became_a_branch_around_the_conversion_to_a_byte(top, fits):
    make = Formulas(())
    level, floor = simplified(make, "fmin", make.of("rint", make.read(4)), make.number(top)), make.number(-128)
    byte = make.of("sext", make.of("ftoi", level), make.constant(8))
    real = make.scaled(make.of("itof", make.of("add", byte, make.constant(10))), 0.25)
    choice = simplified(make, "select", simplified(make, "flt", floor, level), real, make.number(-29.5))
    clamped = make.combined(2.5, [(simplified(make, "fmax", level, floor), 0.25)])
    assert unwrapped(make, choice) is (clamped if fits else choice)
