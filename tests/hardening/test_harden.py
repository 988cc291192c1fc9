"""A small classifier is hardened, and the patched library is judged by an attack of the test's own."""

import ctypes

import numpy as np
import pytest
from loader_samples import compile_c
from runs import run
from safetensors.numpy import load_file

from btdsec.attacks.data.dataset import Dataset
from btdsec.cli import main
from btdsec.hardening import retest
from btdsec.hardening.task import split

EPS = 16 / 255
# The first four pixels show the class plainly. The others show it faintly, and the network leans on those.
SIGNAL = np.r_[np.full(4, 0.3), np.full(60, 0.03)]
WEIGHTS = np.outer([-1, 1], np.r_[np.full(4, 0.05), np.ones(60)]) + np.random.default_rng(0).normal(0, 0.01, (2, 64))
BIAS = (-0.5 * WEIGHTS.sum(1)).astype("f4")
QUICK = ["attack.eps=16/255", "data.scale=1", "data.mean=0", "data.std=1", "network=classifier"]
QUICK += ["harden.steps=80", "harden.attack_steps=2", "harden.rate=0.1", "harden.inputs=16", "harden.queries=10"]


def samples(count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=count)
    pixels = 0.5 + np.outer(2 * labels - 1, SIGNAL) + rng.normal(0, 0.02, (count, 64))
    return (pixels * 255).round().astype(np.uint8).reshape(count, 1, 8, 8), labels


def scores(path, x):
    model, y = ctypes.CDLL(str(path)).model, np.zeros((len(x), 2), "f4")
    for row, result in zip(x.astype("f4"), y, strict=True):
        model(ctypes.c_void_p(row.ctypes.data), ctypes.c_void_p(result.ctypes.data))
    return y


def worst_case_accuracy(path):
    """The network is linear, so one signed step is the best attack that there is."""
    (images, labels), slopes = samples(100, 1), np.diff(scores(path, np.eye(64)) - scores(path, np.zeros((1, 64))))
    x = images.reshape(-1, 64) / 255 - EPS * np.outer(2 * labels - 1, np.sign(slopes))
    return np.mean(scores(path, x).argmax(1) == labels)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The bias is an immediate, so it has to stay frozen."""
    folder, (images, labels) = tmp_path_factory.mktemp("job"), samples(160, 0)
    stores = "".join(f'__asm__("movl ${bits}, %0" : "=m"(b[{i}]));' for i, bits in enumerate(BIAS.view("i4")))
    source = f"""static const float w[] = {{{",".join(map(str, WEIGHTS.ravel()))}}};
    void model(const float *x, float *y) {{ float b[2]; {stores} for (int o = 0; o < 2; o++) {{
        float s = b[o]; for (int i = 0; i < 64; i++) s += w[64 * o + i] * x[i]; y[o] = s; }} }}"""
    np.savez(folder / "data.npz", images=images, labels=labels)
    path = compile_c(source, folder / "model.so")
    return path, ["harden", str(path), "target.input_shape=[1,1,8,8]", f"data.path={folder / 'data.npz'}", *QUICK]


@pytest.mark.parametrize("keys", [[], ["harden.trainer=trades", "data.ignore_labels=true"]])
def test_the_patched_binary_resists(keys, job, tmp_path, monkeypatch):
    monkeypatch.setitem(retest.SHORTER, "autoattack", {"max_iter": 3, "square_iter": 3})
    monkeypatch.setitem(retest.SHORTER, "patch", {"steps": 2})
    result = run(tmp_path, *job[1], *keys)
    facts, resisting = result.report["harden"], worst_case_accuracy(tmp_path / "patched/model.so")
    assert worst_case_accuracy(job[0]) < 0.05 and resisting > 0.9
    row = next(row for row in facts["attacks"] if (row["name"], row["eps"]) == ("pgd", EPS))
    assert row["before"]["binary"]["share"] > 0.9 and abs(row["after"]["binary"]["share"] - (1 - resisting)) < 0.1
    assert facts["training_inputs"] + facts["clean"]["after"]["total"] == 160
    assert facts["frozen"] == {"fc1.bias": 2}
    assert np.array_equal(load_file(tmp_path / "model.safetensors")["fc1.bias"], BIAS)
    assert facts["findings"][0]["status"] == "still open" and "does not stop extraction" in result.page
    assert result.report["verdict"].startswith("Hardened.")


def test_no_binary_is_written_if_accuracy_falls(job, tmp_path, capsys):
    assert main([*job[1], "harden.rate=10", "harden.steps=1", f"output_dir={tmp_path / 'out'}"]) == 1
    assert "Clean accuracy fell from 100.0% to" in capsys.readouterr().err and not [*tmp_path.iterdir()]


def test_an_interrupted_training_leaves_nothing(job, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("btdsec.hardening.training._Batches.get_batch", interrupt)
    assert main([*job[1], f"output_dir={tmp_path / 'out'}"]) == 130 and not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("harden.trainer=free", "Choose one of pgd, trades"),
        ("harden.step=3", "Did you mean harden.steps"),
        ("attack=cw", "chooses its own attacks"),
        ("data.limit=30", "give at least 48"),
        ("network=embedding", "harden trains classifiers"),
    ],
)
def test_bad_settings(word, message, job, tmp_path, capsys):
    words = [each for each in job[1] if each.partition("=")[0] != word.partition("=")[0]]
    assert main([*words, word, f"output_dir={tmp_path / 'out'}"]) == 1
    assert message in capsys.readouterr().err


def test_no_copy_of_a_training_input_is_tested_on():
    images, labels = samples(60, 0)
    training, held_out = split(Dataset(images.repeat(3, 0), labels.repeat(3), np.arange(180).astype(str)), 0.5, 0)
    assert len(training.images) == len(held_out.images) == 90
    assert not {image.tobytes() for image in training.images} & {image.tobytes() for image in held_out.images}


def test_a_finding_is_not_fixed_while_queries_beat_gradients():
    def row(name, count):
        sides = {"before": (30, "high", "vulnerable"), "after": (count, "low" if count else None, "weak")}
        return {"name": name} | {
            k: {"binary": {"count": n}, "severity": s, "verdict": v} for k, (n, s, v) in sides.items()
        }

    class Planned:
        def suitable(self):
            return [("pgd", "miss"), ("square", "miss")]

    for count, statuses in ((0, ["fixed", "fixed"]), (3, ["inconclusive", "still open"])):
        found = retest.findings([row("pgd", 0), row("autoattack", 0), row("square", count)], Planned(), False)
        assert [finding["status"] for finding in found[1:]] == statuses
