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
from btdsec.tracer.summary import unfolding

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


BRANCHES = """
#include <string.h>
static const float weights[2][3][2] = {{{.5f, -1}, {2, .25f}, {-.75f, 1.5f}}, {{1.25f, 3}, {-2, .125f}, {.3f, .7f}}};
static float parts[2][3][40], joined[6][40];
static void __attribute__((noinline)) mix(const float x[2][40], const float w[3][2], float y[3][40]) {
    for (int o = 0; o < 3; o++)
        for (int p = 0; p < 40; p++) {
            float sum = w[o][0] * x[0][p] + w[o][1] * x[1][p] + (p ? w[o][1] * x[0][p - 1] : 0);
            y[o][p] = sum > 0 ? sum : 0;
        }
}
void model(const float x[2][40], float y[1]) {
    mix(x, weights[1], parts[1]);
    mix(x, weights[0], parts[0]);
    memcpy(joined[0], parts[1], sizeof parts[1]);
    memcpy(joined[3], parts[0], sizeof parts[0]);
    y[0] = 0;
    for (int k = 0; k < 240; k++) y[0] += ((float *)joined)[k] * (k % 7 - 2.5f);
}
"""


def library(code, folder):
    binary = folder / "model.so"
    subprocess.run(["gcc", "-O1", *SHARED.split(), "-xc", "-", "-o", binary], input=code, text=True, check=True)
    return binary


def test_like_branches_of_a_concatenation_stay_apart(tmp_path):
    with btdsec.decompile(library(BRANCHES, tmp_path), entry="model") as recovered:
        found = Counter(tensor.op for tensor in in_order(recovered.graph.outputs))
    assert (found["Conv"], found["Concat"]) == (2, 1)


def test_a_loop_that_depends_on_the_data_is_refused(tmp_path):
    code = "void model(const float *x, float *y) { y[0] = x[0] + x[1]; while (y[0] * y[0] > 1e-3f) y[0] *= 0.5f; }"
    with pytest.raises(BtdsecError, match="depends on the data"):
        btdsec.decompile(library(code, tmp_path), entry="model")


def test_a_padded_copy_of_the_input_is_no_layer(tmp_path):
    code = """static float padded[22];
    void model(const float x[20], float y[20]) {
        for (int p = 0; p < 20; p++) padded[p + 1] = x[p];
        for (int p = 0; p < 20; p++) y[p] = .5f * padded[p] - 2 * padded[p + 1] + 3 * padded[p + 2];
    }"""
    with btdsec.decompile(library(code, tmp_path), entry="model", input_shape=(1, 1, 1, 20)) as recovered:
        assert [kernel["operators"] for kernel in recovered.report["kernels"]] == [[], ["Conv"]]


LANES = """
#include <immintrin.h>
static float hidden[64][16], mixed[64][8];
void model(const float x[64][16], float y[64]) {
    for (int p = 0; p < 1024; p++) ((float *)hidden)[p] = ((float *)x)[p] > 0 ? ((float *)x)[p] : 0;
    __m256 picked = _mm256_loadu_ps(x[0]);
    for (int c = 0; c < 64; c++) {
        for (int lane = 0; lane < 8; lane++) {  /* a strided load, over what the last one left */
            __m256i here = _mm256_cmpeq_epi32(_mm256_set1_epi32(lane), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            picked = _mm256_blendv_ps(picked, _mm256_set1_ps(hidden[c][2 * lane]), _mm256_castsi256_ps(here));
        }
        _mm256_storeu_ps(mixed[c], picked);
    }
    for (int c = 0; c < 64; c++) {
        y[c] = 0;
        for (int p = 0; p < 8; p++) y[c] += mixed[c][p];
    }
}
"""


def test_a_vector_that_is_filled_lane_by_lane_owes_nothing_to_its_past(tmp_path, monkeypatch):
    binary = tmp_path / "model.so"
    command = ["gcc", "-O1", "-mavx2", *SHARED.split(), "-xc", "-", "-o", binary]
    subprocess.run(command, input=LANES, text=True, check=True)
    monkeypatch.setattr(unfolding, "MAX_OPERATIONS", 8000)
    x = torch.randn(2, 64, 16)
    with btdsec.decompile(binary, entry="model", input_shape=(1, 64, 16)) as recovered:
        np.testing.assert_allclose(recovered.module(x).flatten(1), x.relu()[..., ::2].sum(-1), rtol=1e-5)
