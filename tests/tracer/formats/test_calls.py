"""A network is found among other functions, and its call is learnt, with no help from names or keys."""

import numpy as np
import pytest
from loader_samples import LAYERS, LIBRARY, MODEL, TABLE, X, Y, compile_c, output_of

import btdsec
from btdsec.graph.runtime import evaluate
from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.formats import load
from btdsec.tracer.target import Target

NETWORK = f"""{LAYERS} {TABLE}
static inline void net(const float *x, float *y) {{ float h[6]; first(w, x, h); second(w + 126, h, y); }}
typedef struct {{ long size; float *data; }} Tensor;
"""
HELPERS = """int version(void) { return 3; }
void model(const float *x, float *y) { for (int i = 0; i < 21; i++) y[i] = x[i] * 0.3f; }
unsigned predict(const char *text, int n) { unsigned h = 1; while (n--) h = h * 16777619 + text[n]; return h; }
"""
SIZED = """__attribute__((noinline)) void f(Tensor *in, Tensor *out, int count) {
    float all[3]; net(in->data, all); for (int i = 0; i < out->size && i < count; i++) out->data[i] = all[i]; }"""


def assert_recovered(path, inputs=(X,), expected=Y, **keys):
    with btdsec.decompile(path, **keys) as recovered:
        assert recovered.report["model"]["operators"]["Linear"] == 2
        np.testing.assert_allclose(evaluate(recovered.graph, list(inputs))[0].ravel(), np.ravel(expected), atol=2e-4)


@pytest.mark.parametrize(
    ("isa", "code"),
    [
        ("x86-64", HELPERS + "void _z(const float *x, float *y) { net(x, y); }"),
        ("aarch64", "void f(Tensor **in, Tensor **out) { net(in[0]->data, out[0]->data); }"),
        ("arm", "int f(Tensor *in, Tensor *out) { net(in->data, out->data); return 0; }"),
        (
            "x86-64",
            "void f(void *a, void *b, void *c, float **t) {"
            " first(w, t[1], t[40]); second(w + 126, t[40], t[7]); *(float **)t[9] = t[7]; }",
        ),
    ],
    ids=["among others", "lists of structs", "structs", "a table with a tuple"],
)
def test_the_call_is_learnt(tmp_path, isa, code):
    path = compile_c(NETWORK + code, tmp_path / "m.so", f"{LIBRARY[isa]} -s")
    np.testing.assert_allclose(output_of(path), np.ravel(Y), atol=2e-4)


def test_a_size_in_a_struct_is_not_guessed(tmp_path):
    code = "void f(Tensor *in, Tensor *out) { net(in->data, out->data); out->data[0] += in->size; }"
    with pytest.raises(BtdsecError, match="field of them that is no pointer"):
        btdsec.decompile(compile_c(NETWORK + code, tmp_path / "m.so"))


def test_sizes_are_taken_from_the_program_that_calls(tmp_path):
    main = "int main(void) { float x[21] = {1}, y[3]; Tensor a = {21, x}, b = {3, y}; f(&a, &b, 2); return y[0]; }"
    path = compile_c(NETWORK + SIZED + main, tmp_path / "program", "gcc -s -fno-ipa-cp -fno-ipa-sra")
    assert_recovered(path, expected=np.ravel(Y)[:2])


def test_two_inputs_need_no_key(tmp_path):
    code = "void f(float *a, float *b, float *y) { float x[21]; "
    code += "for (int i = 0; i < 21; i++) x[i] = a[i] + b[i]; net(x, y); }"
    program = load(Target(compile_c(NETWORK + code, tmp_path / "m.so")))
    assert [view.buffer.size for view in program.inputs] == [21, 21]


def test_two_networks_are_both_named(tmp_path):
    code = "void one(float *x, float *y) { net(x, y); } void two(float *x, float *y) { first(w, x, y); }"
    with pytest.raises(BtdsecError, match=r"(?=.*one \(21 in, 3 out\))(?=.*two \(21 in, 6 out\))"):
        load(Target(compile_c(NETWORK + code, tmp_path / "m.so")))


def test_every_export_is_offered(tmp_path):
    code = "".join(f"int _f{n}(void) {{ return {n}; }}" for n in range(70))
    with pytest.raises(BtdsecError, match=r"It offers (_f\d+, ){59}_f\d+ and 10 more"):
        load(Target(compile_c(code, tmp_path / "m.so")))


def test_a_clock_may_be_logged_but_must_not_decide(tmp_path):
    head = "#include <time.h>\n#include <stdio.h>\n" + NETWORK + "void f(float *x, float *y) { net(x, y);"
    assert_recovered(compile_c(head + 'printf("%ld", clock()); }', tmp_path / "logs.so"))
    with pytest.raises(BtdsecError):
        btdsec.decompile(compile_c(head + "if (time(0) > 2000000000) y[0] = 0; }", tmp_path / "expires.so"))


@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m3"])
def test_soft_float_firmware_is_recovered(tmp_path, cpu):
    reset = "float x[21], y[3]; void reset(void) { for (;;) { model(x, y); *(volatile int *)0x40001000 = 1; } }"
    command = (
        f"arm-none-eabi-gcc -mcpu={cpu} -mthumb -s --specs=nosys.specs -nostartfiles -Wl,--entry=reset -fno-ipa-cp"
    )
    assert_recovered(compile_c(MODEL + reset, tmp_path / "firmware", command))


def test_arms_helpers_are_named_by_what_they_do(tmp_path):
    code = """#include <math.h>
    __attribute__((noinline)) void f(const float *x, float *y) {
        long long a = (int)x[0], b = lroundf(x[1]) | 1; int n = (unsigned)x[2] & 31;
        y[0] = (a * b >> n) / b; y[1] = x[3] < x[4] ? (int)a / (n + 1) : x[3] * 0.1; }
    float x[5], y[2]; void reset(void) { f(x, y); }"""
    command = (
        "arm-none-eabi-gcc -mcpu=cortex-m0 -mthumb --specs=nosys.specs -nostartfiles -Wl,--entry=reset -fno-ipa-cp"
    )
    names = set(load(Target(compile_c(code, tmp_path / "firmware", command), "f")).image.imports.values())
    wanted = "f2iz lmul ldivmod idivmod l2f fcmplt i2d f2d dmul d2f"
    assert {"llroundf", *(f"__aeabi_{name}" for name in wanted.split())} <= names
