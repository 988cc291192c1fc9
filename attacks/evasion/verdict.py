"""What a measurement of evasion shows, in plain words."""

from __future__ import annotations

from typing import Any

import numpy as np

from btdsec.attacks.budget import Budget, sizes
from btdsec.attacks.examples import Examples
from btdsec.attacks.measurement import Measurement, Trial
from btdsec.attacks.outcome import Verdict

FEWEST_SAMPLES = 16
LEAST_ACCURACY = 0.5
KNOWLEDGE = {
    "weights": "has a copy of the binary and has decompiled it, so needs no queries to the deployed system",
    "scores": "can only query the binary, at most {queries} times for each image, and sees all of its scores",
    "labels": "can only query the binary, at most {queries} times for each image, and sees only its top class",
}


def judge(trial: Trial, measurement: Measurement, budget: Budget) -> Verdict:
    attack, noise = measurement.rates["binary"], measurement.rates["noise"]
    if doubts := _doubts(trial):
        return Verdict(
            "inconclusive", f"Inconclusive: {'; '.join(doubts)}. The examples fooled the binary on {attack}."
        )
    limit = str(budget)
    if budget.eps is None and budget.area is None and attack.count:
        limit = f"the median change has an L2 norm of {norms(measurement.examples)['l2']['median']:.3g}"
    figures = f"{attack}, where {limit}. Random noise of the same size fooled it on {noise.count}"
    if attack.low > noise.high:
        return Verdict("vulnerable", f"Vulnerable: the binary was fooled on {figures}.")
    if attack.count:
        return Verdict("weak", f"Not clearly better than noise: the binary was fooled on {figures}.")
    return Verdict("resisted", f"This attack failed, though another may not: the binary was fooled on {figures}.")


def threat_model(access: str, queries: int, budget: Budget, target: str | None) -> str:
    aim = "any wrong answer" if target is None else f"the answer {target!r}"
    return (
        f"The attacker {KNOWLEDGE[access].format(queries=queries)}. They hand it an 8-bit image of their choice, "
        f"already at the network's input size, in which {budget}. They win with {aim}. "
        "Printing, cameras and resizing were not tested."
    )


def norms(examples: Examples) -> dict[str, Any]:
    """The sizes that the successful examples reached."""
    won = examples.successes
    if examples.clean_images is None or not won.any():
        return {}
    return {
        name: {"median": float(np.median(values)), "max": float(values.max())}
        for name, values in sizes(examples.clean_images[won], examples.images[won]).items()
    }


def _doubts(trial: Trial) -> list[str]:
    doubts = []
    if trial.accuracy and (trial.accuracy.share or 0) < LEAST_ACCURACY:
        doubts.append(
            f"the clean accuracy is only {trial.accuracy.count} of {trial.accuracy.total}, so the labels or the "
            "preprocessing (data.mean, std, scale, bgr) are probably not this binary's"
        )
    if len(trial.clean) < FEWEST_SAMPLES:
        doubts.append(f"too few images count ({len(trial.clean)}, where a verdict needs {FEWEST_SAMPLES})")
    return doubts
