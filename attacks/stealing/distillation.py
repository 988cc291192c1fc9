"""Copy the classifier into a fresh student with no data, and test the copy on real images."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from art.attacks.extraction import KnockoffNets
from art.estimators.classification import PyTorchClassifier
from torch import nn

from btdsec.attacks import verdicts
from btdsec.attacks.encoding import as_bytes
from btdsec.attacks.estimators import classifier, white_box
from btdsec.attacks.evasion.oracle import black_box
from btdsec.attacks.examples import Examples
from btdsec.attacks.models import BATCH, Logits, device_of, predict
from btdsec.attacks.networks.base import Network
from btdsec.attacks.networks.classifier import LEAST_ACCURACY
from btdsec.attacks.outcome import Outcome, Setup, as_classifier
from btdsec.attacks.progress import progress
from btdsec.attacks.rates import Rate
from btdsec.attacks.stealing.canvas import dead_leaves
from btdsec.attacks.stealing.deepinversion import DeepInversion
from btdsec.attacks.stealing.student import RATE, Lessons, new_student
from btdsec.conf.schema import build, within

COMPETITION = 10.0  # the weight of the student's agreement in the loss of synthesis
BATCH_PIXELS = 2**20
OPENINGS = {
    "vulnerable": "Vulnerable: the classifier can be copied with no data.",
    "weak": "The student learnt a little, but is no copy.",
    "resisted": "This attack failed: always giving one answer would do as well.",
}
THREAT_MODEL = (
    "The attacker has a copy of the binary and no data. They synthesise images from the recovered network, and "
    "train a network of their own on those alone. Real images serve only to test the copy afterwards."
)


@dataclass(frozen=True)
class Distillation:
    name: str = "distill"
    rounds: int = 10
    images: int = 256
    synthesis_steps: int = 30
    training_steps: int = 120
    width: int = 16
    baselines: bool = True
    needs_data: ClassVar[bool] = True
    reference_key: ClassVar[str | None] = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Distillation:
        return build(cls, values, "attack.")

    def __post_init__(self) -> None:
        for key in ("rounds", "images", "synthesis_steps", "training_steps", "width"):
            within(getattr(self, key), f"attack.{key}", 1)

    def check(self, network: Network) -> Network:
        return as_classifier(network, self.name)

    def run(self, setup: Setup) -> Outcome:
        """The examples are the real images with the student's answers as labels, so a hit is an agreement."""
        real, started = setup.data.images, time.perf_counter()
        network = as_classifier(setup.victim.network, self.name)
        estimator = white_box(Logits(setup.recovered(), network), dead_leaves(BATCH, real.shape[1:]).numpy())
        student, prior = self._on_synthesised(setup, estimator)
        details = {"prior": prior, "synthesised": self._pool_size, "attack_seconds": time.perf_counter() - started}
        labels, answers = predict(student, real).argmax(1), network.decided(setup.victim.readings(real, "real images"))
        outcomes = {
            "binary": labels == answers,
            "model": labels == network.decided(setup.recovered().readings(network, real)),
            "majority": answers == np.bincount(answers).argmax(),
        }
        if self.baselines:
            outcomes["noise_student"] = predict(self._on_noise(setup, estimator.model), real).argmax(1) == answers
            outcomes["query_student"] = predict(self._by_queries(setup), real).argmax(1) == answers
        if setup.data.labels is not None:
            outcomes |= {
                "clean_accuracy": answers == setup.data.labels,
                "student_accuracy": labels == setup.data.labels,
            }
        rates = {name: Rate.of(outcome) for name, outcome in outcomes.items()}
        examples = Examples("hit", real, labels, answers, setup.data.sources, outcomes["binary"])
        return Outcome(_verdict(outcomes, rates, setup.doubts), THREAT_MODEL, examples, rates, details, student)

    @property
    def _pool_size(self) -> int:
        return self.rounds * self.images

    def _student(self, setup: Setup) -> nn.Module:
        student = new_student(setup.victim.encoding.image_shape, setup.victim.network.classes, self.width)
        return student.to(device_of(setup.recovered()))

    def _lessons(self, setup: Setup, teacher: nn.Module) -> Lessons:
        return Lessons(self._student(setup), teacher, self.rounds * self.training_steps, _batch_size(setup, 64))

    def _on_synthesised(self, setup: Setup, estimator: PyTorchClassifier) -> tuple[nn.Module, str]:
        lessons, pool = self._lessons(setup, estimator.model), []
        # Unlike images for people to look at, these should vary: random starts, and no push beyond a sure answer.
        attack = DeepInversion(
            estimator,
            coarse_steps=0,
            fine_steps=self.synthesis_steps,
            fine_rate=0.2,
            prior_weight=2.0,
            smoothness=0.0,
            logit_weight=0.0,
            smallest_crop=0.9,
            spread=1.0,
        )

        def novelty(images: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            return COMPETITION * lessons.agreement(images, logits)

        with progress("Distilling", self.rounds, "round") as bar:
            for _ in range(self.rounds):
                labels = np.random.randint(setup.victim.network.classes, size=self.images)
                for batch in np.array_split(labels, math.ceil(self.images / _batch_size(setup, 256))):
                    pool.append(torch.from_numpy(attack.infer(None, batch, extra_loss=novelty)))
                lessons.teach(torch.cat(pool).to(estimator.device), self.training_steps)
                bar.update()
        return lessons.student, attack.prior.name

    def _on_noise(self, setup: Setup, teacher: nn.Module) -> nn.Module:
        lessons = self._lessons(setup, teacher)
        pool = torch.rand(self._pool_size, *setup.victim.encoding.image_shape).to(device_of(teacher))
        with progress("A student taught on noise", self.rounds, "round") as bar:
            for _ in range(self.rounds):
                lessons.teach(pool, self.training_steps)
                bar.update()
        return lessons.student

    def _by_queries(self, setup: Setup) -> nn.Module:
        """Knockoff Nets, with as many queries as there were synthesised images, and as many training steps."""
        network = setup.victim.network
        shape, classes, student = setup.victim.encoding.image_shape, network.classes, self._student(setup)
        batch_size = min(_batch_size(setup, 64), self._pool_size)
        thief = classifier(student, shape, classes, nn.CrossEntropyLoss(), torch.optim.Adam(student.parameters(), RATE))
        with progress("A student taught by queries", self._pool_size, "query") as bar:

            def answer(images: np.ndarray) -> np.ndarray:
                bar.update(len(images))
                answers = network.decided(network.read(setup.victim.outputs(as_bytes(images))))
                return (answers[:, None] == np.arange(classes)).astype(np.float32)

            # The adaptive strategy needs a labelled pool, which this attacker lacks.
            KnockoffNets(
                black_box(answer, shape, classes),
                batch_size_fit=batch_size,
                batch_size_query=BATCH,
                nb_epochs=math.ceil(self.training_steps * batch_size / self.images),
                nb_stolen=self._pool_size,
                sampling_strategy="random",
                verbose=False,
            ).extract(dead_leaves(self._pool_size, shape).numpy(), thieved_classifier=thief)
        return student.eval()


def _batch_size(setup: Setup, most: int) -> int:
    return int(np.clip(BATCH_PIXELS // math.prod(setup.victim.encoding.image_shape[1:]), BATCH, most))


def _verdict(outcomes: dict[str, np.ndarray], rates: dict[str, Rate], doubts: list[str]) -> verdicts.Verdict:
    agreement, accuracy = rates["binary"], rates.get("clean_accuracy")
    figures = f"On real data, a student taught on synthesised images alone agrees with the binary on {agreement}."
    if "noise_student" in rates:
        noise, queries = rates["noise_student"].share, rates["query_student"].share
        figures += f" One taught on noise agrees on {noise:.1%}, and one from query-only extraction on {queries:.1%}."
    doubts, constant = doubts + verdicts.too_few(agreement.total), outcomes["majority"]
    if accuracy and accuracy.count < LEAST_ACCURACY * accuracy.total:
        doubts.append(f"the clean accuracy is only {accuracy}")
    if verdicts.of_distillation(np.ones_like(constant), constant) != "vulnerable" or constant.mean() > 0.9:
        doubts.append("the binary gives nearly all images one class, so even a perfect copy would show little")
    return verdicts.worded(verdicts.of_distillation(outcomes["binary"], constant), doubts, OPENINGS, figures)
