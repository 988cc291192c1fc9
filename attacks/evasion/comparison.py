"""What did decompiling buy? The same images, attacked with less and less knowledge."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from btdsec.attacks.budget import Budget
from btdsec.attacks.data.classes import Classes
from btdsec.attacks.evasion.attack import Evasion, Proposal
from btdsec.attacks.evasion.recipe import Recipe
from btdsec.attacks.measurement import Trial, run_on_binary
from btdsec.attacks.outcome import Outcome, Setup
from btdsec.attacks.rates import Rate
from btdsec.conf.schema import build, number
from btdsec.tracer.errors import InputError


@dataclass(frozen=True)
class _Keys:
    name: str = "compare"
    eps: list | float = 8 / 255
    gradient: dict = field(default_factory=dict)
    query: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    gradient: Evasion
    query: Evasion
    eps: tuple[float, ...]
    needs_data: ClassVar[bool] = True
    reference_key: ClassVar[str | None] = "surrogate"

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Comparison:
        keys = build(_Keys, values, "attack.")
        gradient, query = Recipe.parse(keys.gradient, "attack.gradient."), Recipe.parse(keys.query, "attack.query.")
        written = keys.eps if isinstance(keys.eps, list) else [keys.eps]
        eps = sorted({number(replace(gradient, eps=each).eps, "attack.eps") for each in written})
        if not eps or gradient.access != "weights" or query.access == "weights":
            raise InputError("attack=compare needs a list in attack.eps, a gradient attack and a query-only attack.")
        if (gradient.budget((1,)).norm, gradient.target_class) != (query.budget((1,)).norm, query.target_class):
            raise InputError("attack.gradient and attack.query differ in norm or target_class. Give both the same.")
        return cls(Evasion(gradient), Evasion(query), tuple(eps))

    def check(self, classes: Classes) -> None:
        self.gradient.check(classes)
        self.query.check(classes)

    def run(self, setup: Setup) -> Outcome:
        """The stored examples, and the verdict, are the recovered network's at the largest budget."""
        trial, rows = self.gradient.select(setup), []
        if setup.reference is None:
            setup.notes.warn("No surrogate was attacked. Name a timm model with the binary's classes in `surrogate`.")
        for eps in self.eps:
            budget = replace(self.gradient.recipe, eps=eps).budget(trial.clean.shape[1:])
            proposals = self._proposals(setup, trial, budget)
            rows += [_row(setup, trial, budget, method, proposal) for method, proposal in proposals.items()]
        outcome = self.gradient.conclude(setup, trial, budget, proposals["recovered"])
        comparison = {
            "rows": rows,
            "gradient": self.gradient.recipe.title,
            "query": self.query.recipe.title,
            "queries": self.query.recipe.queries,
            "surrogate": setup.reference_name,
            "decompile_seconds": setup.decompile_seconds,
            "ratio": _ratio(rows, 0),
            "ratio_with_decompiling": setup.decompile_seconds and _ratio(rows, setup.decompile_seconds),
        }
        text = outcome.verdict.text
        if comparison["ratio"]:
            text += f" The recovered network gave {comparison['ratio']:.3g} times as many a minute as queries alone."
        details = outcome.details | {"comparison": comparison}
        return replace(outcome, verdict=replace(outcome.verdict, text=text), details=details)

    def _proposals(self, setup: Setup, trial: Trial, budget: Budget) -> dict[str, Proposal]:
        noise = budget.noise(trial.clean, trial.clean, np.random.default_rng(setup.seed))
        proposals = {"noise": Proposal(noise, 0.0, 0)}
        if setup.reference is not None:
            proposals["surrogate"] = self.gradient.propose(setup, setup.reference, trial, budget)
        proposals["queries"] = self.query.propose(setup, setup.model, trial, budget)
        proposals["recovered"] = self.gradient.propose(setup, setup.model, trial, budget)
        return proposals


def _row(setup: Setup, trial: Trial, budget: Budget, method: str, proposal: Proposal) -> dict[str, Any]:
    rate = Rate.of(run_on_binary(setup.victim, trial, proposal.candidates, budget, method).successes)
    return {
        "method": method,
        "eps": budget.eps,
        **asdict(rate),
        "queries": proposal.queries,
        "seconds": proposal.seconds,
        "per_minute": 60 * rate.count / proposal.seconds if proposal.seconds else None,
    }


def _ratio(rows: list[dict[str, Any]], overhead: float) -> float | None:
    """Successes per second over all budgets, with the recovered network against with queries alone."""

    def pace(method: str, extra: float) -> float:
        own = [row for row in rows if row["method"] == method]
        return float(sum(row["count"] for row in own) / (sum(row["seconds"] for row in own) + extra))

    return pace("recovered", overhead) / pace("queries", 0) if pace("queries", 0) else None
