"""A small classifier of scikit-learn's handwritten digits. Its data are the digits that it was not trained on."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from btdsec.attacks.encoding import as_bytes, as_pixels
from btdsec.compiling import compile_library, export_onnx
from btdsec.demos import Demo
from btdsec.demos.schedule import tile_convolutions

SIDE = 16
TRAINING_IMAGES = 1000
CALIBRATION_IMAGES = 100
STEPS = 400


def build(demo: Demo, quantise: Callable[[onnx.ModelProto, np.ndarray], onnx.ModelProto] | None = None) -> None:
    images, labels = digits()
    network = trained(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    model = export_onnx(network, torch.zeros(1, 1, SIDE, SIDE))
    if quantise:
        compile_library(quantise(model, as_pixels(images[:CALIBRATION_IMAGES])), demo.binary)
    else:
        compile_library(model, demo.binary, level="channels_last", schedule=tile_convolutions)
    np.savez(demo.data, images=images[TRAINING_IMAGES:], labels=labels[TRAINING_IMAGES:])
    demo.class_names.write_text("\n".join("0123456789"), encoding="utf-8")


def digits() -> tuple[np.ndarray, np.ndarray]:
    values, labels = load_digits(return_X_y=True)
    small = torch.from_numpy(values / 16).float().view(-1, 1, 8, 8)
    return as_bytes(functional.interpolate(small, SIDE, mode="bilinear").numpy()), labels


def trained(images: np.ndarray, labels: np.ndarray) -> nn.Module:
    torch.manual_seed(0)
    head = [nn.Flatten(), nn.Linear(32 * (SIDE // 4) ** 2, 32), nn.ReLU(), nn.Linear(32, 10)]
    network = nn.Sequential(*_block(1, 16), *_block(16, 32), *head)
    pixels, wanted = torch.from_numpy(as_pixels(images)), torch.from_numpy(labels)
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    for rows in torch.randint(len(pixels), (STEPS, 64)):
        optimiser.zero_grad()
        functional.cross_entropy(network(pixels[rows]), wanted[rows]).backward()
        optimiser.step()
    return network.eval()


def _block(channels: int, features: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, features, 3, padding=1), nn.BatchNorm2d(features), nn.ReLU(), nn.MaxPool2d(2)]
