"""A small network with a vendor's code around it, and what the system's loader makes of that."""

import ctypes

import numpy as np
from loader_samples import LAYERS, LIBRARY, TABLE, W1, W2, compile_c

import btdsec
from btdsec.graph.runtime import evaluate

NETWORK = f"""{LAYERS} static const {TABLE}
#define EACH(i, n) for (int i = 0; i < (n); i++)
#define MODEL void model(const float *x, float *y)
#define START __attribute__((constructor)) static void start(void)
static inline void with(const float *own, const float *x, float *y) {{
    float h[6]; first(own, x, h); second(own + 126, h, y);
}}
"""
INPUTS = np.random.default_rng(1).choice(np.float32([0, 1, 0.25, -0.7, 0.9]), (40, 21))


def plain(x=INPUTS):
    return np.tanh(x @ W1.T) @ W2.T


def library(folder, code, compiler=LIBRARY["x86-64"], name="model.so"):
    return compile_c(NETWORK + code, folder / name, f"{compiler} -s")


def loaded_answers(path, x=INPUTS):
    model, y = ctypes.CDLL(str(path)).model, np.zeros((len(x), 3), "f4")
    for row, result in zip(x, y, strict=True):
        model(ctypes.c_void_p(row.ctypes.data), ctypes.c_void_p(result.ctypes.data))
    return y


def recovers(path, expected, x=INPUTS, tolerance=1e-4, **keys):
    """Asserts that the recovered network gives `expected` on `x`, and returns its report."""
    with btdsec.decompile(path, **{"entry": "model"} | keys) as recovered:
        got = np.concatenate([y.reshape(len(x), -1) for y in evaluate(recovered.graph, [x])], 1)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)
        return recovered.report
