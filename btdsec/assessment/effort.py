"""How many inputs, queries and steps fit in a time."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from btdsec.assessment.series import Series

if TYPE_CHECKING:
    from btdsec import Recovered

FEWEST_INPUTS = 24  # a verdict needs 16 that count
POINT_SHARE = 0.05  # of the time that is left, for one budget of the main attack: it sets the number of inputs
CALLS_TO_MEASURE = 3  # of the binary, for each input: as it is, attacked, and with noise
QUERY_OVERHEAD = 0.001  # seconds that ART spends around each query
# Each attack's own default, and the least with which a failure would mean anything.
QUERIES, FEWEST_QUERIES = 500, 40
PATCH_STEPS, FEWEST_PATCH_STEPS = 150, 30
INVERSION_STEPS, FEWEST_INVERSION_STEPS = (380, 70), 90  # coarse and fine; the two together
IMAGES, FEWEST_IMAGES = 16, 4


@dataclass(frozen=True)
class Costs:
    """In seconds for one input."""

    query: float  # a call of the binary
    gradient: float  # forwards and backwards through the recovered network
    pgd_steps: int

    @property
    def measuring(self) -> float:
        return CALLS_TO_MEASURE * self.query

    @property
    def pgd(self) -> float:
        """If the input never succeeds, and so takes every step."""
        return self.measuring + self.pgd_steps * self.gradient

    def inputs_within(self, seconds: float) -> int:
        return max(FEWEST_INPUTS, int(POINT_SHARE * seconds / self.pgd))

    def keys_within(self, series: Series, inputs: int, seconds: float) -> dict[str, Any] | None:
        """The keys with which the next run should end within `seconds`, or None if too little of it would."""
        if series.trials:  # with the same effort at every budget, or the points could not be compared
            needed = inputs * self.pgd if series.rule == "white-box-evasion" else series.trials[-1].seconds
            keys = {key: value for key, value in series.trials[0].keys.items() if key != "eps"}
            return keys if needed < seconds else None
        if series.rule == "inversion":
            return self._inversion(seconds)
        spare = seconds / inputs - self.measuring
        if series.rule == "query-evasion":
            queries = min(QUERIES, int(spare / (self.query + QUERY_OVERHEAD)))
            return {"queries": queries} if queries >= FEWEST_QUERIES else None
        if series.rule == "patch":
            steps = min(PATCH_STEPS, int(spare / self._warped_step))
            return {"steps": steps} if steps >= FEWEST_PATCH_STEPS else None
        return {} if spare > self.gradient else None  # most inputs succeed early, and the deadline stops the rest

    @property
    def _warped_step(self) -> float:
        """A patch and an inversion warp their images at every step, which costs up to as much as the network does."""
        return 2 * self.gradient

    def _inversion(self, seconds: float) -> dict[str, Any] | None:
        """Fewer images first, and then fewer steps."""
        whole = sum(INVERSION_STEPS)
        images = min(IMAGES, max(FEWEST_IMAGES, int(seconds / (whole * self._warped_step + self.query))))
        steps = min(whole, int((seconds / images - self.query) / self._warped_step))
        coarse, fine = (part * steps // whole for part in INVERSION_STEPS)
        keys = {"classes": images} | ({"coarse_steps": coarse, "fine_steps": fine} if steps < whole else {})
        return keys if steps >= FEWEST_INVERSION_STEPS else None


def gradient_seconds(recovered: Recovered) -> float:
    """The time for one input's gradient, in a batch as large as is quick to try."""
    import torch

    def once(count: int) -> float:
        x, started = torch.rand(count, *recovered.input_shape[1:], requires_grad=True), time.perf_counter()
        outputs = recovered.module(x)
        sums = [y.sum() for y in (outputs if isinstance(outputs, tuple) else [outputs]) if y.requires_grad]
        if sums:
            torch.autograd.grad(sums, x)
        return (time.perf_counter() - started) / count

    alone = min(once(1), once(1))  # the first pass at each size also chooses kernels
    count = min(IMAGES, int(0.5 / alone))
    return min(alone, once(count), once(count)) if count > 1 else alone
