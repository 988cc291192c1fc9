"""ONNX and PyTorch compute the same thing for every operator and convention, and model.py reads well."""

import runpy

import numpy as np
import onnx
import pytest
import torch
from graphs import (
    add,
    assert_lowerings_agree,
    batch_for,
    concat,
    conv,
    cut,
    graph_of,
    matmul,
    mean,
    op,
    pad,
    pool,
    simplified,
    source,
    weights,
)
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from btdsec.graph.ir import Tensor, constant, reshape
from btdsec.graph.pytorch import lower
from btdsec.graph.runtime import evaluate
from btdsec.graph.to_onnx import export

seeded = settings(max_examples=80, deadline=None, derandomize=True, database=None)
randoms = st.randoms(use_true_random=False)


def agree(*outputs):
    graph = graph_of(*outputs)
    x = batch_for(graph)
    assert_lowerings_agree(graph, x, evaluate(graph, [x]))


@pytest.mark.parametrize("padding", [0, 1])
def test_an_average_that_rounds_up_is_written_so_that_runtimes_agree(padding):
    """onnxruntime 1.20 gets ceil_mode wrong together with count_include_pad."""
    y = pool("AveragePool", source(2, 8, 9), (3, 3), stride=2, pads=(padding,) * 4, ceil_mode=1, count_include_pad=1)
    graph = graph_of(y)
    (node,) = (node for node in export(graph).model().graph.node if node.op_type == "AveragePool")
    assert "count_include_pad" not in [attribute.name for attribute in node.attribute]
    x = batch_for(graph)
    expected = torch.nn.functional.avg_pool2d(torch.from_numpy(x), 3, 2, padding, ceil_mode=True)
    assert_lowerings_agree(graph, x, [expected.numpy()])


@seeded
@given(randoms)
def test_windows_with_any_geometry(random):
    rank, stride, dilation = random.randint(1, 2), random.randint(1, 3), random.randint(1, 2)
    x = source(4, *(random.randint(7, 10) for _ in range(rank)))
    kernel = tuple(random.randint(1, 4) for _ in range(rank))
    geometry = {"stride": stride, "dilation": dilation, "pads": tuple(random.randrange(k) for k in kernel * 2)}
    kind = random.choice(["Conv", "MaxPool", "AveragePool"])
    if kind == "Conv":
        return agree(conv(x, 6, kernel, group=random.randint(1, 2), **geometry))
    y = pool(kind, x, kernel, **geometry, ceil_mode=random.randint(0, 1), count_include_pad=random.randint(0, 1))
    assume(((np.array(y.shape[2:]) - 1) * stride < np.add(x.shape[2:], geometry["pads"][:rank])).all())
    agree(y)


@seeded
@given(randoms)
def test_transposed_convolutions(random):
    stride, kernel, dilation, groups = (random.randint(1, top) for top in (3, 4, 2, 2))
    before, after, extra = random.randrange(kernel), random.randrange(kernel), random.randrange(stride)
    length = 5 * stride + (kernel - 1) * dilation + 1 - before - after + extra
    attrs = {"strides": (stride,), "dilations": (dilation,), "pads": (before, after), "output_padding": (extra,)}
    inputs = (source(4, 6), weights(4, 6 // groups, kernel))
    y = Tensor("ConvTranspose", inputs, (1, 6, length), attrs | {"group": groups})
    simplified(add(op("Mul", y, weights(6, 1)), weights(6, 1)))


@pytest.mark.parametrize("size", [(8, 15), (7, 9), (3, 2)])
@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize(
    ("mode", "rounding"), [("nearest", "floor"), ("nearest", "round_prefer_ceil"), ("linear", "floor")]
)
def test_resizing(mode, rounding, transform, size):
    attrs = {"mode": mode, "nearest_mode": rounding, "coordinate_transformation_mode": transform}
    agree(Tensor("Resize", (source(2, 4, 5),), (1, 2, *size), attrs))


OTHERS = {
    "reflect": lambda x: pad(x, (0, 0, 0, 2), (0, 0, 0, 1), mode="reflect"),
    "edge": lambda x: pad(x, (0, 0, 1, 0), (0, 0, 2, 0), mode="edge"),
    "channels": lambda x: pad(x, (0, 1, 0, 0), (0, 2, 0, 0), 1.5),
    "backwards": lambda x: cut(x, 3, 3, -9, -2),
    "token": lambda x: concat(1, weights(1, 1, 4, 5), x),
    "gather": lambda x: Tensor("Gather", (x, constant([2, 0, 2], np.int64)), (1, 3, 3, 5), {"axis": 2}),
    "expand": lambda x: Tensor("Expand", (mean(x, 2),), x.shape),
    "attention": lambda x: Tensor("MatMul", (x, reshape(x, (1, 3, 5, 4))), (1, 3, 4, 4)),
    "precedence": lambda x: op("Div", op("Neg", add(x, 2)), op("Mul", add(op("Abs", x), 1), op("Pow", 2, x))),
    "mask": lambda x: Tensor("Cast", (op("And", op("Less", x, 1), op("Not", op("LessOrEqual", x, 0))),), x.shape),
    "identity": lambda x: x,
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_operators(name):
    agree(OTHERS[name](source(3, 4, 5)))


def test_several_outputs_keep_their_order_and_may_repeat():
    y = conv(source(3, 6, 6), 4)
    agree(op("Sin", y), y, weights(1, 3), y)


@pytest.fixture(scope="module")
def classifier():
    y = op("Max", add(conv(source(64, 8, 8), 128, stride=2, pads=(1, 1, 0, 0)), weights(128, 1, 1)), 0)
    return simplified(add(matmul(reshape(mean(y, 2, 3), (1, 128)), 10), weights(10)))


def test_model_py_reads_as_a_person_would_write_it(classifier):
    text = lower(classifier).source
    assert "self.conv1 = nn.Conv2d(64, 128, 3, stride=2, padding=1)\n" in text
    assert "nn.AdaptiveAvgPool2d(1)" in text
    assert "x = F.relu(self.conv1(x))\n" in text
    assert "reshape" not in text


def test_the_files_stand_alone(classifier, tmp_path):
    lower(classifier).save(tmp_path)
    export(classifier).save(tmp_path / "model.onnx")
    x = batch_for(classifier)
    module = runpy.run_path(str(tmp_path / "model.py"))["load"]()
    np.testing.assert_allclose(module(torch.from_numpy(x)).detach(), evaluate(classifier, [x])[0], rtol=1e-3, atol=1e-3)
    stored = {tensor.name: tensor for tensor in onnx.load(tmp_path / "model.onnx").graph.initializer}
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored["conv1.weight"]), module.conv1.weight.detach())


def test_text_in_an_attribute_never_becomes_code(tmp_path):
    marker = tmp_path / "ran"
    y = op("LeakyRelu", source(3), alpha=f'0) + open("{marker}", "w").write("')
    with pytest.raises(TypeError):
        lower(graph_of(y)).module()(torch.zeros(1, 3))
    assert not marker.exists()
