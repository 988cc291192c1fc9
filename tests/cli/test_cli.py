"""The command line: its shorthand, its messages, and what it leaves on disk."""

import csv
import shutil
import subprocess
import sys

import numpy as np
import pytest
import runs
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import Run, run
from torch import nn

import btdsec
from btdsec.cli import main
from btdsec.cli.arguments import parse
from btdsec.tasks.settings import compose


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return runs.digits(tmp_path_factory)


def composed(*words):
    return compose(parse(list(words)).overrides)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"a, ='\"\\[]:*é图\n", "${", "${seed}", "}", "123", "null"]), min_size=1).map("".join))
def test_any_name_reaches_the_settings_unchanged(name):
    path = f"/data/{name}"
    result = composed("attack", path, f"data.path={path}", f"output_dir={path}")
    assert result.target.path == result.data.path == result.output_dir == path


@pytest.mark.parametrize("name", ["123", "seed=1", "a, b=图${x}.so"])
def test_decompile_takes_any_file_name(name, lenet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(lenet[1], name)
    assert run(tmp_path / "o,u=t", "decompile", name).report["target"]["path"] == str(tmp_path / name)


def test_help_inspect_and_decompile_import_neither_torch_nor_art(lenet, tmp_path):
    code = f"""
import contextlib, sys
from btdsec.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert not {{"numpy", "hydra"}} & set(sys.modules)
assert main(["inspect", {str(lenet[1])!r}]) == main(["decompile", {str(lenet[1])!r}, "output_dir=out"]) == 0
assert not {{"torch", "art", "matplotlib"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("attack.eps=8", "8/255"),
        ("attack.eps=0.001", "below one 8-bit level"),
        ("attack.eps=8/0", "not a number"),
        ("attack.eps=null", "needs a budget"),
        ("attack.esp=0.1", "Did you mean attack.eps?"),
        ("+typo=1", "no key typo"),
        ("data.meen=0.5", "Did you mean data.mean?"),
        ("attack=pdg", "pgd"),
        ("attack.max_iter=-1", "max_iter"),
        ("attack.norm=1", "attack.norm"),
        ("attack.target_class=10", "from 0 to 9"),
        ("attack=deepfool attack.target_class=1", "cannot aim"),
        ("attack._target_=art.Nothing", "cannot be imported"),
        ("attack.eps=0.1,0.2", "--multirun"),
        ("--multirun attack.eps=0.1,8", "8/255"),
        ("data.std=0", "above 0"),
        ("data.mean=[0.1,0.2,0.3]", "1 channel"),
        ("data.class_names=[a,b]", "2 names"),
        ("data.path=nowhere", "does not exist"),
        ("seed=soon", "whole number"),
        ("stray", "neither a task nor key=value"),
    ],
)
def test_mistakes_are_named_before_decompiling(words, message, digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(btdsec, "decompile", lambda *_, **__: pytest.fail("the long work began"))
    assert main(["attack", str(digits[0].binary), f"data.path={digits[0].data}", *words.split()]) == 1
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error and "bug in btdsec" not in error
    assert not list(tmp_path.iterdir())


def test_a_network_that_is_no_classifier_is_named(build, digits, capsys):
    binary = build(nn.Conv2d(1, 2, 3), (1, 1, 8, 8))
    assert main(["attack", str(binary), f"data.path={digits[0].data}"]) == 1
    assert "not a classifier" in capsys.readouterr().err


def test_a_run_replaces_another_only_when_told(digits, tmp_path, capsys):
    words = ["attack", str(digits[1]), f"data.path={digits[0].data}", "attack=fgsm"]
    first = run(tmp_path, *words, "data.limit=8").report
    assert main([*words, f"output_dir={tmp_path}"]) == 1
    assert "overwrite=true" in capsys.readouterr().err and Run(tmp_path).report == first
    second = run(tmp_path, *words, "data.limit=4", "overwrite=true")
    assert len(list((tmp_path / "examples").iterdir())) == len(second.examples["inputs"]) <= 4


def test_an_experiment_leaks_no_keys_into_another_attack():
    for experiment in ("deepinversion_resnet18", "pgd_resnet18", "transfer_resnet18", "distill_digits"):
        assert composed(f"experiment={experiment}", "attack=cw").attack == composed("attack", "x", "attack=cw").attack


def test_an_art_attack_from_the_users_own_folder(digits, tmp_path):
    (tmp_path / "my conf/attack").mkdir(parents=True)
    (tmp_path / "my conf/attack/mine.yaml").write_text(
        "_target_: art.attacks.evasion.BasicIterativeMethod\nmax_iter: 8"
    )
    words = ["--config-dir", tmp_path / "my conf", "attack=mine", "attack.eps=0.2", "data.limit=16"]
    result = run(tmp_path / "out", "attack", digits[1], f"data.path={digits[0].data}", *words)
    assert result.attack["name"] == "BasicIterativeMethod" and result.success_in_tvm() == 1


def test_a_sweep_sums_up_the_jobs_that_did_not_fail(digits, tmp_path, capsys):
    words = ["-m", f"target.path={tmp_path / 'gone.so'},{digits[1]}", f"data.path={digits[0].data}", "data.limit=4"]
    assert main([*words, f"output_dir={tmp_path}"]) == 1
    assert "gone.so" in capsys.readouterr().err
    rows = csv.DictReader((tmp_path / "summary.csv").read_text().splitlines())
    assert [row["verdict"] for row in rows] == ["failed", "inconclusive"]


def test_a_sweep_decompiles_once_and_sums_up(digits, tmp_path, capfd):
    words = ["--multirun", "attack", digits[0].binary, f"data.path={digits[0].data}", "data.limit=20"]
    run(tmp_path, *words, "attack.eps=1/255,64/255", "hydra/launcher=joblib")
    assert capfd.readouterr().err.count("Recovering the operators") == 1
    rows = list(csv.DictReader((tmp_path / "summary.csv").read_text().splitlines()))
    assert [row["attack.eps"] for row in rows] == ["1/255", "64/255"]
    for row in rows:
        assert float(row["success_on_binary"]) == pytest.approx(Run(tmp_path / row["job"]).success_in_tvm(), abs=1e-3)
    assert float(rows[0]["success_on_binary"]) < float(rows[1]["success_on_binary"])
    assert (tmp_path / "summary.png").stat().st_size
    assert main([*map(str, words), f"output_dir={tmp_path}"]) == 1


def test_replay_measures_on_the_other_binary(build, digits, tmp_path):
    class ChannelsLast(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = btdsec.load(digits[1]).module

        def forward(self, x):
            return self.network(x.permute(0, 3, 1, 2))

    first = run(tmp_path / "a", "attack", digits[1], f"data.path={digits[0].data}", "data.limit=24", "attack.eps=0.06")
    again = run(tmp_path / "b", "replay", first.folder, build(ChannelsLast(), (1, 16, 16, 1)))
    assert again.examples["inputs"].shape[1:] == (16, 16, 1)
    assert 0 < again.attack["success_on_binary"] == again.success_in_tvm() == first.attack["success_on_binary"]

    torch.manual_seed(0)
    other = run(
        tmp_path / "c", "replay", first.folder, build(nn.Sequential(nn.Flatten(), nn.Linear(256, 10)), (1, 1, 16, 16))
    )
    assert other.attack["verdict"] == "inconclusive" and "clean accuracy" in other.attack["headline"]


def test_export_leaves_out_weights_and_local_paths(digits, tmp_path):
    names = "data.class_names=['<script>','=1+1',c,d,e,f,g,h,i,j]"
    first = run(tmp_path / "a", "attack", digits[1], f"data.path={digits[0].data}", "data.limit=40", names)
    shared = run(tmp_path / "b", "export", first.folder)
    assert (first.folder / "model.onnx").exists() and not list(shared.folder.glob("model*"))
    assert shared.attack["rates"] == first.attack["rates"]
    assert np.array_equal(shared.examples["inputs"], first.examples["inputs"])
    home = str(tmp_path.parent).encode()
    assert home in first.page.encode()
    assert not any(home in path.read_bytes() for path in shared.folder.rglob("*") if path.is_file())
    assert "&lt;script&gt;" in shared.page and "<script>" not in shared.page
    assert ",'=1+1," in (shared.folder / "examples.csv").read_text()
