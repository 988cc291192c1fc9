"""What every kind of attack starts from, and what it ends with."""

from __future__ import annotations

import time
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.examples import Examples
from btdsec.attacks.networks.base import Network
from btdsec.attacks.networks.classifier import Classifier
from btdsec.attacks.notes import Notes
from btdsec.attacks.rates import Rate
from btdsec.attacks.verdicts import Verdict
from btdsec.attacks.victim import Victim
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from btdsec.attacks.models import Model

NOT_RECOVERED = "The model was not recovered, so only the binary's answers were used."


@dataclass(frozen=True)
class Setup:
    victim: Victim
    model: Model | None  # None if the network was not recovered
    data: Dataset  # empty for an attack that needs none
    notes: Notes
    seed: int
    doubts: list[str] = field(default_factory=list)  # known before the attack
    reference: nn.Module | None = None  # the judge or the surrogate
    reference_name: str | None = None
    decompile_seconds: float | None = None
    deadline: float | None = None  # by time.monotonic()
    jpeg: bool = True
    query_seconds: float = 0.0

    def recovered(self) -> Model:
        if self.model is None or not self.model.differentiable:
            cause = "was not recovered" if self.model is None else "uses its input as indices, which have no gradient"
            raise InputError(f"This attack needs gradients, but the network {cause}. Try attack=square.")
        return self.model

    def overdue(self, done: int) -> bool:
        """Whether the time that is left is needed to measure so many examples."""
        measuring = done * (4 if self.jpeg else 2) * self.query_seconds
        return self.deadline is not None and time.monotonic() + measuring > self.deadline


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    threat_model: str
    examples: Examples
    rates: dict[str, Rate]  # "binary" is the figure that `examples` bear out
    details: dict[str, Any] = field(default_factory=dict)
    student: nn.Module | None = None

    def summary(self, victim: Victim, notes: Notes, proposed: dict[str, Any]) -> dict[str, Any]:
        """`proposed` says how the kind of network was chosen."""
        examples, network = self.examples, victim.network
        columns = (examples.labels, examples.answers, examples.true_labels, examples.judged)
        used = sorted({int(index) for column in columns if column is not None for index in column})
        names = {str(index): network.names.name(index) for index in used} if isinstance(network, Classifier) else {}
        return {
            "verdict": self.verdict.status,
            "headline": self.verdict.text,
            "threat_model": self.threat_model,
            "goal": examples.goal,
            "success_on_binary": self.rates["binary"].share,
            "success_on_model": self.rates["model"].share if "model" in self.rates else None,
            "rates": {name: asdict(rate) for name, rate in self.rates.items()},
            **self.details,
            "queries": victim.queries,
            "network": proposed | network.record(),
            "classes": network.classes if isinstance(network, Classifier) else None,
            "class_names": names,
            "encoding": asdict(victim.encoding),
            **asdict(notes),
        }


@dataclass(frozen=True)
class Result:
    outcome: Outcome
    encoding: Encoding
    summary: dict[str, Any]  # "attack" in report.json


class Attack(Protocol):
    """The `attack` keys of one kind of attack, and the way to run it."""

    needs_data: ClassVar[bool]
    reference_key: ClassVar[str | None]  # "judge" or "surrogate"

    def check(self, network: Network) -> Network:
        """Raise now whatever can be known before the binary is decompiled. Returns `network` with any target set."""

    def run(self, setup: Setup) -> Outcome: ...


def as_classifier(network: Network, attack: str) -> Classifier:
    if not isinstance(network, Classifier):
        raise InputError(f"attack={attack} needs network=classifier, not {network.kind}. Try attack=pgd.")
    return network
