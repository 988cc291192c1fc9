"""The recovered network as a function of pixels."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from btdsec.attacks.encoding import PLAIN, Encoding, as_pixels
from btdsec.attacks.networks.base import Network, steered
from btdsec.attacks.networks.classifier import Classifier
from btdsec.attacks.networks.unrounding import as_real, units
from btdsec.attacks.networks.unsquashing import unsquashed
from btdsec.graph.ir import Graph
from btdsec.graph.pytorch import lower
from btdsec.tracer.errors import InputError

Tensors = tuple[torch.Tensor, ...]
BATCH = 16
CPU_BATCH_VALUES = 2**19  # in the inputs of one batch; the feature maps of a larger one miss the cache


class Encoder(nn.Module):
    """`Encoding.tensors`, with a gradient."""

    gain: torch.Tensor
    offset: torch.Tensor
    free: torch.Tensor

    def __init__(self, encoding: Encoding, levels: bool = False) -> None:
        """With `levels`, an integer input is given as floats, and the gradient goes straight through its rounding."""
        super().__init__()
        self.encoding, self.levels, features = encoding, levels, encoding.features
        mean, std = encoding.moments()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32))
        gain, offset = (features.span, features.spread(features.low)) if features else (encoding.scale, 0)
        free = features.limits(None) > 0 if features else True
        for name, value in {"gain": gain / std, "offset": (offset - mean) / std, "free": free}.items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float32), persistent=False)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        encoding = self.encoding
        x = (pixels.flip(1) if encoding.bgr else pixels).float()
        if encoding.features:  # no attack should count on a feature that may not change
            x = torch.where(self.free > 0, x, x.detach())
        x = torch.addcmul(self.offset, x, self.gain)
        if encoding.layout == "nhwc":
            x = x.permute(0, 2, 3, 1)
        if encoding.dtype[0] != "f":
            kind = np.iinfo(encoding.dtype)
            x = steered(x.round().clamp(kind.min, kind.max), x)
        if encoding.dtype != "float32" and not self.levels:
            x = x.to(getattr(torch, encoding.dtype))
        # A picture's four axes are left alone, so that a network that pools globally can take another size.
        whole = len(encoding.input_shape) == 4 and not encoding.features
        return x if whole else x.reshape(len(x), *encoding.input_shape[1:])


class Model(nn.Module):
    """From pixels to the outputs, and to what those were ahead of any monotonic last layer."""

    def __init__(self, module: nn.Module, count: int, differentiable: bool = True) -> None:
        """`module` gives the `count` outputs, and then the unsquashed ones unless they are the same."""
        super().__init__()
        self.module, self.count, self.differentiable = module, count, differentiable

    def forward(self, pixels: torch.Tensor) -> tuple[Tensors, Tensors]:
        results = self.module(pixels)
        results = results if isinstance(results, tuple) else (results,)
        return results[: self.count], results[-self.count :]

    @torch.no_grad()
    def readings(self, network: Network, images: np.ndarray) -> np.ndarray:
        outputs = (self(batch)[0] for batch in batches(self, images))
        parts = [network.read(tuple(each.cpu().numpy() for each in part)) for part in outputs]
        return np.concatenate(parts) if parts else network.read(network.ends.probes)[:0]


class Logits(nn.Module):
    """From pixels to one logit for each class."""

    def __init__(self, model: Model, network: Classifier) -> None:
        super().__init__()
        self.model, self.network = model, network

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.network.scores(*self.model(pixels))


def with_raw_outputs(graph: Graph) -> nn.Module:
    """The module that `Model` takes, still on the binary's own input."""
    outputs = tuple(map(as_real, graph.outputs, units(graph) or [PLAIN] * len(graph.outputs)))
    raw = tuple(map(unsquashed, outputs))
    return lower(Graph(graph.inputs, outputs + (raw if raw != outputs else ()))).module()


def on_pixels(module: nn.Module, encoding: Encoding, device: torch.device, levels: bool = False) -> nn.Module:
    model = nn.Sequential(Encoder(encoding, levels), module).eval().requires_grad_(False).to(device)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):  # the format exists only for four axes
            layer.to(memory_format=torch.channels_last)
    return model


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device=cuda, but PyTorch sees no GPU. Set device=cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def device_of(model: nn.Module) -> torch.device:
    return next(model.buffers()).device  # the encoder always has buffers


def batch_size(model: nn.Module, images: np.ndarray, most: int = BATCH) -> int:
    on_cpu = device_of(model).type == "cpu"
    return int(np.clip(CPU_BATCH_VALUES // np.prod(images.shape[1:]), 1, most)) if on_cpu else most


def batches(model: nn.Module, images: np.ndarray) -> Iterator[torch.Tensor]:
    size = batch_size(model, images)
    for start in range(0, len(images), size):
        yield torch.from_numpy(as_pixels(images[start : start + size])).to(device_of(model))


@torch.no_grad()
def predict(model: nn.Module, images: np.ndarray) -> np.ndarray:
    logits = [model(batch).flatten(1).cpu().numpy() for batch in batches(model, images)]
    return np.concatenate(logits) if logits else np.zeros((0, 1), np.float32)
