"""Networks that are one C function: their layers and shapes are found from the machine code alone."""

import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from loader_samples import compile_c

import btdsec
from btdsec.graph.ir import in_order
from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.summary.formulas import unfolding
from experiments import round_trip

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


def library(code, folder, level="-O1"):
    binary = folder / "model.so"
    subprocess.run(["gcc", level, *SHARED.split(), "-xc", "-", "-o", binary], input=code, text=True, check=True)
    return binary


def test_like_branches_of_a_concatenation_stay_apart(tmp_path):
    with btdsec.decompile(library(BRANCHES, tmp_path), entry="model") as recovered:
        found = Counter(tensor.op for tensor in in_order(recovered.graph.outputs))
    assert (found["Conv"], found["Concat"]) == (2, 1)


def test_a_layer_that_is_unrolled_element_by_element_is_one_tensor(tmp_path):
    unrolled = "".join(f"h[{i}] = x[{i}] > 0 ? x[{i}] : 0;" for i in range(300))
    code = f"""static volatile float h[300];
    void model(const float x[300], float y[4]) {{
        {unrolled}
        for (int o = 0; o < 4; o++) {{
            y[o] = 0;
            for (int k = 0; k < 300; k++) y[o] += h[k] * ((k + o * o) % 7 - 2.5f);
        }}
    }}"""
    with btdsec.decompile(library(code, tmp_path), entry="model") as recovered:
        found = Counter(tensor.op for tensor in in_order(recovered.graph.outputs))
    assert (found["Relu"], found["Linear"], found["Concat"]) == (1, 1, 0)


PADDING_TESTS = """
static const float w[4][3][3] = {WEIGHTS};
void model(const float x[12][12], float y[4][12][12]) {
    for (unsigned m = 0; m < 4; m++)
        for (int o0 = 0, i0 = -1; o0 < 12; o0++, i0++)
            for (int o1 = 0, i1 = -1; o1 < 12; o1++, i1++) {
                y[m][o0][o1] = 0;
                for (unsigned k0 = 0; k0 < 3; k0++)
                    for (unsigned k1 = 0; k1 < 3; k1++) {
                        int row = i0 + k0, column = i1 + k1;
                        if (row < 0 || row >= 12 || column < 0 || column >= 12) continue;
                        y[m][o0][o1] += x[row][column] * w[m][k0][k1];
                    }
            }
}
"""


@pytest.mark.parametrize("level", ["-O2", "-O3"])
def test_padding_that_is_tested_inside_the_loops_gives_the_smallest_kernel(level, tmp_path):
    """The same reads also fit a larger, transposed kernel with holes, on 3 channels of 12 by 4."""
    code = PADDING_TESTS.replace("WEIGHTS", str(np.random.default_rng(0).normal(size=36).tolist())[1:-1])
    with btdsec.decompile(library(code, tmp_path, level), entry="model") as recovered:
        assert recovered.input_shape == (1, 1, 12, 12)
        assert recovered.report["model"]["parameters"] == 36


def test_a_loop_that_depends_on_the_data_is_refused(tmp_path):
    code = "void model(const float *x, float *y) { y[0] = x[0] + x[1]; while (y[0] * y[0] > 1e-3f) y[0] *= 0.5f; }"
    with pytest.raises(BtdsecError, match="depends on the data"):
        btdsec.decompile(library(code, tmp_path), entry="model")


def test_reads_beside_a_local_array_that_padding_skips_are_no_arguments(tmp_path):
    with btdsec.decompile(round_trip.BUILDS["aarch64"](38, tmp_path)) as recovered:
        assert recovered.report["model"]["operators"]["Conv"] == 2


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


# y[j] = x[j] + x[j + 1] - x[j + 2], where an iteration may find its first term loaded already.
THREADED = """
.intel_syntax noprefix; .globl model; .type model, @function
model:  xor eax, eax
first:  movss xmm0, [rdi + 4 * rax]; cmp rax, 8; jne second; addss xmm0, [rdi + 4 * rax + 4]; jmp third
second: addss xmm0, [rdi + 4 * rax + 4]
third:  subss xmm0, [rdi + 4 * rax + 8]; movss [rsi + 4 * rax], xmm0; add rax, 1; cmp rax, 20; je done
        test al, 3; je first
        movss xmm0, [rdi + 4 * rax]; jmp second
done:   ret
"""


def test_a_loop_whose_iterations_begin_in_mid_body_is_one_loop(tmp_path):
    binary, x = tmp_path / "model.so", torch.randn(2, 22)
    subprocess.run(["gcc", "-shared", "-xassembler", "-", "-o", binary], input=THREADED, text=True, check=True)
    (loop,) = btdsec.explain(binary, 1, entry="model").parts["Loops"]
    assert "range(20)" in loop
    with btdsec.decompile(binary, entry="model") as recovered:
        got = recovered.module(x.reshape(2, *recovered.input_shape[1:]))
        np.testing.assert_allclose(got.flatten(1), x[:, :20] + x[:, 1:21] - x[:, 2:], atol=1e-5)


@pytest.mark.parametrize("width", [33, 34])
def test_the_width_of_an_input_that_only_a_dilated_row_shows(width, tmp_path):
    source = """
    static const float w[4][3] = {{.5f, -1, 2}, {.25f, -.75f, 1.5f}, {1.25f, 3, -2}, {.125f, .3f, .7f}};
    void model(const float x[36][33], float y[4][36][33]) {
        for (int o = 0; o < 4; o++) for (int r = 0; r < 36; r++) for (int c = 0; c < 33; c++) {
            float sum = 0;
            for (int k = 0; k < 3; k++) if ((unsigned)(c + 2 * k - 2) < 33) sum += w[o][k] * x[r][c + 2 * k - 2];
            y[o][r][c] = sum;
        }
    }"""
    with btdsec.decompile(compile_c(source.replace("33", str(width)), tmp_path / "model.so")) as recovered:
        assert recovered.input_shape == (1, 1, 36, width)


def test_a_dense_layer_that_takes_the_end_of_its_input_from_before_a_copy(tmp_path):
    weight, x = torch.randn(4, 66, generator=torch.Generator().manual_seed(0)), torch.linspace(-2, 2, 66)[None]
    source = f"""#include <math.h>
    static const float w[4][66] = {{{str(weight.ravel().tolist())[1:-1]}}};
    static float h[66], flat[66];
    void model(const float *x, float *y) {{
        for (int i = 0; i < 66; i++) h[i] = tanhf(x[i]);
        __asm__ volatile("" : : "r"(h) : "memory");
        for (int i = 0; i < 66; i++) flat[i] = h[i];
        __asm__ volatile("" : : "r"(flat) : "memory");
        for (int o = 0; o < 4; o++) {{
            float sum = w[o][64] * h[64] + w[o][65] * h[65];
            for (int i = 0; i < 64; i++) sum += w[o][i] * flat[i];
            y[o] = sum;
        }}
    }}"""
    with btdsec.decompile(compile_c(source, tmp_path / "model.so")) as recovered:
        assert sum(recovered.report["model"]["operators"].values()) == 2
        torch.testing.assert_close(recovered.module(x.reshape(recovered.input_shape)).flatten(1), x.tanh() @ weight.T)


@pytest.mark.parametrize("compiler", ["gcc -O1", "clang -O3 -march=haswell", "aarch64-linux-gnu-gcc -O3"])
def test_bfloat16_weights(compiler, tmp_path):
    weight = torch.randn(40, 256, generator=torch.Generator().manual_seed(0)).to(torch.bfloat16)
    source = f"""#include <stdint.h>
    static const uint16_t w[40][256] = {{{",".join(map(str, weight.view(torch.uint16).ravel().tolist()))}}};
    static float widened(uint16_t half) {{ union {{ uint32_t bits; float x; }} u = {{half << 16}}; return u.x; }}
    void model(const float *restrict x, float *restrict y) {{
        for (int o = 0; o < 40; o++) {{
            float sum = 0;
            for (int i = 0; i < 256; i++) sum += widened(w[o][i]) * x[i];
            y[o] = sum;
        }}
    }}"""
    path = compile_c(source, tmp_path / "model.so", f"{compiler} {SHARED}")
    with btdsec.decompile(path, output_dir=tmp_path / "run") as recovered:
        assert not recovered.report["verification"]["caveats"]
    stored = max(onnx.load(tmp_path / "run/model.onnx").graph.initializer, key=lambda tensor: len(tensor.raw_data))
    assert len(stored.raw_data) == 2 * weight.numel()
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored).astype(np.float32), weight.float())
