"""How pixels become the tensor that the binary takes.

Attacks work on pixels: RGB or grey, NCHW, from 0 to 1. A budget on normalised tensors would shrink
by the normalisation's factor, about fourfold on ImageNet, and nothing would say so.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

LEVELS = 255


@dataclass(frozen=True)
class Encoding:
    """The binary takes `(pixels * scale - mean) / std`, with `mean` and `std` in its own channel order."""

    input_shape: tuple[int, ...]  # the binary's, with the batch axis
    image_shape: tuple[int, int, int]  # channels, height, width
    layout: str = "nchw"
    bgr: bool = False
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def tensors(self, images: np.ndarray) -> np.ndarray:
        return Encoder(self)(torch.from_numpy(as_pixels(images))).contiguous().numpy()


class Encoder(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        self.encoding = encoding
        self.register_buffer("mean", torch.tensor(encoding.mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(encoding.std, dtype=torch.float32).view(-1, 1, 1))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        encoding = self.encoding
        x = pixels.flip(1) if encoding.bgr else pixels
        x = (x.float() * encoding.scale - self.mean) / self.std
        if encoding.layout == "nhwc":
            x = x.permute(0, 2, 3, 1)
        # Four axes are left alone, so that a network that pools globally can take another size.
        return x if len(encoding.input_shape) == 4 else x.reshape(len(x), *encoding.input_shape[1:])


def as_pixels(images: np.ndarray) -> np.ndarray:
    """8-bit images as floats from 0 to 1. Floats are taken to be in that range already."""
    return images.astype(np.float32) / LEVELS if images.dtype == np.uint8 else images.astype(np.float32)


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(np.nan_to_num(pixels), 0, 1) * LEVELS).astype(np.uint8)
