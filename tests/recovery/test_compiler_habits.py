"""Ways in which compilers and runtimes spell ordinary layers."""

import numpy as np
import pytest
import torch
from loader_samples import LIBRARY, W1, W2, compile_c
from torch import nn
from torch.nn import functional
from vendor_samples import INPUTS, library, loaded_answers, plain, recovers

import btdsec
from btdsec.compiling import export_onnx
from btdsec.demos.digits_int8 import quantised
from btdsec.graph.runtime import evaluate


def numbers(array):
    return ",".join(map(str, np.ravel(array)))


def test_layers_that_are_called_through_a_table(tmp_path):
    code = """typedef void (*Layer)(const float *, const float *, float *);
    static struct { Layer run; int offset; } layers[] = {{first, 0}, {second, 126}}; static volatile int count = 2;
    MODEL { float h[6]; EACH(n, count) layers[n].run(w + layers[n].offset, n ? h : x, n ? y : h); }"""
    recovers(library(tmp_path, code), plain())


def test_a_large_frame_is_probed_page_by_page(tmp_path):
    code = "MODEL { float h[9000]; first(w, x, h + 8000); second(w + 126, h + 8000, y); }"
    recovers(library(tmp_path, code, f"{LIBRARY['x86-64']} -fstack-clash-protection"), plain())


def test_bytes_that_an_unaligned_store_leaves_on_the_stack(tmp_path):
    code = """MODEL { float h[21]; volatile signed char q[32] __attribute__((aligned(4))) = {0};
        EACH(i, 21) h[i] = x[i];
        *(volatile int *)(q + 2) = 0x04030201; q[6] = 5;
        h[3] += q[3] + q[5]; h[4] += q[2] + q[6];
        with(w, h, y); }"""
    path = library(tmp_path, code)
    recovers(path, plain(INPUTS + 6 * np.isin(np.arange(21), [3, 4])))


def test_a_hard_sigmoid_behind_a_layer_without_bias(build):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 4, 3, bias=False), nn.Hardsigmoid())
    with btdsec.decompile(build(module, (1, 2, 8, 8))) as recovered:
        assert recovered.report["model"]["operators"] == {"Conv": 1, "HardSigmoid": 1}
        np.testing.assert_allclose(recovered.module.conv1.weight.detach(), module[0].weight.detach(), 1e-5)


def test_a_masked_store_writes_only_its_lanes(tmp_path):
    code = """#include <immintrin.h>
    MODEL { float h[6], z[8] = {0}; first(w, x, h); second(w + 126, h, z);
        _mm256_maskstore_ps(y, _mm256_setr_epi32(-1, -1, -1, 0, 0, 0, 0, 0), _mm256_loadu_ps(z)); }"""
    recovers(library(tmp_path, f"\n{code}", LIBRARY["avx2"]), plain())


def test_a_masked_load_of_pairs_follows_the_sign_of_each_upper_word(tmp_path):
    code = """#include <immintrin.h>
    MODEL { float h[8] = {0}, z[8]; first(w, x, h);
        __m256i mask = _mm256_setr_epi32(0, -1, -1, 0, -1, -1, 0, 0);
        _mm256_storeu_si256((__m256i *)z, _mm256_maskload_epi64((long long *)h, mask));
        EACH(i, 3) y[i] = z[2 * i] + z[2 * i + 1] + h[i]; }"""
    path = library(tmp_path, f"\n{code}", LIBRARY["avx2"])
    recovers(path, loaded_answers(path))


def test_an_activation_that_is_interpolated_from_a_table(tmp_path):
    code = f"""static const float knots[] = {{{numbers(np.tanh(np.linspace(-4, 4, 65)).astype("f4"))}}};
    MODEL {{
        float h[6];
        EACH(o, 6) {{
            float s = 0; EACH(i, 21) s += w[21 * o + i] * x[i];
            float at = fminf(fmaxf((s + 4) * 8, 0), 63.999f);
            int k = at; h[o] = knots[k] + (at - k) * (knots[k + 1] - knots[k]);
        }}
        second(w + 126, h, y);
    }}"""
    path = library(tmp_path, code)
    assert np.abs(loaded_answers(path) - np.tanh(INPUTS @ W1.T) @ W2.T).max() > 5e-4  # so a plain Tanh would not pass
    recovers(path, loaded_answers(path))


def test_a_pool_over_a_convolution_that_is_never_stored(tmp_path):
    torch.manual_seed(0)
    weight, x = torch.randn(4, 2, 3, 3), torch.randn(5, 2, 14, 14)
    code = f"""#define EACH(i, n) for (int i = 0; i < (n); i++)
    static const float w[] = {{{numbers(weight.numpy())}}};
    void model(const float *x, float *y) {{
        EACH(o, 4) EACH(r, 6) EACH(c, 6) {{
            float top = -3e38f;
            EACH(p, 2) EACH(q, 2) {{
                float s = 0;
                EACH(k, 2) EACH(i, 3) EACH(j, 3)
                    s += w[o * 18 + k * 9 + i * 3 + j] * x[k * 196 + (2 * r + p + i) * 14 + 2 * c + q + j];
                top = s > top ? s : top;
            }}
            *y++ = top;
        }}
    }}"""
    expected = functional.max_pool2d(functional.conv2d(x, weight), 2).flatten(1)
    with btdsec.decompile(compile_c(code, tmp_path / "model.so")) as recovered:
        assert {"Conv", "MaxPool"} <= set(recovered.report["model"]["operators"])
        got = evaluate(recovered.graph, [x.numpy().reshape(5, *recovered.input_shape[1:])])[0]
    np.testing.assert_allclose(got.reshape(5, -1), expected, atol=1e-4)


def test_a_build_for_a_fixed_batch(build):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)).eval()
    x = torch.randn(5, 2, 8, 8)
    with btdsec.decompile(build(module, (4, 2, 8, 8))) as recovered:
        assert recovered.module(x).detach().numpy() == pytest.approx(module(x).detach().numpy(), abs=1e-4)
        assert recovered.binary(x.numpy()) == pytest.approx(module(x).detach().numpy(), abs=1e-4)


def test_a_relu_whose_successor_is_carried_into_both_branches(tmp_path):
    code = """MODEL {
        float h[6];
        EACH(o, 6) {
            float s = 0; EACH(i, 21) s += w[21 * o + i] * x[i];
            if (o == 5) { if (s > 0) { h[o] = x[o] + s; __asm__ volatile(""); } else h[o] = x[o]; }
            else h[o] = x[o] + (s > 0 ? s : 0);
        }
        second(w + 126, h, y);
    }"""
    path = library(tmp_path, code)
    with btdsec.decompile(path) as recovered:
        operators = recovered.report["model"]["operators"]
        assert (operators["Linear"], operators.get("Relu"), operators.get("Where")) == (2, 1, None)
    recovers(path, loaded_answers(path))


def test_a_dense_layer_over_a_map_is_no_transposed_convolution(tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(36, 4, bias=False))
    code = f"""#define EACH(i, n) for (int i = 0; i < (n); i++)
    static const float u[] = {{{numbers(module[0].weight.detach().numpy())}}};
    static const float v[] = {{{numbers(module[3].weight.detach().numpy())}}};
    void model(const float *x, float *y) {{
        float h[36];
        EACH(o, 3) EACH(r, 3) EACH(c, 4) {{
            float s = 0;
            EACH(k, 2) EACH(i, 3) EACH(j, 3) s += u[o * 18 + k * 9 + i * 3 + j] * x[k * 30 + (r + i) * 6 + c + j];
            h[o * 12 + r * 4 + c] = s > 0 ? s : 0;
        }}
        EACH(o, 4) {{ float s = 0; EACH(i, 36) s += v[36 * o + i] * h[i]; y[o] = s; }}
    }}"""
    with btdsec.decompile(compile_c(code, tmp_path / "model.so")) as recovered:
        assert [recovered.report["model"]["operators"].get(op) for op in ("Conv", "Linear")] == [1, 1]


def test_a_byte_wide_bound_of_a_threaded_clamp(build):
    """The two elements that SSE has left over in each row are clamped by a branch."""
    torch.manual_seed(0)
    x = torch.randn(8, 2, 10, 15)
    source = quantised(export_onnx(nn.Conv2d(2, 4, 3, padding=1), x[:1]), x.numpy())
    with btdsec.decompile(build(source, cpu="sse")) as recovered:
        assert recovered.report["model"]["operators"]["QuantConv"] == 1


CONVOLVE = """#define EACH(i, n) for (int i = 0; i < (n); i++)
static inline void convolve(const float *x, const float *w, float *y, int in, int out, int H, int W, int h, int v,
                            int stride, int dilation, int groups) {
    int rows = (H - 1) / stride + 1, columns = (W - 1) / stride + 1, own = in / groups;
    EACH(o, out) EACH(r, rows) EACH(c, columns) {
        float s = 0;
        EACH(k, own) EACH(i, h) EACH(j, v) {
            int p = r * stride + (i - h / 2) * dilation, q = c * stride + (j - v / 2) * dilation;
            if (p >= 0 && p < H && q >= 0 && q < W)
                s += w[((o * own + k) * h + i) * v + j] * x[((o / (out / groups) * own + k) * H + p) * W + q];
        }
        *y++ = s > 0 ? s : 0;
    }
}
"""


@pytest.mark.parametrize(
    ("sides", "first", "second"),
    [
        ((35, 27), (3, 8, 1, 1, 1, 1, 1), (8, 8, 1, 3, 2, 1, 8)),  # the first layer shows no sides
        ((6, 10), (3, 10, 3, 3, 1, 1, 1), (10, 16, 5, 3, 1, 2, 2)),  # rows of one parity could be channels
    ],
)
def test_shapes_that_other_shapes_also_fit(sides, first, second, tmp_path):
    rng, code, calls, shapes = np.random.default_rng(0), CONVOLVE, "", []
    for (inner, outer, high, wide, *rest), name, ports in zip(
        (first, second), "uv", ("x, u, h", "h, v, y"), strict=True
    ):
        shapes.append((outer, inner // rest[-1], high, wide))
        code += f"static const float {name}[] = {{{numbers(rng.standard_normal(shapes[-1], np.float32))}}};"
        calls += f"convolve({ports}, {numbers([inner, outer, *sides, high, wide, *rest])});"
    code += f"void model(const float *x, float *y) {{ static float h[{first[1] * np.prod(sides)}]; {calls} }}"
    with btdsec.decompile(compile_c(code, tmp_path / "model.so")) as recovered:
        assert [tuple(weight.shape) for weight in recovered.module.parameters()] == shapes


def test_a_leaky_relu_whose_arms_are_masked_and_joined(tmp_path):
    code = """#include <immintrin.h>
    MODEL {
        float h[8] = {0};
        EACH(o, 6) EACH(i, 21) h[o] += w[21 * o + i] * x[i];
        EACH(k, 2) {
            __m128 s = _mm_loadu_ps(h + 4 * k), on = _mm_cmplt_ps(_mm_setzero_ps(), s);
            __m128 leak = _mm_mul_ps(s, _mm_loadu_ps(w + 4 * k));
            _mm_storeu_ps(h + 4 * k, _mm_or_ps(_mm_and_ps(on, s), _mm_andnot_ps(on, leak)));
        }
        second(w + 126, h, y);
    }"""
    path = library(tmp_path, f"\n{code}")
    with btdsec.decompile(path) as recovered:
        assert recovered.report["model"]["operators"] == {"Linear": 2, "PRelu": 1}
    recovers(path, loaded_answers(path))


DIAGONAL = """
/* f[r][c] = r == c ? w[c] : 0. Both loops are rotated, so each is entered in the arms of that test. */
__asm__(".intel_syntax noprefix\\n"
        "spread: xor edx, edx; xor ecx, ecx; cmp rdx, rcx; jne 3f; jmp 5f\\n"
        "1: inc rdx; add rdi, 4 * 40; cmp rdx, 40; je 6f\\n"
        "2: xor ecx, ecx; cmp rdx, rcx; je 5f\\n"
        "3: xorps xmm0, xmm0; movss [rdi + 4 * rcx], xmm0; inc rcx; cmp rcx, 40; je 1b\\n"
        "4: cmp rdx, rcx; jne 3b\\n"
        "5: movss xmm0, [rsi + 4 * rcx]; movss [rdi + 4 * rcx], xmm0; inc rcx; cmp rcx, 40; jne 4b; jmp 1b\\n"
        "6: ret\\n.att_syntax");
__attribute__((visibility("hidden"))) void spread(float *f, const float *w);
"""


def test_a_depthwise_filter_that_is_spread_over_a_full_one(tmp_path):
    torch.manual_seed(0)
    weight, x = torch.randn(3, 3, 40), torch.randn(2, 9, 10, 40)
    code = f"""{DIAGONAL}
    #define EACH(i, n) for (int i = 0; i < (n); i++)
    static const float w[] = {{{numbers(weight.numpy())}}};
    void model(const float *x, float *y) {{
        static float f[9][40][40];
        spread(f[0][0], w);
        EACH(k, 8) spread(f[k + 1][0], w + 40 * (k + 1));
        EACH(p, 7) EACH(q, 8) EACH(o, 40) {{
            float s = 0;
            EACH(i, 3) EACH(j, 3) EACH(c, 40) s += f[3 * i + j][c][o] * x[((p + i) * 10 + q + j) * 40 + c];
            *y++ = s;
        }}
    }}"""
    expected = functional.conv2d(x.movedim(3, 1), weight.movedim(2, 0)[:, None], groups=40).movedim(1, 3)
    with btdsec.decompile(compile_c(code, tmp_path / "model.so")) as recovered:
        assert [tuple(each.shape) for each in recovered.module.parameters()] == [(40, 1, 3, 3)]
        got = evaluate(recovered.graph, [x.numpy().reshape(2, *recovered.input_shape[1:])])[0]
    np.testing.assert_allclose(got.reshape(2, -1), expected.flatten(1), atol=1e-4)


def test_unoptimised_code_that_multiplies_a_shape_out_and_clamps_by_reference(tmp_path):
    code = """
    #pragma GCC optimize 0
    typedef struct { int rank, sides[4]; } Shape;
    static int size(const Shape *shape) { int n = 1; EACH(i, shape->rank) n *= shape->sides[i]; return n; }
    static const float *larger(const float *a, const float *b) { return *a < *b ? b : a; }
    MODEL {
        Shape shape = {2, {3, 7}}; float h[6], zero = 0;
        int count = size(&shape);
        EACH(o, 6) { float s = 0; EACH(i, count) s += w[21 * o + i] * x[i]; h[o] = *larger(&s, &zero); }
        second(w + 126, h, y);
    }"""
    recovers(library(tmp_path, code), np.maximum(INPUTS @ W1.T, 0) @ W2.T)


def test_a_bound_that_many_branches_pass_between_two_registers(tmp_path):
    swaps = [f'"cmp ${k}, %2; jne 1f; movss %0, %%xmm7; movss %1, %0; movss %%xmm7, %1; 1:;"' for k in range(40)]
    code = f"""static volatile const float bounds[] = {{1.5, 1.5}};
    MODEL {{
        float h[21];
        EACH(i, 21) {{
            float a = bounds[0], b = bounds[1];
            __asm__({" ".join(swaps)} : "+x"(a), "+x"(b) : "r"(i) : "xmm7", "cc");
            h[i] = 2 * x[i] < a ? 2 * x[i] : a;
        }}
        with(w, h, y);
    }}"""
    recovers(library(tmp_path, code), plain(np.minimum(2 * INPUTS, 1.5)))
