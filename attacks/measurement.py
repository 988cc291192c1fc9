"""The one measurement of evasion. An attack only proposes candidates, and nothing that it claims is used."""

from __future__ import annotations

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from btdsec.attacks.budget import Budget
from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.data.images import as_picture
from btdsec.attacks.examples import Examples
from btdsec.attacks.rates import Rate
from btdsec.attacks.victim import Victim, predict

JPEG_QUALITY = 75


@dataclass(frozen=True)
class Trial:
    """The images that count: those that the binary gets right, and that are not in the target class already."""

    clean: np.ndarray
    truth: np.ndarray
    sources: np.ndarray
    target: int | None
    accuracy: Rate | None  # None if the binary's own answers stand in for labels
    rows: np.ndarray  # where the images lie in their data set

    @property
    def goal(self) -> str:
        return "miss" if self.target is None else "hit"

    @property
    def labels(self) -> np.ndarray:
        """The classes to miss, or to hit."""
        return self.truth if self.target is None else np.full_like(self.truth, self.target)

    def fooled(self, answers: np.ndarray) -> np.ndarray:
        return (answers == self.labels) == (self.goal == "hit")


@dataclass(frozen=True)
class Measurement:
    examples: Examples
    rates: dict[str, Rate]


def select(victim: Victim, data: Dataset, target: int | None) -> Trial:
    answers = victim.answers(data.images, "clean images")
    truth = answers if data.labels is None else data.labels
    accuracy = None if data.labels is None else Rate.of(answers == truth)
    rows = np.flatnonzero((answers == truth) & (truth != target))
    return Trial(data.images[rows], truth[rows], data.sources[rows], target, accuracy, rows)


def run_on_binary(victim: Victim, trial: Trial, candidates: np.ndarray, budget: Budget, what: str) -> Examples:
    images = budget.hold(trial.clean, candidates)
    answers = victim.answers(images, what)
    return Examples(trial.goal, images, trial.labels, answers, trial.sources, trial.clean, trial.truth)


def measure(victim: Victim, trial: Trial, candidates: np.ndarray, budget: Budget, seed: int) -> Measurement:
    examples = run_on_binary(victim, trial, candidates, budget, "examples")
    noise = budget.noise(trial.clean, examples.images, np.random.default_rng(seed))
    outcomes = {
        "binary": examples.successes,
        "noise": run_on_binary(victim, trial, noise, budget, "noise").successes,
        "jpeg": trial.fooled(victim.answers(_through_jpeg(examples.images), "examples after JPEG")),
        "jpeg_alone": trial.fooled(victim.answers(_through_jpeg(trial.clean), "clean images after JPEG")),
    }
    if victim.model is not None:
        outcomes["model"] = trial.fooled(predict(victim.model, examples.images).argmax(1))
    rates = {name: Rate.of(outcome) for name, outcome in outcomes.items()}
    return Measurement(examples, rates | ({"clean_accuracy": trial.accuracy} if trial.accuracy else {}))


def _through_jpeg(images: np.ndarray) -> np.ndarray:
    results = np.empty_like(images)
    for index, image in enumerate(images):
        stream = io.BytesIO()
        as_picture(image).save(stream, "JPEG", quality=JPEG_QUALITY)
        pixels = np.asarray(Image.open(stream))
        results[index] = pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels.reshape(image.shape)
    return results
