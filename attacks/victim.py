"""The binary as the attacks see it: images in, readings out, and every query counted."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from btdsec.attacks.encoding import PLAIN, Encoding, Unit
from btdsec.attacks.networks.base import Network
from btdsec.attacks.networks.ends import Outputs
from btdsec.attacks.progress import progress
from btdsec.tracer.errors import RunError

BATCH = 16


@dataclass
class Victim:
    binary: Callable[[np.ndarray], Any]
    encoding: Encoding
    network: Network
    known: dict[bytes, np.ndarray] = field(default_factory=dict)  # the readings of inputs that runs share
    queries: int = 0
    seconds: float = 0.0

    def outputs(self, images: np.ndarray) -> Outputs:
        started = time.perf_counter()
        outputs = as_outputs(self.binary(self.encoding.tensors(images)), self.encoding.units)
        self.queries += len(images)
        self.seconds += time.perf_counter() - started
        if any(np.isnan(output).any() for output in outputs):
            raise RunError("The binary answers NaN for these images. Check data.scale, data.mean and data.std.")
        return outputs

    def readings(self, images: np.ndarray, what: str, remember: bool = False) -> np.ndarray:
        keys = [hashlib.sha256(image.tobytes()).digest() for image in images]
        found = self.known if remember else dict(self.known)
        new = [row for row, key in enumerate(keys) if key not in found]
        with progress(f"Binary, {what}", len(new)) as bar:
            for rows in (new[start : start + BATCH] for start in range(0, len(new), BATCH)):
                found.update(
                    zip((keys[row] for row in rows), self.network.read(self.outputs(images[rows])), strict=True)
                )
                bar.update(len(rows))
        return np.array([found[key] for key in keys]) if keys else self.network.read(self.network.ends.probes)[:0]


def as_outputs(answer: Any, units: tuple[Unit, ...] = ()) -> Outputs:
    """The binary's answer as floats, in which integer outputs cannot overflow, and mean what `units` say."""
    outputs = answer if isinstance(answer, tuple) else (answer,)
    return tuple(
        (output.astype(np.float32) - np.float32(zero)) * np.float32(scale) if output.dtype.kind in "iu" else output
        for output, (scale, zero) in zip(outputs, (*units, *[PLAIN] * len(outputs)), strict=False)
    )
