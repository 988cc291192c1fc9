"""The Python interface, on real binaries."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import btdsec
from btdsec.tracer.errors import InputError, VerificationError

BATCH = np.random.default_rng(0).normal(size=(5, 1, 16, 16)).astype(np.float32)


@pytest.fixture(scope="module")
def run(lenet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("api")
    binary = shutil.copy(lenet[1], folder / "<i>net, 模型.bin")
    btdsec.decompile(binary, output_dir=folder / "run").close()
    return folder / "run"


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def test_module_and_binary_agree_with_the_source(lenet, run):
    x = torch.from_numpy(BATCH).requires_grad_()
    expected = lenet[0](x)
    with btdsec.load(run) as recovered:
        assert (recovered.input_shape, recovered.final_activation) == ((1, 1, 16, 16), "Softmax")
        np.testing.assert_allclose(recovered.binary(BATCH), expected.detach(), atol=1e-6)
        torch.testing.assert_close(recovered.module(x), expected)
        torch.testing.assert_close(recovered.logits(x), lenet[0][:-1](x))
        gradients = [torch.autograd.grad(y[:, 0].sum(), x) for y in (recovered.module(x), expected)]
        torch.testing.assert_close(*gradients)


def test_the_report_shows_each_kernel_and_escapes_names(run):
    report, page = json.loads((run / "report.json").read_text()), (run / "report.html").read_text()
    first = report["kernels"][0]
    assert first["formula"].startswith("Max(")
    assert "Sum(w[o, c, u]*x[c + i - 1, j + u - 1], (c, 0, 2), (u, 0, 2))" in first["formula"]
    assert report["model"]["operators"]["Conv"] == 2
    assert first["address"] in page
    assert "&lt;i&gt;net, 模型.bin" in page
    assert "<i>" not in page


def test_load_runs_nothing_from_the_folder(copy):
    (copy / "model.py").write_text("raise SystemExit('it ran')")
    (copy / "model.safetensors").unlink()
    assert btdsec.load(copy).module(torch.from_numpy(BATCH)).shape == (5, 10)


def test_load_refuses_a_model_that_was_not_verified(copy):
    (copy / "model.onnx").write_bytes((copy / "model.onnx").read_bytes()[:-9])
    with pytest.raises(InputError, match="not the file that was verified"):
        btdsec.load(copy)


def test_a_loaded_run_refuses_another_binary(copy):
    report = json.loads((copy / "report.json").read_text())
    report["target"]["path"] = str(copy / "model.py")
    (copy / "report.json").write_text(json.dumps(report))
    recovered = btdsec.load(copy)
    with pytest.raises(InputError, match="has changed"):
        recovered.binary(BATCH)


@pytest.mark.parametrize("shape", [(256,), (2, 8, 32), (1, 1, 16, 15)])
def test_a_batch_of_the_wrong_shape_is_refused(lenet, shape):
    with btdsec.open_binary(lenet[1]) as binary, pytest.raises(InputError, match="batch of shape"):
        binary(np.zeros(shape))


def test_decompile_and_inspect_import_neither_torch_nor_art(lenet, tmp_path):
    program = f"""
import sys, btdsec
assert "numpy" not in sys.modules
print(btdsec.inspect({str(lenet[1])!r}))
btdsec.decompile({str(lenet[1])!r}, output_dir={str(tmp_path)!r})
assert not {{"torch", "art", "tvm"}} & set(sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "float32 [1, 1, 16, 16]" in printed


def test_batch_norm_comes_back_with_its_statistics(build):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(4)
    for value in norm.state_dict().values():
        value.copy_(torch.rand(value.shape) + 0.5)
    with btdsec.decompile(build(nn.Sequential(nn.Conv2d(2, 4, 3), norm), (1, 2, 6, 6), level="unfused")) as recovered:
        for name in ("weight", "bias", "running_mean", "running_var"):
            torch.testing.assert_close(getattr(recovered.module.bn1, name), getattr(norm, name))


def test_recompiling_for_the_other_isa_keeps_the_layers(run, tmp_path):
    with btdsec.load(run) as first:
        report = btdsec.recompile(first, cpu="aarch64", output_dir=tmp_path)
        with btdsec.decompile(tmp_path / "recompiled.so") as second:
            assert second.report["target"]["isa"] == "aarch64"
            assert second.report["model"]["layers"] == first.report["model"]["layers"]
            np.testing.assert_allclose(second.binary(BATCH), first.binary(BATCH), atol=1e-6)
    assert report["recompile"]["max_abs_error"] < 1e-6


def test_a_recompiled_library_that_differs_is_not_written(run, build, tmp_path, monkeypatch):
    other = build(nn.Sequential(nn.Flatten(), nn.Linear(256, 10), nn.Softmax(1)), (1, 1, 16, 16))
    monkeypatch.setattr("btdsec.recompilation.compile_library", lambda model, path, cpu: shutil.copy(other, path))
    with btdsec.load(run) as recovered, pytest.raises(VerificationError, match="differs from the original"):
        btdsec.recompile(recovered, output_dir=tmp_path)
    assert not list(tmp_path.iterdir())


def test_weights_that_do_not_fit_in_the_onnx_file_lie_beside_it(build, tmp_path, monkeypatch):
    monkeypatch.setattr("btdsec.graph.onnx_file.MAX_BYTES", 10_000)
    module, x = torch.nn.Linear(70, 60), torch.randn(2, 70)
    btdsec.decompile(build(module, (1, 70)), output_dir=tmp_path).close()
    assert (tmp_path / "model.onnx").stat().st_size < 10_000 < (tmp_path / "model.onnx.data").stat().st_size
    (answer,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x.numpy()})
    for got in (answer, btdsec.load(tmp_path).module(x)):
        np.testing.assert_allclose(got, module(x).detach(), atol=1e-5)
    (tmp_path / "model.onnx.data").write_bytes(bytes(16_800))
    with pytest.raises(btdsec.BtdsecError, match="not the file that was verified"):
        btdsec.load(tmp_path)
