"""The recursion that follows a special case around loops."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from btdsec.tracer.summary.audit.fixpoint import Fixpoint

SIZE = 9
vertices = st.integers(0, SIZE - 1)


def reach_of(edges, calls):
    """A function from a vertex to the bits of all that it reaches."""
    memo = Fixpoint(lambda a, b: a | b)

    def reach(vertex):
        def compute():
            calls.append(vertex)
            return int(np.bitwise_or.reduce([1 << vertex, *[reach(to) for at, to in edges if at == vertex]]))

        return memo.get(vertex, compute, head=any(to == vertex <= at for at, to in edges))

    return reach


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(vertices, vertices), max_size=20), st.permutations(range(SIZE)))
def test_every_vertex_gets_all_that_it_reaches(edges, order):
    steps = np.eye(SIZE, dtype=bool)
    for edge in edges:
        steps[edge] = True
    expected, reach = np.linalg.matrix_power(steps, SIZE) @ (1 << np.arange(SIZE)), reach_of(edges, [])
    assert [reach(vertex) for vertex in order] == expected[list(order)].tolist()


def test_stores_that_all_feed_each_other_take_a_few_rounds():
    calls = []
    assert reach_of([(at, to) for at in range(20) for to in range(20)], calls)(0) == 2**20 - 1
    assert len(calls) <= 4 * 20
