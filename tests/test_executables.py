"""Executables that wrap a kernel library. They are run whole, and their kernels are identified by probing."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import btdsec

HERE = Path(__file__).parent
BLAS = "-l:libopenblas.a -lm -pthread"
FILES = ["@input", "@output"]
SHAPES = {
    "first": (8, 3, 5, 5), "first_bias": (8,), "second": (8, 8, 3, 3), "second_bias": (8,), "third": (8, 8, 1, 1),
    "matrix": (5, 120), "matrix_bias": (5,),
}  # fmt: skip
W = {
    name: torch.randn(shape, generator=torch.Generator().manual_seed(n)) / 6
    for n, (name, shape) in enumerate(SHAPES.items())
}
X = torch.randn(3, 3, 12, 18, generator=torch.Generator().manual_seed(9))


def reference(x):
    stem = F.conv2d(x, W["first"], W["first_bias"], stride=2, padding=2).relu()
    outer = F.conv2d(F.conv2d(stem, W["second"], W["second_bias"], padding=1).tanh(), W["third"]) + stem
    return F.linear(F.max_pool2d(outer, 2, ceil_mode=True).flatten(1), W["matrix"], W["matrix_bias"]).softmax(1)


def built(folder, compiler, source="library_network.c", libraries=BLAS):
    (folder / "Constant").mkdir(parents=True)
    for name, weight in W.items():
        weight.numpy().tofile(folder / "Constant" / f"{name}.bin")
    command = [*compiler.split(), "-s", HERE / source, "-o", folder / "model", *libraries.split()]
    subprocess.run(command, check=True)
    return folder / "model"


def assert_recovered(recovered):
    assert recovered.input_shape == (1, 3, 12, 18)
    found = recovered.report["model"]["operators"]
    assert [found.get(op) for op in ("Conv", "Relu", "Tanh", "MaxPool", "Linear", "Softmax")] == [3, 1, 1, 1, 1, 1]
    assert {(kernel["method"], kernel["status"]) for kernel in recovered.report["kernels"]} == {("probes", "verified")}
    np.testing.assert_allclose(recovered.module(X), reference(X), rtol=1e-3)
    np.testing.assert_allclose(recovered.binary(X.numpy()), reference(X), rtol=1e-4)


@pytest.mark.parametrize("compiler", ["gcc -O0", "gcc -O3 -march=haswell", "gcc -O2 -static", "clang -O3 -ffast-math"])
@pytest.mark.parametrize("args", [None, FILES], ids=["own-input", "files"])
def test_a_network_around_openblas_is_recovered(compiler, args, tmp_path):
    with btdsec.decompile(built(tmp_path, compiler + " -DFILES" * bool(args)), args=args) as recovered:
        assert_recovered(recovered)
