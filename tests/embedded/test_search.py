"""Models are found in any file, damaged ones are refused, and the tasks work on what is found."""

import json
import subprocess
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tflite_models import classifier

import btdsec
from btdsec.cli import main
from btdsec.interchange.onnx import read_onnx
from btdsec.interchange.tflite import read_tflite
from btdsec.tracer.errors import BtdsecError, InputError, RunError
from btdsec.tracer.formats.embedded.search import onnx_models, tflite_models

ONNX = onnx.parser.parse_model("""
<ir_version: 8, opset_import: ["": 13]>
small (float[N, 1, 2, 3] x) => (float[N, 2] y)
<float[2, 1, 2, 2] w = {1, 2, 3, 4, -1, 0.5, 2, -3}, int64[2] shape = {0, -1}> {
    sums = Conv<strides = [1, 2]>(x, w)
    flat = Reshape(sums, shape)
    y = Tanh(flat)
}""").SerializeToString()
TFLITE = classifier()
NOISE = np.random.default_rng(0).bytes(4096) + b"\0\0\0\0TFL3" + b"\x08\x07\x12\x03abc" + bytes(4)


@pytest.mark.parametrize(("model", "library"), [(TFLITE, "LiteRT"), (ONNX, "onnxruntime")], ids=["tflite", "onnx"])
def test_a_model_among_other_bytes(model, library, tmp_path):
    (tmp_path / "dump").write_bytes(NOISE + model + b"\x42\x03\xff\xff\xff" + NOISE)
    assert f"{len(NOISE):#x}" in str(btdsec.inspect(tmp_path / "dump"))
    btdsec.decompile(tmp_path / "dump", output_dir=tmp_path / "run").close()
    with btdsec.load(tmp_path / "run") as loaded:
        assert loaded.report["verification"]["runner"] == f"{library} interpreter, confined"
        assert loaded.binary(np.ones((2, *loaded.input_shape[1:]))).shape == (2, *loaded.output_shapes[0][1:])
    assert btdsec.diff(tmp_path / "dump", tmp_path / "run/model.onnx").same


def test_an_app_lists_its_models_once_each(tmp_path):
    with zipfile.ZipFile(tmp_path / "app.apk", "w", zipfile.ZIP_DEFLATED) as app:
        app.writestr("assets/a.bin", ONNX)
        for processor in ("x86", "mips"):
            app.writestr(f"lib/{processor}/libnet.so", NOISE + TFLITE + processor.encode())
    assert "2; choose one" in str(btdsec.inspect(tmp_path / "app.apk"))
    with pytest.raises(InputError, match="several networks"):
        btdsec.decompile(tmp_path / "app.apk")
    with btdsec.decompile(tmp_path / "app.apk", member="libnet.so") as found:
        assert found.input_shape == (1, 12, 12, 3)


def test_a_leftover_model_does_not_stand_in_for_compiled_code(lenet, tmp_path):
    (tmp_path / "left").write_bytes(TFLITE + ONNX)
    subprocess.run(["objcopy", f"--add-section=.left={tmp_path / 'left'}", lenet[1], tmp_path / "model.so"], check=True)
    assert "TVM" in btdsec.inspect(tmp_path / "model.so").facts["Format"]


def test_an_attack_says_what_it_was_measured_on(tmp_path):
    (tmp_path / "model").write_bytes(classifier("uint8"))
    np.save(tmp_path / "data.npy", np.random.default_rng(0).integers(0, 256, (12, 12, 12, 3), np.uint8))
    words = [f"data.path={tmp_path / 'data.npy'}", "attack=pgd", "attack.eps=0.3", f"output_dir={tmp_path / 'out'}"]
    assert main(["attack", str(tmp_path / "model"), *words]) == 0
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert "No product's own code was run" in report["verdict"]
    assert report["attack"]["success_on_binary"] > 0.5


def test_weights_outside_the_models_folder_are_not_read(tmp_path):
    model = onnx.load_from_string(ONNX)
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), "w"))
    (tmp_path / "inner").mkdir()
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    with btdsec.decompile(tmp_path / "model.onnx") as found:
        assert found.report["target"]["companions"]["weights 1"]["path"] == str(tmp_path / "weights")
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights"
    (tmp_path / "inner/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="another file"):
        btdsec.inspect(tmp_path / "inner/model.onnx")


def test_the_interpreter_is_confined(tmp_path):
    (tmp_path / "model").write_bytes(ONNX)
    with btdsec.open_binary(tmp_path / "model") as binary:
        binary(np.ones((1, 1, 2, 3)))
        status = Path(f"/proc/{binary.runner._process.process.pid}/status").read_text()
        assert "Seccomp:\t2" in status and "NoNewPrivs:\t1" in status
        binary.runner._process.abort()
        with pytest.raises(RunError, match="crashed"):
            binary(np.ones((1, 1, 2, 3)))
        assert binary(np.zeros((1, 1, 2, 3))).tolist() == [[0, 0]]


def test_a_truncated_model_is_called_so(tmp_path):
    (tmp_path / "model").write_bytes(TFLITE[:1000])
    with pytest.raises(InputError, match="truncated or damaged TFLite"):
        btdsec.inspect(tmp_path / "model")


def read_all(data):
    """How many models were read."""
    data, count = np.frombuffer(data, np.uint8), 0
    with suppress(BtdsecError):
        for found in (*tflite_models(Path("x"), data), *onnx_models(Path("x"), data, anywhere=True)):
            count += bool((read_tflite if found.format == "TFLite" else read_onnx)(found.model).steps)
    return count


@pytest.mark.parametrize("model", [TFLITE, ONNX], ids=["tflite", "onnx"])
@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 2**20), st.integers(0, 255)), max_size=4), st.none() | st.integers(0, 2**20))
def test_damage_gives_a_model_or_a_refusal(model, changes, cut):
    data = bytearray(model)
    for place, byte in changes:
        data[place * 7919 % len(data)] = byte
    count = read_all(bytes(data[: cut if cut is None else cut % len(data)]))
    assert count == 1 if not changes and cut is None else count <= 1
