"""Small networks through TVM and back: the same numbers, from the same operators."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import btdsec
from btdsec.graph.ir import in_order
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.summary.summary import Summary


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def shuffled(x, a, b):
    return torch.cat([a(x), b(x)], 1).reshape(1, 2, 3, 9, 11).transpose(1, 2).reshape(1, 6, 9, 11)


def attention(x, q, k):
    return (q(x) @ k(x).transpose(1, 2)).softmax(-1) @ x


def swapped(x, grouped):
    return grouped((x - x.amin(1, keepdim=True)).transpose(2, 3))


MAP = (1, 4, 9, 11)
RAMP = torch.linspace(0.5, 2, MAP[-1])
CASES = {
    "strided dilated grouped": (lambda: nn.Conv2d(4, 6, (5, 3), 2, (4, 2), 2, 2), MAP, {"Conv": 1}),
    "uneven padding": (lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(4, 4, 3, 2)), MAP, {"Conv": 1}),
    "kernel larger than its map": (lambda: nn.Conv2d(4, 5, 5, 2, 2), (1, 4, 3, 2), {"Conv": 1}),
    "weights read by address": (lambda: nn.Conv2d(32, 48, 3, padding=1), (1, 32, 6, 7), {"Conv": 1}),
    "one dimension": (
        lambda: nn.Sequential(nn.Conv1d(3, 4, 3), nn.MaxPool1d(2)),
        (1, 3, 21),
        {"Conv": 1, "MaxPool": 1},
    ),
    "transposed": (lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), MAP, {"ConvTranspose": 1}),
    "rounded-up pool": (lambda: nn.MaxPool2d(3, 2, ceil_mode=True), (1, 2, 10, 12), {"MaxPool": 1}),
    "pool without padding": (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), MAP, {"AveragePool": 1, "Mul": 0}),
    "nearest": (lambda: nn.Upsample(scale_factor=2), MAP, {"Resize": 1}),
    "bilinear": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), MAP, {"Resize": 1}),
    "tanh doubles by adding": (lambda: nn.Tanh(), MAP, {"Tanh": 1}),
    "shuffle": (lambda: Function(shuffled, nn.Conv2d(4, 3, 1), nn.Conv2d(4, 3, 1)), MAP, {"Conv": 2, "Gather": 0}),
    "swapped axes": (lambda: Function(swapped, nn.Conv2d(4, 6, 1, groups=2)), MAP, {"Conv": 1, "Gather": 0}),
    "attention": (lambda: Function(attention, nn.Linear(8, 6), nn.Linear(8, 6)), (1, 5, 8), {"Softmax": 1}),
    "layer norm": (lambda: nn.LayerNorm(8), (1, 5, 8), {"LayerNormalization": 1}),
    "centred": (lambda: Function(lambda x: x - 0.25 * x.mean(2, keepdim=True)), MAP, {"Conv": 0, "Linear": 0}),
    "instance norm": (lambda: nn.InstanceNorm2d(4, affine=True), MAP, {"Conv": 0, "Linear": 0}),
    "scaled by position": (lambda: Function(lambda x, c: c(x) * RAMP, nn.Conv2d(4, 2, 3, padding=1)), MAP, {"Conv": 1}),
    "negated through a byte": (lambda: nn.Sequential(nn.Conv2d(4, 2, 1), nn.ELU()), (1, 4, 5, 17), {"Elu": 1}),
    "unnamed curve": (lambda: Function(lambda x: x / (1.5 + x.abs()).sqrt()), MAP, {"Sqrt": 1}),
}


def operators(path, module, x):
    with btdsec.decompile(path) as recovered, torch.no_grad():
        np.testing.assert_allclose(recovered.module(x), module(x), rtol=1e-4, atol=1e-5)
        return Counter(tensor.op for tensor in in_order(recovered.graph.outputs))


@pytest.mark.parametrize("name", CASES)
def test_operator(name, build):
    torch.manual_seed(0)
    make, shape, expected = CASES[name]
    module = make().eval()
    found = operators(build(module, shape), module, torch.randn(shape))
    assert {op: found[op] for op in expected} == expected


@pytest.mark.parametrize(
    ("level", "cpu", "seed"),
    [
        ("unfused", "sse", 0),
        ("tuned", "sse", 1),
        ("tuned", "avx2", 2),
        ("channels_last", "avx2", 0),
        ("tuned", "aarch64", 1),
    ],
)
def test_every_schedule_gives_the_same_layers(level, cpu, seed, build):
    torch.manual_seed(0)
    first = [nn.Conv2d(1, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 6, (5, 3), padding=(2, 1)), nn.LeakyReLU()]
    module = nn.Sequential(*first, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(6 * 7 * 7, 5)).eval()
    found = operators(build(module, (1, 1, 14, 14), level=level, cpu=cpu, seed=seed), module, torch.randn(1, 1, 14, 14))
    assert (found["Conv"], found["Tanh"], found["LeakyRelu"], found["Concat"]) == (2, 1, 1, 0)


@pytest.mark.parametrize("level", ["unfused", "tuned"])
def test_embedding(level, build):
    torch.manual_seed(0)
    module = Function(lambda x, table: F.relu(table(x).mean(1)), nn.Embedding(50, 12)).eval()
    tokens = torch.randint(50, (1, 7))
    assert operators(build(module, tokens, level=level), module, tokens)["Gather"] == 1


def weight_shapes(recovered):
    layers = [t for t in in_order(recovered.graph.outputs) if t.op in ("Conv", "ConvTranspose", "Linear")]
    return [(layer.op, layer.inputs[1].shape) for layer in layers]


@pytest.mark.parametrize("side", [2, 6])
def test_a_gate_that_is_broadcast_over_a_map_keeps_its_one_by_one_kernel(side, build):
    torch.manual_seed(0)
    squeeze = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 120, 1), nn.ReLU())
    module = Function(lambda x, a, b: x * F.hardsigmoid(b(a(x))), squeeze, nn.Conv2d(120, 16, 1)).eval()
    with btdsec.decompile(build(module, (1, 16, side, side))) as recovered:
        assert weight_shapes(recovered) == [("Conv", (120, 16, 1, 1)), ("Conv", (16, 120, 1, 1))]


@pytest.fixture
def asked(monkeypatch):
    """The number of elements in each query for formulas."""
    counts, formulas = [], Summary.formulas

    def counted(self, addresses, *args, **options):
        counts.append(len(addresses))
        return formulas(self, addresses, *args, **options)

    monkeypatch.setattr(Summary, "formulas", counted)
    return counts


def test_rows_of_attention_and_norms_are_sampled_thinly(build, asked):
    torch.manual_seed(0)
    module = Function(lambda x, norm: ((y := norm(x)) @ x.transpose(1, 2)).softmax(-1) @ y, nn.LayerNorm(64)).eval()
    found = operators(build(module, (1, 150, 64), level="tuned", seed=1), module, torch.randn(1, 150, 64) / 4)
    assert (found["LayerNormalization"], found["MatMul"], found["Softmax"]) == (1, 2, 1)
    assert sum(count >= 150 for count in asked) <= 2  # the transpose, whose elements are cheap


def test_blocks_that_share_their_code_are_raised_once(build, asked):
    def queries(blocks):
        torch.manual_seed(0)
        module = nn.Sequential(*[nn.Sequential(nn.Linear(12, 12), nn.SiLU()) for _ in range(blocks)]).eval()
        asked.clear()
        assert operators(build(module, (1, 5, 12)), module, torch.randn(1, 5, 12))["Silu"] == blocks
        return len(asked)

    assert queries(4) == queries(1)


def test_a_first_call_whose_bias_is_zero_is_no_precedent(build):
    torch.manual_seed(0)
    module = nn.Sequential(*[nn.Sequential(nn.Linear(12, 12), nn.Tanh()) for _ in range(3)]).eval()
    nn.init.zeros_(module[0][0].bias)
    assert operators(build(module, (1, 5, 12)), module, torch.randn(1, 5, 12))["Linear"] == 3


CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()
MASKS = {
    "chosen": lambda mask: torch.where(mask.bool()[:, None], 0.0, -1e4),
    "causal": lambda mask: torch.where(mask.bool()[:, None] & CAUSAL, 0.0, -1e4),
    "scaled": lambda mask: (1 - mask[:, None].float()) * -1e4,
}


class Masked(nn.Module):
    def __init__(self, penalty):
        super().__init__()
        self.penalty, self.table = penalty, nn.Embedding(50, 8)

    def forward(self, tokens, mask):
        x = self.table(tokens)
        return (x @ x.transpose(1, 2) + self.penalty(mask)).softmax(-1) @ x


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "level"), [*[(kind, "unfused") for kind in MASKS], ("chosen", "fused"), ("scaled", "fused")]
)
def test_an_attention_mask_is_a_second_input(kind, level, build, tmp_path):
    torch.manual_seed(0)
    module, inputs = Masked(MASKS[kind]).eval(), (torch.randint(50, (1, 6)), torch.tensor([[1, 1, 0, 1, 0, 0]]))
    torch.onnx.export(module, inputs, tmp_path / "source.onnx", dynamo=False, opset_version=17)
    with btdsec.decompile(build(onnx.load(tmp_path / "source.onnx"), level=level)) as recovered, torch.no_grad():
        np.testing.assert_allclose(recovered.module(*inputs), module(*inputs), rtol=1e-4, atol=1e-5)


def test_a_kernel_that_is_no_operator_is_named_and_the_others_are_reported(build, tmp_path):
    ports = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, 2, 6))] for name in "xy"]
    nodes = [
        onnx.helper.make_node("Softmax", ["x"], ["p"]),
        onnx.helper.make_node("Atan", ["p"], ["y"]),
    ]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "g", *ports), opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    with pytest.raises(UnsupportedError, match=r"0x[0-9a-f]+.*atanf"):
        btdsec.decompile(build(model, level="unfused"), output_dir=tmp_path / "run")
    assert not (tmp_path / "run/model.onnx").exists()
    assert "ReduceSum" in (tmp_path / "run/report.html").read_text()
