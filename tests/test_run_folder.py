"""A run appears whole or not at all, and spoils no other."""

import errno
import json
import os
from pathlib import Path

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
