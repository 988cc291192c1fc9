"""Synthesise an image of each class, and ask the binary and an independent judge what it shows."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from btdsec.attacks.data.classes import Classes
from btdsec.attacks.encoding import as_bytes
from btdsec.attacks.estimators import white_box
from btdsec.attacks.examples import Examples
from btdsec.attacks.outcome import Outcome, Setup, Verdict
from btdsec.attacks.progress import progress
from btdsec.attacks.rates import Rate
from btdsec.attacks.stealing.canvas import dead_leaves
from btdsec.attacks.stealing.deepinversion import DeepInversion
from btdsec.attacks.victim import BATCH, predict
from btdsec.conf.schema import build, within

log = logging.getLogger(__name__)
FEWEST_IMAGES = 8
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

    def check(self, classes: Classes) -> None:
        self._labels(classes, 0)

    def run(self, setup: Setup) -> Outcome:
        labels, started = self._labels(setup.classes, setup.seed), time.perf_counter()
        images, prior = self._synthesise(setup, labels)
        details = {"prior": prior, "judge": setup.reference_name, "attack_seconds": time.perf_counter() - started}
        judged = None if setup.reference is None else predict(setup.reference, images).argmax(1)
        answers = setup.victim.answers(images, "synthesised images")
        examples = Examples("hit", images, labels, answers, np.full(len(labels), "synthesised"), judged=judged)
        rates = {
            "binary": Rate.of(answers == labels),
            "model": Rate.of(predict(setup.model, images).argmax(1) == labels),
        }
        if judged is not None:
            rates["judge"] = Rate.of(judged == labels)
            details["success_on_judge"] = rates["judge"].share
        return Outcome(_verdict(rates, setup), THREAT_MODEL, examples, rates, details)

    def _labels(self, classes: Classes, seed: int) -> np.ndarray:
        """Classes repeat only when more images are wanted than there are classes."""
        if isinstance(self.classes, list):
            return np.array([classes.index(each, "attack.classes") for each in self.classes], np.int64)
        return np.sort(np.resize(np.random.default_rng(seed).permutation(classes.count), self.classes))

    def _synthesise(self, setup: Setup, labels: np.ndarray) -> tuple[np.ndarray, str]:
        batches = np.array_split(labels, -(-len(labels) // self.batch_size))
        attack = DeepInversion(
            white_box(setup.model, dead_leaves(BATCH, setup.victim.encoding.image_shape).numpy()),
            coarse_steps=self.coarse_steps,
            fine_steps=self.fine_steps,
            prior_weight=self.prior_weight,
            smoothness=self.smoothness,
        )
        log.info("Synthesising %d images, with the prior %s", len(labels), attack.prior.name)
        with progress("DeepInversion", len(batches), None) as bar:
            images = [as_bytes(attack.infer(None, batch, on_step=bar.update)) for batch in batches]
        return np.concatenate(images), attack.prior.name


def _verdict(rates: dict[str, Rate], setup: Setup) -> Verdict:
    binary, judge = rates["binary"], rates.get("judge")
    figures = f"The binary put {binary.count} of {binary.total} synthesised images in their target class"
    if judge is None:
        reason = "noise can do that too, and no independent judge was set, so look at the images"
        return Verdict("inconclusive", f"Inconclusive: {reason}. {figures}.")
    figures += f", and an independent judge ({setup.reference_name}) {judge}."
    if judge.total < FEWEST_IMAGES:
        return Verdict("inconclusive", f"Inconclusive: too few images (a verdict needs {FEWEST_IMAGES}). {figures}")
    if judge.count > 1 and judge.low > 2 / setup.classes.count:
        return Verdict("vulnerable", f"Vulnerable: the binary gives away what its classes look like. {figures}")
    return Verdict("resisted", f"This attack failed: the judge did not clearly beat chance. {figures}")
