"""One attack over its budgets, and what came of each run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from btdsec.assessment import severity
from btdsec.assessment.catalogue import ATTACKS, GOALS, RULES
from btdsec.attacks.report.plots import eps_text

if TYPE_CHECKING:
    from btdsec.attacks.outcome import Result


@dataclass(frozen=True)
class Attempt:
    """One run of one attack."""

    keys: dict[str, Any]  # under `attack.`
    limit: int | None
    summary: dict[str, Any]
    seconds: float

    @property
    def eps(self) -> float | None:
        return self.keys.get("eps")

    @property
    def severity(self) -> str | None:
        return severity.of_attack(self.summary)

    @property
    def weight(self) -> tuple[int, bool, float]:
        """The trial to show is the most severe, at its least budget; or else one that got a verdict, at its largest."""
        eps = self.eps or 0
        return severity.rank(self.severity), self.summary["verdict"] != "inconclusive", -eps if self.severity else eps


@dataclass
class Series:
    name: str
    goal: str | None
    budgets: tuple[float | None, ...]  # in the order of trial; a lone None for an attack that has no budget
    trials: list[Attempt] = field(default_factory=list)
    shown: tuple[Attempt, Result] | None = None  # examples are large, so only one trial's are kept
    failure: str | None = None

    @staticmethod
    def of(name: str, goal: str | None, budgets: tuple[float, ...]) -> Series:
        return Series(name, goal, budgets if ATTACKS[name].endswith("-evasion") else (None,))

    @property
    def rule(self) -> str:
        return ATTACKS[self.name]

    @property
    def label(self) -> str:
        """The attack in a client's words, such as "One patch to cause a wrong answer"."""
        return RULES[self.rule].means + (f" to {GOALS[self.goal].effect}" if self.goal else "")

    @property
    def untried(self) -> list[float | None]:
        """The budgets that are still worth a run. One above a budget that won on every input would show no more."""
        won = (t for t in self.trials if t.summary["verdict"] == "vulnerable" and t.summary["success_on_binary"] == 1)
        enough, tried = min((trial.eps or 0 for trial in won), default=1), {trial.eps for trial in self.trials}
        return [] if self.failure else [eps for eps in self.budgets if eps not in tried and (eps or 0) <= enough]

    def add(self, trial: Attempt, result: Result) -> None:
        self.trials.append(trial)
        if self.shown is None or trial.weight > self.shown[0].weight:
            self.shown = trial, result

    def gaps(self) -> list[str]:
        """What was left untested, and why."""
        if self.failure:
            return [f"{self.label}: the attack could not run. {self.failure}"]
        budgets = ", ".join(map(eps_text, sorted(filter(None, self.untried))))
        where = f", at {budgets}" if self.trials else ""
        return [f"{self.label}{where}: too little time (assess.seconds)."] if self.untried else []
