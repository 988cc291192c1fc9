"""Run an ART attack. What comes back is only a proposal, for the measurement to judge."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from btdsec.attacks.budget import Budget
from btdsec.attacks.encoding import as_pixels
from btdsec.attacks.estimators import classifier
from btdsec.attacks.evasion.adapters import seeded
from btdsec.attacks.evasion.descent import descend, is_plain
from btdsec.attacks.evasion.head import Head
from btdsec.attacks.evasion.oracle import Finished, Oracle, black_box
from btdsec.attacks.evasion.recipe import Recipe
from btdsec.attacks.measurement import Trial
from btdsec.attacks.models import Model, batch_size
from btdsec.attacks.networks.base import Network
from btdsec.attacks.progress import progress
from btdsec.attacks.victim import Victim

MARGIN = 0.02  # in logits: far above the difference between two builds of one network
DOUBLINGS, BISECTIONS = 8, 5
Overdue = Callable[[int], bool]  # whether to stop, with so many inputs done


def from_gradients(
    recipe: Recipe, model: Model, network: Network, trial: Trial, budget: Budget, overdue: Overdue
) -> np.ndarray:
    head = Head(model, network, trial.aims)
    head.calibrate(trial.clean)
    attack = recipe.build(classifier(head, trial.clean.shape[1:], network.classes), budget, network)
    margin = network.margin if recipe.margin == "auto" else recipe.margin
    stops_early = margin is not None and is_plain(attack)

    def generate(rows: np.ndarray) -> np.ndarray:
        head.rows, clean = rows, trial.clean[rows]
        if stops_early:
            return descend(attack, head, clean, budget, margin)
        with recipe.blamed(), seeded():
            candidates = attack.generate(as_pixels(clean), _one_hot(network, trial.aims[rows]))
            candidates = np.asarray(candidates, np.float32).reshape(clean.shape)
        if not recipe.universal:
            head.rows = rows
            for index in range(len(rows)) if recipe.minimal else np.flatnonzero(head.ties(candidates)):
                head.rows = rows[index : index + 1]
                candidates[index] = _past_rounding(head, budget, clean[index], candidates[index])
        return candidates

    if recipe.universal:
        return generate(np.arange(len(trial.clean)))
    size = batch_size(model, trial.clean, recipe.batch_size) if stops_early or head.takes_any_batch else 1
    return _in_batches(generate, len(trial.clean), size, recipe.title, overdue)


def from_queries(recipe: Recipe, victim: Victim, trial: Trial, budget: Budget, overdue: Overdue) -> np.ndarray:
    """If the queries run out, the candidate is the nearest image that fooled the binary, however far that is."""

    def generate(rows: np.ndarray) -> np.ndarray:
        clean, aims, network = trial.clean[rows], trial.aims[rows], victim.network
        oracle = Oracle(victim, clean, aims, budget, queries=recipe.queries, scores=recipe.access == "scores")
        attack = recipe.build(black_box(oracle, clean.shape[1:], network.classes), budget, network)
        with suppress(Finished), recipe.blamed(), seeded(), np.errstate(all="ignore"):
            oracle(attack.generate(as_pixels(clean), _one_hot(network, aims)))
        return oracle.best

    return _in_batches(generate, len(trial.clean), 1, recipe.title, overdue)


def _one_hot(network: Network, aims: np.ndarray) -> np.ndarray:
    return (network.labels(aims)[:, None] == np.arange(network.classes)).astype(np.float32)


def _in_batches(
    generate: Callable[[np.ndarray], np.ndarray], count: int, size: int, what: str, overdue: Overdue
) -> np.ndarray:
    batches = []
    with progress(what, count) as bar:
        for start in range(0, count, size):
            if start and overdue(start):
                break
            batches.append(generate(np.arange(start, min(start + size, count))))
            bar.update(len(batches[-1]))
    return np.concatenate(batches)


def _past_rounding(head: Head, budget: Budget, clean: np.ndarray, candidate: np.ndarray) -> np.ndarray:
    """The least multiple of a change that still fools the model in 8 bits.

    A minimal change is mostly below half a level, so rounding alone would erase it.
    """
    start = as_pixels(clean)

    def scaled(factor: float) -> np.ndarray:
        return as_pixels(budget.hold(clean[None], (start + factor * (candidate - start))[None]))

    def fools(factor: float) -> bool:
        return bool(head.try_out(scaled(factor))[0] > MARGIN)

    high = next((2.0**power for power in range(DOUBLINGS) if fools(2.0**power)), None)
    if high is None:
        return candidate
    low = 0.0 if high == 1 else high / 2
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if fools(middle) else (middle, high)
    return scaled(high)[0]
