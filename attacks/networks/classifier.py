"""One score for each class, or one score for two. The goal is to `miss` the true class, or to `hit` a chosen one."""

from __future__ import annotations

import copy
import math
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.networks.base import ONE_ANSWER, Choice, Context, Network, all_alike, steered, two_classes
from btdsec.attacks.networks.ends import Outputs
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.notes import Notes
from btdsec.attacks.rates import Rate
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from btdsec.attacks.networks.base import Tensors

LEAST_ACCURACY = 0.5


class Classifier(Network):
    """A reading marks each class that has the top score, and an aim is a class. A tie is no success."""

    kind = "classifier"
    steps = 10

    def __init__(self, settings: NetworkSettings, goal: str, context: Context, notes: Notes) -> None:
        super().__init__(settings, goal, context, notes)
        vectors = [index for index in range(len(self.ends.shapes)) if self.ends.is_vector(index)]
        softmaxes = [index for index in vectors if self.ends.last_operator(index) in ("Softmax", "LogSoftmax")]
        fitting = softmaxes if softmaxes and settings.output is None else vectors
        self.output = self.only_output(fitting, "one score for each class", notes)
        self.elements = self.elements_of(math.prod(self.ends.shapes[self.output]))
        self.classes = max(2, len(self.elements))
        self.names = Classes(self.classes, context.class_names)
        self.target: int | None = None
        self.squashed = bool(self.ends.probability[self.ends.positions[self.output].ravel()[self.elements[0]]])
        self.threshold = 0.5 * self.squashed if settings.threshold is None else settings.threshold
        if len(self.elements) > 1 and settings.threshold is not None:
            raise InputError(
                f"network.threshold is for one score, and this classifier has {self.classes}. Drop it, or if the "
                "outputs are not classes, set network=embedding or network=detector."
            )
        if len(self.elements) == 1 and settings.threshold is None:
            reason = f"the one score is {'a probability' if self.squashed else 'a logit'}; class 1 lies above this"
            notes.assume("network.threshold", self.threshold, reason)

    def aimed_at(self, target: int | str | None) -> Classifier:
        if target is None and self.goal == "hit":
            raise InputError("goal=hit needs a class to hit. Set attack.target_class.")
        aimed = copy.copy(self)
        if target is not None:
            aimed.goal, aimed.target = "hit", self.names.index(target, "attack.target_class")
        return aimed

    def hitting(self) -> Classifier:
        """The same outputs, where each input is to get the class that is its aim."""
        aimed = copy.copy(self)
        aimed.goal = "hit"
        return aimed

    def on_logits(self) -> Classifier:
        """The same goal, for another model whose only output is a logit for each class."""
        plain = copy.copy(self)
        plain.output, plain.elements = 0, list(range(self.classes))
        return plain

    def read(self, outputs: Outputs) -> np.ndarray:
        scores = outputs[self.output].reshape(len(outputs[0]), -1)[:, self.elements]
        if len(self.elements) == 1:
            return np.concatenate([scores <= self.threshold, scores >= self.threshold], 1)
        return scores == scores.max(1, keepdims=True)

    def decided(self, readings: np.ndarray) -> np.ndarray:
        return readings.argmax(1)

    def choose(self, readings: np.ndarray, data: Dataset, notes: Notes) -> Choice:
        readings = self.decided(readings)
        truth, doubts = readings if data.labels is None else data.labels, []
        accuracy = None if data.labels is None else Rate.of(readings == truth)
        if accuracy is None:
            notes.assume("labels", "the binary's own answers", "none were given, so accuracy is unknown")
        elif accuracy.count < LEAST_ACCURACY * accuracy.total:
            doubts.append(
                f"the clean accuracy is only {accuracy.count} of {accuracy.total}, so the labels or the "
                "preprocessing (data.mean, std, scale, bgr) are probably not this binary's"
            )
        if all_alike(readings) and (accuracy is None or accuracy.count < accuracy.total):
            doubts.append(f"{ONE_ANSWER} (if the inputs are all of one class, give labels that say so)")
        rows = np.flatnonzero((readings == truth) & (truth != self.target))
        aims = truth[rows] if self.target is None else np.full(len(rows), self.target)
        return Choice(rows, aims, accuracy=accuracy, doubts=doubts)

    def succeeded(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        return (self.answers(readings, aims) == aims) == (self.goal == "hit")

    def scores(self, outputs: Tensors, raw: Tensors, aims: Tensor | None = None) -> Tensor:
        logits = raw[self.output].flatten(1)[:, self.elements]
        if len(self.elements) > 1:
            return logits
        score = outputs[self.output].flatten(1)[:, self.elements[0]]
        boundary = score.new_tensor(self.threshold)
        lead = score.logit(1e-7) - boundary.logit(1e-7) if self.squashed else score - boundary
        return two_classes(steered(lead, logits[:, 0]))

    def record(self) -> dict[str, Any]:
        settings = asdict(replace(self.settings, output=self.output))
        if len(self.elements) == 1:
            return super().record() | {"settings": settings | {"threshold": self.threshold}}
        return super().record() | {"threshold": None, "settings": settings}

    def labels(self, aims: np.ndarray) -> np.ndarray:
        return aims

    def answers(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        """The top class, with each tie settled against the attacker."""
        is_aim = np.arange(self.classes) == aims[:, None]
        unwanted = readings & (is_aim != (self.goal == "hit"))
        return np.where(unwanted.any(1), unwanted.argmax(1), readings.argmax(1))

    @property
    def aim(self) -> str:
        return "any wrong answer" if self.target is None else f"the answer {self.names.name(self.target)!r}"
