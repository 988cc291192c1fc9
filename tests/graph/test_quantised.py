"""Quantised code becomes layers that keep 8-bit weights, and that agree on every bit in ONNX and in PyTorch."""

import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from graphs import add, graph_of, mul, op, operators, pad, pool, rng, source, weights
from levels import cast, convolve, fixed_point_network, grid, rescale, rescaled, saturate

from btdsec.graph.from_onnx import read_graph
from btdsec.graph.ir import Tensor, constant, reshape, transpose
from btdsec.graph.ops import SCHEMES
from btdsec.graph.pytorch import lower
from btdsec.graph.rewrites import simplify
from btdsec.graph.runtime import evaluate
from btdsec.graph.specification import check
from btdsec.graph.to_onnx import export


def every_view(raw, x):
    """The simplified graph, and the answers of its ONNX file, its module, and the module read back from that file."""
    check(graph := simplify(raw))
    model = export(graph).model()
    onnx.checker.check_model(model, full_check=True)
    answers = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"input": x})
    check(again := simplify(read_graph(model)))
    return graph, answers + [lower(form).module()(torch.from_numpy(x)).numpy() for form in (graph, again)]


def assert_exact(raw, x, expected):
    graph, answers = every_view(raw, x)
    assert len(np.unique(expected)) > 3
    for answer in (*evaluate(raw, [x]), *answers):
        np.testing.assert_array_equal(answer, expected)
    return graph


def some_bytes(*shape):
    return rng.integers(-128, 128, shape).astype(np.int8)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_rounds_ties_and_negative_sums_as_integers_do(scheme):
    x, bias = rng.integers(-(2**12), 2**12, (3, 4, 200)), rng.integers(-99, 99, (4, 1))
    multiplier = np.array([[2**30], [2**30], [1234567891], [2**31 - 1]])
    multiplier = np.array([[1], [2], [9], [4]]) if scheme in ("divide", "truncate") else multiplier
    shift = np.array([[0], [1], [3], [5]]) + 31 * (scheme in ("single", "floor"))
    raw = graph_of(rescale(source(4, 200), scheme, bias, multiplier, shift))
    assert_exact(raw, x.astype(np.float32), rescaled(scheme, x + bias, multiplier, shift))


@pytest.mark.parametrize("scheme", ["double", "single"])
def test_a_fixed_point_network_is_exact_and_reads_as_layers(scheme):
    raw, reference = fixed_point_network(scheme)
    x = some_bytes(5, *raw.inputs[0].shape[1:])
    graph = assert_exact(raw, x, reference(x))
    assert [name for name in operators(graph) if "Conv" in name or "Linear" in name] == ["QuantConv"] * 2 + [
        "QuantLinear"
    ]
    assert not {"Max", "Min", "Pad"} & set(operators(graph))
    lowered = lower(graph)
    assert f'Rescale("{scheme}"' in lowered.source
    assert lowered.weights["conv1.weight"].dtype == lowered.weights["fc1.weight"].dtype == np.int8


def test_sums_past_float32_stay_exact():
    weight, x = np.abs(grid(6000, 4)).clip(100), rng.integers(200, 256, (8, 6000)).astype(np.uint8)
    sums = x.astype(np.int64) @ weight.astype(np.int64)
    product = Tensor("MatMul", (cast(source(6000, dtype="uint8")), constant(weight)), (1, 4))
    _, answers = every_view(graph_of(rescale(product, "single", -sums[0])), x)
    assert sums.min() > 2**26
    for answer in answers:
        np.testing.assert_array_equal(answer, sums - sums[0])


ROUNDINGS = {
    "even": lambda x: op("Round", x),
    "floor": lambda x: op("Floor", x),
    "up": lambda x: op("Floor", add(x, 0.5)),
    "truncate": lambda x: mul(op("Sign", x), op("Floor", op("Abs", x))),
    "away": lambda x: mul(op("Floor", add(op("Abs", x), 0.5)), op("Sign", x)),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("zero_first", [False, True])
def test_a_float_rescale_keeps_its_own_products(rounding, zero_first):
    weight = rng.integers(0, 256, (6, 3, 3, 3)) - 100  # unsigned, less its zero point
    sums = convolve(pad(cast(source(3, 20, 20, dtype="int8")), (0, 0, 1, 1), (0, 0, 1, 1), value=9), weight)
    real = op("Div", mul(add(sums, rng.integers(-999, 999, (6, 1, 1))), 0.001), 0.3)  # many ties, but for rounding
    y = ROUNDINGS[rounding](saturate(real, -7)) if zero_first else saturate(ROUNDINGS[rounding](real), -7)
    raw, x = graph_of(cast(y, "int8")), some_bytes(6, 3, 20, 20)
    graph = assert_exact(raw, x, evaluate(raw, [x])[0])
    assert operators(graph) == ["Cast", "QuantConv", "Dequantize", "Quantize", "Cast"]
    assert graph.outputs[0].inputs[0].attrs["rounding"] == rounding


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_grid_is_found_again_in_real_weights(per_channel):
    def requantised(x, scale, zero):
        return add(mul(saturate(op("Round", op("Div", x, scale)), zero), scale), -zero * np.float32(scale))

    first, second = grid(8, 3, 3, 3), grid(128, 5)
    first[:, 0, 0, 0], second[0] = 127, -127
    scales = rng.uniform(1e-3, 2e-3, (8 if per_channel else 1, 1, 1, 1))
    y = convolve(requantised(source(3, 8, 8), 0.031, 3), first * scales, pads=(1, 1, 1, 1))
    y = requantised(add(y, weights(8, 1, 1)), 0.023, -20)
    y = requantised(op("Div", y, add(op("Exp", op("Neg", y)), 1)), 0.017, -110)
    y = reshape(transpose(pool("MaxPool", y, (2, 2), stride=2), (0, 2, 3, 1)), (1, 128))
    raw = graph_of(requantised(Tensor("MatMul", (y, constant(second * 1.3e-3)), (1, 5)), 0.05, 0))
    x = rng.normal(size=(20, 3, 8, 8)).astype(np.float32)
    graph, answers = every_view(raw, x)
    np.testing.assert_array_equal(lower(graph).weights["conv1.weight"], first)
    assert {"QuantConv", "QuantLinear", "Silu"} <= set(operators(graph))
    for answer in answers:
        assert np.isclose(answer, evaluate(raw, [x])[0]).all(axis=1).mean() >= 0.9


def test_levels_that_are_only_pooled_are_rounded_once_and_keep_a_gradient_on_their_bounds():
    first = saturate(op("Round", mul(source(1, 4, 4), 255)), -128)
    pooled = pool("MaxPool", mul(add(first, 128), 1 / 255), (2, 2), stride=2)
    raw, x = graph_of(saturate(op("Round", mul(pooled, 255)), -128)), rng.random((3, 1, 4, 4), np.float32)
    graph = assert_exact(raw, x, evaluate(raw, [x])[0])
    assert operators(graph) == ["Quantize", "MaxPool"]
    black = torch.zeros(1, 1, 4, 4, requires_grad=True)
    lower(graph).module()(black).sum().backward()
    assert black.grad.sum() == 4 * 255


def test_a_zero_point_that_was_folded_into_the_bias_comes_back():
    weight, x = grid(4, 3, 1, 1), rng.normal(size=(3, 3, 5, 5)).astype(np.float32)
    sums = convolve(saturate(op("Round", mul(source(3, 5, 5), 40)), -20), weight)
    raw = graph_of(saturate(rescale(sums, "single", 7 + 20 * weight.sum(1), 1, 7)))
    lowered = lower(assert_exact(raw, x, evaluate(raw, [x])[0]))
    assert "QuantConv2d(3, 4, 1, zero_point=-20)" in lowered.source
    assert lowered.weights["conv1.bias"].tolist() == [7] * 4


def test_a_float_network_that_takes_bytes_stays_a_float_network():
    y = convolve(mul(cast(source(3, 8, 8, dtype="uint8")), 1 / 255), weights(4, 3, 3, 3).value)
    assert operators(simplify(graph_of(mul(y, 2)))) == ["Cast", "Mul", "Conv"]


def test_model_py_stands_alone_and_its_gradient_follows_the_levels(tmp_path):
    raw, reference = fixed_point_network("double")
    lower(simplify(raw)).save(tmp_path)
    assert "import btdsec" not in (tmp_path / "model.py").read_text()
    model, x = runpy.run_path(str(tmp_path / "model.py"))["load"](), some_bytes(8, *raw.inputs[0].shape[1:]) // 2
    levels = torch.from_numpy(x).float().requires_grad_()
    (y := model(levels))[:, 0].sum().backward()
    np.testing.assert_array_equal(y.detach(), reference(x))
    step = 4 * levels.grad.sign().numpy().astype(np.int8)
    assert (reference(x + step)[:, 0] > reference(x - step)[:, 0]).all()


def test_nodes_that_differ_from_their_description_are_refused():
    model = export(simplify(fixed_point_network("double")[0])).model()
    next(node for node in model.graph.node if node.op_type == "Mod").op_type = "Add"
    with pytest.raises(ValueError, match="not the Rescale"):
        read_graph(model)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_precision_weights_are_stored_narrow(half):
    weight = torch.from_numpy(weights(100, 100).value).to(half).float().numpy()
    raw, x = graph_of(Tensor("MatMul", (source(100), constant(weight)), (1, 100))), np.eye(100, dtype=np.float32)
    assert export(assert_exact(raw, x, weight)).model().ByteSize() < 21_000
