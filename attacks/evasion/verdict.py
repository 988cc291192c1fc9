"""What a measurement of evasion shows, in plain words."""

from __future__ import annotations

from typing import Any

import numpy as np

from btdsec.attacks import verdicts
from btdsec.attacks.budget import Budget, FeatureBudget, sizes
from btdsec.attacks.examples import Examples
from btdsec.attacks.measurement import Measurement
from btdsec.attacks.networks.base import Network, all_alike

KNOWLEDGE = {
    "weights": "has a copy of the binary and has decompiled it, so needs no queries to the deployed system",
    "scores": "can only query the binary, at most {queries} times for each input, and sees all of its scores",
    "labels": "can only query the binary, at most {queries} times for each input, and sees only its decision",
}
OPENINGS = {
    "vulnerable": "Vulnerable.",
    "weak": "Not clearly better than noise.",
    "resisted": "This attack failed, though another may not.",
}


def judge(measurement: Measurement, budget: Budget, network: Network, doubts: list[str]) -> verdicts.Verdict:
    examples, attack, noise = measurement.examples, measurement.rates["binary"], measurement.rates["noise"]
    doubts = doubts + verdicts.too_few(attack.total)
    if not attack.count and not doubts:
        doubts = _of_failure(measurement)
    limit = str(budget)
    if budget.eps is None and budget.area is None and attack.count:
        limit = f"the median change has an L2 norm of {norms(examples)['l2']['median']:.3g}"
    how = "" if network.kind == "classifier" else f", with {network.aim},"
    figures = (
        f"The binary was fooled{how} on {attack}, where {limit}. "
        f"Random noise of the same size fooled it on {noise.count}."
    )
    return verdicts.worded(verdicts.of_evasion(examples.successes, measurement.noise), doubts, OPENINGS, figures)


def stalled(examples: Examples) -> list[str]:
    """The doubt that a gradient attack raises by changing nothing."""
    if len(examples.images) and np.array_equal(examples.images, examples.clean_images):  # type: ignore[arg-type]
        return ["the attack changed no input, as happens where the gradient is zero (try attack=square)"]
    return []


def _of_failure(measurement: Measurement) -> list[str]:
    """Why an attack with no success may not mean that the network resists."""
    if measurement.rates["noise"].count:
        return ["noise did better than the attack, so the attack is at fault (try another)"]
    if measurement.rates.get("model", measurement.rates["binary"]).count > 1:
        return ["the examples fool the recovered network but not the binary"]
    if all_alike(np.asarray(measurement.examples.readings_before)) and "clean_accuracy" in measurement.rates:
        return ["the binary gave every input the same answer (add inputs of another class)"]
    return []


def threat_model(access: str, queries: int, budget: Budget, network: Network) -> str:
    what, untested = (
        "an 8-bit image of their choice, already at the network's input size",
        "Printing, cameras and resizing",
    )
    if isinstance(budget, FeatureBudget):
        what, untested = "values of their choice, each inside its feature's range", "Sensors and ties between features"
    return (
        f"The attacker {KNOWLEDGE[access].format(queries=queries)}. They hand it {what}, in which {budget}. "
        f"They win with {network.aim}. {untested} were not tested."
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
