"""The binary as a query-only attacker meets it, with every query counted."""

from __future__ import annotations

import hashlib

import numpy as np
import torch
from art.estimators.classification import BlackBoxClassifierNeuralNetwork

from btdsec.attacks.budget import Budget
from btdsec.attacks.encoding import as_pixels
from btdsec.attacks.networks.ends import Outputs
from btdsec.attacks.networks.unsquashing import stretched
from btdsec.attacks.victim import Victim


class Finished(BaseException):
    """The only way to stop an ART attack early. Not an Exception, so that nothing on the way catches it."""


class Oracle:
    """Answers the queries for one input, and ends the attack at its first success or its last query.

    The attacker can only hand in 8-bit images, so every query is rounded. `clean` and `aims` are batches of one.
    """

    def __init__(
        self, victim: Victim, clean: np.ndarray, aims: np.ndarray, budget: Budget, *, queries: int, scores: bool
    ) -> None:
        self.victim, self.network, self.clean, self.aims, self.budget = victim, victim.network, clean, aims, budget
        self.left, self.gives_scores = queries, scores
        self.best, self.distance = as_pixels(clean), np.inf
        self.first: Outputs | None = None
        self.known: dict[bytes, tuple[np.ndarray, bool]] = {}  # ART repeats queries; a real attacker would not

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return np.concatenate([self._answer(image[None]) for image in images])

    def _answer(self, pixels: np.ndarray) -> np.ndarray:
        pixels = np.where(np.isfinite(pixels), pixels, as_pixels(self.clean))  # as ART's Square may divide by zero
        image = self.budget.on_grid(self.clean, pixels)
        # An attack on scores searches inside the budget, but knows of only one limit for all values.
        if self.gives_scores and self.budget.norm == "inf" and np.ndim(self.budget.limits):
            image = self.budget.hold(self.clean, pixels)
        scores, fooled = self._ask(image)
        if fooled:
            self._consider(as_pixels(image))
        return scores

    def _consider(self, pixels: np.ndarray) -> None:
        change = (pixels - as_pixels(self.clean)).ravel()
        distance = float(np.linalg.norm(change, 2 if self.budget.norm == "2" else np.inf))
        if distance < self.distance:
            self.best, self.distance = pixels, distance
        # Rounding may have carried a query a little way out of the budget.
        if distance <= (self.budget.usable_eps or 0) * (1.25 if self.budget.norm == "2" else 1.001):
            held = self.budget.hold(self.clean, pixels)
            if self._ask(held)[1]:
                self.best = as_pixels(held)
                raise Finished

    def _ask(self, image: np.ndarray) -> tuple[np.ndarray, bool]:
        key = hashlib.sha256(image.tobytes()).digest()
        if key not in self.known:
            if self.left == 0:
                raise Finished
            self.left -= 1
            outputs = self.victim.outputs(image)
            reading = self.network.read(outputs)
            self.known[key] = self._shown(outputs, reading), bool(self.network.succeeded(reading, self.aims)[0])
        return self.known[key]

    def _shown(self, outputs: Outputs, reading: np.ndarray) -> np.ndarray:
        if not self.gives_scores:
            answer = self.network.answers(reading, self.aims)
            return (answer[:, None] == np.arange(self.network.classes)).astype(np.float32)
        self.first = self.first or outputs
        raw = tuple(map(torch.from_numpy, map(stretched, outputs, self.first)))
        final = tuple(torch.tensor(output).float() for output in outputs)
        scores = self.network.scores(final, raw, torch.from_numpy(self.aims).float()).numpy()
        # ART would take a tie that its argmax settles in the attacker's favour for a success, and stop.
        (answer,), top = self.network.answers(reading, self.aims), scores.max()
        if scores[0, answer] == top and (scores == top).sum() > 1:
            scores[0, answer] = top + 1e-5 * max(abs(top), 1)
        return scores


def black_box(answer: object, shape: tuple[int, ...], classes: int) -> BlackBoxClassifierNeuralNetwork:
    return BlackBoxClassifierNeuralNetwork(answer, shape, classes, channels_first=True, clip_values=(0.0, 1.0))
