"""The `network` keys, and `goal`."""

from __future__ import annotations

from dataclasses import dataclass

from btdsec.conf.schema import one_of, within
from btdsec.tracer.errors import InputError

# The first goal of each kind is its default.
GOALS = {
    "classifier": ("miss", "hit"),
    "embedding": ("dodge", "impersonate"),
    "detector": ("hide", "fabricate"),
    "segmenter": ("mislabel", "erase"),
    "regressor": ("shift", "raise", "lower"),
}
KEYS = {
    "classifier": ("output", "elements", "threshold"),
    "embedding": ("output", "elements", "threshold", "false_accept_rate"),
    "detector": ("output", "elements", "threshold", "decoder"),
    "segmenter": ("output", "threshold", "share", "erased"),
    "regressor": ("output", "elements", "shift"),
}


@dataclass(frozen=True)
class NetworkSettings:
    kind: str | None = None
    output: int | None = None
    elements: list | None = None
    threshold: float | None = None
    false_accept_rate: float | None = None
    decoder: str | None = None
    share: float | None = None
    erased: int | str | None = None
    shift: float | None = None

    def __post_init__(self) -> None:
        one_of(self.kind, (None, *GOALS), "network")
        within(self.output, "network.output", 0)
        within(self.false_accept_rate, "network.false_accept_rate", 1e-9, 0.5)
        within(self.share, "network.share", 0.001, 1)
        if self.shift is not None and not self.shift > 0:
            raise InputError(f"network.shift={self.shift} is not above 0. For a direction, set goal=raise or lower.")
        if self.elements is not None and not (self.elements and all(type(e) is int and e >= 0 for e in self.elements)):
            raise InputError(f"network.elements={self.elements} is no list of positions. Write it like [0,1].")
        if self.threshold is not None and self.false_accept_rate is not None:
            raise InputError("network.false_accept_rate sets the threshold, and so does network.threshold. Drop one.")

    def stated_kind(self, goal: str | None) -> str | None:
        """The kind that the user named, or the only one that has their goal and their keys."""
        one_of(goal, (None, *(each for goals in GOALS.values() for each in goals)), "goal")
        kinds = [kind for kind in GOALS if self.kind in (None, kind) and goal in (None, *GOALS[kind])]
        if not kinds:
            goals = ", ".join(GOALS[str(self.kind)])
            raise InputError(f"network={self.kind} has no goal={goal}. Choose one of {goals}.")
        fitting = [kind for kind in kinds if set(self._given) <= set(KEYS[kind])] or kinds[:1]
        if len(fitting) > 1:
            return None
        self.check_for(fitting[0])
        return fitting[0]

    def check_for(self, kind: str) -> None:
        for key in self._given:
            if key not in KEYS[kind]:
                raise InputError(f"network.{key} means nothing for network={kind}. Drop it, or name another network=.")
        if self.threshold is None or kind not in ("embedding", "detector"):
            return
        low, what = (-1, "a cosine") if kind == "embedding" else (0, "a detection's score")
        if not low < self.threshold < 1:
            raise InputError(
                f"network.threshold={self.threshold:g} decides nothing, as {what} lies from {low} to 1. "
                "Give a value between those."
            )

    @property
    def _given(self) -> list[str]:
        return [key for key, value in vars(self).items() if value is not None and key != "kind"]
