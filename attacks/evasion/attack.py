"""One evasion attack, from the choice of inputs to the verdict."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn

from btdsec.attacks.budget import Budget
from btdsec.attacks.encoding import as_pixels
from btdsec.attacks.estimators import classifier
from btdsec.attacks.evasion import verdict
from btdsec.attacks.evasion.candidates import from_gradients, from_queries
from btdsec.attacks.evasion.oracle import black_box
from btdsec.attacks.evasion.recipe import Recipe
from btdsec.attacks.measurement import Trial, measure, select
from btdsec.attacks.models import Model
from btdsec.attacks.networks.base import Network
from btdsec.attacks.outcome import Outcome, Setup
from btdsec.attacks.verdicts import paired_p


@dataclass(frozen=True)
class Candidates:
    candidates: np.ndarray  # for the first inputs of a trial, if time ran out
    seconds: float
    queries: int


@dataclass(frozen=True)
class Evasion:
    recipe: Recipe
    needs_data: ClassVar[bool] = True
    reference_key: ClassVar[str | None] = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Evasion:
        recipe = Recipe.parse(values)
        recipe.check_options()
        return cls(recipe)

    def check(self, network: Network) -> Network:
        """ART checks its arguments only when it has a model, so it gets a stand-in."""
        network, shape = network.aimed_at(self.recipe.target_class), (3, 32, 32)
        if self.recipe.access == "weights":
            model = nn.Sequential(
                nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, network.classes)
            )
            estimator = classifier(model, shape, network.classes)
        else:
            estimator = black_box(lambda images: np.zeros((len(images), network.classes)), shape, network.classes)
        self.recipe.build(estimator, self.recipe.budget(shape), network)
        return network

    def run(self, setup: Setup) -> Outcome:
        trial, budget = select(setup.victim, setup.data, setup.notes), self.budget(setup)
        if self.recipe.eps == "auto":
            setup.notes.assume("attack.eps", f"{budget.eps:.4g}", "a usual budget for this norm and input size")
        if self.recipe.universal:
            setup.notes.warn("One change was fitted to the same images that it is measured on; others may resist more.")
        proposal = self.propose(setup, trial, budget)
        if (done := len(proposal.candidates)) < len(trial.clean):
            setup.notes.warn(f"Time ran out after {done} of {len(trial.clean)} inputs, and the others do not count.")
        return self.conclude(setup, trial.only(np.arange(done)), budget, proposal)

    def budget(self, setup: Setup) -> Budget:
        encoding = setup.victim.encoding
        self.recipe.check_data(pictures=encoding.features is None)
        return self.recipe.budget(encoding.image_shape, encoding.features)

    def propose(
        self, setup: Setup, trial: Trial, budget: Budget, stand_in: tuple[Model, Network] | None = None
    ) -> Candidates:
        """`stand_in` is attacked in place of the recovered network."""
        started, victim, queries = time.perf_counter(), setup.victim, setup.victim.queries
        if not len(trial.clean):
            candidates = as_pixels(trial.clean)
        elif self.recipe.access == "weights":
            model, network = stand_in or (setup.recovered(), victim.network)
            candidates = from_gradients(self.recipe, model, network, trial, budget, setup.overdue)
        else:
            candidates = from_queries(self.recipe, victim, trial, budget, setup.overdue)
        return Candidates(candidates, time.perf_counter() - started, victim.queries - queries)

    def conclude(self, setup: Setup, trial: Trial, budget: Budget, proposal: Candidates) -> Outcome:
        victim, network = setup.victim, setup.victim.network
        measurement = measure(victim, trial, proposal.candidates, budget, setup.seed, setup.model, setup.jpeg)
        details = {
            "access": self.recipe.access,
            "budget": budget.record(),
            "target_class": getattr(network, "target", None),
            "norms": verdict.norms(measurement.examples),
            "p_value": paired_p(measurement.examples.successes, measurement.noise),
            "attack_queries": proposal.queries,
            "attack_seconds": proposal.seconds,
            **measurement.details,
        }
        doubts = setup.doubts + trial.doubts
        if self.recipe.access == "weights":
            doubts += verdict.stalled(measurement.examples)
        threat_model = verdict.threat_model(self.recipe.access, self.recipe.queries, budget, network)
        finding = verdict.judge(measurement, budget, network, doubts)
        return Outcome(finding, threat_model, measurement.examples, measurement.rates, details)
