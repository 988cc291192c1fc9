"""The routines that btdsec supplies must compute what PyTorch and numpy do, from the same arguments."""

import numpy as np
import pytest
import torch
from loader_samples import compile_c, output_of

import btdsec

RNG = np.random.default_rng(0)
W = RNG.normal(0, 0.3, 600).astype("f4")
X = RNG.normal(0, 1, 168).astype("f4")
TABLE = f"static const float w[] = {{{','.join(map(str, W))}}};"
A, B = W[:42], X[:35]


def library(tmp_path, body, options=""):
    source = f"{TABLE} void model(const float *x, float *y) {{ {body} }}"
    return compile_c(source, tmp_path / "m.so", f"gcc -shared -fPIC -w -std=gnu89 {options}")


def longs(*numbers):
    return ",".join(f"{number}L" for number in numbers)


def convolution():
    x, w = torch.tensor(X).reshape(1, 6, 7, 4), torch.tensor(W[:72]).reshape(3, 2, 2, 6)
    padded = torch.nn.functional.pad(x.permute(0, 3, 1, 2), (1, 1, 0, 1))
    y = torch.nn.functional.conv2d(padded, w.permute(3, 2, 0, 1), None, (2, 1), 0, (1, 2), 2)
    sizes = longs(1, 6, 7, 4, 3, 2, 2, 6, *y.shape[2:], 2, 1, 0, 1, 1, 1, 1, 1, 1, 2, 2)
    return f"__xla_cpu_runtime_EigenConv2DF32(0L, y, x, w, {sizes});", y.permute(0, 2, 3, 1).numpy()


SGEMM = """void cblas_sgemm(int, int, int, int, int, int, float, const float *, int,
                           const float *, int, float, float *, int);"""
SGEMV = "void cblas_sgemv(int, int, int, int, float, const float *, int, const float *, int, float, float *, int);"
CALLS = {
    "XLA's convolution": convolution(),
    "XLA's product": (
        f"__xla_cpu_runtime_EigenMatMulF32(0L, y, w, x, {longs(6, 5, 7)}, 0, 0);",
        B.reshape(5, 7) @ A.reshape(7, 6),
    ),
    "XLA's transposed product": (
        f"__xla_cpu_runtime_EigenMatMulF32(0L, y, w, x, {longs(6, 5, 7)}, 1, 1);",
        (A.reshape(6, 7) @ B.reshape(7, 5)).T,
    ),
    "cblas_sgemm": (
        f"{SGEMM} memcpy(y, w + 100, 120); cblas_sgemm(101, 111, 112, 5, 6, 7, 0.5f, x, 7, w, 7, 2, y, 6);",
        0.5 * B.reshape(5, 7) @ A.reshape(6, 7).T + 2 * W[100:130].reshape(5, 6),
    ),
    "cblas_sgemv": (f"{SGEMV} cblas_sgemv(102, 112, 35, 4, 1, w, 35, x, 1, 0, y, 1);", W[:140].reshape(4, 35) @ B),
    "sgemm_": (
        "int m = 6, n = 5, k = 7; float one = 1, zero = 0; "
        'sgemm_("T", "n", &m, &n, &k, &one, w, &k, x, &k, &zero, y, &m);',
        B.reshape(5, 7) @ A.reshape(6, 7).T,
    ),
    "Sleef": (
        "typedef float V __attribute__((vector_size(16))); V Sleef_powf4_u10(V, V);"
        "*(V *)y = Sleef_powf4_u10(*(V *)x * *(V *)x, *(V *)w);",
        (X[:4] ** 2) ** W[:4],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_supplied_routine_computes_what_its_library_does(tmp_path, name):
    body, expected = CALLS[name]
    size = {"XLA's convolution": 168, "Sleef": 4}.get(name, 35)
    got = output_of(library(tmp_path, body), X[:size], entry="model")
    np.testing.assert_allclose(got, expected.ravel(), 1e-4, 1e-5)


def test_an_imported_convolution_is_recovered_and_named_in_the_verdict(tmp_path):
    body, expected = CALLS["XLA's convolution"]
    recovered = btdsec.decompile(library(tmp_path, body))
    assert [type(layer).__name__ for layer in recovered.module.children()].count("Conv2d") == 1
    got = recovered.module(torch.tensor(X).reshape(recovered.binary.input_shape))
    np.testing.assert_allclose(got.detach().numpy().ravel(), expected.ravel(), 1e-4, 1e-5)
    assert "imports __xla_cpu_runtime_EigenConv2DF32" in str(recovered.report["verification"])
