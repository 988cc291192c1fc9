"""Every format on every ISA that it is claimed for: recovered whole, and from the code rather than by probing."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from loader_samples import (
    BUNDLE,
    CORTEX_M7,
    FIRMWARE,
    LIBRARY,
    MODEL,
    RELAY,
    TABLE,
    W1,
    W2,
    WEIGHTS,
    X,
    Y,
    compile_c,
    graph_file,
    linked_in_blob,
    params_file,
)
from torch import nn
from torch.nn import functional

import btdsec
from btdsec.compiling import export_onnx
from btdsec.demos.digits_int8 import quantised
from btdsec.graph.pytorch import lower
from btdsec.graph.runtime import evaluate

PORTS = "-DINPUT=0 -DOUTPUT=32"


def assert_summarised(path, inputs, expected, layers, **keys):
    with btdsec.decompile(path, **keys) as recovered:
        assert {kernel["method"] for kernel in recovered.report["kernels"]} == {"summary"}
        assert {op: recovered.report["model"]["operators"].get(op) for op in layers} == layers
        assert all("NaN" in caveat for caveat in recovered.report["verification"]["caveats"])
        np.testing.assert_allclose(evaluate(recovered.graph, inputs)[0].ravel(), np.ravel(expected), atol=2e-4)
        return recovered.report


def relay(folder, isa):
    (folder / "m.json").write_bytes(graph_file())
    (folder / "m.params").write_bytes(params_file(p0=W1, p1=W2))
    return compile_c(RELAY, folder / "m.so", LIBRARY[isa])


def bundle(folder, compiler):
    WEIGHTS.tofile(folder / "net.weights.bin")
    return compile_c(BUNDLE, folder / "net.o", f"{compiler} {PORTS} -c")


def firmware(folder, source, call):
    reset = f"void reset(void) {{ for (;;) {{ {call} *(volatile int *)0x40001000 = 1; }} }}"
    return compile_c(source + reset, folder / "firmware", f"{FIRMWARE} -fno-ipa-cp {PORTS}")


BUILDS = {
    **{f"C, {isa}": lambda at, isa=isa: compile_c(MODEL, at / "m.so", LIBRARY[isa]) for isa in LIBRARY},
    **{f"Relay, {isa}": lambda at, isa=isa: relay(at, isa) for isa in ("x86-64", "aarch64", "arm")},
    "Relay linked in, arm": lambda at: compile_c(RELAY + linked_in_blob(), at / "m.so", LIBRARY["arm"]),
    "Glow bundle, x86-64": lambda at: bundle(at, "gcc"),
    "Glow bundle, Thumb": lambda at: bundle(at, CORTEX_M7),
    "Glow firmware, Thumb": lambda at: firmware(at, f"{BUNDLE} {TABLE} float io[48], h[16];", "net(w, io, h);"),
    "C firmware, Thumb": lambda at: firmware(at, f"{MODEL} float x[21], y[3];", "model(x, y);"),
}


@pytest.mark.parametrize("name", BUILDS)
def test_a_network_in_c(name, tmp_path):
    report = assert_summarised(BUILDS[name](tmp_path), [X], Y, {"Linear": 2, "Tanh": 1})
    for weights, kernel in zip((W1, W2), report["kernels"], strict=True):
        held = [Path(s["file"]).read_bytes()[s["offset"] :][: s["bytes"]] for s in kernel["stored"]]
        assert any(weights.tobytes() in each for each in held) and sum(map(len, held)) < weights.nbytes + 64


@pytest.mark.parametrize("cpu", ["sse", "avx2", "aarch64"])
def test_relax(cpu, lenet, build):
    module, x = lenet[0], torch.randn(1, 1, 16, 16)
    assert_summarised(build(module, x.shape, cpu=cpu), [x], module(x).detach(), {"Conv": 2, "MaxPool": 1, "Linear": 1})


def iree(module, inputs, folder, triple, cpu="generic"):
    torch.onnx.export(module, inputs, folder / "source.onnx", dynamo=False, opset_version=17)
    return iree_from(folder / "source.onnx", triple, cpu)


def iree_from(source, triple, cpu):
    tools, folder = Path(sys.executable).parent, source.parent
    text = subprocess.check_output([tools / "iree-import-onnx", source])
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    flags += [f"--iree-llvmcpu-target-triple={triple}", f"--iree-llvmcpu-target-cpu={cpu}"]
    subprocess.run([tools / "iree-compile", "-", *flags, "-o", folder / "module"], input=text, check=True)
    return folder / "module"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("triple", "cpu"), [("x86_64-linux-gnu", "haswell"), ("aarch64-linux-gnu", "generic")])
def test_iree(triple, cpu, lenet, tmp_path):
    module, x = lenet[0], torch.randn(1, 1, 16, 16)
    path = iree(module, (x,), tmp_path, triple, cpu)
    assert_summarised(path, [x], module(x).detach(), {"Conv": 2, "MaxPool": 1, "Linear": 1})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("cpu", "first", "shape"), [("haswell", 0, (1, 16, 16)), ("x86-64", -2, (72,))])
def test_int8_from_iree(cpu, first, shape, lenet, tmp_path):
    """SSE2 has no rounding instruction, so there the code works on a float's bits."""
    module, x = lenet[0][first:-1], torch.randn(20, *shape, generator=torch.Generator().manual_seed(0))
    onnx.save(quantised(export_onnx(module, x[:1], fold_batch_norm=True), x.numpy()), tmp_path / "source.onnx")
    options = onnxruntime.SessionOptions()  # its fused kernels saturate in 16 bits
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = onnxruntime.InferenceSession(tmp_path / "source.onnx", options)
    expected = np.concatenate([source.run(None, {source.get_inputs()[0].name: row[None]})[0] for row in x.numpy()])
    with btdsec.decompile(iree_from(tmp_path / "source.onnx", "x86_64-linux-gnu", cpu)) as recovered:
        assert recovered.report["model"]["operators"]["QuantLinear"] == 1
        got = evaluate(recovered.graph, [x.numpy()])[0]
    assert np.isclose(got, expected, atol=1e-5).mean() > 0.9  # a tie may round the other way


class Downsampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Conv2d(32, 16, 3, 2, 1), nn.Conv2d(32, 16, 1, 2)
        self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 9))

    def forward(self, x):
        return self.head(self.wide(x) + self.narrow(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_int8_residual_block_from_iree(tmp_path):
    """Its bytes are gathered lane by lane and under masks, its sums are long, and a pool takes in their rescaling."""
    torch.manual_seed(0)
    x = (torch.randn(20, 32, 14, 14) + torch.randn(20, 32, 1, 1)).relu()
    source = quantised(export_onnx(Downsampling(), x[:1]), x.numpy())
    onnx.save(source, tmp_path / "source.onnx")
    with btdsec.decompile(iree_from(tmp_path / "source.onnx", "x86_64-linux-gnu", "haswell")) as recovered:
        found = [w.tobytes() for w in lower(recovered.graph).weights.values() if w.dtype == np.int8]
        assert np.isclose(evaluate(recovered.graph, [x.numpy()])[0], recovered.binary(x.numpy())).mean() > 0.9
    weights = [t.raw_data for t in source.graph.initializer if t.data_type == onnx.TensorProto.INT8 and t.dims[1:]]
    assert sorted(found) == sorted(weights)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_int8_pointwise_layer_whose_rows_end_in_a_masked_tile(tmp_path):
    """The mask waits on the stack while the channels are summed, and a branch for each lane loads its byte."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(32, 192, 1), nn.ReLU6(), nn.Conv2d(192, 192, 3, padding=1, groups=192))
    x = torch.randn(4, 32, 28, 28)
    onnx.save(quantised(export_onnx(module, x[:1]), x.numpy()), tmp_path / "source.onnx")
    with btdsec.decompile(iree_from(tmp_path / "source.onnx", "x86_64-linux-gnu", "haswell")) as recovered:
        assert recovered.report["model"]["operators"]["QuantConv"] == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_softmax_of_long_sums_from_iree(tmp_path):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(200, 7), nn.Softmax(1)), torch.randn(1, 200)
    path = iree(module, (x,), tmp_path, "x86_64-linux-gnu", "haswell")
    assert_summarised(path, [x], module(x).detach(), {"Linear": 1, "Softmax": 1})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("cpu", ["haswell", "x86-64"])
def test_functions_that_iree_inlines(cpu, tmp_path):
    torch.manual_seed(0)
    steps = [nn.Linear(9, 16), nn.Tanh(), nn.Linear(16, 40), nn.Softplus(), nn.Linear(40, 5), nn.LogSoftmax(1)]
    module, x = nn.Sequential(*steps), 3 * torch.randn(1, 9)
    path = iree(module, (x,), tmp_path, "x86_64-linux-gnu", cpu)
    assert_summarised(path, [x], module(x).detach(), {"Linear": 3, "Tanh": 1, "Softplus": 1})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_absolute_value_in_a_gelu_is_no_pool(tmp_path):
    torch.manual_seed(0)
    steps = [nn.Conv2d(4, 12, (5, 3), padding=(2, 1)), nn.GELU(), nn.Conv2d(12, 4, 3, padding=1)]
    module, x = nn.Sequential(*steps), torch.randn(1, 4, 8, 5)
    path = iree(module, (x,), tmp_path, "x86_64-linux-gnu", "haswell")
    assert_summarised(path, [x], module(x).detach(), {"Conv": 2, "Gelu": 1, "MaxPool": None})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_layers_behind_an_embedding_from_iree(tmp_path):
    """The table lies among the other weights, and ends where they begin."""
    torch.manual_seed(0)
    steps = [nn.Embedding(50, 8), nn.Flatten(), nn.Linear(96, 20), nn.Tanh(), nn.Linear(20, 16), nn.Tanh()]
    module, x = nn.Sequential(*steps, nn.Linear(16, 5)), torch.randint(50, (1, 12))
    report = assert_summarised(iree(module, (x,), tmp_path, "x86_64-linux-gnu"), [x], module(x).detach(), {"Linear": 3})
    assert len(report["kernels"]) > 2 and report["model"]["weights"][0]["shape"] == [50, 8]


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.ReLU())
        self.stem.extend([nn.Conv2d(24, 6, (1, 3), padding=(0, 2), dilation=2), nn.ReLU()])
        self.few, self.many, self.head = nn.Conv2d(6, 4, 1), nn.Conv2d(6, 20, 1), nn.Linear(24 * 33 * 37, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head(torch.cat([nn.functional.hardswish(self.few(x)), self.many(x).tanh()], 1).flatten(1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_last_channels_of_a_concatenation_are_no_tensors_of_their_own(tmp_path):
    torch.manual_seed(0)
    module, x = Branches(), torch.randn(1, 24, 33, 37)
    path = iree(module, (x,), tmp_path, "x86_64-linux-gnu", "haswell")
    assert_summarised(path, [x], module(x).detach(), {"Conv": 4, "Linear": 1})


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(9, 5), nn.Linear(7, 5)

    def forward(self, a, b):
        return self.first(a).relu() * self.second(b)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("compiler", ["TVM", "IREE"])
def test_two_inputs(compiler, build, tmp_path):
    torch.manual_seed(0)
    module, inputs = TwoInputs(), (torch.randn(1, 9), torch.randn(1, 7))
    path = iree(module, inputs, tmp_path, "x86_64-linux-gnu")
    path = path if compiler == "IREE" else build(onnx.load(tmp_path / "source.onnx"))
    assert_summarised(path, inputs, module(*inputs).detach(), {"Linear": 2, "Relu": 1})


def test_two_inputs_of_a_function_must_be_stated(tmp_path):
    source = f"""{MODEL.replace("APART void model", "static void inner")}
    void model(const float *x, const float *gain, float *y) {{
        float t[21]; for (int i = 0; i < 21; i++) t[i] = x[i] * gain[i]; inner(t, y); }}"""
    path = compile_c(source, tmp_path / "m.so")
    with pytest.raises(btdsec.BtdsecError, match=r"target\.call=\[@input,@input,@output\]"):
        btdsec.decompile(path)
    assert_summarised(path, [X / 2, np.full(21, 2)], Y, {"Linear": 2}, call=["@input", "@input", "@output"])


WINOGRAD = """
static const float U[3][2][4][4] = {WEIGHTS};
static const float B[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};
static const float A[2][4] = {{1, 1, 1, 0}, {0, 1, -1, -1}};
#define EACH(i, n) for (int i = 0; i < (n); i++)
void model(const float x[2][10][10], float y[3][8][8]) {
    EACH(p, 4) EACH(q, 4) {
        float V[2][4][4], M[4][4];
        EACH(c, 2) EACH(i, 4) EACH(j, 4) {
            float s = 0;
            EACH(a, 4) EACH(b, 4) s += B[i][a] * x[c][2 * p + a][2 * q + b] * B[j][b];
            V[c][i][j] = s;
        }
        EACH(o, 3) {
            EACH(i, 4) EACH(j, 4) M[i][j] = U[o][0][i][j] * V[0][i][j] + U[o][1][i][j] * V[1][i][j];
            EACH(i, 2) EACH(j, 2) {
                float s = 0;
                EACH(a, 4) EACH(b, 4) s += A[i][a] * M[a][b] * A[j][b];
                y[o][2 * p + i][2 * q + j] = s;
            }
        }
    }
}
"""


def test_winograd_is_one_convolution(tmp_path):
    torch.manual_seed(0)
    kernel, x = torch.randn(3, 2, 3, 3), torch.randn(1, 2, 10, 10)
    g = torch.tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    source = WINOGRAD.replace("WEIGHTS", str((g @ kernel @ g.T).ravel().tolist())[1:-1])
    path = compile_c(source, tmp_path / "m.so")
    report = assert_summarised(path, [x], functional.conv2d(x, kernel), {"Conv": 1}, input_shape=x.shape)
    assert report["model"]["parameters"] == kernel.numel()
