"""The two things that an attack sees: a callable binary, and a module that stands for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from btdsec.attacks.encoding import Encoding, as_pixels
from btdsec.attacks.progress import progress
from btdsec.tracer.errors import InputError, RunError

Binary = Callable[[np.ndarray], Any]
BATCH = 16
NEXT_STEP = "The attacks need an image classifier. This network can still be decompiled and recompiled."


@dataclass
class Victim:
    binary: Binary
    encoding: Encoding
    model: nn.Module | None = None  # from pixels to logits
    queries: int = 0

    def scores(self, images: np.ndarray) -> np.ndarray:
        self.queries += len(images)
        scores = np.asarray(self.binary(self.encoding.tensors(images))).reshape(len(images), -1)
        if np.isnan(scores).any():
            raise RunError("The binary answers NaN for these images. Check data.scale, data.mean and data.std.")
        return scores

    def answers(self, images: np.ndarray, what: str) -> np.ndarray:
        answers: list[int] = []
        with progress(f"Binary, {what}", len(images)) as bar:
            for start in range(0, len(images), BATCH):
                answers.extend(self.scores(images[start : start + BATCH]).argmax(1))
                bar.update(len(answers) - start)
        return np.array(answers, np.int64)


def count_classes(binary: Binary, input_shape: tuple[int, ...], input_dtype: np.dtype) -> int:
    """From one query. Raises if the binary cannot be an image classifier."""
    if input_dtype.kind != "f":
        raise InputError(f"This is not an image classifier: it takes {input_dtype} values, not pixels. {NEXT_STEP}")
    output = binary(np.zeros(input_shape, input_dtype))
    return classes_of([part.shape for part in (output if isinstance(output, tuple) else [output])])


def classes_of(output_shapes: list[tuple[int, ...]]) -> int:
    if len(output_shapes) != 1:
        raise InputError(f"This is not a classifier: it has {len(output_shapes)} outputs, not one. {NEXT_STEP}")
    (shape,) = output_shapes
    if not 1 < max(shape) == math.prod(shape):
        raise InputError(
            f"This is not a classifier: its output has shape {list(shape)}, "
            f"not one score for each of two or more classes. {NEXT_STEP}"
        )
    return max(shape)


def device_of(model: nn.Module) -> torch.device:
    return next(model.buffers()).device  # the encoder always has buffers


@torch.no_grad()
def predict(model: nn.Module, images: np.ndarray) -> np.ndarray:
    batches = (torch.from_numpy(as_pixels(images[start : start + BATCH])) for start in range(0, len(images), BATCH))
    logits = [model(batch.to(device_of(model))).cpu().numpy() for batch in batches]
    return np.concatenate(logits) if logits else np.zeros((0, 1), np.float32)
