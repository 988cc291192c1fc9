"""Small int8 networks as the C that embedded runtimes are written in, and their answers by gcc's own arithmetic."""

import ctypes

import numpy as np
from loader_samples import compile_c

SIDE = 6
ROUNDINGS = {
    "double": """int32_t t = ((int64_t)a * m + (1 << 30)) >> 31, mask = (1 << s) - 1;
        return (t >> s) + ((t & mask) > (mask >> 1) + (t < 0));""",
    "single": "return ((int64_t)a * m + ((int64_t)1 << (30 + s))) >> (31 + s);",
    "floor": "return ((int64_t)a * m) >> (31 + s);",
    "jammed": "return (((int64_t)a * m) >> (31 + s)) | 1;",
}
KERNELS = """
#include <stdint.h>
#define EACH(i, n) for (int i = 0; i < (n); i++)
typedef struct {
    int side, inputs, outputs, size, from_zero, to_zero, low;
    const int8_t *weight; const int32_t *bias, *multiplier, *shift;
} Layer;
static inline int32_t rescale(int32_t a, int32_t m, int s) { ROUNDING }
static inline int8_t clamp(int32_t v, int low) { return v < low ? low : v > 127 ? 127 : v; }
static void convolve(const Layer *l, const int8_t *x, int8_t *y) {
    EACH(r, l->side) EACH(c, l->side) EACH(o, l->outputs) {
        int32_t a = l->bias[o];
        EACH(i, l->size) EACH(j, l->size) {
            int p = r + i - l->size / 2, q = c + j - l->size / 2;
            if (p < 0 || q < 0 || p >= l->side || q >= l->side) continue;
            const int8_t *w = l->weight + ((o * l->size + i) * l->size + j) * l->inputs;
            EACH(k, l->inputs) a += (x[(p * l->side + q) * l->inputs + k] - l->from_zero) * w[k];
        }
        *y++ = clamp(rescale(a, l->multiplier[o], l->shift[o]) + l->to_zero, l->low);
    }
}
static void add(int n, const int8_t *a, const int8_t *b, int8_t *y) {
    EACH(i, n) {
        int32_t sum = rescale((a[i] + 20) * (1 << 20), 1 << 30, 1) + rescale((b[i] - 3) * (1 << 20), 1500000001, 1);
        y[i] = clamp(rescale(sum, 1300000007, 19) - 7, -128);
    }
}
static void pool(int side, int channels, int largest, const int8_t *x, int8_t *y) {
    EACH(r, side / 2) EACH(c, side / 2) EACH(k, channels) {
        int32_t sum = 0, top = -128;
        EACH(i, 2) EACH(j, 2) {
            int32_t v = x[((2 * r + i) * side + 2 * c + j) * channels + k];
            sum += v; top = v > top ? v : top;
        }
        *y++ = largest ? top : (sum > 0 ? sum + 2 : sum - 2) / 4;
    }
}
static int8_t arena[3][256];
"""
BODIES = {
    "residual": """convolve(layers, x, arena[0]); convolve(layers + 1, arena[0], arena[1]);
        add(144, arena[0], arena[1], arena[2]); pool(6, 4, 0, arena[2], arena[0]);
        convolve(layers + 2, arena[0], y);""",
    "table": """EACH(n, count) convolve(layers + n, n ? arena[n - 1] : x, arena[n]);
        pool(6, 4, 1, arena[1], arena[0]); convolve(layers + 2, arena[0], y);""",
}


def _array(kind, values):
    return f"(const {kind}[]){{{','.join(map(str, np.ravel(values)))}}}"


def _layer(random, side, inputs, outputs, size, from_zero, to_zero, low, dead=False):
    weight = random.integers(-127, 128, (outputs, size * size * inputs))
    weight[1] *= not dead
    shift = random.integers(7, 10, outputs)
    numbers = [random.integers(-3000, 3000, outputs), random.integers(1 << 30, 1 << 31, outputs), shift]
    arrays = [_array("int8_t", weight), *(_array("int32_t", each) for each in numbers)]
    return f"{{{side}, {inputs}, {outputs}, {size}, {from_zero}, {to_zero}, {low}, {', '.join(arrays)}}}"


def source(body, rounding, dead=False):
    """`model` takes 6 x 6 x 2 levels, and gives 5."""
    random = np.random.default_rng(0)
    layers = [
        _layer(random, SIDE, 2, 4, 3, 5, -20, -20),
        _layer(random, SIDE, 4, 4, 3, -20, 3, -128, dead),
        _layer(random, 1, 36, 5, 1, -7, 11, -128),
    ]
    return f"""{KERNELS.replace("ROUNDING", ROUNDINGS[rounding])}
        static const Layer layers[] = {{{", ".join(layers)}}}; static const volatile int count = 2;
        __attribute__((noinline)) void model(const int8_t *x, int8_t *y) {{ {BODIES[body]} }}"""


def answers(code, folder, x):
    model, y = ctypes.CDLL(str(compile_c(code, folder / "reference.so"))).model, np.zeros((len(x), 5), np.int8)
    for row, result in zip(x, y, strict=True):
        model(ctypes.c_void_p(row.ctypes.data), ctypes.c_void_p(result.ctypes.data))
    return y
