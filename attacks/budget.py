"""How much an example may differ from its image, and how it is held to that."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from btdsec.attacks.data.features import Features
from btdsec.attacks.encoding import LEVELS, as_bytes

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

    @property
    def limits(self) -> np.ndarray | float:
        """How far each value may move, whatever the norm."""
        return self.usable_eps if self.usable_eps is not None and self.norm == "inf" else 1.0

    def record(self) -> dict[str, Any]:
        return {"eps": self.eps, "norm": self.norm, "area": self.area}

    def on_grid(self, clean: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """The nearest inputs that the binary can be given, however far from `clean` they are."""
        return as_bytes(candidates)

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


@dataclass(frozen=True)
class FeatureBudget(Budget):
    """`eps` is a share of each feature's range. Nothing is rounded, except features that are whole numbers."""

    features: Features = field(kw_only=True)

    @property
    def usable_eps(self) -> float | None:
        """The largest limit, for attacks that take only one."""
        return self.eps if self.eps is None or self.norm != "inf" else float(self.limits.max())

    @cached_property
    def limits(self) -> np.ndarray:
        return self.features.limits(self.eps if self.norm == "inf" else None)

    def on_grid(self, clean: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return replace(self, eps=None, area=None)._within(clean, candidates, np.where(self.limits > 0, 1.0, 0.0))

    def hold(self, clean: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        return self._within(clean, candidates, self.limits)

    def _within(self, clean: np.ndarray, candidates: np.ndarray, limits: np.ndarray) -> np.ndarray:
        change = np.nan_to_num(np.clip(candidates, 0, 1) - clean).clip(-limits, limits)
        change[candidates == clean.astype(np.float32)] = 0  # attacks work in float32
        for index, each in enumerate(change):
            each = self._confined(each)
            shrink = self.eps / max(float(np.linalg.norm(each)), self.eps) if self.eps and self.norm == "2" else 1
            change[index] = each * shrink
        span, whole = self.features.span, self.features.spread(self.features.integer)
        # The nearest whole number may lie outside a norm or a range that is not whole itself.
        steps = np.trunc(change * span * (1 + 1e-6)) if self.norm == "2" else np.rint(change * span)
        steps -= np.sign(steps) * (np.abs(clean + steps / span - 0.5) > 0.5 + 1e-9)
        return clean + np.where(whole, steps / span, change)

    def noise(self, clean: np.ndarray, examples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        signs = rng.integers(2, size=clean.shape) * 2.0 - 1
        if self.eps is None or self.area is not None:
            return clean + signs * (examples - clean)
        each = self.limits if self.norm == "inf" else self.eps / math.sqrt(max(1, int(np.count_nonzero(self.limits))))
        return clean + signs * each

    def __str__(self) -> str:
        limits, budgets = [], self.features.budget
        if self.eps is not None and self.norm != "inf":
            limits.append(f"the change has an L2 norm of at most {self.eps:.3g}, with each feature's range as 1")
        elif self.eps is not None and None in budgets:
            limits.append(f"no value changes by more than {self.eps:.1%} of its feature's range")
        if own := sum(map(bool, budgets)):
            limits.append(f"{own} feature(s) keep to a budget of their own")
        if frozen := budgets.count(0):
            limits.append(f"{frozen} feature(s) do not change")
        if self.area is not None:
            limits.append(f"at most {self.area:.0%} of the values change")
        return " and ".join(limits) or "the change has no fixed limit"


def budget_for(features: Features | None, eps: float | None, norm: str, area: float | None) -> Budget:
    return Budget(eps, norm, area) if features is None else FeatureBudget(eps, norm, area, features=features)


def sizes(clean: np.ndarray, examples: np.ndarray) -> dict[str, np.ndarray]:
    """Each change's L-infinity and L2 norm in pixel units, and the share of pixels that it touches."""
    change = np.abs(examples.astype(np.float32) - clean if clean.dtype == np.uint8 else (examples - clean) * LEVELS)
    return {
        "linf": change.max((1, 2, 3)).astype(np.float64) / LEVELS,
        "l2": np.sqrt(np.square(change).sum((1, 2, 3), dtype=np.float64)) / LEVELS,
        "area": change.any(1).mean((1, 2)),
    }
