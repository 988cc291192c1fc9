"""Synthesise an image of each class, and ask the binary and an independent judge what it shows."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from btdsec.attacks import verdicts
from btdsec.attacks.data.classes import Classes
from btdsec.attacks.encoding import as_bytes
from btdsec.attacks.estimators import white_box
from btdsec.attacks.examples import Examples
from btdsec.attacks.models import BATCH, Logits, predict
from btdsec.attacks.networks.base import Network
from btdsec.attacks.outcome import Outcome, Setup, as_classifier
from btdsec.attacks.progress import progress
from btdsec.attacks.rates import Rate
from btdsec.attacks.stealing.canvas import dead_leaves
from btdsec.attacks.stealing.deepinversion import DeepInversion
from btdsec.conf.schema import build, within

log = logging.getLogger(__name__)
OPENINGS = {
    "vulnerable": "Vulnerable: the binary gives away what its classes look like.",
    "weak": "Not clearly better than chance.",
    "resisted": "This attack failed: the judge did not beat chance.",
}
THREAT_MODEL = (
    "The attacker has a copy of the binary and nothing else: no training data, and no queries to the deployed "
    "system. They want to learn what the network was taught to recognise. The images are the network's "
    "impressions of its classes. They are not training images."
)


@dataclass(frozen=True)
class Inversion:
    name: str = "deepinversion"
    classes: list | int = 16
    batch_size: int = 16
    coarse_steps: int = 380
    fine_steps: int = 70
    prior_weight: float = 8.0
    smoothness: float = 12.0
    needs_data: ClassVar[bool] = False
    reference_key: ClassVar[str | None] = "judge"

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Inversion:
        return build(cls, values, "attack.")

    def __post_init__(self) -> None:
        within(len(self.classes) if isinstance(self.classes, list) else self.classes, "attack.classes", 1, 10_000)
        for key, least in {"batch_size": 1, "coarse_steps": 0, "fine_steps": 1, "prior_weight": 0}.items():
            within(getattr(self, key), f"attack.{key}", least)

    def check(self, network: Network) -> Network:
        self._labels(as_classifier(network, self.name).names, 0)
        return network

    def run(self, setup: Setup) -> Outcome:
        network = as_classifier(setup.victim.network, self.name)
        labels, started = self._labels(network.names, setup.seed), time.perf_counter()
        images, prior = self._synthesise(Logits(setup.recovered(), network), setup, labels)
        details = {"prior": prior, "judge": setup.reference_name, "attack_seconds": time.perf_counter() - started}
        judged = None if setup.reference is None else predict(setup.reference, images).argmax(1)
        hitting = network.hitting()
        answers = hitting.answers(setup.victim.readings(images, "synthesised images"), labels)
        sources = np.full(len(labels), "synthesised")
        examples = Examples("hit", images, labels, answers, sources, answers == labels, judged=judged)
        rates = {
            "binary": Rate.of(examples.successes),
            "model": Rate.of(hitting.succeeded(setup.recovered().readings(network, images), labels)),
        }
        if judged is not None:
            rates["judge"] = Rate.of(judged == labels)
            details["success_on_judge"] = rates["judge"].share
        return Outcome(_verdict(rates, labels, setup), THREAT_MODEL, examples, rates, details)

    def _labels(self, classes: Classes, seed: int) -> np.ndarray:
        """Classes repeat only when more images are wanted than there are classes."""
        if isinstance(self.classes, list):
            return np.array([classes.index(each, "attack.classes") for each in self.classes], np.int64)
        return np.sort(np.resize(np.random.default_rng(seed).permutation(classes.count), self.classes))

    def _synthesise(self, model: Logits, setup: Setup, labels: np.ndarray) -> tuple[np.ndarray, str]:
        batches = np.array_split(labels, -(-len(labels) // self.batch_size))
        attack = DeepInversion(
            white_box(model, dead_leaves(BATCH, setup.victim.encoding.image_shape).numpy()),
            coarse_steps=self.coarse_steps,
            fine_steps=self.fine_steps,
            prior_weight=self.prior_weight,
            smoothness=self.smoothness,
        )
        log.info("Synthesising %d images, with the prior %s", len(labels), attack.prior.name)
        with progress("DeepInversion", len(batches), None) as bar:
            images = [as_bytes(attack.infer(None, batch, on_step=bar.update)) for batch in batches]
        return np.concatenate(images), attack.prior.name


def _verdict(rates: dict[str, Rate], labels: np.ndarray, setup: Setup) -> verdicts.Verdict:
    binary, judge, doubts = rates["binary"], rates.get("judge"), list(setup.doubts)
    figures = f"The binary put {binary.count} of {binary.total} synthesised images in their target class"
    if judge is None:
        doubts.append("noise can do that too, and no independent judge was set, so look at the images")
        return verdicts.worded("inconclusive", doubts, OPENINGS, f"{figures}.")
    chance = np.bincount(labels).max() / len(labels)
    doubts += verdicts.too_few(judge.total, verdicts.FEWEST_JUDGED)
    if not doubts and verdicts.of_inversion(judge.total, judge.total, chance) != "vulnerable":
        doubts.append("so many images are of one class that a judge with one answer would pass (vary attack.classes)")
    figures += f", and an independent judge ({setup.reference_name}) {judge}."
    return verdicts.worded(verdicts.of_inversion(judge.count, judge.total, chance), doubts, OPENINGS, figures)
