"""Integer networks come back exact: `model.onnx` under onnxruntime's defaults gives the bytes that the C gives."""

import numpy as np
import onnxruntime
import pytest
from fixed_point import answers, source
from loader_samples import FIRMWARE, LIBRARY, compile_c

import btdsec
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
