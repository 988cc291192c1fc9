"""An address in its plainest form has the same value in every iteration."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from btdsec.tracer.summary.accesses.addresses import Addresses, split_offset
from btdsec.tracer.symbolic.loops import Loop
from btdsec.tracer.symbolic.numeric import evaluate
from btdsec.tracer.symbolic.values import add, apply, sext, weighted, zext

OUTER = Loop(None, None, True, 0, 0)
INNER = Loop(OUTER, None, True, 0, 0)
TRIPS = {OUTER: 40, INNER: 7}


def grid(loops):
    shape = tuple(TRIPS[loop] for loop in loops)
    return dict(zip([loop.counter for loop in loops], np.indices(shape, sparse=True), strict=True)), shape


def values(address):
    env, shape = grid([OUTER, INNER])
    return np.broadcast_to(evaluate(address, env), shape)


NUMBERS = st.sampled_from([-129, -3, -1, 1, 2, 5, 64, 127, 250, 2**31 - 20])
INDICES = st.recursive(
    st.sampled_from([OUTER.counter, INNER.counter]),
    lambda inner: (
        st.builds(add, inner, inner | NUMBERS, NUMBERS)
        | st.builds(apply, st.sampled_from(["sext", "zext"]), inner, st.sampled_from([8, 32]))
        | st.builds(apply, st.sampled_from(["and", "or", "sar"]), inner, st.sampled_from([1, 3, 8]))
    ),
    max_leaves=6,
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(INDICES)
def test_values_and_bounds_are_kept(address):
    addresses, expected = Addresses(TRIPS, grid), values(address)
    base, offset = split_offset(plain := addresses.plain(address))
    np.testing.assert_array_equal(values(plain), expected)
    if np.abs(expected.astype(float)).max() < 2**62:
        assert [end + offset for end in addresses.bounds(base)] == [expected.min(), expected.max()]


def test_unrolled_copies_of_a_split_counter_share_one_base():
    def copy(k):
        index = apply("or", zext(add(0, OUTER.counter, 8), 32), k)
        row = apply("sar", sext(index, 32), 4)
        return add(0, sext(weighted([(row, 16), (apply("and", index, 15), 1)], 0), 32), 4)

    plain = Addresses(TRIPS, grid).plain
    assert [plain(copy(k)) for k in range(1, 8)] == [add(4 * k, OUTER.counter, 32) for k in range(1, 8)]
