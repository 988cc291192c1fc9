"""A run appears whole or not at all, and spoils no other."""

import errno
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from btdsec.run_folder import check_free, read_report, staged
from btdsec.tracer.errors import InputError


def write_run(folder, text, *others, overwrite=False):
    with staged(folder, overwrite) as stage:
        for name in ("report.json", *others):
            (stage / name).write_text(text)


def contents(folder):
    return {
        str(p.relative_to(folder)): p.is_file() and p.read_text()
        for p in folder.rglob("*")
        if p.name != ".btdsec-files"
    }


def test_a_run_is_not_overwritten_unless_told(tmp_path):
    write_run(tmp_path / "a" / "run", "first", "model.onnx")
    with pytest.raises(InputError, match="overwrite=true"):
        write_run(tmp_path / "a" / "run", "second")
    assert contents(tmp_path / "a" / "run") == {"report.json": "first", "model.onnx": "first"}


def test_overwriting_removes_the_earlier_run_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    write_run(tmp_path, "first", "model.onnx", "plot.png")
    write_run(tmp_path, "second", overwrite=True)
    assert contents(tmp_path) == {"notes.txt": "mine", "report.json": "second"}


def test_a_users_file_of_the_same_name_is_kept(tmp_path):
    (tmp_path / "plot.png").write_text("mine")
    with pytest.raises(InputError, match=r"plot\.png"):
        write_run(tmp_path, "run", "plot.png")
    assert contents(tmp_path) == {"plot.png": "mine"}


@pytest.mark.parametrize(
    ("cause", "seen"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), InputError)]
)
def test_a_failed_run_leaves_nothing(tmp_path, cause, seen):
    write_run(tmp_path / "old", "first")
    for folder in (tmp_path / "new" / "deep", tmp_path / "old"):
        with pytest.raises(seen), staged(folder, overwrite=True) as stage:
            (stage / "report.json").write_text("half")
            raise cause
    assert contents(tmp_path) == {"old": False, "old/report.json": "first"}


@pytest.mark.parametrize("step", range(6))
def test_an_interrupt_while_replacing_restores_the_earlier_run(tmp_path, monkeypatch, step):
    write_run(tmp_path, "first", "model.onnx")
    steps = iter(range(100))

    def rename(source, destination):
        if next(steps) == step:
            raise KeyboardInterrupt
        os.rename(source, destination)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        write_run(tmp_path, "second", "model.onnx", overwrite=True)
    assert contents(tmp_path) == {"report.json": "first", "model.onnx": "first"}


KILLED = """
import os, pathlib, sys
from btdsec.run_folder import staged
steps = iter(range(int(sys.argv[2]), -1, -1))
def step():
    if not next(steps):
        print(flush=True)
        sys.stdin.read()
pathlib.Path.rename = lambda source, destination: (step(), os.rename(source, destination))
with staged(sys.argv[1], overwrite=True) as stage:
    for name in ("report.json", "model.onnx"):
        (stage / name).write_text("second")
    step()
"""


def paused_while_writing(folder, step):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", KILLED, folder, str(step)]
    run = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert run.stdout.readline()
    return run


@pytest.mark.parametrize("step", range(7))
def test_sigkill_leaves_no_weights_and_restores_the_earlier_run(tmp_path, step):
    write_run(tmp_path, "first", "model.onnx")
    with paused_while_writing(tmp_path, step) as run:
        assert "second" in contents(tmp_path).values()
        run.kill()
    deadline = time.monotonic() + 20
    while list(tmp_path.glob(".btdsec-*-*")):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert contents(tmp_path) == {"report.json": "first", "model.onnx": "first"}


def test_the_next_run_clears_what_a_power_cut_left_but_not_a_live_run(tmp_path):
    with paused_while_writing(tmp_path / "cut", 0) as run:
        write_run(tmp_path / "a", "run")
        assert "second" in contents(tmp_path).values()
        (janitor,) = psutil.Process(run.pid).children()
        janitor.kill()
        run.kill()
    while janitor.is_running() and janitor.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.02)
    write_run(tmp_path / "b", "run")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_a_manifest_cannot_reach_outside_its_folder(tmp_path):
    (tmp_path / "precious").write_text("mine")
    write_run(tmp_path / "run", "first")
    (tmp_path / "run" / ".btdsec-files").write_text("../precious\0..")
    write_run(tmp_path / "run", "second", overwrite=True)
    assert (tmp_path / "precious").read_text() == "mine"


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        check_free(tmp_path / "file" / "run")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be read"),
        ("[" * 10**5, "cannot be read"),
        ("[]", "not a report"),
        (json.dumps({"schema_version": 99}), "99"),
    ],
    ids=["cut", "nested", "foreign", "newer"],
)
def test_a_report_that_cannot_be_used_says_why(tmp_path, text, message):
    (tmp_path / "report.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_report(tmp_path)
