"""The keys of `assess`."""

from __future__ import annotations

from dataclasses import dataclass

from btdsec.assessment.severity import LEVELS
from btdsec.conf.schema import build, number, one_of, within
from btdsec.tasks.settings import Settings
from btdsec.tracer.errors import InputError

MAX_BUDGETS = 16
# In the order of trial, so that a short time budget still gives the most telling points.
PIXEL_BUDGETS = (4 / 255, 1 / 255, 8 / 255, 2 / 255, 16 / 255)
FEATURE_BUDGETS = (0.03, 0.01, 0.1)


def given_keys(settings: Settings) -> list[str]:
    """The keys that the user wrote, as opposed to defaults."""
    return [word.lstrip("+~").partition("=")[0] for word in settings.overrides]


@dataclass(frozen=True)
class Options:
    seconds: float
    budgets: list | None

    @staticmethod
    def of(settings: Settings) -> Options:
        """Raises for whatever is wrong with the settings alone."""
        one_of(settings.fail_on, (None, *LEVELS[1:]), "fail_on")
        for key in given_keys(settings):
            if key.partition(".")[0] == "attack":
                raise InputError(
                    f"assess chooses its own attacks, so {key} would change nothing. "
                    "Set assess.budgets=[2/255,4/255], or run one attack with btdsec attack."
                )
        return build(Options, settings.assess, "assess.")

    def __post_init__(self) -> None:
        within(self.seconds, "assess.seconds", 1, 10**7)
        if self.budgets is not None and not 0 < len(self.budgets) <= MAX_BUDGETS:
            raise InputError(f"assess.budgets takes from 1 to {MAX_BUDGETS} values. Write it like [2/255,4/255].")
        for eps in self.sizes(pictures=True):
            if not 0 < eps <= 1:
                raise InputError(f"assess.budgets holds {eps:g}. Give shares of the input's range, such as 8/255.")

    def sizes(self, pictures: bool) -> tuple[float, ...]:
        if self.budgets is None:
            return PIXEL_BUDGETS if pictures else FEATURE_BUDGETS
        return tuple(dict.fromkeys(number(eps, "assess.budgets") for eps in self.budgets))
