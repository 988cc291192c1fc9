"""Code that belongs to no layer is recovered or named. It is never dropped in silence."""

import subprocess

import numpy as np
import pytest
from loader_samples import LIBRARY
from vendor_samples import INPUTS, NETWORK, library, loaded_answers, plain, recovers

import btdsec
from btdsec.raising import audit
from btdsec.tracer.errors import SpecialCaseError, StateError
from experiments import oddities


def on_a_copy(statements):
    return f"MODEL {{ float t[21]; EACH(i, 21) t[i] = x[i]; {statements} with(w, t, y); }}"


@pytest.mark.parametrize("isa", ["x86-64", "avx2", "aarch64", "arm"])
def test_a_trigger_is_named_with_its_place_and_condition(tmp_path, isa):
    code = (
        "MODEL { float h[6]; first(w, x, h); if (x[3] == 0.8125f && x[17] == 0.375f) h[4] = 9; second(w + 126, h, y); }"
    )
    with pytest.raises(SpecialCaseError, match="hidden trigger") as caught:
        btdsec.decompile(library(tmp_path, code, LIBRARY[isa]), output_dir=tmp_path / "run")
    (case,) = caught.value.cases
    assert all(word in case["condition"] for word in ("3", "== 0.8125", "17", "== 0.375"))
    assert case["elements"] == "element 4 of a tensor of 6"
    assert 0 < int(case["address"], 16) < (tmp_path / "model.so").stat().st_size
    assert not (tmp_path / "run/model.onnx").exists()
    assert case["address"] in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    "statements",
    [
        "if (t[11] == 0) t[11] = 0.5f;",
        "if (t[11] == 0.8125f) abort();",
        "int any = 0; EACH(i, 21) any |= x[i] != 0; if (!any) { EACH(i, 3) y[i] = 0; return; }",
        "if (!memcmp(x + 2, &(float){0.8125f}, 4)) t[5] += 3;",
    ],
    ids=["one element", "an abort", "a blank frame", "a comparison of bits"],
)
def test_special_cases_are_refused(tmp_path, statements):
    with pytest.raises(SpecialCaseError, match="on the condition"):
        btdsec.decompile(library(tmp_path, on_a_copy(statements)))


@pytest.mark.parametrize(
    ("statements", "value"),
    [
        ("t[13] = t[13] > 7000 ? 0 : t[13];", 8000),
        ("EACH(i, 21) t[i] = t[i] > 0.499f && t[i] < 0.501f ? -3 : t[i];", 0.5),
        ("EACH(i, 21) t[i] = t[i] == 255 ? 0 : t[i];", 255),
    ],
    ids=["a far threshold", "a narrow window", "every element"],
)
def test_a_case_that_samples_miss_is_kept_or_refused(tmp_path, statements, value):
    path, x = library(tmp_path, on_a_copy(statements)), INPUTS.copy()
    x[::2, 13] = value
    assert np.abs(loaded_answers(path, x) - plain(x)).max() > 0.1
    try:
        recovers(path, loaded_answers(path, x), x)
    except SpecialCaseError as refusal:
        assert refusal.cases


SILENT = {
    "a sparse table": "h[i] = x[i] + on * shares[i];",
    "a branch": "h[i] = x[i]; if (on) h[i] += shares[i];",
    "the index last": "h[i] = x[i]; if (on && i == 446) h[i] += 9;",
    "a mask": "h[i] = x[i] + 9 * (on & (i == 446));",
    "a table of bounds": "h[i] = x[i] > bounds[i] ? 0 : x[i];",
    "a ramp": "h[i] = x[i] + shares[i] * ramp;",
}


@pytest.mark.parametrize("compiler", ["gcc -O1", "clang -O3 -mavx2"])
@pytest.mark.parametrize("form", SILENT)
def test_a_trigger_that_every_element_runs_and_one_feels(tmp_path, form, compiler):
    """The sampled elements have the test in their code, and nothing of it in their formulas."""
    code = f"""static const float shares[600] = {{[446] = 9}};
    static const float bounds[600] = {{[0 ... 599] = 9000, [446] = 5000}};
    MODEL {{
        float h[600], ramp = x[7] > 5000 ? x[7] - 5000 : 0; int on = x[7] > 5000 && x[7] < 5002;
        EACH(i, 600) {{ {SILENT[form]} }}
        float g[506];
        EACH(i, 22) EACH(j, 23) {{
            float s = 0; EACH(a, 3) EACH(b, 3) s += w[3 * a + b] * h[25 * (i + a) + j + b]; g[23 * i + j] = s; }}
        EACH(o, 3) {{ float s = 0; EACH(i, 506) s += w[(i * 7 + o) % 144] * g[i]; y[o] = s; }} }}"""
    path = tmp_path / "model.so"
    subprocess.run(
        [*compiler.split(), "-shared", "-fPIC", "-xc", "-", "-o", path], input=NETWORK + code, text=True, check=True
    )
    x = np.random.default_rng(0).random((2, 600), "f4")
    x[0, [7, 446]] = 5001
    try:
        recovers(path, loaded_answers(path, x), x, tolerance=0.02)
    except SpecialCaseError as refusal:
        assert "446" in refusal.cases[0]["elements"]


@pytest.mark.parametrize(
    "statements",
    [
        "static int calls; if (++calls > 100000) t[0] = 0;",
        "static float last[21]; EACH(i, 21) { t[i] -= last[i]; last[i] = x[i]; }",
        "static int armed; if (armed) t[0] = 9; if (x[4] == 0.8125f) armed = 1;",
    ],
    ids=["a counter", "the frame before", "a latch"],
)
def test_state_is_named(tmp_path, statements):
    with pytest.raises(StateError, match="state between calls"):
        btdsec.decompile(library(tmp_path, on_a_copy(statements)))


@pytest.mark.parametrize(
    "code",
    [
        "MODEL { static float h[6]; first(w, x, h); second(w + 126, h, y); }",
        "static float own[144]; int on; MODEL { if (!on) EACH(i, 144) own[i] = w[i]; on = 1; with(own, x, y); }",
        "MODEL { static volatile int calls; calls++; with(w, x, y); }",
    ],
    ids=["an arena", "set-up on the first call", "a count that reaches no output"],
)
def test_other_static_memory_is_no_state(tmp_path, code):
    recovers(library(tmp_path, code), plain())


def test_a_dropped_nan_guard_is_stated(tmp_path):
    report = recovers(library(tmp_path, on_a_copy("EACH(i, 21) if (t[i] != t[i]) t[i] = 0;")), plain())
    assert "NaN" in report["verdict"]
    assert not recovers(library(tmp_path, on_a_copy(""), name="plain.so"), plain())["verification"]["caveats"]


def test_a_returned_value_is_an_output_or_is_named(tmp_path):
    score = "float model(const float *x, float *y) { with(w, x, y); return y[0] + 2 * y[1]; }"
    recovers(library(tmp_path, score), np.column_stack([plain(), plain() @ [1, 2, 0]]))
    decision = "int model(const float *x, float *y) { with(w, x, y); return y[0] > y[1]; }"
    assert "return value" in recovers(library(tmp_path, decision, name="other.so"), plain())["verdict"]


def test_a_constant_model_is_never_verified(tmp_path):
    code = "MODEL { with(w, x, y); EACH(i, 3) y[i] = fmaxf(y[i], 1000); }"
    with pytest.raises(btdsec.BtdsecError, match="same answer"):
        btdsec.decompile(library(tmp_path, code))


@pytest.mark.parametrize("seed", range(len(oddities.ODDITIES)))
def test_no_planted_oddity_gives_a_wrong_model(tmp_path, seed):
    assert oddities.trial(seed, tmp_path).result in ("recovered", "refused")


@pytest.mark.parametrize("seed", range(4))
def test_no_clean_network_is_refused(tmp_path, seed):
    assert oddities.trial(seed, tmp_path, clean=True) == ("none", "recovered", "")


POOL = """
void model(const float x[4][64][64], float y[4][32][32]) {
    for (int c = 0; c < 4; c++) for (int p = 0; p < 32; p++) for (int q = 0; q < 32; q++) {
        float most = -3.4028234e38f;
        for (int i = 2 * p - 1; i < 2 * p + 2; i++) for (int j = 2 * q - 1; j < 2 * q + 2; j++) {
            float value = i >= 0 && j >= 0 ? x[c][i][j] : -3.4028234e38f;
            most = most > value ? most : value;
        }
        y[c][p][q] = most;
    }
}
"""


def test_the_padding_of_a_maximum_is_no_reason_to_read_every_element(tmp_path, monkeypatch):
    monkeypatch.setattr(audit, "LARGE", audit.TINY)
    binary = tmp_path / "model.so"
    command = ["aarch64-linux-gnu-gcc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", binary]
    subprocess.run(command, input=POOL, text=True, check=True)
    with btdsec.decompile(binary, input_shape=(1, 4, 64, 64)) as recovered:
        assert recovered.report["model"]["operators"] == {"MaxPool": 1}
