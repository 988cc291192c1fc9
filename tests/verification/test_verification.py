"""Mistakes planted in the recovery of real binaries are caught and placed. Rounding is not taken for one."""

import dataclasses
import json

import numpy as np
import pytest
import torch
from graphs import add, mul
from loader_samples import MODEL, compile_c
from torch import nn

import btdsec
from btdsec import decompilation
from btdsec.graph.ir import Graph, Tensor, constant, elementwise, in_order
from btdsec.graph.rewrites.engine import with_inputs
from btdsec.raising.result import Raised
from btdsec.recovery.calls import Calls
from btdsec.tracer.errors import UnsupportedError, VerificationError
from btdsec.verification import caveats_of_rounding, check_whole, observations
from btdsec.verification.observations import Observation
from btdsec.verification.tolerance import compare, half_drift


def edited(graph, op, change):
    """Every tensor, after `change` has replaced the last one with this operator."""
    order, new = in_order(graph.outputs), {}
    chosen = [tensor for tensor in order if tensor.op == op][-1]
    for tensor in order:
        new[tensor] = with_inputs(tensor, *(new[x] for x in tensor.inputs))
        if tensor is chosen:
            new[tensor] = change(new[tensor])
    return Graph(graph.inputs, tuple(new[y] for y in graph.outputs)), new


def plant(monkeypatch, op, change):
    honest = decompilation.recover

    def mistaken(program, runner):
        raised = honest(program, runner)
        graph, new = edited(raised.graph, op, change)

        def moved(places):
            return tuple(dataclasses.replace(p, tensor=new.get(p.tensor, p.tensor)) for p in places)

        kernels = (dataclasses.replace(k, inputs=moved(k.inputs), outputs=moved(k.outputs)) for k in raised.kernels)
        return Raised(graph, tuple(kernels))

    monkeypatch.setattr(decompilation, "recover", mistaken)


def failure(path, folder, error=VerificationError):
    with pytest.raises(error) as caught:
        btdsec.decompile(path, output_dir=folder)
    report = json.loads((folder / "report.json").read_text())
    assert report["verification"]["passed"] is False
    assert sorted(file.name for file in folder.glob("[!.]*")) == ["report.html", "report.json"]
    return str(caught.value), report


def test_a_slightly_wrong_border_row_names_its_kernel(lenet, tmp_path, monkeypatch):
    plant(monkeypatch, "Conv", lambda conv: mul(conv, np.array([[1], [1], [1.02]])))
    message, report = failure(lenet[1], tmp_path)
    (wrong,) = [kernel for kernel in report["kernels"] if kernel["status"] == "differs"]
    assert "Conv" in wrong["operators"]
    assert f"at {wrong['address']}, differs" in message


@pytest.mark.parametrize(("first", "kind"), [(nn.Identity(), "large"), (nn.Tanh(), "amplified")])
def test_a_missed_clamp_is_reached(build, tmp_path, monkeypatch, first, kind):
    torch.manual_seed(0)
    path = build(nn.Sequential(nn.Linear(16, 8), first, nn.Linear(8, 32), nn.ReLU6()), (1, 16))
    plant(monkeypatch, "Min", lambda clamp: next(x for x in clamp.inputs if x.op != "Constant"))
    assert f"on {kind} inputs" in failure(path, tmp_path)[0]


def test_a_softmax_does_not_hide_an_error(build, tmp_path, monkeypatch):
    torch.manual_seed(0)
    dense = nn.Linear(16, 4)
    dense.bias.data = torch.tensor([0, 0, 0, -30.0])
    dense.weight.data[3] = 0
    path, honest = build(nn.Sequential(dense, nn.Softmax(1)), (1, 16)), decompilation.simplify
    shift = constant([0, 0, 0, 1])
    monkeypatch.setattr(decompilation, "simplify", lambda g: edited(honest(g), "Linear", lambda y: add(y, shift))[0])
    message, report = failure(path, tmp_path)
    assert "The whole network differs" in message
    assert report["verification"]["max_abs_error"] < 1e-5
    assert {kernel["status"] for kernel in report["kernels"]} == {"verified"}


def test_an_unrecovered_kernel_leaves_the_others_reported(lenet, tmp_path, monkeypatch):
    plant(monkeypatch, "MaxPool", lambda pool: Tensor("Unknown", pool.inputs, pool.shape))
    planted = decompilation.recover

    def failing(program, runner):
        raised = planted(program, runner)
        first, second, *rest = raised.kernels
        return Raised(raised.graph, (first, dataclasses.replace(second, failure="<b>odd</b> code"), *rest))

    monkeypatch.setattr(decompilation, "recover", failing)
    message, report = failure(lenet[1], tmp_path, UnsupportedError)
    statuses = [kernel["status"] for kernel in report["kernels"]]
    assert statuses.pop(1) == "not recovered"
    assert set(statuses) == {"verified"}
    assert f"{report['kernels'][1]['address']}, was not recovered: <b>odd</b> code" in message
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;odd" in page
    assert "<b>" not in page


class Overflowing(nn.Module):
    def forward(self, x):
        return torch.exp(x) / (torch.exp(x) + torch.exp(-x))


class Logarithm(nn.Module):
    def forward(self, x):
        return torch.log(x)


@pytest.mark.parametrize("activation", [Overflowing(), Logarithm()], ids=["overflow", "domain"])
def test_inputs_on_which_the_binary_is_not_finite_are_drawn_again(build, activation):
    with btdsec.decompile(build(nn.Sequential(activation, nn.Linear(64, 4)), (1, 64))) as recovered:
        kinds = [row["kind"] for row in recovered.report["verification"]["inputs"]]
    assert kinds[:2] == ["ordinary", "large"]


def test_an_overflow_that_a_relu_swallows_is_not_blamed_on_the_network(build):
    path = build(nn.Sequential(Overflowing(), nn.ReLU()), (1, 64))
    with btdsec.decompile(path) as recovered:
        assert recovered.report["model"]["operators"] == {"Mul": 1, "Sigmoid": 1}
        assert "large" not in [row["kind"] for row in recovered.report["verification"]["inputs"]]


def test_rounding_in_an_ill_conditioned_kernel_passes(build):
    torch.manual_seed(0)
    dense = nn.Linear(2048, 512)
    dense.weight.data *= 300
    with btdsec.decompile(build(nn.Sequential(dense, nn.Tanh()), (1, 2048))) as recovered:
        assert recovered.report["verification"]["passed"]


@pytest.mark.parametrize(
    ("op", "gain", "value", "answer", "passed", "cause"),
    [
        pytest.param("Round", 1, 2.5, 2, True, None, id="equal"),
        pytest.param("Round", 1, 2.5, 3, True, "ties between levels", id="tie-within-jitter"),
        pytest.param("Round", 1, 2.4997, 3, True, "ties between levels", id="tie-beyond-jitter"),
        pytest.param("Round", 1, 2.3, 3, False, None, id="no-tie"),
        pytest.param("Tanh", 1e6, 2, 0.5, True, "the last bits of its sums", id="ill-conditioned"),
    ],
)
def test_the_verdict_names_every_difference_that_rounding_excused(op, gain, value, answer, passed, cause):
    x = Tensor("Input", (), (1, 1))
    scaled = elementwise("Mul", elementwise("Add", x, constant(-2)), constant(gain))
    graph = Graph((x,), (elementwise(op, scaled if op == "Tanh" else x),))
    inputs, outputs, spare = ((np.float32([number]),) for number in (value, answer, 0))
    whole = check_whole(Raised(graph, ()), graph, [Observation("ordinary", inputs, outputs, {}, {}, spare)])
    assert [difference.passed for difference in whole] == [passed]
    caveats = caveats_of_rounding(whole, graph)
    assert [f"by no more than {cause} can" in caveat for caveat in caveats] == [True] * bool(cause)


@pytest.fixture
def slow(monkeypatch):
    """Every binary counts as a slow one."""
    monkeypatch.setattr(observations, "_QUICK_SECONDS", 0)
    monkeypatch.setattr(observations, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(observations, "_REPEATS", 0)


def inputs_tried(path, monkeypatch):
    names, honest = [], decompilation.check_whole
    monkeypatch.setattr(decompilation, "check_whole", lambda *a: names.append({run.name for run in a[2]}) or honest(*a))
    btdsec.decompile(path).close()
    return names[-1]


@pytest.mark.parametrize(("probed", "edges"), [(False, set()), (True, {"levels", "blank"})])
def test_a_slow_binary_meets_the_edges_if_a_kernel_was_not_audited(probed, edges, slow, build, monkeypatch):
    def unreadable(*_):
        raise UnsupportedError("it has an unknown instruction")

    if probed:
        monkeypatch.setattr(Calls, "_adopted", unreadable)
    path = build(nn.Sequential(nn.Linear(16, 8), nn.ReLU()), (1, 16))
    assert inputs_tried(path, monkeypatch) == {"ordinary", "large"} | edges


def test_a_slow_function_gets_a_loud_input_only_in_place_of_the_large_one(slow, tmp_path, monkeypatch):
    path, honest = compile_c(MODEL, tmp_path / "model.so"), decompilation.check_whole
    assert inputs_tried(path, monkeypatch) == {"ordinary", "large", "levels"}
    monkeypatch.setattr(decompilation, "check_whole", lambda *a: tuple(d for d in honest(*a) if d.input != "large"))
    assert "loud" in inputs_tried(path, monkeypatch)


def test_a_float16_pool_of_like_terms_drifts_further_than_a_random_walk():
    x = np.full((1, 2, 30, 30), 0.3, "f4")
    binary = np.cumsum(x.reshape(2, -1), 1, np.float16)[:, -1] / np.float32(900)

    def passes(model, **drift):
        return compare("small", binary, model, lambda: 0, half_steps=100, **drift).passed

    drift = half_drift(x, (2, 3))
    assert not passes(x.mean((0, 2, 3))) and passes(x.mean((0, 2, 3)), drift=drift)
    assert not passes(1.5 * x.mean((0, 2, 3)), drift=drift)
    assert half_drift(np.random.default_rng(0).random((1, 2, 3, 3)), (2, 3)) < 2e-3
