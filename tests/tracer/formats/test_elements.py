"""A port's size and element type are learnt from the function's answers."""

import numpy as np
import pytest
from loader_samples import LIBRARY, compile_c

from btdsec.tracer.formats import load
from btdsec.tracer.target import Target

WEIGHTS = ",".join(map(str, np.random.default_rng(0).integers(-60, 60, 8 * 21)))
SOURCE = """#include <stdint.h>
#include <math.h>
static const int8_t w[] = {%s};
void model(const IN *x, OUT *y) {
    for (int o = 0; o < COUNT; o++) {
        int s = 40;
        for (int i = 0; i < 21; i++) s += w[21 * o + i] * (READ);
        s >>= 8;
        s = s < -128 ? -128 : s > 127 ? 127 : s;
        y[o] = WRITE;
    }
}"""
PORTS = {
    "int8": ("int8_t", "x[i]", "s"),
    "uint8": ("uint8_t", "x[i]-128", "s+128"),
    "float32": ("float", "(int)lrintf(x[i]*40)", "s*0.1f"),
}


@pytest.mark.parametrize(
    ("isa", "source", "sink", "count"),
    [
        ("x86-64", "int8", "int8", 5),
        ("x86-64", "float32", "int8", 4),
        ("aarch64", "uint8", "uint8", 8),
        ("aarch64", "uint8", "float32", 3),
        ("arm", "int8", "uint8", 7),
        ("arm", "float32", "float32", 3),
    ],
)
def test_ports_are_typed_and_exact_to_the_byte(tmp_path, isa, source, sink, count):
    names = {"IN": PORTS[source][0], "READ": PORTS[source][1], "OUT": PORTS[sink][0], "WRITE": PORTS[sink][2]}
    defines = "".join(f"#define {name} {value}\n" for name, value in (names | {"COUNT": count}).items())
    text = (defines + SOURCE % WEIGHTS).replace("#include <math.h>", "long lrintf(float);")
    program = load(Target(compile_c(text, tmp_path / "m.so", f"{LIBRARY[isa]} -ffreestanding")))
    ports = [(view.buffer.size, view.buffer.dtype.name) for view in (*program.inputs, *program.outputs)]
    assert ports == [(21, source), (count, sink)]
