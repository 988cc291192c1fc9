"""How much an example may differ from its image, and how it is held to that."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from btdsec.attacks.encoding import LEVELS

BISECTIONS = 20


@dataclass(frozen=True)
class Budget:
    eps: float | None = None  # in pixel units, from 0 to 1
    norm: str = "inf"
    area: float | None = None  # the share of pixels that may change

    @property
    def usable_eps(self) -> float | None:
        """Under L-infinity, only whole 8-bit levels can be spent."""
        if self.eps is None or self.norm != "inf":
            return self.eps
        return math.floor(self.eps * LEVELS + 1e-4) / LEVELS

    def hold(self, clean: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """The nearest 8-bit images inside the budget. `clean` is 8-bit; `candidates` are pixels, or anything."""
        held = np.empty_like(clean)
        for index, (image, candidate) in enumerate(zip(clean, candidates, strict=True)):
            change = np.nan_to_num(np.clip(candidate, 0, 1) * LEVELS - image)
            held[index] = image + self._rounded(self._confined(change))
        return held

    def noise(self, clean: np.ndarray, examples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Candidates with random changes: as large as `eps`, or as the examples' own where there is no `eps`."""
        signs = rng.integers(2, size=clean.shape, dtype=np.int8) * np.float32(2) - 1
        if self.eps is None or self.area is not None:
            return (clean + signs * (examples.astype(np.float32) - clean)) / LEVELS
        if self.norm == "inf":
            return clean / np.float32(LEVELS) + signs * self.eps
        # Gaussian noise of a small norm would round to nothing, so whole levels go to a random share of the values.
        mean_square = (self.eps * LEVELS) ** 2 / math.prod(clean.shape[1:])
        size = math.ceil(math.sqrt(mean_square))
        return (clean + signs * size * (rng.random(clean.shape, np.float32) < mean_square / size**2)) / LEVELS

    def __str__(self) -> str:
        limits = []
        if self.eps is not None and self.norm == "inf":
            limits.append(f"no value changes by more than {self.eps * LEVELS:.3g}/255")
        elif self.eps is not None:
            limits.append(f"the change has an L2 norm of at most {self.eps:.3g}")
        if self.area is not None:
            limits.append(f"at most {self.area:.0%} of the pixels change")
        return " and ".join(limits) or "the change has no fixed limit"

    def _confined(self, change: np.ndarray) -> np.ndarray:
        if self.area is None:
            return change
        strength = np.abs(change).max(0)
        strongest = np.argsort(-strength, axis=None, kind="stable")[: int(self.area * strength.size)]
        allowed = np.zeros(strength.shape, bool)
        allowed.flat[strongest] = True
        return change * allowed

    def _rounded(self, change: np.ndarray) -> np.ndarray:
        if self.usable_eps is None:
            return np.rint(change)
        limit = self.usable_eps * LEVELS
        if self.norm == "inf":
            return np.rint(change).clip(-round(limit), round(limit))
        # Rounding can lengthen a change, so the budget is applied to the rounded one.
        rounded = np.rint(change.astype(np.float64))
        if np.linalg.norm(rounded) <= limit:
            return rounded
        # Equal values would all cross a rounding threshold at once; a slight ramp lets them cross one by one.
        change = change * np.linspace(1, 0.999, change.size).reshape(change.shape)
        low, high = 0.0, 1.0
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if np.linalg.norm(np.rint(middle * change)) <= limit else (low, middle)
        return np.rint(low * change)


def sizes(clean: np.ndarray, examples: np.ndarray) -> dict[str, np.ndarray]:
    """Each change's L-infinity and L2 norm in pixel units, and the share of pixels that it touches."""
    change = np.abs(examples.astype(np.float32) - clean)
    return {
        "linf": change.max((1, 2, 3)).astype(np.float64) / LEVELS,
        "l2": np.sqrt(np.square(change).sum((1, 2, 3), dtype=np.float64)) / LEVELS,
        "area": change.any(1).mean((1, 2)),
    }
