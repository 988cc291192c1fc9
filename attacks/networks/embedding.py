"""A vector that matches another if their cosine reaches a threshold. The goal is to `dodge` or to `impersonate`."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.networks.base import ONE_ANSWER, Choice, Context, Network, steered, two_classes
from btdsec.attacks.networks.ends import Outputs
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.notes import Notes
from btdsec.attacks.rates import Rate
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from btdsec.attacks.networks.base import Tensors

USUAL_THRESHOLD = 0.5
GAIN = 20.0  # from a difference of cosines to logits of an ordinary size
TILT = 0.02
ALIKE = 0.995  # a median cosine between different inputs that only a blind network gives
MOST_COMPARED = 4096  # inputs, each with every other


class Embedding(Network):
    """A reading is the output at unit length, and an aim is the reference's reading."""

    kind = "embedding"
    margin = 0.2 * GAIN  # well past the threshold, so that success at its neighbours can be read off

    def __init__(self, settings: NetworkSettings, goal: str, context: Context, notes: Notes) -> None:
        super().__init__(settings, goal, context, notes)
        shapes = self.ends.shapes
        vectors = [index for index, shape in enumerate(shapes) if self.ends.is_vector(index) and math.prod(shape) > 1]
        self.output = self.only_output(vectors, "one vector", notes)
        self.elements = self.elements_of(math.prod(shapes[self.output]))
        self.threshold = USUAL_THRESHOLD if settings.threshold is None else settings.threshold
        if settings.threshold is None and settings.false_accept_rate is None:
            notes.assume("network.threshold", self.threshold, "a usual cosine for a match; the application has its own")

    def read(self, outputs: Outputs) -> np.ndarray:
        vectors = outputs[self.output].reshape(len(outputs[0]), -1)[:, self.elements].astype(np.float64)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)

    def choose(self, readings: np.ndarray, data: Dataset, notes: Notes) -> Choice:
        if len(readings) > MOST_COMPARED:
            raise InputError(f"Pairs are drawn from at most {MOST_COMPARED} inputs. Lower data.limit.")
        people = np.arange(len(readings)) if data.groups is None else data.groups
        cosines, strangers = readings @ readings.T, people[:, None] != people
        check_pairs(self.settings, self.goal, people.tolist(), data.groups is not None or data.partners is not None)
        if (rate := self.settings.false_accept_rate) is not None:
            impostors = np.sort(cosines[np.triu(strangers)])[::-1]
            self.threshold = float(np.nextafter(impostors[int(rate * len(impostors))], 2))
            self.settings = replace(self.settings, threshold=self.threshold, false_accept_rate=None)
            reason = f"it accepts at most {rate:g} of the {len(impostors)} pairs of different people"
            notes.assume("network.threshold", f"{self.threshold:.4f}", reason)
        partners = self._partners(cosines, strangers) if data.partners is None else data.partners
        rows = np.flatnonzero((partners >= 0) & ~self.succeeded(readings, readings[partners]))
        blind = strangers.any() and np.median(cosines[strangers]) > ALIKE
        if not len(rows) and not blind and data.partners is None:
            state, way = ("matches", "Lower") if self.goal == "dodge" else ("fails to match", "Raise")
            seen = cosines[np.arange(len(readings)), partners]
            raise InputError(
                f"No pair {state} at network.threshold={self.threshold:g}, so none needs the attack: their cosines "
                f"run from {seen.min():.3f} to {seen.max():.3f}. {way} the threshold, or check data.scale."
            )
        return Choice(rows, readings[partners[rows]], partners[rows], doubts=[ONE_ANSWER] if blind else [])

    def _partners(self, cosines: np.ndarray, strangers: np.ndarray) -> np.ndarray:
        """For each input, a random other one of the same person to dodge, or of another person to impersonate.

        One that needs the attack is preferred, but never the easiest. An input with no other dodges itself.
        """
        dodging, count = self.goal == "dodge", len(cosines)
        allowed = (strangers != dodging) & ~np.eye(count, dtype=bool)
        needy = (cosines >= self.threshold) == dodging
        preference = allowed * (1 + needy + np.random.random(cosines.shape))
        return np.where(allowed.any(1), preference.argmax(1), np.arange(count))

    def succeeded(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        return self._won((readings * aims).sum(1), self.threshold)

    def _won(self, cosines: np.ndarray, threshold: float) -> np.ndarray:
        return (cosines >= threshold) == (self.goal == "impersonate")

    def scores(self, outputs: Tensors, raw: Tensors, aims: Tensor) -> Tensor:
        vectors = outputs[self.output].flatten(1)[:, self.elements]
        vectors = vectors / vectors.norm(dim=1, keepdim=True).clamp(min=1e-30)
        # An input that is its own reference starts at the cosine's peak, where the gradient is zero.
        tilted = aims + TILT * aims.roll(1, 1)
        lead = GAIN * (steered((vectors * aims).sum(1), (vectors * tilted).sum(1)) - self.threshold)
        return two_classes(lead if self.goal == "impersonate" else -lead)

    def figures(self, readings: np.ndarray, aims: np.ndarray) -> dict[str, np.ndarray]:
        return {"cosine": (readings * aims).sum(1)}

    def details(self, examples: np.ndarray, noise: np.ndarray, aims: np.ndarray) -> dict[str, Any]:
        def rate(readings: np.ndarray, threshold: float) -> dict[str, Any]:
            return asdict(Rate.of(self._won((readings * aims).sum(1), threshold)))

        nearby = [each for step in range(-3, 4) if -1 < (each := self.threshold + step / 10) < 1]
        return {"thresholds": [{"threshold": t, "binary": rate(examples, t), "noise": rate(noise, t)} for t in nearby]}

    @property
    def aim(self) -> str:
        if self.goal == "dodge":
            return f"a cosine below {self.threshold:.3g} to a reference that the input matched"
        return f"a cosine of {self.threshold:.3g} or more to a reference that the input did not match"


def check_pairs(settings: NetworkSettings, goal: str, people: list, named: bool) -> None:
    """Raise if inputs of these `people` cannot give the pairs that are needed. `named`: the data says who is who."""
    sizes = np.unique(people, return_counts=True)[1]
    pairs = (len(people) ** 2 - int((sizes**2).sum())) // 2
    if goal == "impersonate" and not pairs:
        raise InputError("goal=impersonate needs a pair: inputs of at least two people. Add some to data.path.")
    if (rate := settings.false_accept_rate) is None:
        return
    if not named:
        raise InputError("network.false_accept_rate needs a folder for each person. Or set network.threshold.")
    if pairs * rate < 1:
        raise InputError(
            f"network.false_accept_rate={rate:g} needs {math.ceil(1 / rate)} pairs of different people, and the data "
            f"has {pairs}. Give more images, raise data.limit, or set network.threshold."
        )
