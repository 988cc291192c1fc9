"""The binary as a query-only attacker meets it, with every query counted."""

from __future__ import annotations

import hashlib

import numpy as np
from art.estimators.classification import BlackBoxClassifierNeuralNetwork

from btdsec.attacks.budget import Budget
from btdsec.attacks.encoding import as_pixels
from btdsec.attacks.victim import Victim


class Finished(BaseException):
    """The only way to stop an ART attack early. Not an Exception, so that nothing on the way catches it."""


class Oracle:
    """Answers the queries for one image, and ends the attack at its first success or its last query."""

    def __init__(
        self, victim: Victim, clean: np.ndarray, label: int, *, hit: bool, budget: Budget, queries: int, scores: bool
    ) -> None:
        self.victim, self.clean, self.label, self.hit, self.budget = victim, clean, label, hit, budget
        self.left, self.gives_scores = queries, scores
        self.best, self.distance = as_pixels(clean), np.inf
        self.known: dict[bytes, np.ndarray] = {}  # ART repeats queries; a real attacker would not

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return np.stack([self._answer(image.astype(np.float32)) for image in images])

    def _answer(self, image: np.ndarray) -> np.ndarray:
        scores = self._ask(image)
        if self._fooled(scores):
            self._consider(image)
        if not self.gives_scores:
            return (np.arange(len(scores)) == scores.argmax()).astype(np.float32)
        # A sure softmax barely moves, but its logarithm does.
        probabilities = scores.min() >= 0 and abs(scores.sum() - 1) < 1e-3
        return np.log(np.maximum(scores, np.finfo(np.float32).smallest_subnormal)) if probabilities else scores

    def _consider(self, image: np.ndarray) -> None:
        change = (image - as_pixels(self.clean)).ravel()
        distance = float(np.linalg.norm(change, 2 if self.budget.norm == "2" else np.inf))
        if distance < self.distance:
            self.best, self.distance = image, distance
        if distance <= (self.budget.usable_eps or 0) * 1.001:
            rounded = as_pixels(self.budget.hold(self.clean[None], image[None])[0])
            if self._fooled(self._ask(rounded)):
                self.best = rounded
                raise Finished

    def _ask(self, image: np.ndarray) -> np.ndarray:
        key = hashlib.sha256(image.tobytes()).digest()
        if key not in self.known:
            if self.left == 0:
                raise Finished
            self.left -= 1
            self.known[key] = self.victim.scores(image[None])[0]
        return self.known[key]

    def _fooled(self, scores: np.ndarray) -> bool:
        return bool(scores.argmax() == self.label) == self.hit


def black_box(answer: object, shape: tuple[int, ...], classes: int) -> BlackBoxClassifierNeuralNetwork:
    return BlackBoxClassifierNeuralNetwork(answer, shape, classes, channels_first=True, clip_values=(0.0, 1.0))
