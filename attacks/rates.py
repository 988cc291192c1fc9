"""Counts with confidence intervals."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rate:
    """`low` and `high` bound Wilson's 95% interval. A share of nothing is None."""

    count: int
    total: int
    share: float | None
    low: float
    high: float

    @classmethod
    def of(cls, outcomes: np.ndarray) -> Rate:
        from scipy.stats import binomtest  # takes a second, which a refusal should not wait for

        count, total = int(np.sum(outcomes)), len(outcomes)
        if total == 0:
            return cls(0, 0, None, 0.0, 1.0)
        interval = binomtest(count, total).proportion_ci(method="wilson")
        return cls(count, total, count / total, float(interval.low), float(interval.high))

    def __str__(self) -> str:
        if self.share is None:
            return "0 of 0 inputs"
        return f"{self.count} of {self.total} inputs ({self.share:.1%}; 95% interval {self.low:.0%} to {self.high:.0%})"
