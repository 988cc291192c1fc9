"""Kernels that other processes raise give the same model, and a lost worker costs nothing but time."""

import os
import time

import pytest
from fixed_point import source
from loader_samples import compile_c

import btdsec
from btdsec.raising.audit import Audit
from btdsec.recovery import calls, stages_ahead, workers


@pytest.fixture
def adopted(monkeypatch):
    """One worker, whose every answer the parent waits for. The list gets the items that it answered."""
    items, take = [], workers.Workers.take

    def patient(self, item):
        if not item:
            os.waitid(os.P_PID, self._pids[0], os.WEXITED | os.WNOWAIT)
            time.sleep(0.2)  # for the thread that reads its pipe
        items.extend([item] * (item in self._answers))
        return take(self, item)

    monkeypatch.setattr(workers, "worker_count", lambda: 1)
    monkeypatch.setattr(workers.Workers, "take", patient)
    return items


@pytest.fixture(scope="module")
def alone(lenet, tmp_path_factory):
    return digest(lenet[1], tmp_path_factory.mktemp("alone"))


def digest(path, folder):
    with btdsec.decompile(path, output_dir=folder) as recovered:
        return recovered.report["model"]["sha256"]


def test_a_workers_kernels_give_the_same_file(lenet, alone, adopted, tmp_path):
    assert digest(lenet[1], tmp_path) == alone
    assert len(adopted) >= 3


def test_a_wrong_guess_of_a_layout_is_not_used(lenet, alone, adopted, tmp_path, monkeypatch):
    monkeypatch.setattr(
        calls.candidates, "likeliest", lambda shape, _: calls.Layout(shape, shape[::-1], (*range(len(shape)),)[::-1])
    )
    assert digest(lenet[1], tmp_path) == alone
    assert adopted


def test_a_worker_may_die(lenet, alone, adopted, tmp_path, monkeypatch):
    monkeypatch.setattr(calls.Calls, "_ahead", lambda *_: os._exit(1))
    assert digest(lenet[1], tmp_path) == alone
    assert not adopted


@pytest.fixture(scope="module")
def inlined(tmp_path_factory):
    """An int8 network in one function, and the hash of its model from one process."""
    folder = tmp_path_factory.mktemp("inlined")
    path = compile_c(source("residual", "single"), folder / "model.so")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "worker_count", lambda: 0)
        return path, digest(path, folder / "run")


@pytest.fixture
def used(monkeypatch):
    """For each stage that a worker answered, whether the answer was used."""
    outcomes, adopted = [], stages_ahead.StagesAhead.adopted

    def noted(self, answer, tensors):
        found = adopted(self, answer, tensors)
        outcomes.extend([found is not None] * (answer is not None))
        return found

    monkeypatch.setattr(stages_ahead.StagesAhead, "adopted", noted)
    return outcomes


def test_a_workers_stages_give_the_same_file(inlined, adopted, used, tmp_path):
    assert digest(inlined[0], tmp_path) == inlined[1]
    assert sum(used) >= 3


def test_a_stage_over_a_wrong_guess_is_not_used(inlined, adopted, used, tmp_path, monkeypatch):
    monkeypatch.setattr(Audit, "likeliest", lambda *_: None)
    assert digest(inlined[0], tmp_path) == inlined[1]
    assert used and not any(used)
