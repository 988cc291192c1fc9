"""How the values that attacks work on become the tensor that the binary takes.

Attacks work on pixels: RGB or grey, NCHW, from 0 to 1. A budget on normalised tensors would shrink
by the normalisation's factor, about fourfold on ImageNet, and nothing would say so. An input that
is no picture is held in the same way, as one channel in which each feature's range runs from 0 to 1.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from btdsec.attacks.data.features import Features

LEVELS = 255
Unit = tuple[float, float]  # (scale, zero_point): an integer output stands for (level - zero_point) * scale
PLAIN: Unit = (1.0, 0.0)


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
    dtype: str = "float32"
    features: Features | None = None  # if the input is no picture; `mean` and `std` are then for each feature
    units: tuple[Unit, ...] = ()  # of the outputs, if any is not plain

    @classmethod
    def from_report(cls, stored: dict[str, Any]) -> Encoding:
        fields = _with_tuples(stored)
        features = fields.pop("features", None)
        fields["units"] = tuple(map(tuple, fields.get("units", ())))
        return cls(**fields, features=features and Features(**_with_tuples(features)))

    def tensors(self, images: np.ndarray) -> np.ndarray:
        """In float64 until the end, so that a byte or a feature's own value reaches the binary exactly."""
        x = images / LEVELS if images.dtype == np.uint8 else images.astype(np.float64)
        x = self.features.values(x) if self.features else (x[:, ::-1] if self.bgr else x) * self.scale
        mean, std = self.moments()
        x = (x - mean) / std
        x = x.transpose(0, 2, 3, 1) if self.layout == "nhwc" else x
        if np.dtype(self.dtype).kind != "f":
            x = np.rint(x).clip(np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return np.ascontiguousarray(x, self.dtype).reshape(len(x), *self.input_shape[1:])

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """`mean` and `std`, shaped to broadcast against one image."""
        if self.features:
            return self.features.spread(self.mean), self.features.spread(self.std)
        return np.reshape(self.mean, (-1, 1, 1)), np.reshape(self.std, (-1, 1, 1))


def as_pixels(images: np.ndarray) -> np.ndarray:
    """8-bit images as floats from 0 to 1. Floats are taken to be in that range already."""
    return images.astype(np.float32) / LEVELS if images.dtype == np.uint8 else images.astype(np.float32)


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(np.nan_to_num(pixels), 0, 1) * LEVELS).astype(np.uint8)


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
