"""Every evasion attack, from the command line to the figure on a real binary."""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import runs
import torch
from PIL import Image
from runs import run
from torch import nn

import btdsec
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.engagement import Engagement

EPS = 0.2


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return runs.digits(tmp_path_factory)


@pytest.fixture
def attack(digits, tmp_path):
    def attacked(*words, target=digits[1]):
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        return run(folder, "attack", target, f"data.path={digits[0].data}", "data.limit=20", *words)

    return attacked


def changes(result):
    examples = result.examples
    return (examples["inputs"] - examples["clean"]).reshape(len(examples["inputs"]), -1)


@pytest.mark.parametrize(
    "words",
    [
        "attack=fgsm",
        "attack=pgd",
        "attack=pgd attack.target_class=3",
        "attack=autoattack",
        "attack=square",
        "attack=hopskipjump",
    ],
)
def test_attacks_keep_to_the_budget_and_report_what_the_binary_does(words, attack):
    result = attack(*words.split(), f"attack.eps={EPS}")
    assert np.abs(changes(result)).max() <= EPS + 1e-6
    assert result.attack["success_on_binary"] == result.success_in_tvm() >= 0.8
    assert result.attack["goal"] == ("hit" if "target_class" in words else "miss")


def test_l2_budget(attack):
    result = attack("attack.norm=2", "attack.eps=1.5", "attack.margin=null")
    assert 1.3 < np.linalg.norm(changes(result), axis=1).max() <= 1.5 + 1e-6
    assert result.attack["success_on_binary"] == result.success_in_tvm() >= 0.9


@pytest.mark.parametrize("budget", ["attack.eps=18/255", "attack.eps=0.8 attack.norm=2"])
def test_stopping_early_loses_no_success(budget, attack):
    early, full = (attack(*budget.split(), f"attack.margin={margin}") for margin in ("auto", "null"))
    assert early.attack["success_on_binary"] == early.success_in_tvm() >= full.success_in_tvm() > 0.5
    assert np.abs(changes(early)).sum() < np.abs(changes(full)).sum()


def test_a_deadline_leaves_out_the_inputs_that_were_not_reached(digits):
    with btdsec.load(digits[1]) as recovered:
        summary = Engagement(recovered, DataSettings(str(digits[0].data))).run("pgd", deadline=0, batch_size=4).summary
    assert summary["rates"]["binary"]["total"] == 4 and summary["verdict"] == "inconclusive"
    assert "Time ran out after 4" in summary["warnings"][-1]


@pytest.mark.parametrize("name", ["cw", "deepfool"])
def test_minimal_attacks_survive_rounding(name, attack):
    result = attack(f"attack={name}", "data.limit=12")
    assert result.attack["success_on_binary"] == result.success_in_tvm() == 1
    assert result.attack["norms"]["l2"]["median"] < 1.2


def test_a_patch_keeps_to_its_area(attack):
    result = attack("attack=patch", "attack.steps=15", "attack.area=0.15")
    assert 0 < (changes(result) != 0).mean(1).max() <= 0.15
    assert result.attack["success_on_binary"] == result.success_in_tvm() > 0.3


@pytest.mark.parametrize("name", ["square", "hopskipjump"])
def test_query_attacks_stop_at_their_limit(name, attack):
    result = attack(f"attack={name}", "attack.queries=12", "attack.eps=1/255")
    count = len(result.examples["inputs"])
    assert 6 * count < result.attack["attack_queries"] <= 12 * count
    assert np.abs(changes(result)).max() <= 1 / 255 + 1e-6


class Head(nn.Module):
    """The digit network with some of its classes, a gain on its logits, and perhaps a softmax."""

    def __init__(self, network, classes=range(10), gain=1.0, softmax=False):
        super().__init__()
        self.network, self.softmax, self.choose = network, softmax, nn.Linear(10, len(classes), bias=False)
        self.choose.weight.data = gain * torch.eye(10)[list(classes)]

    def forward(self, x):
        logits = self.choose(self.network(x))
        return logits.softmax(1) if self.softmax else logits


@pytest.fixture(scope="module")
def twin(build, digits, tmp_path_factory):
    def decompiled(**options):
        binary = build(Head(btdsec.load(digits[1]).module, **options), (1, 1, 16, 16))
        return run(tmp_path_factory.mktemp("twin"), "decompile", binary).folder

    return decompiled


@pytest.mark.parametrize(
    "options",
    [{"softmax": True, "gain": 5.0}, {"gain": 1000.0}, {"classes": (3, 8), "softmax": True, "gain": 5.0}],
    ids=["softmax", "logits in the thousands", "two classes"],
)
def test_awkward_outputs_are_attacked_as_well_as_their_plain_twins(options, twin, digits, attack):
    plain, awkward = twin(classes=options["classes"]) if "classes" in options else digits[1], twin(**options)
    for words in (["attack=pgd"], ["attack=autoattack", "attack.max_iter=5", "attack.square_iter=2"]):
        first, second = (
            attack(*words, "attack.eps=0.1", "data.ignore_labels=true", target=t) for t in (plain, awkward)
        )
        assert second.success_in_tvm() >= first.success_in_tvm() - 0.05 > 0.5
    for name in ("cw", "deepfool"):
        result = attack(f"attack={name}", "data.limit=3", "data.ignore_labels=true", target=awkward)
        assert result.success_in_tvm() == 1


def test_the_seed_decides_the_examples(attack):
    first, again, other = (attack("attack=square", "attack.queries=5", f"seed={seed}").examples for seed in (1, 1, 2))
    assert np.array_equal(first["inputs"], again["inputs"])
    assert not np.array_equal(first["inputs"], other["inputs"])


def test_the_pictures_give_the_reported_figure(attack):
    result = attack("attack.eps=12/255", "data.mean=0.1", "data.std=0.9", "data.limit=40")
    rows = list(csv.DictReader((result.folder / "examples.csv").read_text().splitlines()))
    pixels = np.stack([np.asarray(Image.open(result.folder / row["file"]), np.float32)[None] / 255 for row in rows])
    assert 0 < result.success_in_tvm((pixels - 0.1) / 0.9) == result.attack["success_on_binary"] < 1
    assert np.mean([row["success"] == "True" for row in rows]) == result.attack["success_on_binary"]
    assert np.abs(changes(result)).max() * 0.9 == pytest.approx(12 / 255, abs=1e-6)


def test_wrong_labels_and_few_images_are_inconclusive(attack, digits, tmp_path):
    data = np.load(digits[0].data)
    np.savez(tmp_path / "wrong.npz", images=data["images"][:20], labels=(data["labels"][:20] + 1) % 10)
    wrong, few = attack(f"data.path={tmp_path / 'wrong.npz'}").attack, attack("data.limit=3").attack
    assert wrong["verdict"] == few["verdict"] == "inconclusive"
    assert "clean accuracy" in wrong["headline"] and wrong["rates"]["binary"]["total"] < 3
    assert "too few" in few["headline"]


def test_the_transfer_experiment_compares_the_ways_of_attacking(attack, digits, monkeypatch):
    surrogate = btdsec.load(digits[1]).module
    surrogate.num_classes, surrogate.pretrained_cfg = 10, {"input_size": (1, 16, 16), "mean": (0.5,), "std": (0.5,)}
    monkeypatch.setattr("btdsec.attacks.pretrained.download", lambda name: surrogate)
    result = attack(
        "experiment=transfer_resnet18", "demo=null", "surrogate=x", "attack.eps=[0.02,0.12]", "attack.query.queries=60"
    )
    study = result.attack["comparison"]
    counts = {row["method"]: row["count"] for row in study["rows"] if row["eps"] == 0.12}
    assert counts["recovered"] > counts["queries"] >= counts["noise"] and counts["surrogate"] > counts["noise"]
    assert counts["recovered"] / len(result.examples["inputs"]) == result.success_in_tvm()
    assert len(study["rows"]) == 8 and study["ratio"] > 0 and "What did decompiling buy?" in result.page


def test_the_readme_hands_the_module_to_art(digits, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "README.md").read_text(), re.DOTALL)[1]
    assert len(code.strip().splitlines()) <= 10
    shutil.copy(digits[0].binary, tmp_path / "model.so")
    monkeypatch.chdir(tmp_path)
    np.random.seed(0)
    exec(code, names := {})
    clean, adversarial = (runs.tvm_answers(digits[0].binary, names[key]) for key in ("x", "adversarial"))
    assert (clean != adversarial).any()
