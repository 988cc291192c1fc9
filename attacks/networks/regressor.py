"""Outputs that are quantities. The goal is to `shift` one by a stated amount, or to `raise` or `lower` it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.networks.base import ONE_ANSWER, Choice, Context, Network, all_alike, steered, two_classes
from btdsec.attacks.networks.ends import Outputs
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.notes import Notes
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from btdsec.attacks.networks.base import Tensors

GAIN = 10.0  # from shares of the amount to logits of an ordinary size


class Regressor(Network):
    """A reading holds the chosen elements, and an aim is the clean reading. The element that moves most decides."""

    kind = "regressor"

    def __init__(self, settings: NetworkSettings, goal: str, context: Context, notes: Notes) -> None:
        super().__init__(settings, goal, context, notes)
        self.output = self.only_output(list(range(len(self.ends.shapes))), "numbers", notes)
        self.elements = self.elements_of(math.prod(self.ends.shapes[self.output]))
        self.amount, self.middle = settings.shift or 0.0, np.zeros(len(self.elements))

    def read(self, outputs: Outputs) -> np.ndarray:
        return outputs[self.output].reshape(len(outputs[0]), -1)[:, self.elements].astype(np.float32)

    def choose(self, readings: np.ndarray, data: Dataset, notes: Notes) -> Choice:
        self.middle = (readings.min(0) + readings.max(0)) / 2
        if self.settings.shift is None:
            self.amount = float(readings.std(0).max())
            if not self.amount > 0:
                raise InputError("The output does not vary over the data. Set network.shift, or check data.scale.")
            self.settings = replace(self.settings, shift=self.amount)
            notes.assume("network.shift", f"{self.amount:.4g}", "the largest standard deviation of an output here")
        return Choice(np.arange(len(readings)), readings, doubts=[ONE_ANSWER] if all_alike(readings) else [])

    def succeeded(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        return self.figures(readings, aims)["shift"] >= self.amount

    def scores(self, outputs: Tensors, raw: Tensors, aims: Tensor) -> Tensor:
        values, ahead = (each[self.output].flatten(1)[:, self.elements] for each in (outputs, raw))
        change = GAIN * (values - aims) / self.amount
        sign = values.new_tensor(-1.0 if self.goal == "lower" else 1.0)
        if self.goal == "shift":  # set out towards the other inputs' values, where a bounded output has room
            inwards = (values.new_tensor(self.middle) >= aims) * 2.0 - 1
            sign = (change.detach() + 0.01 * inwards).sign()
        # All elements are pushed at first, and then more and more only the one that has moved most.
        moved = steered(sign * change, sign * GAIN * ahead / self.amount)
        return two_classes(steered(moved.amax(1), moved.logsumexp(1)) - GAIN)

    def figures(self, readings: np.ndarray, aims: np.ndarray) -> dict[str, np.ndarray]:
        change = readings.astype(np.float64) - aims
        shift = {"shift": np.abs(change), "raise": change, "lower": -change}[self.goal].max(1)
        return {"shift": shift} | ({"value": readings[:, 0]} if readings.shape[1] == 1 else {})

    @property
    def aim(self) -> str:
        verb = {"shift": "moves", "raise": "rises", "lower": "falls"}[self.goal]
        return f"an output that {verb} by {self.amount:.4g} or more"
