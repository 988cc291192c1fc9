"""Executables that wrap a kernel library. They are run whole, and their kernels are identified by probing."""

import logging
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from loader_samples import compile_c

import btdsec
from btdsec.tracer import limits
from btdsec.tracer.errors import BtdsecError, InputError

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


@pytest.mark.parametrize(
    ("compiler", "args"),
    [("gcc -O0", FILES), ("gcc -O3 -march=haswell", None), ("gcc -O2 -static", None), ("clang -O3 -ffast-math", FILES)],
)
def test_a_network_around_openblas_is_recovered(compiler, args, tmp_path):
    with btdsec.decompile(built(tmp_path, compiler + " -DFILES" * bool(args)), args=args) as recovered:
        assert_recovered(recovered)


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    return built(tmp_path_factory.mktemp("pooled"), "gcc -O2", "pooled_network.c", "-lm -pthread")


@pytest.fixture
def copied(pooled, tmp_path):
    return shutil.copytree(pooled.parent, tmp_path / "shipped, =é") / "model"


def test_a_thread_pool_a_table_of_layers_and_a_memory_pool(copied, tmp_path):
    copied.chmod(0o644)  # as after a download
    stem = F.conv2d(X, W["first"], padding=2).relu()
    joined = torch.cat([F.conv2d(stem, W["second"], padding=1), F.conv2d(stem, W["third"])], 1)
    expected = F.avg_pool2d(joined, 6).flatten(1)
    with btdsec.decompile(copied, output_dir=tmp_path / "run") as recovered:
        found = recovered.report["model"]["operators"]
        assert (found["Conv"], found["Concat"], found["AveragePool"]) == (3, 1, 1)
        np.testing.assert_allclose(recovered.module(X).flatten(1), expected, atol=1e-5)
    with btdsec.load(tmp_path / "run") as loaded:
        np.testing.assert_allclose(loaded.binary(X.numpy()).reshape(3, -1), expected, atol=1e-5)
    assert not psutil.wait_procs([p for p in psutil.Process().children() if "model" in p.name()], 5)[1]
    (copied.parent / "Constant" / "third.bin").write_bytes(bytes(256))
    with pytest.raises(InputError, match="Constant has changed"):
        btdsec.load(tmp_path / "run").binary(X.numpy())


def test_a_missing_weight_file_is_named(copied):
    (copied.parent / "Constant" / "third.bin").unlink()
    with pytest.raises(InputError, match=r"third\.bin, which does not exist"):
        btdsec.inspect(copied)


def test_a_truncated_weight_file_gets_a_warning(copied, caplog):
    (copied.parent / "Constant" / "third.bin").write_bytes(bytes(100))
    with caplog.at_level(logging.WARNING, "btdsec"):
        btdsec.inspect(copied)
    assert "Constant/third.bin, which may be truncated" in caplog.text


def test_linked_weights_are_read_only_if_named(copied, tmp_path):
    elsewhere = (copied.parent / "Constant").rename(tmp_path / "Constant")
    (copied.parent / "Constant").symlink_to(elsewhere)
    with pytest.raises(BtdsecError, match=r"give target\.args"):
        btdsec.inspect(copied)
    with pytest.raises(InputError, match="may not read"):
        btdsec.inspect(copied, args=[])
    assert "648 elements" in str(btdsec.inspect(copied, weights=elsewhere))


def test_an_input_shape_that_is_too_small_is_refused(pooled):
    with pytest.raises(InputError, match="reads more than the 216 values"):
        btdsec.inspect(pooled, input_shape=(1, 1, 12, 18))


FILTER = """
#include <math.h>
#include <stdio.h>
static float x[40], h[40], y[40];
static void __attribute__((noinline)) load(const char *path) {{
    FILE *file = fopen(path, "rb");
    if (fread(x, 4, 40, file)) fclose(file);
    for (int p = 0; p < 40; p++) h[p] = x[p] > 0 ? 2 * x[p] : 0;
}}
int main(int count, char **words) {{
    if (count != 3) return puts("usage: filter IN OUT"), 2;
    load(words[1]);
    for (int p = 0; p < 40; p++) y[p] = {formula};
    return !fwrite(y, 4, 40, fopen(words[2], "wb"));
}}
"""


def filter_program(folder, formula):
    return compile_c(FILTER.format(formula=formula), folder / "filter", "gcc -s")


def test_what_main_does_to_the_input_is_recovered_too(tmp_path):
    with btdsec.decompile(filter_program(tmp_path, "tanhf(h[p] - 1)"), args=FILES) as recovered:
        x = torch.randn(2, 40)
        np.testing.assert_allclose(recovered.module(x), (2 * x.relu() - 1).tanh(), atol=1e-5)


def test_a_file_name_that_is_tried_as_a_tensor_does_no_harm(tmp_path, caplog):
    source = """#include <stdio.h>
    #include <stdlib.h>
    static float gains[40];
    __attribute__((noinline)) void scale(const float *x, float *y) {
        for (int p = 0; p < 40; p++) y[p] = gains[p] * x[p];
    }
    int main(void) {
        char name[32];
        snprintf(name, sizeof name, "gains-of-the-layer-%d.bin", rand() < 0);
        if (fread(gains, 4, 40, fopen(name, "rb")) != 40) return 1;
        float *y = malloc(160);
        scale(calloc(40, 4), y);
        printf("%f", y[0]);
    }"""
    gains = np.linspace(1, 2, 40, dtype="f4")
    gains.tofile(weights := tmp_path / "gains-of-the-layer-0.bin")
    with btdsec.decompile(compile_c(source, tmp_path / "model", "gcc"), weights=weights) as recovered:
        np.testing.assert_allclose(recovered.module(torch.ones(1, 40))[0], gains, rtol=1e-5)
    assert "is taken for the network" in caplog.text


def test_a_kernel_that_probing_cannot_name_is_reported(tmp_path):
    with pytest.raises(BtdsecError, match=r"at 0x\w+, was not recovered: it is element-wise"):
        btdsec.decompile(filter_program(tmp_path, "sinf(h[p])"), args=FILES, output_dir=tmp_path / "run")
    assert not (tmp_path / "run" / "model.onnx").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"args": [*FILES, "extra"]}, 'status 2. It printed "usage: filter IN OUT"'),
        ({"args": FILES[::-1]}, "does not read @input"),
        ({"args": FILES, "input_shape": (1, 30)}, r"takes \[40\]"),
    ],
)
def test_wrong_settings_are_named(keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        btdsec.inspect(filter_program(tmp_path, "h[p]"), **keys)


@pytest.mark.parametrize(
    ("body", "message"),
    [("return 0;", "No neural network"), ("for (;;);", "endless loop"), ("return *(volatile int *)8;", "crashed at")],
)
def test_another_kind_of_program_is_refused(body, message, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STEP_SECONDS", replace(limits.STEP_SECONDS, maximum=3))
    with pytest.raises(BtdsecError, match=message):
        btdsec.inspect(compile_c(f"int main(void) {{ {body} }}", tmp_path / "other", "gcc"), args=[])
