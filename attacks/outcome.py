"""What every kind of attack starts from, and what it ends with."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Protocol

from torch import nn

from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.examples import Examples
from btdsec.attacks.notes import Notes
from btdsec.attacks.rates import Rate
from btdsec.attacks.victim import Victim


@dataclass(frozen=True)
class Setup:
    victim: Victim
    model: nn.Module  # the recovered network, from pixels to logits
    classes: Classes
    data: Dataset  # empty for an attack that needs none
    notes: Notes
    seed: int
    reference: nn.Module | None = None  # the judge or the surrogate
    reference_name: str | None = None
    decompile_seconds: float | None = None


@dataclass(frozen=True)
class Verdict:
    status: str  # vulnerable, weak, resisted or inconclusive
    text: str


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    threat_model: str
    examples: Examples
    rates: dict[str, Rate]  # "binary" is the figure that `examples` bear out
    details: dict[str, Any] = field(default_factory=dict)
    student: nn.Module | None = None

    def summary(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict.status,
            "headline": self.verdict.text,
            "threat_model": self.threat_model,
            "goal": self.examples.goal,
            "success_on_binary": self.rates["binary"].share,
            "success_on_model": self.rates["model"].share if "model" in self.rates else None,
            "rates": {name: asdict(rate) for name, rate in self.rates.items()},
            **self.details,
        }


class Attack(Protocol):
    """The `attack` keys of one kind of attack, and the way to run it."""

    needs_data: ClassVar[bool]
    reference_key: ClassVar[str | None]  # "judge" or "surrogate"

    def check(self, classes: Classes) -> None:
        """Raise now whatever can be known before the binary is decompiled."""

    def run(self, setup: Setup) -> Outcome: ...
