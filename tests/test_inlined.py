"""Networks that are one C function: their layers and shapes are found from the machine code alone."""

import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import btdsec
from btdsec.graph.ir import in_order
from btdsec.tracer.errors import BtdsecError

SHARED = "-shared -fPIC"
COMPILERS = [
    f"gcc -O1 {SHARED}",
    f"gcc -O3 -march=haswell {SHARED}",
    f"clang -O3 -ffast-math -march=x86-64-v2 {SHARED}",
    f"aarch64-linux-gnu-gcc -O3 {SHARED}",
]


@pytest.mark.parametrize("compiler", COMPILERS)
def test_layers_and_shapes_are_found(compiler, tmp_path):
    torch.manual_seed(0)
    weights = {"kernel": torch.randn(6, 2, 3, 3) / 4, "bias": torch.randn(6), "matrix": torch.randn(5, 144) / 24}
    arrays = [f"static const float {name}[] = {{{str(w.ravel().tolist())[1:-1]}}};" for name, w in weights.items()]
    (tmp_path / "weights.h").write_text("\n".join(arrays))
    source, binary = Path(__file__).with_name("inlined_network.c"), tmp_path / "model.so"
    subprocess.run([*compiler.split(), "-s", "-I", tmp_path, source, "-o", binary, "-lm"], check=True)
    x = torch.randn(3, 2, 13, 18)
    pooled = F.max_pool2d(F.conv2d(x, weights["kernel"], weights["bias"], padding=1).relu(), 3)
    with btdsec.decompile(binary, entry="model") as recovered:
        assert recovered.input_shape == (1, 2, 13, 18)
        found = Counter(tensor.op for tensor in in_order(recovered.graph.outputs))
        assert (found["Conv"], found["MaxPool"], found["Linear"]) == (1, 1, 1)
        expected = F.linear(pooled.flatten(1), weights["matrix"]).softmax(1)
        np.testing.assert_allclose(recovered.module(x), expected, rtol=1e-3)


def test_a_loop_that_depends_on_the_data_is_refused(tmp_path):
    code = "void model(const float *x, float *y) { y[0] = x[0] + x[1]; while (y[0] * y[0] > 1e-3f) y[0] *= 0.5f; }"
    binary = tmp_path / "model.so"
    subprocess.run(["gcc", "-O1", *SHARED.split(), "-xc", "-", "-o", binary], input=code, text=True, check=True)
    with pytest.raises(BtdsecError, match="depends on the data"):
        btdsec.decompile(binary, entry="model")
