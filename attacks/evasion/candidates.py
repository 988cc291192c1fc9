"""Run an ART attack. What comes back is only a proposal, for the measurement to judge."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
from art.estimators.classification import PyTorchClassifier
from torch import nn

from btdsec.attacks.budget import Budget
from btdsec.attacks.encoding import as_pixels
from btdsec.attacks.estimators import white_box
from btdsec.attacks.evasion.oracle import Finished, Oracle, black_box
from btdsec.attacks.evasion.recipe import Recipe
from btdsec.attacks.measurement import Trial
from btdsec.attacks.progress import progress
from btdsec.attacks.victim import Victim

MARGIN = 0.02  # in logits: far above the difference between two builds of one network
DOUBLINGS, BISECTIONS = 8, 5


def from_gradients(recipe: Recipe, model: nn.Module, trial: Trial, budget: Budget) -> np.ndarray:
    if not len(trial.clean):
        return as_pixels(trial.clean)
    estimator = white_box(model, trial.clean)
    attack = recipe.build(estimator, budget)

    def generate(rows: slice) -> np.ndarray:
        clean, labels = trial.clean[rows], trial.labels[rows]
        with recipe.blamed():
            candidates = attack.generate(as_pixels(clean), np.eye(estimator.nb_classes, dtype=np.float32)[labels])
            candidates = np.asarray(candidates, np.float32).reshape(clean.shape)
        if not recipe.minimal:
            return candidates
        stretch = partial(_past_rounding, estimator, budget, trial.goal == "hit")
        return np.stack([stretch(*each) for each in zip(clean, candidates, labels, strict=True)])

    if recipe.universal:
        return generate(slice(None))
    return _in_batches(generate, len(trial.clean), recipe.batch_size, recipe.title)


def from_queries(recipe: Recipe, victim: Victim, classes: int, trial: Trial, budget: Budget) -> np.ndarray:
    """If the queries run out, the candidate is the nearest image that fooled the binary, however far that is."""
    limits = partial(Oracle, hit=trial.goal == "hit", budget=budget, queries=recipe.queries)

    def generate(rows: slice) -> np.ndarray:
        (clean,), (label,) = trial.clean[rows], trial.labels[rows]
        oracle = limits(victim, clean, label, scores=recipe.access == "scores")
        attack = recipe.build(black_box(oracle, clean.shape, classes), budget)
        with suppress(Finished), recipe.blamed():
            oracle(attack.generate(as_pixels(clean[None]), (np.arange(classes) == label)[None].astype(np.float32)))
        return oracle.best[None]

    return _in_batches(generate, len(trial.clean), 1, recipe.title) if len(trial.clean) else as_pixels(trial.clean)


def _in_batches(generate: Callable[[slice], np.ndarray], count: int, size: int, what: str) -> np.ndarray:
    batches = []
    with progress(what, count) as bar:
        for start in range(0, count, size):
            batches.append(generate(slice(start, start + size)))
            bar.update(len(batches[-1]))
    return np.concatenate(batches)


def _past_rounding(
    estimator: PyTorchClassifier, budget: Budget, hit: bool, clean: np.ndarray, candidate: np.ndarray, label: int
) -> np.ndarray:
    """The least multiple of a change that still fools the model in 8 bits.

    A minimal change is mostly below half a level, so rounding alone would erase it.
    """
    start = as_pixels(clean)

    def scaled(factor: float) -> np.ndarray:
        return as_pixels(budget.hold(clean[None], (start + factor * (candidate - start))[None]))

    def fools(factor: float) -> bool:
        (logits,) = estimator.predict(scaled(factor))
        lead = logits[label] - np.delete(logits, label).max()
        return bool(lead > MARGIN if hit else lead < -MARGIN)

    high = next((2.0**power for power in range(DOUBLINGS) if fools(2.0**power)), None)
    if high is None:
        return candidate
    low = 0.0 if high == 1 else high / 2
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if fools(middle) else (middle, high)
    return scaled(high)[0]
