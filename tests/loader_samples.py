"""Small binaries for the tests of formats and runners, and the numbers that they must give."""

import json
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np

from btdsec.tracer.formats import load
from btdsec.tracer.formats.elf import load_elf
from btdsec.tracer.memory import AddressSpace
from btdsec.tracer.program import Buffer, Call, Frame, Program, View
from btdsec.tracer.reader import map_file
from btdsec.tracer.runners import start
from btdsec.tracer.target import Target

CORTEX_M7 = "arm-none-eabi-gcc -mcpu=cortex-m7 -mthumb -mfloat-abi=hard -mfpu=fpv5-sp-d16"
LIBRARY = {
    "x86-64": "gcc -shared -fPIC",
    "avx2": "gcc -shared -fPIC -march=haswell",
    "aarch64": "aarch64-linux-gnu-gcc -shared -fPIC",
    "arm": "arm-none-eabi-gcc -shared -fPIC -nostdlib -march=armv7-a -mfpu=neon -mfloat-abi=hard",
    "softfp": "arm-none-eabi-gcc -shared -fPIC -nostdlib -march=armv7-a -mthumb -mfpu=neon -mfloat-abi=softfp",
}
FIRMWARE = f"{CORTEX_M7} -s --specs=nosys.specs -nostartfiles -Wl,--entry=reset"

_random = np.random.default_rng(0)
W1, W2 = _random.normal(0, 0.3, (6, 21)).astype("f4"), _random.normal(0, 0.5, (3, 6)).astype("f4")
X = _random.normal(0, 1, 21).astype("f4")
Y = W2 @ np.tanh(W1 @ X)
LAYERS = """
#include <math.h>
#include <stdlib.h>
#include <string.h>
#define APART __attribute__((noinline))
static APART void first(const float *w, const float *x, float *h) {
    for (int o = 0; o < 6; o++) {
        float s = 0; for (int i = 0; i < 21; i++) s += w[21 * o + i] * x[i]; h[o] = tanhf(s);
    }
}
static APART void second(const float *w, const float *h, float *y) {
    for (int o = 0; o < 3; o++) { float s = 0; for (int i = 0; i < 6; i++) s += w[6 * o + i] * h[i]; y[o] = s; }
}
"""
WEIGHTS = np.concatenate([W1.ravel(), W2.ravel()])
TABLE = "float w[] = {" + ",".join(map(str, WEIGHTS)) + "};"
MODEL = f"""{LAYERS} static const {TABLE}
APART void model(const float *x, float *y) {{ float *h = malloc(24); first(w, x, h); second(w + 126, h, y); free(h); }}
"""
BUNDLE = f"""{LAYERS}
APART int net(float *w, float *ports, float *scratch) {{
    first(w, ports + INPUT, scratch); second(w + 126, scratch, ports + OUTPUT); return 0;
}}
"""


def compile_c(source, path, command="gcc -shared -fPIC"):
    libraries = [] if "-c" in command.split() or "-nostdlib" in command else ["-lm"]
    subprocess.run([*command.split(), "-O2", "-xc", "-", "-o", path, *libraries], input=source, text=True, check=True)
    return path


def output_of(path, x=X, **keys):
    with start(load(Target(path, **keys))) as runner:
        return np.concatenate(runner.run([x]))


def bare_program(path, size=4, *, system_loader=False):
    """`model(x, y)` of a library, without the trial runs that loading would make."""
    elf = load_elf(path, map_file(path))
    space = AddressSpace(elf.image)
    addresses = (space.allocate(4 * size), space.allocate(4 * size))
    x, y = (View(Buffer(size, np.dtype("f4"))) for _ in range(2))
    call = Call(Frame(elf.functions["model"], addresses, addresses, movable=True), (x,), (y,))
    linkage = elf.linkage if system_loader else None
    return Program(path, "plain function", elf.image, (call,), (x,), (y,), linkage=linkage)


def _text(data):
    return struct.pack("<Q", len(data)) + data


def _tensor(array):
    code = {"f": 2, "i": 0}[array.dtype.kind]
    head = struct.pack("<QQiiiBBH", 0xDD5E40F096B4A13F, 0, 1, 0, array.ndim, code, 8 * array.itemsize, 1)
    return head + struct.pack(f"<{array.ndim}q", *array.shape) + _text(array.tobytes())


def _named(tensors):
    return struct.pack("<Q", len(tensors)) + b"".join(_text(name.encode()) for name in tensors)


def params_file(**tensors):
    body = struct.pack("<Q", len(tensors)) + b"".join(map(_tensor, tensors.values()))
    return struct.pack("<QQ", 0xF7E58D4F05049CB7, 0) + _named(tensors) + body


def graph_file(weight_type="float32"):
    def kernel(name, *inputs):
        attrs = {"func_name": name, "num_inputs": str(len(inputs)), "num_outputs": "1", "flatten_data": "0"}
        return {"op": "tvm_op", "name": name, "attrs": attrs, "inputs": [[i, 0, 0] for i in inputs]}

    data, p0, p1 = ({"op": "null", "name": name, "inputs": []} for name in ("data", "p0", "p1"))
    attrs = {
        "shape": ["list_shape", [[1, 21], [6, 21], [1, 6], [6], [3, 6], [1, 3]]],
        "dltype": ["list_str", ["float32", weight_type, *["float32"] * 4]],
        "storage_id": ["list_int", [0, 1, 2, 2, 3, 4]],
    }
    nodes = [data, p0, kernel("k0", 0, 1), kernel("__nop", 2), p1, kernel("k1", 3, 4)]
    return json.dumps({"nodes": nodes, "arg_nodes": [0, 1, 4], "heads": [[5, 0, 0]], "attrs": attrs}).encode()


# The packed convention of TVM before 0.20, which no longer installs beside the current release.
RELAY = f"""{LAYERS}
#include <stdint.h>
typedef struct {{ float *data; int device[2], rank; uint8_t code, bits; uint16_t lanes; int64_t *shape; }} Tensor;
typedef union {{ Tensor *tensor; int64_t integer; }} Value;
int (*__TVMBackendParallelLaunch)(int (*)(int, void *, Value *), Value *, int);
void (*__TVMAPISetLastError)(const char *);
static int task(int id, void *group, Value *a) {{
    if (id == 0) first(a[1].tensor->data, a[0].tensor->data, a[2].tensor->data);
    return 0;
}}
int k0(Value *a, int *tags, int count) {{
    if (count != 3 || tags[2] != 7 || a[1].tensor->shape[1] != 21) return __TVMAPISetLastError("no"), -1;
    return __TVMBackendParallelLaunch(task, a, 0);
}}
int k1(Value *a) {{ second(a[1].tensor->data, a[0].tensor->data, a[2].tensor->data); return 0; }}
"""


def linked_in_blob():
    factory = _text(graph_file()) + struct.pack("<Q", 2) + _named(["p0", "p1"]) + _tensor(W1) + _tensor(W2)
    modules = _text(b"GraphExecutorFactory") + factory + _text(b"default") + _text(b"_lib")
    blob = _text(struct.pack("<Q", 3) + modules + _text(b"_import_tree") + struct.pack("<6Q", 3, 0, 1, 1, 1, 1))
    return "const unsigned char __tvm_dev_mblob[] = {" + ",".join(map(str, blob)) + "};"


def iree_module(path, triple="x86_64-linux-gnu"):
    """tanh(W1 x), padded with ones and zeros, which IREE does by filling memory."""
    source = f"""
    func.func @main(%x: tensor<21xf32>) -> tensor<9xf32> {{
      %w = arith.constant dense<"0x{W1.tobytes().hex()}"> : tensor<6x21xf32>
      %zero = arith.constant dense<0.0> : tensor<6xf32>
      %one = arith.constant 1.0 : f32
      %h = linalg.matvec ins(%w, %x : tensor<6x21xf32>, tensor<21xf32>) outs(%zero : tensor<6xf32>) -> tensor<6xf32>
      %t = math.tanh %h : tensor<6xf32>
      %y = tensor.pad %t low[1] high[2] {{ ^bb0(%i: index): tensor.yield %one : f32 }} : tensor<6xf32> to tensor<9xf32>
      return %y : tensor<9xf32>
    }}"""
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    flags += [f"--iree-llvmcpu-target-triple={triple}", "--iree-llvmcpu-target-cpu=generic"]
    compiler = Path(sys.executable).with_name("iree-compile")
    subprocess.run([compiler, "-", *flags, "-o", path], input=source, text=True, check=True)
    return path
