"""Runs that btdsec 0.1.0 wrote still open. Only the folder of their paths was changed, to /engagement."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from runs import Run, run

import btdsec

STORED = Path(__file__).parent / "stored"
ATTACK = Run(STORED / "attack")


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return new == old


@pytest.mark.parametrize("name", ["decompile", "attack"])
def test_the_network_loads_without_its_binary(name):
    recovered, examples = btdsec.load(STORED / name), ATTACK.examples
    assert np.array_equal(recovered.module(torch.from_numpy(examples["clean"])).argmax(1), examples["labels"])
    assert recovered.report["verification"] == Run(STORED / name).report["verification"]


@pytest.mark.parametrize("name", ["decompile", "attack"])
def test_an_export_keeps_every_figure(name, tmp_path):
    old, new = Run(STORED / name), run(tmp_path, "export", STORED / name)
    for key in old.report.keys() - {"target", "repeat", "versions"}:
        assert holds(new.report[key], old.report[key]), key
    assert "engagement" not in json.dumps(new.report) and old.report["target"]["sha256"] in new.page


def test_the_examples_replay_on_a_new_build(build, tmp_path):
    model = onnx.load(STORED / "decompile" / "model.onnx")
    for info in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value = 1
    again = run(tmp_path, "replay", ATTACK.folder, build(model))
    assert np.array_equal(again.examples["inputs"], ATTACK.examples["inputs"])
    assert holds(again.attack["rates"]["binary"], ATTACK.attack["rates"]["binary"])
