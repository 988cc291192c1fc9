"""The keys of `harden`."""

from __future__ import annotations

from dataclasses import dataclass

from btdsec.assessment.options import given_keys
from btdsec.conf.schema import build, one_of, within
from btdsec.tasks.settings import Settings
from btdsec.tracer.errors import InputError


@dataclass(frozen=True)
class Options:
    trainer: str
    steps: int
    batch_size: int
    rate: float  # Adam's first step, as a share of each tensor's root mean square
    attack_steps: int
    beta: float  # TRADES: the weight of the adversarial term
    holdout: float
    max_drop: float
    inputs: int  # that the dearer attacks get
    queries: int

    @staticmethod
    def of(settings: Settings) -> Options:
        """Raises for whatever is wrong with the settings alone."""
        for key in given_keys(settings):
            if key == "goal" or (key.partition(".")[0] == "attack" and key != "attack.eps"):
                raise InputError(
                    f"harden chooses its own attacks, so {key} would change nothing. Set attack.eps, or harden.trainer."
                )
        if settings.attack.get("eps") is None:
            raise InputError("harden needs a budget to train against. Set attack.eps, for example to 8/255.")
        return build(Options, settings.harden, "harden.")

    def __post_init__(self) -> None:
        one_of(self.trainer, ("pgd", "trades"), "harden.trainer")
        for key in ("steps", "batch_size", "attack_steps", "inputs", "queries"):
            within(getattr(self, key), f"harden.{key}", 1, 10**7)
        within(self.rate, "harden.rate", 1e-6, 10)
        within(self.beta, "harden.beta", 0, 1000)
        within(self.holdout, "harden.holdout", 0.01, 0.9)
        within(self.max_drop, "harden.max_drop", 0, 1)
