"""ONNX as other tools write it, against onnxruntime."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnxruntime.quantization import QuantFormat, quantize_static
from torch import nn
from torch.nn import functional as F

import btdsec
from btdsec.graph.ir import in_order
from btdsec.tracer.errors import InputError, UnsupportedError

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore::UserWarning"
)


class Varied(nn.Module):
    """Its shapes are computed from the input's, and its batch moves about."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3, groups=1), nn.PReLU(8), nn.MaxPool2d(3, 2, ceil_mode=True),
            nn.ConvTranspose2d(8, 8, 3, 2, 1, 1, groups=2), nn.InstanceNorm2d(8, affine=True), nn.ELU(),
            nn.PixelShuffle(2), nn.AvgPool2d(3, 2, 1), nn.Upsample(scale_factor=2), nn.ReLU6(),
        )  # fmt: skip
        self.norm, self.mix = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x):
        y = self.body(x)
        tokens = self.mix(self.norm(y.view(y.size(0), -1, y.size(3)).transpose(0, 1)))
        heads = tokens.reshape(tokens.size(0), -1, 4).transpose(0, 1)
        attended = (heads @ heads.transpose(1, 2)).softmax(-1) @ heads
        left, right = attended[..., :2], attended[..., 2:]
        return torch.cat([left * right.sigmoid(), right], 0).mean(1).view(1, -1), F.normalize(y[:, 1, 2:9].flatten(1))


def exported(module, path, opset=13, shape=(1, 3, 8, 8), **options):
    torch.onnx.export(
        module.eval(), torch.zeros(shape), path, dynamo=False, opset_version=opset, input_names=["x"], **options
    )
    return path


@pytest.mark.parametrize("opset", [9, 11, 18])
def test_pytorch_exports(opset, tmp_path):
    torch.manual_seed(0)
    module, x = Varied(), torch.randn(2, 3, 8, 8)
    path = exported(module, tmp_path / "model.onnx", opset, dynamic_axes={"x": {0: "batch"}})
    with btdsec.decompile(path) as found:
        for ours, theirs in zip(found.module(x), module(x[1:]), strict=True):
            torch.testing.assert_close(ours[1:], theirs, atol=1e-4, rtol=1e-4)


def parsed(text, tmp_path, opset=13):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}'), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_channels_last_with_an_open_size(tmp_path):
    path = parsed("""net (float[N, H, W, 1] x) => (float[N, A, B, 2] y)
        <float[2, 1, 2, 2] w = {1, 2, 3, 4, 0, 1, 0, -1}> {
        first = Transpose<perm = [0, 3, 1, 2]>(x)
        sums = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(first, w)
        last = Transpose<perm = [0, 2, 3, 1]>(sums)
        y = Softmax<axis = 2>(last)
    }""", tmp_path, opset=11)  # fmt: skip
    with pytest.raises(InputError, match=r"target\.input_shape"):
        btdsec.decompile(path)
    with btdsec.decompile(path, input_shape=(1, 5, 7, 1)) as found:
        assert found.output_shapes == ((1, 3, 4, 2),)


@pytest.mark.parametrize(
    ("body", "reason"),
    [("y = Hardmax(x)", "uses Hardmax"), ("y = Relu<secret = 1>(x)", "has the attribute secret")],
)
def test_what_is_not_read_is_named(body, reason, tmp_path):
    with pytest.raises(UnsupportedError, match=reason):
        btdsec.decompile(parsed(f"net (float[1, 4] x) => (float[1, 4] y) {{ {body} }}", tmp_path))


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_int8_is_read_and_its_rounding_is_told_from_a_change(form, tmp_path):
    torch.manual_seed(0)
    blocks = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3), nn.ReLU6()]
    module, rng = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(32, 5)), np.random.default_rng(0)
    source, narrow = exported(module, tmp_path / "float.onnx"), tmp_path / "int8.onnx"
    feeds = ({"x": rng.normal(size=(1, 3, 8, 8)).astype("f4")} for _ in range(8))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(source, narrow, reader, QuantFormat[form], per_channel=form == "QDQ")
    found = btdsec.diff(source, narrow)
    assert found.same and "but for rounding in B" in found.verdict, str(found)
    assert sum(t.op.startswith("Quant") and t.op != "Quantize" for t in in_order(found.sides[1].graph.outputs)) == 3
    with torch.no_grad():
        module[3].weight[1, 2, 0, 1] += 1.5 * module[3].weight.abs().max() / 127
    (change,) = btdsec.diff(exported(module, tmp_path / "changed.onnx"), narrow).comparison.changes
    assert (change.first, change.gap.changed, change.gap.index) == ("conv2", 1, (1, 2, 0, 1))
