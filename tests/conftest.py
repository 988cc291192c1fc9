"""Real binaries, compiled while the tests run."""

import os

# The models are tiny, and threads that spin for a busy core make them many times slower.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import art  # noqa: F401  (its first import writes a file at home, and two workers would race for that)
import onnx
import pytest
import torch
from torch import nn

from btdsec.compiling import compile_library, export_onnx


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles an ONNX model, or a torch module with its input's shape (or an example), to a stripped TVM library."""

    def compiled(model, shape=None, *, level="fused", cpu="sse", seed=0):
        if not isinstance(model, onnx.ModelProto):
            example = shape if isinstance(shape, torch.Tensor) else torch.zeros(shape)
            model = export_onnx(model, example, fold_batch_norm=level != "unfused")
        return compile_library(model, tmp_path_factory.mktemp("binary") / "model.so", level=level, cpu=cpu, seed=seed)

    return compiled


@pytest.fixture(scope="session")
def lenet(build):
    """A ten-class network on inputs of shape (1, 1, 16, 16), and its library."""
    torch.manual_seed(0)
    features = [nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, stride=2), nn.ReLU()]
    module = nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 10), nn.Softmax(1)).eval()
    return module, build(module, (1, 1, 16, 16))
