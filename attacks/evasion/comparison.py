"""What did decompiling buy? The same images, attacked with less and less knowledge."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from btdsec.attacks.budget import Budget
from btdsec.attacks.evasion.attack import Candidates, Evasion
from btdsec.attacks.evasion.recipe import Recipe
from btdsec.attacks.measurement import Trial, select, successes
from btdsec.attacks.models import Model
from btdsec.attacks.networks.base import Network
from btdsec.attacks.networks.classifier import Classifier
from btdsec.attacks.outcome import Outcome, Setup
from btdsec.attacks.rates import Rate
from btdsec.conf.schema import build, number, within
from btdsec.tracer.errors import InputError


@dataclass(frozen=True)
class _Keys:
    name: str = "compare"
    eps: list | float = 8 / 255
    hard: bool = False
    inputs: int | None = None
    gradient: dict = field(default_factory=dict)
    query: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Comparison:
    gradient: Evasion
    query: Evasion
    eps: tuple[float, ...]
    hard: bool
    inputs: int | None
    needs_data: ClassVar[bool] = True
    reference_key: ClassVar[str | None] = "surrogate"

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Comparison:
        keys = build(_Keys, values, "attack.")
        gradient, query = Recipe.parse(keys.gradient, "attack.gradient."), Recipe.parse(keys.query, "attack.query.")
        gradient.check_options("attack.gradient.")
        query.check_options("attack.query.")
        within(keys.inputs, "attack.inputs", 1)
        written = keys.eps if isinstance(keys.eps, list) else [keys.eps]
        eps = sorted({number(replace(gradient, eps=each).eps, "attack.eps") for each in written})
        if not eps or gradient.access != "weights" or query.access == "weights":
            raise InputError("attack=compare needs a list in attack.eps, a gradient attack and a query-only attack.")
        if (gradient.budget((1,)).norm, gradient.target_class) != (query.budget((1,)).norm, query.target_class):
            raise InputError("attack.gradient and attack.query differ in norm or target_class. Give both the same.")
        return cls(Evasion(gradient), Evasion(query), tuple(eps), keys.hard, keys.inputs)

    def check(self, network: Network) -> Network:
        self.query.check(network)
        return self.gradient.check(network)

    def run(self, setup: Setup) -> Outcome:
        """The stored examples, and the verdict, are the recovered network's at the largest budget."""
        budgets = [Evasion(replace(self.gradient.recipe, eps=eps)).budget(setup) for eps in self.eps]
        setup.recovered()
        setup, trial, rows = replace(setup, deadline=None), self._select(setup, budgets[-1]), []
        if setup.reference is None and isinstance(setup.victim.network, Classifier):
            setup.notes.warn("No surrogate was attacked. Name a timm model with the binary's classes in `surrogate`.")
        for budget in budgets:
            proposals = self._proposals(setup, trial, budget)
            rows += [_row(setup, trial, budget, method, proposal) for method, proposal in proposals.items()]
        outcome = self.gradient.conclude(setup, trial, budget, proposals["recovered"])
        comparison = {
            "rows": rows,
            "gradient": self.gradient.recipe.title,
            "query": self.query.recipe.title,
            "queries": self.query.recipe.queries,
            "surrogate": setup.reference_name,
            "queries_per_success": _queries_per_success(rows),
            "decompile_seconds": setup.decompile_seconds,
            "ratio": _ratio(rows, 0),
            "ratio_with_decompiling": setup.decompile_seconds and _ratio(rows, setup.decompile_seconds),
        }
        text = outcome.verdict.text
        if comparison["ratio"]:
            text += f" The recovered network gave {comparison['ratio']:.3g} times as many a minute as queries alone."
        details = outcome.details | {"comparison": comparison}
        return replace(outcome, verdict=replace(outcome.verdict, text=text), details=details)

    def _select(self, setup: Setup, budget: Budget) -> Trial:
        """Before either attack runs. An input that noise fools says nothing of an attack."""
        trial = select(setup.victim, setup.data, setup.notes)
        if self.hard:
            noise = budget.noise(trial.clean, trial.clean, np.random.default_rng([setup.seed, 1]))  # not the control's
            easy = successes(setup.victim, trial, noise, budget, "a first draw of noise")
            setup.notes.warn(
                f"{easy.sum()} of {len(easy)} inputs were left out, as noise at the largest eps fools them."
            )
            trial = trial.only(np.flatnonzero(~easy))
        return trial.only(np.arange(len(trial.clean))[: self.inputs])

    def _proposals(self, setup: Setup, trial: Trial, budget: Budget) -> dict[str, Candidates]:
        noise = budget.noise(trial.clean, trial.clean, np.random.default_rng(setup.seed))
        proposals = {"noise": Candidates(noise, 0.0, 0)}
        if setup.reference is not None and isinstance(network := setup.victim.network, Classifier):
            # Success on the surrogate says little of the binary, so stopping there would only weaken this baseline.
            thorough = Evasion(replace(self.gradient.recipe, margin=None))
            stand_in = Model(setup.reference, 1), network.on_logits()
            proposals["surrogate"] = thorough.propose(setup, trial, budget, stand_in)
        proposals["queries"] = self.query.propose(setup, trial, budget)
        proposals["recovered"] = self.gradient.propose(setup, trial, budget)
        return proposals


def _row(setup: Setup, trial: Trial, budget: Budget, method: str, proposal: Candidates) -> dict[str, Any]:
    rate = Rate.of(successes(setup.victim, trial, proposal.candidates, budget, method))
    return {
        "method": method,
        "eps": budget.eps,
        **asdict(rate),
        "queries": proposal.queries,
        "seconds": proposal.seconds,
        "per_minute": 60 * rate.count / proposal.seconds if proposal.seconds else None,
    }


def _queries_per_success(rows: list[dict[str, Any]]) -> dict[str, float | None]:
    """The recovered network needs none, and is charged one for each example, to try it."""

    def cost(method: str, charged: str) -> float | None:
        own = [row for row in rows if row["method"] == method]
        won = sum(row["count"] for row in own)
        return sum(row[charged] for row in own) / won if won else None

    return {"recovered": cost("recovered", "total"), "queries": cost("queries", "queries")}


def _ratio(rows: list[dict[str, Any]], overhead: float) -> float | None:
    """Successes per second over all budgets, with the recovered network against with queries alone."""

    def pace(method: str, extra: float) -> float:
        own = [row for row in rows if row["method"] == method]
        return float(sum(row["count"] for row in own) / max(sum(row["seconds"] for row in own) + extra, 1e-9))

    return pace("recovered", overhead) / pace("queries", 0) if pace("queries", 0) else None
