"""Kernels are identified from their answers alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from loader_samples import RELAY, W1, W2, X, Y, compile_c, graph_file, params_file

import btdsec
from btdsec.graph.ir import FLOAT, Graph, Tensor, in_order
from btdsec.graph.rewrites import simplify
from btdsec.graph.runtime import evaluate
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.probing import weights
from btdsec.raising.probing.copies import Copy
from btdsec.raising.probing.identify import identify
from btdsec.raising.probing.probe import Probe
from btdsec.raising.sampling.sampled_tensor import Mismatch
from btdsec.tracer.program import Buffer

MAP = (4, 9, 14)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 3


def identified(function, *shapes, blind=False, constants=()):
    """The operators that are found for a function of tensors, once those are seen to give its numbers."""

    def run(arrays):
        return function(*(torch.tensor(x).reshape(1, *s) for x, s in zip(arrays, shapes, strict=True))).numpy().ravel()

    layouts = [Layout.plain((int(np.prod(shape)),) if blind else shape) for shape in shapes]
    sources = tuple(Placed(Buffer(own.size, FLOAT), Tensor("Input", (), (1, *own.shape)), own) for own in layouts)
    inputs = [3 * drawn(own.size + k)[: own.size].numpy() for k, own in enumerate(layouts)]
    found = identify(Probe(sources, run(inputs).size, run, lambda _: constants))
    found = found.raised() if isinstance(found, Copy) else found
    graph = Graph(tuple(source.tensor for source in sources), (found.layout.stored(found.tensor),))
    np.testing.assert_allclose(evaluate(graph, inputs)[0].ravel(), run(inputs), rtol=2e-4, atol=2e-4)
    return [tensor for tensor in in_order(simplify(graph).outputs) if tensor.inputs]


@settings(max_examples=20, derandomize=True, deadline=None, phases=["generate"])
@given(
    rows=st.integers(9, 17), columns=st.integers(9, 17), kernel=st.tuples(st.integers(2, 4), st.integers(1, 4)),
    stride=st.integers(1, 3), dilation=st.integers(1, 2), padding=st.integers(0, 1), groups=st.sampled_from([1, 2, 4]),
)  # fmt: skip
def test_a_convolution_comes_back_with_its_own_weights(rows, columns, kernel, stride, dilation, padding, groups):
    weight, bias = drawn(8, 4 // groups, *kernel), drawn(8)
    found = identified(
        lambda x: F.conv2d(x, weight, bias, stride, padding, dilation, groups).relu(), (4, rows, columns)
    )
    (convolution,) = (tensor for tensor in found if tensor.op == "Conv")
    np.testing.assert_allclose(convolution.inputs[1].value, weight, atol=1e-6)


@pytest.mark.parametrize("kernel", [(5, 5), (1, 3), (1, 1)])
def test_the_shape_of_a_flat_input_is_found(kernel):
    found = identified(lambda x: F.conv2d(x, drawn(8, 3, *kernel), stride=2, padding="valid"), (3, 13, 17), blind=True)
    assert next(tensor for tensor in found if tensor.op == "Conv").inputs[0].shape == (1, 3, 13, 17)


CASES = {
    "Clip": (lambda x: F.relu6(x * drawn(4, 1, 1) + drawn(1, 4, 1, 1)), [MAP]),
    "LeakyRelu": (lambda x: F.leaky_relu(F.conv2d(x, drawn(3, 4, 3, 3)), 0.1), [MAP]),
    "PRelu": (lambda x: F.prelu(x, drawn(4)), [MAP]),
    "Silu": (lambda x: F.silu(F.conv2d(x, drawn(3, 4, 3, 3), drawn(3))), [MAP]),
    "Gelu": (lambda x: F.gelu(x + drawn(4, 1, 1)), [MAP]),
    "Elu": (F.elu, [MAP]),
    "HardSwish": (F.hardswish, [MAP]),
    "Sigmoid": (lambda x: F.linear(x, drawn(5, 12), drawn(5)).sigmoid(), [(12,)]),
    "Relu": (lambda x, y: (F.conv2d(x, drawn(4, 4, 3, 3), drawn(4), padding=1) + y).relu(), [MAP, MAP]),
    "Mul": (lambda x, gate: x * gate, [MAP, (4, 1, 1)]),
    "MaxPool": (lambda x: F.max_pool2d(x, 3, 2, 1), [MAP]),
    "AveragePool": (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), [MAP]),
    "GlobalMaxPool": (lambda x: x.amax((2, 3)), [MAP]),
    "Softmax": (lambda x: x.softmax(1), [MAP]),
    "LogSoftmax": (lambda x: x.log_softmax(1), [(7,)]),
    "Concat": (lambda x, y: torch.cat([x, y], 1), [MAP, (2, 9, 14)]),
    "Pad": (lambda x: F.pad(x, (1, 2, 1, 0), value=0.5), [MAP]),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_comes_back_under_its_name(name):
    assert name in [tensor.op for tensor in identified(CASES[name][0], *CASES[name][1])]


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_matrix_is_read_from_memory(order, monkeypatch):
    matrix = drawn(600, 500)
    memory = np.concatenate([np.ones(77, "f4"), matrix.numpy().ravel(order)])
    monkeypatch.setattr(weights, "MAX_PROBED", 0)
    (linear,) = identified(lambda x: F.linear(x, matrix, drawn(600)), (500,), constants=[memory])
    np.testing.assert_array_equal(linear.inputs[1].value, matrix)
    with pytest.raises(Mismatch, match="too many to probe"):
        identified(lambda x: F.linear(x, matrix), (500,))


@pytest.mark.parametrize("function", [torch.sin, lambda x: x.sort(-1).values, lambda x: F.layer_norm(x, x.shape[-1:])])
def test_what_it_does_not_know_is_not_taken_for_something_else(function):
    with pytest.raises(Mismatch):
        identified(function, MAP)


def test_a_kernel_that_cannot_be_summarised_is_probed(tmp_path):
    skipping = "for (int i = 0; i < 21; i++) { while (i < 20 && x[i] == 0) i++; s += w[21 * o + i] * x[i]; }"
    source = RELAY.replace("for (int i = 0; i < 21; i++) s += w[21 * o + i] * x[i];", skipping)
    (tmp_path / "model.json").write_bytes(graph_file())
    (tmp_path / "model.params").write_bytes(params_file(p0=W1, p1=W2))
    with btdsec.decompile(compile_c(source, tmp_path / "model.so")) as recovered:
        assert [kernel["method"] for kernel in recovered.report["kernels"]] == ["probes", "summary"]
        np.testing.assert_allclose(recovered.module(torch.tensor(X)[None])[0], Y, rtol=1e-4)
