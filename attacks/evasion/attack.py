"""One evasion attack, from the choice of images to the verdict."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from btdsec.attacks.budget import Budget
from btdsec.attacks.data.classes import Classes
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.estimators import on_pixels, white_box
from btdsec.attacks.evasion import verdict
from btdsec.attacks.evasion.candidates import from_gradients, from_queries
from btdsec.attacks.evasion.oracle import black_box
from btdsec.attacks.evasion.recipe import Recipe
from btdsec.attacks.measurement import Trial, measure, select
from btdsec.attacks.outcome import Outcome, Setup


@dataclass(frozen=True)
class Proposal:
    candidates: np.ndarray
    seconds: float
    queries: int


@dataclass(frozen=True)
class Evasion:
    recipe: Recipe
    needs_data: ClassVar[bool] = True
    reference_key: ClassVar[str | None] = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Evasion:
        return cls(Recipe.parse(values))

    def check(self, classes: Classes) -> None:
        """ART checks its arguments only when it has a model, so it gets a stand-in."""
        self._target(classes)
        shape = (3, 32, 32)
        if self.recipe.access == "weights":
            network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, classes.count, 1))
            model = on_pixels(network, Encoding((1, *shape), shape), torch.device("cpu"))
            estimator = white_box(model, np.zeros((1, *shape), np.uint8))
        else:
            estimator = black_box(lambda images: np.zeros((len(images), classes.count)), shape, classes.count)
        self.recipe.build(estimator, self.recipe.budget(shape))

    def run(self, setup: Setup) -> Outcome:
        trial = self.select(setup)
        budget = self.recipe.budget(setup.victim.encoding.image_shape)
        if self.recipe.eps == "auto":
            setup.notes.assume("attack.eps", f"{budget.eps:.4g}", "a usual budget for this norm and image size")
        if self.recipe.universal:
            setup.notes.warn("One change was fitted to the same images that it is measured on; others may resist more.")
        return self.conclude(setup, trial, budget, self.propose(setup, setup.model, trial, budget))

    def select(self, setup: Setup) -> Trial:
        trial = select(setup.victim, setup.data, self._target(setup.classes))
        if trial.accuracy is None:
            setup.notes.assume("labels", "the binary's own answers", "none were given, so accuracy is unknown")
            if len(trial.truth) > 1 and len(set(trial.truth)) == 1:
                setup.notes.warn("The binary gives every image the same class. Check the preprocessing.")
        return trial

    def propose(self, setup: Setup, model: nn.Module, trial: Trial, budget: Budget) -> Proposal:
        started, queries = time.perf_counter(), setup.victim.queries
        if self.recipe.access == "weights":
            candidates = from_gradients(self.recipe, model, trial, budget)
        else:
            candidates = from_queries(self.recipe, setup.victim, setup.classes.count, trial, budget)
        return Proposal(candidates, time.perf_counter() - started, setup.victim.queries - queries)

    def conclude(self, setup: Setup, trial: Trial, budget: Budget, proposal: Proposal) -> Outcome:
        measurement = measure(setup.victim, trial, proposal.candidates, budget, setup.seed)
        target = None if trial.target is None else setup.classes.name(trial.target)
        details = {
            "access": self.recipe.access,
            "budget": asdict(budget),
            "target_class": trial.target,
            "norms": verdict.norms(measurement.examples),
            "attack_queries": proposal.queries,
            "attack_seconds": proposal.seconds,
        }
        threat_model = verdict.threat_model(self.recipe.access, self.recipe.queries, budget, target)
        finding = verdict.judge(trial, measurement, budget)
        return Outcome(finding, threat_model, measurement.examples, measurement.rates, details)

    def _target(self, classes: Classes) -> int | None:
        wanted = self.recipe.target_class
        return None if wanted is None else classes.index(wanted, "attack.target_class")
