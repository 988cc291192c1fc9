"""Integer networks come back exact: `model.onnx` under onnxruntime's defaults gives the bytes that the C gives."""

import numpy as np
import onnxruntime
import pytest
from fixed_point import answers, source
from loader_samples import FIRMWARE, LIBRARY, compile_c

import btdsec
from btdsec.graph.ir import in_order
from btdsec.tracer.errors import BtdsecError

RESET = "int8_t x[72], y[5]; void reset(void) { for (;;) { model(x, y); *(volatile int *)0x40001000 = 1; } }"
BUILDS = {
    "gcc": LIBRARY["x86-64"],
    "clang": "clang -shared -fPIC -march=haswell",
    "aarch64": LIBRARY["aarch64"],
    "thumb": f"{FIRMWARE} -fno-ipa-cp",
}


@pytest.mark.parametrize(
    ("target", "body", "rounding", "dead"),
    [
        ("gcc", "residual", "double", True),
        ("clang", "table", "single", False),
        ("aarch64", "residual", "floor", False),
        ("thumb", "table", "double", True),
    ],
)
def test_every_bit_is_recovered(target, body, rounding, dead, tmp_path):
    code, x = source(body, rounding, dead), np.random.default_rng(1).integers(-128, 128, (300, 72), dtype=np.int8)
    path = compile_c(code + RESET * (target == "thumb"), tmp_path / "model", f"{BUILDS[target]} -s")
    with btdsec.decompile(path, output_dir=tmp_path / "run") as recovered:
        assert recovered.report["model"]["operators"]["QuantConv"] == 2
    session = onnxruntime.InferenceSession(tmp_path / "run/model.onnx")
    port = session.get_inputs()[0]
    got = [session.run(None, {port.name: row.reshape(1, *port.shape[1:])})[0].ravel() for row in x]
    expected = answers(code, tmp_path, x)
    assert len(np.unique(expected)) > 20
    np.testing.assert_array_equal(got, expected)


def test_an_unknown_rounding_is_refused_with_accumulators(tmp_path):
    with pytest.raises(BtdsecError, match="accumulator"):
        btdsec.decompile(compile_c(source("table", "jammed"), tmp_path / "model.so"))


def test_a_pool_that_rounds_in_lanes_of_16_bits(tmp_path):
    code = """#include <stdint.h>
    void model(const int8_t *restrict x, int8_t *restrict y) {
        for (int r = 0; r < 3; r++) for (int c = 0; c < 4; c++) for (int k = 0; k < 6; k++) {
            const int8_t *at = x + (2 * r * 9 + 2 * c) * 6 + k;
            int32_t s = at[0] + at[6] + at[54] + at[60];
            *y++ = (s > 0 ? s + 2 : s - 2) / 4;
        }
    }"""
    with btdsec.decompile(compile_c(code, tmp_path / "model", BUILDS["clang"])) as recovered:
        assert recovered.report["model"]["operators"]["Rescale"] == 1


@pytest.mark.parametrize(
    ("height", "width", "channels", "bias"),
    [(7, 6, 1, -20_000), (25, 27, 3, 0)],
    ids=["corners that never pass the ReLU", "rows that are a multiple of the taps"],
)
def test_a_padded_first_layer(height, width, channels, bias, tmp_path):
    weight = np.random.default_rng(0).integers(1, 16, (4, 9 * channels))
    code = f"""#include <stdint.h>
    #define EACH(i, n) for (int i = 0; i < (n); i++)
    static const int8_t w[] = {{{",".join(map(str, weight.ravel()))}}};
    static const int32_t b[] = {{100, 2000, 30, {bias}}};
    void model(const int8_t *x, int8_t *y) {{
        EACH(r, {height}) EACH(c, {width}) EACH(o, 4) {{
            int32_t a = b[o];
            EACH(i, 3) EACH(j, 3) EACH(k, {channels}) {{
                unsigned p = r + i - 1, q = c + j - 1;
                if (p < {height} && q < {width})
                    a += (x[(p * {width} + q) * {channels} + k] + 128) * w[((o * 3 + i) * 3 + j) * {channels} + k];
            }}
            int32_t level = (((int64_t)a * 1500000001 + (1LL << 37)) >> 38) - 128;
            *y++ = level < -128 ? -128 : level > 127 ? 127 : level;
        }}
    }}"""
    with btdsec.decompile(compile_c(code, tmp_path / "model", f"{BUILDS['gcc']} -O1")) as recovered:
        shapes = {row["name"]: row["shape"] for row in recovered.report["model"]["weights"]}
        assert shapes.get("conv1.weight") == [4, channels, 3, 3]


def test_a_long_sum_in_two_words(tmp_path):
    """A 32-bit processor adds the bias with a carry, which makes sense only of the whole sum."""
    rng = np.random.default_rng(0)
    code = f"""#include <stdint.h>
    #include <math.h>
    static const int8_t w[5][300] = {{{",".join(map(str, rng.integers(-127, 128, 1500)))}}};
    static const int32_t b[5] = {{854, -3000, 12, 7001, -5}};
    int8_t x[300], y[5];
    __attribute__((noipa)) void model(const int8_t *x, int8_t *y) {{
        for (int o = 0; o < 5; o++) {{
            int64_t s = 0;
            for (int i = 0; i < 300; i++) s += (int64_t)(x[i] + 128) * w[o][i];
            int64_t level = llrint((s + b[o]) * 0.0002 + 15);
            y[o] = level > 127 ? 127 : level < -128 ? -128 : level;
        }}
    }}
    void reset(void) {{ for (;;) {{ model(x, y); *(volatile int *)0x40001000 = 1; }} }}"""
    with btdsec.decompile(compile_c(code, tmp_path / "model", BUILDS["thumb"])) as recovered:
        assert recovered.report["model"]["operators"]["QuantLinear"] == 1


def test_a_residual_sum_whose_lanes_differ_on_values_that_never_occur(tmp_path):
    weight = np.random.default_rng(0).integers(-127, 128, 2 * 16 * 16)
    code = f"""#include <stdint.h>
    #define EACH(i, n) for (int i = 0; i < (n); i++)
    static const int8_t w[2][16][16] = {{{",".join(map(str, weight))}}};
    static int8_t branches[2][810 * 16];
    static inline int32_t shifted(int32_t a, int shift) {{ return (a + (1 << shift >> 1)) >> shift; }}
    static inline int8_t level(int32_t a) {{ return a < -128 ? -128 : a > 127 ? 127 : a; }}
    __attribute__((noinline)) static void pointwise(const int8_t *x, const int8_t w[16][16], int8_t *y) {{
        EACH(p, 810) EACH(o, 16) {{
            int32_t a = 0;
            EACH(k, 16) a += x[16 * p + k] * w[o][k];
            *y++ = level(shifted(a, 9));
        }}
    }}
    void model(const int8_t *x, int8_t *restrict y) {{
        pointwise(x, w[0], branches[0]);
        pointwise(branches[0], w[1], branches[1]);
        EACH(i, 810 * 16) {{
            int32_t sum = shifted((branches[0][i] + 128) * 4096, 2) + shifted((branches[1][i] - 12) * 4096, 2);
            y[i] = level(shifted(sum, 11) - 54);
        }}
    }}"""
    with btdsec.decompile(compile_c(code, tmp_path / "model", f"{BUILDS['clang']} -O3")) as recovered:
        assert max(t.value.size for t in in_order(recovered.graph.outputs) if t.op == "Constant") == 16 * 16
        assert "Relu" not in recovered.report["model"]["operators"]


def test_a_pool_whose_bytes_are_parted_by_a_saturating_pack(tmp_path):
    code = """#include <stdint.h>
    #define MAX(a, b) ((a) > (b) ? (a) : (b))
    void model(const int8_t *restrict x, int8_t *restrict y) {
        for (int r = 0; r < 4; r++) for (int c = 0; c < 32; c++) {
            const int8_t *at = x + 128 * r + 2 * c;
            y[32 * r + c] = MAX(MAX(at[0], at[1]), MAX(at[64], at[65]));
        }
    }"""
    with btdsec.decompile(compile_c(code, tmp_path / "model", f"{BUILDS['gcc']} -O3 -march=haswell")) as recovered:
        assert {kernel["method"] for kernel in recovered.report["kernels"]} == {"summary"}


@pytest.mark.parametrize("compiler", [f"{BUILDS['clang']} -O3 -ffast-math", f"{BUILDS['aarch64']} -O3"])
def test_sums_that_are_rescaled_as_doubles(compiler, tmp_path):
    code = f"""#include <stdint.h>
    #include <math.h>
    static const int8_t w[5][64] = {{{",".join(map(str, np.random.default_rng(0).integers(-127, 128, 320) | 1))}}};
    static const int32_t b[5] = {{854, -3000, 12, 7001, -5}};
    void model(const int8_t *restrict x, int8_t *restrict y) {{
        for (int o = 0; o < 5; o++) {{
            int64_t s = 0;
            for (int i = 0; i < 64; i++) s += (int64_t)(x[i] + 128) * w[o][i];
            int64_t level = llrint((s + b[o]) * 0.0004 + 15);
            y[o] = level > 127 ? 127 : level < -128 ? -128 : level;
        }}
    }}"""
    with btdsec.decompile(compile_c(code, tmp_path / "model", compiler)) as recovered:
        assert recovered.report["model"]["operators"]["QuantLinear"] == 1


def test_weights_that_become_floats_as_it_runs_lie_where_their_levels_do(tmp_path):
    levels = np.random.default_rng(0).integers(-127, 128, (6, 40), np.int8)
    code = f"""static const struct {{ signed char w[6][40], zero[6]; float scale[6]; }} stored =
        {{{{{",".join(map(str, levels.ravel()))}}}, {{1, 0, 2, 0, 3, 0}}, {{.01f, .02f, .03f, .04f, .05f, .06f}}}};
    void model(const float *x, float *y) {{
        for (int o = 0; o < 6; o++) {{
            y[o] = 0;
            for (int i = 0; i < 40; i++) y[o] += ((float)stored.w[o][i] - stored.zero[o]) * stored.scale[o] * x[i];
        }}
    }}"""
    with btdsec.decompile(compile_c(code, tmp_path / "model", f"{BUILDS['gcc']} -O1")) as recovered:
        (place,) = [place for tensor in in_order(recovered.storage.raised.graph.outputs) for place in tensor.stored]
    low, high = place.addresses.bounds
    assert high - low + 1 == levels.size and not place.addresses.has_repeats
