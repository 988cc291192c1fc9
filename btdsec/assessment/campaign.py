"""Run as many of the planned attacks as fit in the time, the most telling first."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from btdsec.assessment.clock import Clock
from btdsec.assessment.effort import Costs
from btdsec.assessment.series import Attempt, Series
from btdsec.attacks.report.plots import eps_text
from btdsec.tracer.errors import BtdsecError

if TYPE_CHECKING:
    from btdsec.attacks.engagement import Engagement

log = logging.getLogger(__name__)
COSTLY_INPUTS = 32  # for the attacks that cost many times what PGD does for each input
UNLIMITED_INPUTS = 128  # a guess, for planning with data.limit=null


@dataclass(frozen=True)
class Campaign:
    # By data.limit. A part of a larger draw would not be the inputs that a finding's command draws.
    engagement: Callable[[int | None], Engagement]
    costs: Costs
    clock: Clock

    def run(self, plan: Sequence[Series], limit: int | None, may_lower_limit: bool) -> None:
        """The white-box sweep goes first, as it says most for its time. The others share what it leaves."""
        white = [series for series in plan if series.rule == "white-box-evasion"]
        others, fewer = [series for series in plan if series not in white], limit
        if may_lower_limit and limit is not None:
            limit = min(limit, self.costs.inputs_within(self.clock.left))
            fewer = min(limit, COSTLY_INPUTS)
        self._sweep(white, limit)
        for index, series in enumerate(others):
            self._try(series, series.budgets[0], fewer, self.clock.left / (len(others) - index))
        self._sweep(others, fewer)  # one that its share was too small for may fit now

    def _sweep(self, plan: Sequence[Series], limit: int | None) -> None:
        """Every attack gets its first budget before any gets its second."""
        for turn in range(max((len(series.budgets) for series in plan), default=0)):
            for series in plan:
                for eps in series.budgets[turn : turn + 1]:
                    self._try(series, eps, limit, self.clock.left)

    def _try(self, series: Series, eps: float | None, limit: int | None, seconds: float) -> None:
        keys = self.costs.keys_within(series, limit or UNLIMITED_INPUTS, seconds) if eps in series.untried else None
        if keys is None:
            return
        what = ", ".join(filter(None, [series.name, series.goal, eps_text(eps) if eps else None]))
        keys, started = ({} if eps is None else {"eps": eps}) | keys, time.monotonic()
        self.clock.doing(what)
        try:
            engagement = self.engagement(limit)
            result = engagement.run(series.name, goal=series.goal, deadline=self.clock.deadline, jpeg=False, **keys)
        except BtdsecError as cause:
            series.failure = outcome = str(cause)
        else:
            series.add(Attempt(keys, limit, result.summary, time.monotonic() - started), result)
            rate = result.summary["rates"]["binary"]
            outcome = f"{rate['count']} of {rate['total']} on the binary, {result.summary['verdict']}"
        log.info("[%.0f of %g s] %s: %s", self.clock.used, self.clock.seconds, what, outcome)
