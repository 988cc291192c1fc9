"""Builds of one source are the same network, and every kind of change is found and named."""

import copy
import io
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from graphs import add, conv, graph_of, mul, op, pool, source
from torch import nn

import btdsec
from btdsec.cli import main
from btdsec.comparison import compare
from btdsec.graph.rewrites import simplify
from btdsec.interchange.onnx import read_onnx

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
SHAPE = (1, 3, 12, 12)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU6(), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.skip = nn.Conv2d(8, 8, 1)
        self.head = nn.Sequential(nn.SiLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 5))

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.body(x) + self.skip(x))


def exported(module, fold=True):
    """The older exporter takes a fraction of a second."""
    file = io.BytesIO()
    torch.onnx.export(module, torch.zeros(SHAPE), file, dynamo=False, input_names=["input"], do_constant_folding=fold)
    return onnx.load_from_string(file.getvalue())


def graph(model):
    return simplify(read_onnx(model if isinstance(model, onnx.ModelProto) else exported(model)).graph)


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    module = Residual().eval()
    for norm in (module.stem[1], module.body[1]):
        for state in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
            state.uniform_(0.5, 1.5)
    return module


def edited(module, edit):
    module = copy.deepcopy(module)
    with torch.no_grad():
        edit(module)
    return module


def test_a_binary_against_its_source_and_against_one_changed_weight(module, build, tmp_path, capsys):
    library, approved, other = build(exported(module, fold=False), level="unfused"), tmp_path / "a", tmp_path / "b"
    onnx.save(exported(module), approved)
    onnx.save(exported(edited(module, lambda m: m.skip.weight[3, 2].add_(0.5))), other)
    btdsec.decompile(library, output_dir=tmp_path / "run").close()
    assert main(["diff", str(approved), str(library)]) == 0
    assert main(["diff", str(tmp_path / "run"), str(tmp_path / "run/model.onnx")]) == 0
    assert main(["diff", str(other), str(tmp_path / "run"), f"output_dir={tmp_path / 'out'}"]) == 3
    assert "1 of 64 values of its weight differs: [3, 2, 0, 0]" in capsys.readouterr().out
    (change,) = json.loads((tmp_path / "out/diff.json").read_text())["changes"]
    assert change["gap"]["first"] - change["gap"]["second"] == pytest.approx(0.5)
    feed = {"input": np.load(tmp_path / "out/disagreement.npz")["inputs"]}
    one, another = (onnxruntime.InferenceSession(path).run(None, feed)[0] for path in (approved, other))
    assert np.abs(one - another).max() > 1e-3


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda m: m.stem[0].weight[1, 1, 1, 1].mul_(1.001), [("conv1", "weight")]),
        (lambda m: m.head[3].bias[4].add_(1e-4), [("fc1", "bias")]),
        (lambda m: m.skip.weight.mul_(1.1), [("conv3", "weight")]),
        (lambda m: m.stem[1].running_mean[0].add_(0.01), [("conv1", "bias")]),
        (lambda m: m.stem.__setitem__(2, nn.ReLU()), [("clip1", "high")]),
        (lambda m: m.stem.__setitem__(3, nn.MaxPool2d(3, 2, 1)), [("maxpool1", "structure")]),
        (lambda m: m.head.insert(2, nn.Tanh()), [("tanh1", "structure")]),
    ],
)
def test_each_change_is_named(module, edit, expected):
    found = compare(graph(module), graph(edited(module, edit))).changes
    assert [(change.first or change.second, change.what) for change in found] == expected


def test_a_trigger_that_no_sample_meets_is_a_difference():
    x = source(3, 8, 8)
    y = conv(x, 3, (1, 1))
    found = compare(graph_of(y), graph_of(op("Where", op("Equal", x, 0.123), 9.0, y)))
    assert not found.same and found.witness is None


def test_a_factor_may_cross_a_relu_but_not_a_curve():
    y = add(conv(source(3, 8, 8), 4), 0.5)
    for name, same in (("Relu", True), ("Tanh", False)):
        early, late = pool("MaxPool", op(name, mul(y, 3)), (2, 2)), mul(pool("MaxPool", op(name, y), (2, 2)), 3)
        assert compare(graph_of(early), graph_of(late)).same == same


def test_outputs_in_another_order_differ():
    x = source(3, 8, 8)
    one, other = conv(x, 4), conv(x, 4)
    assert not compare(graph_of(one, other), graph_of(other, one)).same


def test_a_missing_side_is_named(tmp_path, capsys):
    assert main(["diff", str(tmp_path)]) == 1
    assert main(["diff", str(tmp_path), str(tmp_path / "absent")]) == 1
    assert "absent does not exist" in capsys.readouterr().err
