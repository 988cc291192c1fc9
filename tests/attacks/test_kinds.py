"""Each kind of network on a real binary, with its success recomputed from the stored examples by TVM's runtime."""

import json

import numpy as np
import pytest
import torch
import tvm
from PIL import Image
from runs import run
from torch import nn
from torch.nn import functional
from tvm import relax

from btdsec.cli import main

SIDE = 16


def outputs(result, key):
    """For each output, the binary's answers to the stored tensors."""
    machine = relax.VirtualMachine(tvm.runtime.load_module(result.report["target"]["path"]), tvm.cpu())
    answers = [machine["main"](tvm.runtime.tensor(x[None])) for x in result.examples[key]]
    answers = [[each] if hasattr(each, "numpy") else each for each in answers]
    return [np.concatenate([part.numpy() for part in output]) for output in zip(*answers, strict=True)]


def bears_out(result, successes, levels, floor=0.9):
    assert result.attack["success_on_binary"] == np.mean(successes) >= floor
    assert np.abs(result.examples["images"].astype(int) - result.examples["clean_images"]).max() <= levels


def pictures(count, channels=3, side=SIDE):
    """Smooth, and each unlike the others."""
    coarse = torch.rand(count, channels, 4, 4, generator=torch.Generator().manual_seed(1))
    return (255 * functional.interpolate(coarse, side, mode="bilinear")).to(torch.uint8).numpy()


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "images.npy"
    np.save(path, pictures(20))
    return f"data.path={path}"


@pytest.fixture(scope="module")
def decompiled(build, tmp_path_factory):
    def folder(module, shape=(1, 3, SIDE, SIDE)):
        return run(tmp_path_factory.mktemp("model"), "decompile", build(module.eval(), shape)).folder

    return folder


@pytest.fixture
def attack(tmp_path):
    return lambda *words: run(tmp_path / f"run{len(list(tmp_path.iterdir()))}", "attack", *words)


@pytest.fixture
def refusal(tmp_path, capsys):
    def message(*words):
        assert main([*map(str, words), f"output_dir={tmp_path / 'refused'}"]) == 1
        assert not (tmp_path / "refused").exists()
        return capsys.readouterr().err.splitlines()[-1]

    return message


class Network(nn.Module):
    def __init__(self, forward, *layers):
        super().__init__()
        self.function, self.layers = forward, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def trunk(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(SIDE**2, width, bias=False))


@pytest.fixture(scope="module")
def embedding(decompiled):
    """It takes bytes, and nothing in it shows that its outputs are no classes."""
    return decompiled(Network(lambda x, layers: layers((x - 127.5) / 128), trunk(64)))


def cosines(result, key):
    (references,), (others,) = outputs(result, "references"), outputs(result, key)
    return functional.cosine_similarity(torch.tensor(references), torch.tensor(others)).numpy()


@pytest.mark.parametrize(("goal", "threshold"), [("dodge", 0.8), ("impersonate", 0.6)])
def test_embedding(goal, threshold, embedding, images, attack, tmp_path):
    result = attack(embedding, images, f"goal={goal}", f"network.threshold={threshold}", "attack.eps=32/255")
    before, after = (cosines(result, key) >= threshold for key in ("clean", "inputs"))
    assert (before == (goal == "dodge")).all()
    bears_out(result, before != after, 32)
    assert result.attack["verdict"] == "vulnerable" and result.attack["encoding"]["scale"] == 255
    assert result.examples["cosine_after"] == pytest.approx(cosines(result, "inputs"), abs=1e-5)
    assert "other thresholds" in result.page and 'alt="reference"' in result.page
    again = run(tmp_path / "again", "replay", result.folder, result.report["target"]["path"])
    assert again.attack["rates"]["binary"] == result.attack["rates"]["binary"] and not again.attack["recovered"]


def test_a_folder_for_each_person_gives_pairs_and_a_threshold(embedding, attack, refusal, tmp_path):
    rng = np.random.default_rng(0)
    for person, face in enumerate(pictures(10)):
        (tmp_path / f"people/p{person}").mkdir(parents=True)
        for shot in range(2):
            pixels = (face + rng.normal(0, 6, face.shape)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels.transpose(1, 2, 0)).save(tmp_path / f"people/p{person}/{shot}.png")
    words = [embedding, f"data.path={tmp_path / 'people'}", "network=embedding"]
    result = attack(*words, "network.false_accept_rate=0.05", "attack.max_iter=1")
    sources, references = result.examples["sources"], result.examples["reference_sources"]
    assert len(sources) == 20 and all(a != b and a[:2] == b[:2] for a, b in zip(sources, references, strict=True))
    vectors = functional.normalize(torch.tensor(outputs(result, "clean")[0]).double()).numpy()
    strangers = (vectors @ vectors.T)[np.arange(20)[:, None] // 2 > np.arange(20) // 2]
    assert np.mean(strangers >= result.attack["network"]["threshold"] + 1e-6) == pytest.approx(0.05, abs=0.003)
    assert "needs 1000 pairs" in refusal("attack", *words, "network.false_accept_rate=0.001")
    assert "No pair matches" in refusal("attack", *words, "network.threshold=0.99999")
    assert "two people" in refusal("attack", embedding, f"data.path={tmp_path / 'people/p0/0.png'}", "goal=impersonate")


def test_no_verdict_comes_of_an_unknown_kind_or_the_wrong_scale(embedding, images, attack):
    unknown = attack(embedding, images, "attack.eps=32/255").attack
    assert unknown["verdict"] == "inconclusive" and "network=embedding" in unknown["headline"]
    assert unknown["goal"] == "miss" and unknown["success_on_binary"] > 0.9
    for kind in ("classifier", "embedding"):
        dark = attack(embedding, images, f"network={kind}", "data.scale=1", "attack.max_iter=1").attack
        assert dark["verdict"] == "inconclusive"
        assert "0 to 255" in dark["headline"] and "every input the same answer" in dark["headline"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("network=detector", "not a detector"),
        ("network=segmenter", "not a segmenter"),
        ("network=embedding goal=hide", "dodge, impersonate"),
        ("network=embedding network.threshold=50", "from -1 to 1"),
        ("network=classifier network.shift=1", "means nothing"),
        ("network=regressor network.output=1", "1 output"),
        ("network=regressor network.elements=[64]", "only 64"),
        ("network=embedding attack=deepinversion", "needs network=classifier"),
        ("network=embedding attack.target_class=1", "needs network=classifier"),
        ("network=embeding", "embedding"),
        ("goal=hit", "target_class"),
        ("recover=false", "attack=square"),
    ],
)
def test_a_kind_that_does_not_fit_is_named(words, message, embedding, images, refusal):
    assert message in refusal("attack", embedding, images, *words.split())


@pytest.fixture(scope="module")
def detector(decompiled):
    """An SSD with one anchor in each of 16 cells. It fires where a cell is bright, and its softmax saturates."""

    def forward(x, scores, boxes):
        rows, columns = torch.meshgrid(torch.arange(4.0), torch.arange(4.0), indexing="ij")
        cells = torch.stack([columns, rows, columns + 1, rows + 1], -1).reshape(16, 4) / 4
        logits, offsets = (head(x).flatten(2).transpose(1, 2) for head in (scores, boxes))
        return logits.softmax(2), 0.001 * offsets + cells

    torch.manual_seed(0)
    scores = nn.Conv2d(3, 2, 4, 4)
    scores.weight.data = torch.stack([0.1 * torch.randn(3, 4, 4), 10 + torch.randn(3, 4, 4)])
    scores.bias.data = torch.tensor([0, -0.66 * scores.weight[1].sum().item()])
    return decompiled(Network(forward, scores, nn.Conv2d(3, 4, 4, 4)))


def detections(result, key):
    return outputs(result, key)[0][..., 1] >= 0.5


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Grey, with one bright cell in all but the last two."""
    images = np.random.default_rng(0).integers(140, 160, (20, 3, SIDE, SIDE), np.uint8)
    for index, image in enumerate(images[:-2]):
        top, left = divmod(index % 16, 4)
        image[:, 4 * top : 4 * top + 4, 4 * left : 4 * left + 4] += 33
    np.save(path := tmp_path_factory.mktemp("data") / "scenes.npy", images)
    return f"data.path={path}"


def test_detector(detector, scenes, attack, refusal, tmp_path):
    hidden = attack(detector, scenes, "attack.eps=24/255")
    assert hidden.attack["network"]["kind"] == "detector" and hidden.attack["verdict"] == "vulnerable"
    assert detections(hidden, "clean").sum(1).tolist() == [1] * 18
    bears_out(hidden, ~detections(hidden, "inputs").any(1), 24)
    assert hidden.examples["readings_before"][6, 0, :4] == pytest.approx([8, 4, 12, 8], abs=0.1)
    made_up = attack(detector, scenes, "goal=fabricate", "attack.eps=24/255")
    bears_out(made_up, (detections(made_up, "inputs") & ~detections(made_up, "clean")).any(1), 24)
    again = run(tmp_path / "again", "replay", hidden.folder, hidden.report["target"]["path"])
    assert again.attack["rates"]["binary"] == hidden.attack["rates"]["binary"]
    assert "nothing to hide" in refusal("attack", detector, scenes, "data.mean=0.5")


def test_a_patch_and_queries_hide_detections(detector, scenes, attack):
    for words in (["attack=patch", "attack.steps=12", "attack.area=0.06"], ["attack=square", "attack.eps=48/255"]):
        result = attack(detector, scenes, "data.limit=6", *words)
        bears_out(result, ~detections(result, "inputs").any(1), 255, floor=0.8)


def test_a_users_own_decoder(detector, scenes, attack, refusal, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def decode(outputs, size):\n    return outputs[1] * size[0], outputs[0][..., 1]")
    monkeypatch.syspath_prepend(tmp_path)
    result = attack(detector, scenes, "network.decoder=mine.decode", "goal=fabricate", "attack.eps=24/255")
    bears_out(result, (detections(result, "inputs") & ~detections(result, "clean")).any(1), 24)
    assert "name it again" in refusal("replay", result.folder, result.report["target"]["path"])
    assert "cannot be imported" in refusal("attack", detector, scenes, "network.decoder=mine.nothing")


def test_segmenter(decompiled, images, attack):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 3, 3, padding=1, bias=False))
    layers[0].bias.data = -0.5 * layers[0].weight.sum((1, 2, 3))
    model = decompiled(Network(lambda x, layers: (300 * layers(x)).softmax(1), layers))
    wrong = attack(model, images, "attack.eps=24/255")
    before, after = (outputs(wrong, key)[0].argmax(1) for key in ("clean", "inputs"))
    bears_out(wrong, (before != after).mean((1, 2)) >= 0.5, 24)
    assert wrong.attack["verdict"] == "vulnerable" and wrong.attack["medians"]["iou"]["after"] < 0.4
    erased = attack(model, images, "goal=erase", "network.erased=2", "attack.eps=56/255")
    before, after = ((outputs(erased, key)[0].argmax(1) == 2).sum((1, 2)) for key in ("clean", "inputs"))
    bears_out(erased, 10 * after <= before, 56, floor=0.8)


@pytest.fixture(scope="module")
def two_heads(decompiled):
    """A saturated sigmoid for two classes, and a quantity."""

    def forward(x, score, age):
        return (200 * score(x - 0.5)).sigmoid(), 40 + 30 * age(x - 0.5)

    return decompiled(Network(forward, trunk(1), trunk(2)))


def test_regressor(two_heads, images, attack):
    for goal, moved in {"shift": np.abs, "lower": np.negative}.items():
        result = attack(two_heads, images, f"goal={goal}", "network.output=1", "network.shift=2", "attack.eps=12/255")
        change = outputs(result, "inputs")[1] - outputs(result, "clean")[1]
        bears_out(result, moved(change).max(1) >= 2, 12)
        assert result.attack["medians"]["shift"]["noise"] < 1 and result.attack["verdict"] == "vulnerable"


def test_one_sigmoid_among_several_outputs(two_heads, images, attack, refusal):
    result = attack(two_heads, images, "network=classifier", "network.output=0", "attack.eps=32/255")
    (before, _), (after, _) = outputs(result, "clean"), outputs(result, "inputs")
    assert (before == 1).any()
    bears_out(result, (before > 0.5) != (after > 0.5), 32)
    assert "network.output" in refusal("attack", two_heads, images, "network=classifier")


@pytest.fixture(scope="module")
def scorer(decompiled):
    torch.manual_seed(0)
    return decompiled(nn.Sequential(nn.Linear(20, 16), nn.ReLU(), nn.Linear(16, 3, bias=False), nn.Softmax(1)), (1, 20))


@pytest.mark.parametrize("name", ["pgd", "fgsm", "square", "deepfool"])
def test_rows_of_features_keep_to_their_own_limits(name, scorer, attack, tmp_path):
    rows = np.random.default_rng(0).normal(0, 2, (24, 20)).astype(np.float32)
    rows[:, 2] = rows[:, 2].round()
    np.savetxt(tmp_path / "rows.csv", rows, "%.9g", ",", header=",".join(f"f{i}" for i in range(20)), comments="")
    keys = ["data.frozen=[f0]", "data.budget={f1:0.01}", "data.integer=[f2]", "data.range={f3:[-10,10]}"]
    result = attack(scorer, f"data.path={tmp_path / 'rows.csv'}", *keys, f"attack={name}", "attack.eps=0.2")
    inputs, spans = result.examples["inputs"], np.ptp(rows, axis=0)
    assert np.array_equal(result.examples["clean"], rows)
    change = np.abs(inputs - rows).max(0)
    assert change[0] == 0 and 0 < change[1] <= 0.010001 and not (inputs[:, 2] % 1).any() and change[3] <= 4.0001
    assert (change[4:] <= 0.20001 * spans[4:]).all() and (inputs <= rows.max(0))[:, 4:].all()
    assert result.attack["success_on_binary"] == result.success_in_tvm() >= 0.8
    assert "Largest changes" in result.page and "jpeg" not in result.attack["rates"]
    again = run(tmp_path / "again", "replay", result.folder, result.report["target"]["path"])
    assert np.array_equal(again.examples["inputs"], inputs)


def test_sensor_windows_and_a_3d_convolution(decompiled, attack, tmp_path):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv3d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 2 * 6, 3, bias=False))
    model = decompiled(Network(lambda x, layers: layers(x.reshape(-1, 1, 4, 8, 3)), layers), (1, 32, 3))
    windows = np.random.default_rng(0).normal(0, [1, 2, 4], (20, 32, 3)).astype(np.float32)
    np.save(tmp_path / "windows.npy", windows)
    words = ["network=classifier", "data.budget=[1,0,2]", "attack.margin=null"]
    result = attack(model, f"data.path={tmp_path / 'windows.npy'}", *words)
    assert np.abs(result.examples["inputs"] - windows).max((0, 1)) == pytest.approx([1, 0, 2], abs=1e-5)
    assert result.attack["success_on_binary"] == result.success_in_tvm() >= 0.9


def test_a_run_of_another_kind_is_exported_whole(detector, scenes, attack, tmp_path):
    first = attack(detector, scenes, "data.limit=3", "attack.max_iter=1")
    shared = run(tmp_path / "shared", "export", first.folder)
    assert json.dumps(shared.attack["medians"]) == json.dumps(first.attack["medians"]) and "top score" in shared.page
