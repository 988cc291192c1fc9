"""Whatever index pattern a copy has, its operators move the same elements."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from btdsec.graph.ir import Graph, Tensor, elementwise, in_order
from btdsec.graph.runtime import evaluate
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.operators.views import view_of
from btdsec.raising.sampling.sampled_tensor import Sampled

shapes = st.lists(st.integers(2, 5), min_size=2, max_size=4).map(tuple)


def raised(shape, table):
    source = Tensor("Input", (), (1, *shape))
    result = view_of(source, Sampled.of(table.shape, lambda points, deep: table[tuple(points.T)].tolist()))
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(source.shape)
    (y,) = evaluate(Graph((source,), (elementwise("Abs", result),)), [x])
    np.testing.assert_array_equal(y[0], table)
    return {tensor.op for tensor in in_order([result])}


@settings(derandomize=True, max_examples=40, deadline=None)
@given(shapes, st.data())
def test_slices_and_transposes_need_no_gather(shape, data):
    table = np.arange(np.prod(shape)).reshape(shape)
    table = table[tuple(slice(data.draw(st.integers(0, 1)), None, data.draw(st.integers(1, 2))) for _ in shape)]
    assert "Gather" not in raised(shape, table.transpose(data.draw(st.permutations(range(len(shape))))))


def test_reflection_is_padding():
    table = np.pad(np.arange(24).reshape(2, 3, 4), ((0, 0), (1, 1), (2, 0)), "reflect")
    assert raised((2, 3, 4), table) == {"Input", "Pad"}


def test_any_other_order_is_gathered():
    assert "Gather" in raised((3, 4), np.random.default_rng(0).permutation(12).reshape(4, 3))


def test_a_blocked_layout_finds_each_element():
    layout, buffer = Layout((6, 2, 5), (2, 2, 5, 3), (0, 3, 1, 2)), np.arange(60)
    np.testing.assert_array_equal(layout.read(buffer).ravel(), layout.offsets(buffer))
    np.testing.assert_array_equal(layout.indices(layout.offsets(buffer)), buffer)
