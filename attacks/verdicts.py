"""Each verdict's rule. Under all of them, a further success never gives a milder verdict.

A run that cannot bear a verdict has *doubts*, and is inconclusive whatever its numbers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

ORDER = ("resisted", "weak", "vulnerable")  # the mildest first
SIGNIFICANCE = 0.025  # one-sided, which is 5% two-sided
FEWEST_SAMPLES = 16
FEWEST_JUDGED = 8


@dataclass(frozen=True)
class Verdict:
    status: str  # one of ORDER, or inconclusive
    text: str


def worded(status: str, doubts: Sequence[str], openings: Mapping[str, str], figures: str) -> Verdict:
    if doubts:
        return Verdict("inconclusive", f"Inconclusive: {'; '.join(doubts)}. {figures}")
    return Verdict(status, f"{openings[status]} {figures}")


def too_few(count: int, fewest: int = FEWEST_SAMPLES) -> list[str]:
    return [f"too few inputs count ({count}, where a verdict needs {fewest})"] if count < fewest else []


def paired_p(first: np.ndarray, second: np.ndarray) -> float:
    """McNemar's exact test that `first` succeeds more often than `second`, on the same inputs."""
    return _at_least(int(np.sum(first & ~second)), int(np.sum(first != second)), 0.5)


def of_evasion(attack: np.ndarray, noise: np.ndarray) -> str:
    """From whether the attack, and noise, succeeded on each input."""
    if paired_p(attack, noise) <= SIGNIFICANCE:
        return "vulnerable"
    return "weak" if attack.any() else "resisted"


def of_inversion(recognised: int, total: int, chance: float) -> str:
    """`chance` is the share that a judge would get right by always naming one class."""
    if recognised > 1 and _at_least(recognised, total, chance) <= SIGNIFICANCE:
        return "vulnerable"
    return "weak" if recognised > chance * total else "resisted"


def of_distillation(student: np.ndarray, constant: np.ndarray) -> str:
    """From whether the student, and the commonest answer, agree with the binary on each input.

    A copy beats that answer clearly, and makes at most half as many mistakes.
    """
    if paired_p(student, constant) <= SIGNIFICANCE and 2 * np.sum(~student) <= np.sum(~constant):
        return "vulnerable"
    return "weak" if student.sum() > constant.sum() else "resisted"


def _at_least(count: int, total: int, chance: float) -> float:
    from scipy.stats import binom

    return float(binom.sf(count - 1, total, chance))
