"""Run the command line in this process, and check its figures with TVM's own runtime."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax

from btdsec import demos
from btdsec.cli import main


@dataclass
class Run:
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def attack(self):
        return self.report["attack"]

    @property
    def examples(self):
        return dict(np.load(self.folder / "examples.npz"))

    @property
    def page(self):
        return (self.folder / "report.html").read_text()

    def success_in_tvm(self, inputs=None):
        inputs = self.examples["inputs"] if inputs is None else inputs
        hits = tvm_answers(self.report["target"]["path"], inputs) == self.examples["labels"]
        return np.mean(hits if self.attack["goal"] == "hit" else ~hits)


def tvm_answers(library, inputs):
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
    return np.array([machine["main"](tvm.runtime.tensor(x[None])).numpy().argmax() for x in inputs])


def run(folder, *words):
    assert main([*map(str, words), f"output_dir={folder}", "--debug"]) == 0
    return Run(folder)


_digits = []


def digits(tmp_path_factory):
    """The digit demo and its decompiled folder, built once for all test files."""
    if not _digits:
        cache = tmp_path_factory.mktemp("cache")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(cache))
            demo = demos.prepare("digits")
        _digits.append((demo, run(cache / "decompiled", "decompile", demo.binary).folder))
    return _digits[0]
