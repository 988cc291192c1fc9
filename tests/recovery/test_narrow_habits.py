"""What compilers make of levels and of float16. Each is compared with numpy, and must come back as its own layers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loader_samples import compile_c

import btdsec

HEADERS = "#include <immintrin.h>\n#include <math.h>\n#include <stdint.h>\n#include <string.h>\n"


def table(kind, name, values):
    return f"static const {kind} {name}[] = {{{str(np.ravel(values).tolist())[1:-1]}}};\n"


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype("f4")


def recovered_from(source, folder, x, flags=""):
    """Its operators, and its answers."""
    path = compile_c(HEADERS + source, folder / "model.so", f"gcc -shared -fPIC {flags}")
    with btdsec.decompile(path, entry="model") as recovered:
        y = recovered.module(torch.from_numpy(x).reshape(-1, *recovered.input_shape[1:]))
        return recovered.report["model"]["operators"], y.detach().numpy().reshape(len(x), -1)


def test_levels_that_reach_a_layer_in_registers_are_part_of_its_input(tmp_path):
    weights, x = (40 * noise(4, 66)).round().clip(-127, 127).astype(int), noise(3, 66)
    source = f"""{table("int8_t", "w", weights)}
    static int8_t q[66];
    static inline int8_t level(float x) {{ return fminf(fmaxf(rintf(x * 32), -128), 127); }}
    void model(const float *x, float *y) {{
        for (int i = 0; i < 64; i++) q[i] = level(x[i]);
        int8_t a = q[64] = level(x[64]), b = q[65] = level(x[65]);
        __asm__ volatile("" : : "r"(q) : "memory");
        for (int o = 0; o < 4; o++) {{
            int sum = a * w[66 * o + 64] + b * w[66 * o + 65];
            for (int i = 0; i < 64; i++) sum += q[i] * w[66 * o + i];
            y[o] = sum * 0.001f;
        }}
    }}"""
    operators, y = recovered_from(source, tmp_path, x, "-msse4.1 -fno-tree-vectorize")
    assert (operators["QuantLinear"], operators.get("Slice")) == (1, None)
    np.testing.assert_allclose(y, (32 * x).round().clip(-128, 127) @ weights.T / 1000, rtol=1e-5)


def test_each_byte_of_a_blend_obeys_its_own_mask(tmp_path):
    source = """void model(const float *x, float *y) {
        for (int i = 0; i < 64; i += 8) {
            __m128 top = _mm_set1_ps(127), floor = _mm_set1_ps(-128);
            __m128 a = _mm_min_ps(_mm_round_ps(_mm_loadu_ps(x + i) * 90, 12), top);
            __m128 b = _mm_min_ps(_mm_round_ps(_mm_loadu_ps(x + i + 4) * 90, 12), top);
            __m128i mask = _mm_packs_epi32((__m128i)_mm_cmplt_ps(floor, a), (__m128i)_mm_cmplt_ps(floor, b));
            __m128i levels = _mm_packs_epi32(_mm_cvttps_epi32(a), _mm_cvttps_epi32(b));
            mask = _mm_slli_epi16(_mm_packs_epi16(mask, mask), 7);
            levels = _mm_blendv_epi8(_mm_set1_epi8(-128), _mm_packs_epi16(levels, levels), mask);
            _mm_storeu_ps(y + i, _mm_cvtepi32_ps(_mm_cvtepi8_epi32(levels)) / 8);
            _mm_storeu_ps(y + i + 4, _mm_cvtepi32_ps(_mm_cvtepi8_epi32(_mm_srli_si128(levels, 4))) / 8);
        }
    }"""
    _, y = recovered_from(source, tmp_path, x := noise(3, 64), "-msse4.1")
    np.testing.assert_array_equal(y, (90 * x).round().clip(-128, 127) / 8)


def test_bytes_that_two_packs_leave_in_one_word(tmp_path):
    source = """void model(const float *x, float *y) {
        for (int i = 0; i < 64; i += 4) {
            __m128 scaled = _mm_max_ps(_mm_round_ps(_mm_loadu_ps(x + i) * 90, 12), _mm_setzero_ps());
            __m128i levels = _mm_cvttps_epi32(_mm_min_ps(scaled, _mm_set1_ps(255)));
            levels = _mm_packus_epi16(levels, levels);
            volatile union { __m128i all; uint8_t each[16]; } bytes = {_mm_packus_epi16(levels, levels)};
            for (int k = 0; k < 4; k++) y[i + k] = bytes.each[k] / 8.0f;
        }
    }"""
    _, y = recovered_from(source, tmp_path, x := 2 * noise(3, 64), "-msse4.1")
    np.testing.assert_array_equal(y, (90 * x).round().clip(0, 255) / 8)


@pytest.mark.parametrize("size", [5, 3])
def test_two_layers_that_write_into_one_concatenation(size, tmp_path):
    wide, narrow, x = noise(2, 3, size, size), -noise(4, 3, 3, 3), noise(2, 3, 9, 11)
    source = f"""{table("float", "wide", wide)}{table("float", "narrow", narrow)}
    static inline __attribute__((always_inline))
    void convolve(const float *x, const float *w, float *y, int outputs, int size) {{
        for (int o = 0; o < outputs; o++) for (int i = 0; i < 9; i++) for (int j = 0; j < 11; j++) {{
            float sum = 0;
            for (int c = 0; c < 3; c++) for (int u = 0; u < size; u++) for (int v = 0; v < size; v++) {{
                int row = i + u - size / 2, column = j + v - size / 2;
                if (row >= 0 && row < 9 && column >= 0 && column < 11)
                    sum += x[(c * 9 + row) * 11 + column] * w[((o * 3 + c) * size + u) * size + v];
            }}
            y[(o * 9 + i) * 11 + j] = sum > 0 ? sum : 0;
        }}
    }}
    void model(const float *x, float *y) {{
        convolve(x, wide, y, 2, {size});
        convolve(x, narrow, y + 2 * 99, 4, 3);
    }}"""
    operators, y = recovered_from(source, tmp_path, x)
    assert (operators["Conv"], operators["Concat"]) == (2, 1)
    parts = [F.conv2d(torch.from_numpy(x), torch.from_numpy(w), padding="same") for w in (wide, narrow)]
    np.testing.assert_allclose(y, torch.cat(parts, 1).relu().flatten(1), atol=1e-4)


@pytest.mark.parametrize(("second_scale", "layers"), [(0.003, 2), (0.002, 1)])
def test_neighbouring_layers_on_levels_are_told_apart_by_their_scales(second_scale, layers, tmp_path):
    weights = (40 * noise(6, 3, 3, 3)).round().clip(-127, 127).astype(int)
    x = (30 * noise(2, 3, 9, 11)).round().clip(-127, 127)
    source = f"""{table("int8_t", "w", weights)}
    static int8_t q[3 * 99];
    static inline __attribute__((always_inline)) void convolve(float *y, int first, int stop, float scale) {{
        for (int o = first; o < stop; o++) for (int i = 0; i < 7; i++) for (int j = 0; j < 9; j++) {{
            int sum = 0;
            for (int c = 0; c < 3; c++) for (int u = 0; u < 3; u++) for (int v = 0; v < 3; v++)
                sum += q[(c * 9 + i + u) * 11 + j + v] * w[((o * 3 + c) * 3 + u) * 3 + v];
            y[(o * 7 + i) * 9 + j] = fminf(fmaxf(rintf(sum * scale), -128), 127);
        }}
    }}
    void model(const float *x, float *y) {{
        for (int i = 0; i < 3 * 99; i++) q[i] = fminf(fmaxf(rintf(x[i]), -128), 127);
        convolve(y, 0, 3, 0.002f);
        convolve(y, 3, 6, {second_scale}f);
    }}"""
    operators, y = recovered_from(source, tmp_path, x, "-msse4.1")
    assert operators["QuantConv"] == layers
    scales = torch.tensor([0.002] * 3 + [second_scale] * 3)[:, None, None]
    sums = F.conv2d(torch.from_numpy(x), torch.from_numpy(weights).float())
    np.testing.assert_array_equal(y, (sums * scales).round().clip(-128, 127).flatten(1))


HALVES = {
    "a clamp by byte blends": (
        """__m128i six = _mm_set1_epi16(0x4600), h = _mm_loadu_si128((const __m128i *)(a + i));
        h = _mm_blendv_epi8(six, h, narrowed(_mm256_cmp_ps(_mm256_cvtph_ps(h), _mm256_set1_ps(6), _CMP_LT_OS)));
        h &= narrowed(_mm256_cmp_ps(_mm256_setzero_ps(), _mm256_cvtph_ps(h), _CMP_LT_OS));""",
        lambda a: a[:, :32].clip(0, 6),
    ),
    "a stride by a pack": (
        """__m128i zero = _mm_setzero_si128(), *pair = (__m128i *)(a + 2 * i);
        __m128i h = _mm_packus_epi32(_mm_blend_epi16(zero, pair[0], 0x55), _mm_blend_epi16(zero, pair[1], 0x55));""",
        lambda a: a[:, ::2],
    ),
}


@pytest.mark.parametrize(("body", "expected"), HALVES.values(), ids=HALVES)
def test_float16_through_integer_instructions(body, expected, tmp_path):
    source = f"""static _Alignas(16) uint16_t a[64];
    static inline __m128i narrowed(__m256 mask) {{
        return _mm_packs_epi32((__m128i)_mm256_castps256_ps128(mask), (__m128i)_mm256_extractf128_ps(mask, 1));
    }}
    void model(const float *x, float *y) {{
        for (int i = 0; i < 64; i += 8) *(__m128i *)(a + i) = _mm256_cvtps_ph(_mm256_loadu_ps(x + i) * 4, 0);
        for (int i = 0; i < 32; i += 8) {{
            {body}
            _mm256_storeu_ps(y + i, _mm256_cvtph_ps(h));
        }}
    }}"""
    _, y = recovered_from(source, tmp_path, x := noise(3, 64), "-march=haswell")
    np.testing.assert_allclose(y, expected(4 * x), rtol=1e-3)
