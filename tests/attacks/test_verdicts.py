"""No verdict from a meaningless run, and none that is milder for better numbers."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import Run, run

from btdsec.attacks import verdicts
from btdsec.attacks.data.first_layers import expectation
from btdsec.attacks.networks.unsquashing import unsquashed
from btdsec.attacks.victim import Victim
from btdsec.cli import main
from btdsec.graph.ir import Graph, Tensor, constant, elementwise
from btdsec.graph.pytorch import lower

severity = verdicts.ORDER.index
seeded = settings(max_examples=150, derandomize=True, deadline=None)
PAIRS = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=40).map(lambda rows: np.array(rows).T)


def first(count, total):
    return np.arange(total) < count


@seeded
@given(PAIRS, st.integers(0, 39), st.sampled_from([verdicts.of_evasion, verdicts.of_distillation]))
def test_a_further_success_or_a_weaker_control_is_never_milder(pairs, row, rule):
    attack, control = pairs
    changed = np.arange(len(attack)) == row % len(attack)
    assert severity(rule(attack | changed, control)) >= severity(rule(attack, control))
    assert severity(rule(attack, control & ~changed)) >= severity(rule(attack, control))


@seeded
@given(st.integers(8, 200), st.integers(2, 1000))
def test_inversion_never_gets_milder_and_can_always_pass(total, classes):
    ranks = [severity(verdicts.of_inversion(count, total, 1 / classes)) for count in (*range(8), total)]
    assert ranks == sorted(ranks) and (ranks[0], ranks[-1]) == (0, 2)


def test_known_cases():
    assert verdicts.paired_p(first(16, 16), first(10, 16)) == pytest.approx(1 / 64)
    assert verdicts.of_evasion(first(16, 16), first(10, 16)) == "vulnerable"
    assert verdicts.of_evasion(first(5, 16), first(0, 16)) == "weak"
    assert verdicts.of_distillation(first(16, 16), first(10, 16)) == "vulnerable"
    assert verdicts.of_distillation(first(15, 128), first(2, 128)) == "weak"


def op(name, x, *numbers):
    return elementwise(name, x, *(each if isinstance(each, Tensor) else constant(each) for each in numbers))


X = Tensor("Input", (), (1, 5))


@pytest.mark.parametrize(
    "ending",
    [
        lambda x: op("Mul", op("Tanh", op("Mul", x, 9)), 100),
        lambda x: elementwise("Div", constant(1), op("Add", op("Exp", op("Mul", x, -9)), 1)),
        lambda x: op("Div", x, op("Add", op("Abs", x), 1e-9)),
        lambda x: op("Floor", op("Mul", op("Sigmoid", x), 255)),
        lambda x: op("Min", op("Relu", x), 6),
        lambda x: op("Log", op("Add", elementwise("Softmax", op("Mul", x, 50), axis=1), 1e-9)),
    ],
)
def test_a_monotonic_ending_is_taken_off(ending):
    x = torch.tensor([[-40.0, -30, 20, 30, 40]], requires_grad=True)
    lower(Graph((X,), (op("Add", unsquashed(ending(X)), 0),))).module()(x).sum().backward()
    assert (x.grad >= 1).all()


def test_an_ending_that_reorders_stays():
    for ending in (op("Silu", X), op("Abs", X), op("Mul", op("Sigmoid", X), np.arange(5))):
        assert unsquashed(ending) is ending


@pytest.mark.parametrize(
    ("gain", "offset", "weight", "bias", "white"),
    [
        (1 / 128, -0.996, 0.2, 0.1, 255),
        (1 / 255, 0, 0.2, 0.1, 255),
        (1, -117, 0.2, 0.1, 255),
        (4.4, -2.1, 0.2, 0.1, 1),
        (1, 0, 0.004, 0.5, 255),
        (1, 0, 0.2, 0.1, None),
        (1, 0, 0.01, 0.01, None),
    ],
)
def test_the_first_layers_show_the_scale(gain, offset, weight, bias, white):
    weights = constant(np.full((4, 5), weight)), constant(np.full(4, bias))
    layer = Tensor("Linear", (op("Add", op("Mul", X, gain), offset), *weights), (1, 4))
    assert getattr(expectation(Graph((X,), (layer,))), "white", None) == white


def library(folder, height, width, ending=""):
    """Four linear scores of a grey image, from gcc."""
    weights = np.random.default_rng(0).normal(size=(4, height * width))
    table = ",".join(f"{each:.4f}f" for each in (weights - weights.mean(1, keepdims=True)).ravel())
    code = f"""static const float W[] = {{{table}}};
    void model(const float *x, float *y) {{
      for (int o = 0; o < 4; o++) {{
        y[o] = 0;
        for (int i = 0; i < {height * width}; i++) y[o] += W[o * {height * width} + i] * x[i];
      }}
      {ending}
    }}"""
    subprocess.run(
        ["gcc", "-O1", "-shared", "-fPIC", "-xc", "-", "-o", folder / "m.so"], input=code.encode(), check=True
    )
    np.save(folder / "x.npy", np.random.default_rng(1).integers(256, size=(16, height, width), dtype=np.uint8))
    keys = ["target.entry=model", f"target.input_shape=[1,1,{height},{width}]", f"data.path={folder / 'x.npy'}"]
    return ["attack", str(folder / "m.so"), *keys, "network=classifier"]


@pytest.mark.parametrize(
    ("size", "words"),
    [
        ((32, 40), "attack=autoattack attack.max_iter=1 attack.square_iter=5 attack.eps=1/255"),
        ((8, 8), "attack=square attack.norm=2 attack.eps=1 attack.queries=60"),
        ((24, 10), "attack=square attack.norm=2 attack.eps=1 attack.queries=60"),
        ((2, 40), "attack=square attack.eps=0.1 attack.queries=60"),
    ],
)
def test_square_takes_any_size(size, words, tmp_path):
    rates = run(tmp_path / "out", *library(tmp_path, *size), *words.split()).attack["rates"]
    assert rates["binary"]["count"] > rates["noise"]["count"]


def test_hopskipjump_asks_only_8_bit_images_and_follows_the_seed(tmp_path, monkeypatch):
    asked, outputs = [], Victim.outputs
    monkeypatch.setattr(Victim, "outputs", lambda self, x: asked.append(self.encoding.tensors(x)) or outputs(self, x))
    words = [*library(tmp_path, 8, 8), "attack=hopskipjump", "attack.queries=60", "data.limit=3", "recover=false"]
    once, twice = (run(tmp_path / name, *words, "attack.eps=0.1").examples["inputs"] for name in "ab")
    levels = 255 * np.concatenate(asked)
    assert len(levels) > 100 and np.abs(levels - levels.round()).max() < 1e-3
    assert np.array_equal(once, twice)


def test_what_cannot_be_recovered_can_still_be_queried(tmp_path):
    halving = "while (y[0] * y[0] + y[1] * y[1] > 1) for (int o = 0; o < 4; o++) y[o] *= 0.5f;"
    words = library(tmp_path, 8, 8, halving)
    result = run(tmp_path / "queried", *words, "attack=square", "attack.eps=0.15")
    assert result.attack["verdict"] == "vulnerable" and "not recovered" in result.attack["headline"]
    assert result.attack["success_on_model"] is None and not (result.folder / "model.onnx").exists()
    again = run(tmp_path / "again", "replay", result.folder, *words[1:4])
    assert again.attack["success_on_binary"] == result.attack["success_on_binary"]


def test_a_failed_decompilation_leaves_its_report(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("btdsec.verification.Verification.passed", False)
    assert main([*library(tmp_path, 8, 8), f"output_dir={tmp_path / 'failed'}"]) == 1
    assert "Give an output_dir" not in capsys.readouterr().err
    assert not Run(tmp_path / "failed").report["verification"]["passed"]


def test_a_refusal_waits_for_neither_torch_nor_art(tmp_path):
    words, table = library(tmp_path, 8, 8), tmp_path / "rows.csv"
    table.write_text("1,2,3\n")
    mistakes = ["network=segmenter", "attack.eps=8", "attack.eps=0.001", f"data.path={table}", "data.class_names=[a]"]
    code = f"""
import sys
from btdsec.cli import main
assert all(main({words[:-1]!r} + [word]) == 1 for word in {mistakes!r})
assert not {{"torch", "art", "matplotlib", "scipy.stats"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
