"""Small C kernels, built for each instruction set, must summarise to formulas that compute what the host does.

Nothing that is summarised is run, so this also covers AVX-512 on a host without it.
"""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from btdsec.tracer.formats.elf import load_elf
from btdsec.tracer.program import Frame
from btdsec.tracer.summary import summarise
from btdsec.tracer.summary.formulas.formula import Formulas
from btdsec.tracer.symbolic.arithmetic import COMPARISONS, REAL
from btdsec.tracer.symbolic.memory import Memory

SOURCE = Path(__file__).with_name("isa_kernels.c")
KERNELS = re.findall(r"^KERNEL\((\w+)\)", SOURCE.read_text(), re.MULTILINE)
X, Y = 0x7000_0000, 0x7100_0000
A32, M7 = "-march=armv7-a -mfpu=neon", "-mcpu=cortex-m7 -mthumb -mfloat-abi=hard -mfpu=fpv5-d16"
FAST = "-O3 -ffast-math"
# The compiler with its options, and the linker
BUILDS = {
    "aarch64-gcc": (f"aarch64-linux-gnu-gcc {FAST} -mlow-precision-div", "aarch64-linux-gnu-gcc"),
    "aarch64-clang": (f"clang --target=aarch64-linux-gnu {FAST}", "aarch64-linux-gnu-gcc"),
    "a32-gcc-softfp": (f"arm-none-eabi-gcc {A32} -mfloat-abi=softfp {FAST}", "arm-none-eabi-gcc"),
    "a32-clang": (f"clang --target=armv7a-none-eabihf {A32} {FAST}", "arm-none-eabi-gcc"),
    "thumb-gcc": (f"arm-none-eabi-gcc {M7} -O2 -fno-math-errno", "arm-none-eabi-gcc"),
    "thumb-clang": (f"clang --target=thumbv7em-none-eabihf {M7} -Os -fno-math-errno", "arm-none-eabi-gcc"),
    "avx512-clang": (
        f"clang --target=x86_64-linux-gnu -march=skylake-avx512 -mprefer-vector-width=512 {FAST}",
        "clang",
    ),
}


def build(folder, compiler, linker):
    subprocess.run([*compiler.split(), "-fPIC", "-c", SOURCE, "-o", folder / "kernels.o"], check=True)
    subprocess.run(
        [*linker.split(), "-shared", "-nostdlib", folder / "kernels.o", "-o", folder / "kernels.so"], check=True
    )
    return folder / "kernels.so"


def expected(library, name, x):
    y = np.zeros(40, np.float32)
    getattr(library, name)(ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data))
    return y


def value(formula, x):
    reads = formula.weights @ x[(formula.addresses - X) // 4]
    return formula.bias + reads + sum(weight * term_value(term, x) for term, weight in formula.terms)


def term_value(term, x):
    """Only operations on numbers are known here: a float that was taken apart into bits is a failure."""
    args = [value(arg, x) for arg in term.args]
    if term.op == "select":
        return args[1] if args[0] else args[2]
    return {**REAL, **COMPARISONS, "shared": float, "fmax": lambda *a: max(a), "fmin": lambda *a: min(a)}[term.op](
        *args
    )


def summarised(elf, name, x):
    summary = summarise(elf.image, Frame(elf.functions[name], (X, Y), (X, Y)))
    constants = Memory(elf.image.segments, summary.memory.address_bits)
    return [value(formula, x) for formula in summary.formulas(Y + 4 * np.arange(40), constants, Formulas((X, Y)))]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return ctypes.CDLL(str(build(tmp_path_factory.mktemp("reference"), "clang -O0", "clang -Wl,--no-as-needed -lm")))


@pytest.fixture(scope="module", params=BUILDS)
def elf(request, tmp_path_factory):
    path = build(tmp_path_factory.mktemp(request.param), *BUILDS[request.param])
    return load_elf(path, np.fromfile(path, np.uint8))


@pytest.mark.parametrize("name", KERNELS)
def test_formulas_compute_what_the_source_does(elf, reference, name):
    x = np.random.default_rng(0).standard_normal(256).astype(np.float32)
    np.testing.assert_allclose(summarised(elf, name, x), expected(reference, name, x), rtol=1e-4, atol=1e-4)
