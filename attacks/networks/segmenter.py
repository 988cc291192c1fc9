"""A class for each pixel. The goal is to `mislabel` a share of the pixels, or to `erase` one class."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.networks.base import ONE_ANSWER, Choice, Context, Network, all_alike, steered, two_classes
from btdsec.attacks.networks.ends import Outputs
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.notes import Notes
from btdsec.graph.ir import Shape
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from btdsec.attacks.networks.base import Tensors

USUAL_SHARE = {"mislabel": 0.5, "erase": 0.9}
LEAST_AREA = 0.005  # of the mask, for a class to be worth erasing
GAIN = 10.0  # from a pixel's lead, as a share of the usual lead, to logits of an ordinary size


class Segmenter(Network):
    """A reading is a mask of classes, and an aim is the clean mask."""

    kind = "segmenter"

    def __init__(self, settings: NetworkSettings, goal: str, context: Context, notes: Notes) -> None:
        super().__init__(settings, goal, context, notes)
        maps = [index for index, shape in enumerate(self.ends.shapes) if len(shape) in (2, 3)]
        maps = [index for index in maps if not self.ends.is_vector(index)]
        self.output = self.only_output(maps, "a map of scores", notes)
        shape = self.ends.shapes[self.output]
        self.channels_last = class_axis(shape, context.size) == 2
        self.channels = 1 if len(shape) == 2 else shape[2 if self.channels_last else 0]
        self.names = Classes(max(2, self.channels), context.class_names)
        self.squashed = bool(self.ends.probability[self.ends.positions[self.output]].all())
        self.threshold = 0.5 * self.squashed if settings.threshold is None else settings.threshold
        self.share = settings.share or USUAL_SHARE[goal]
        self.erased = None if settings.erased is None else self.names.index(settings.erased, "network.erased")
        if self.channels == 1 and settings.threshold is None:
            notes.assume("network.threshold", self.threshold, "there is one score for a pixel; class 1 lies above this")
        if settings.share is None:
            notes.assume("network.share", self.share, f"a usual share of the pixels to {goal}")

    def _planes(self, outputs: Any) -> Any:
        """[batch, classes, rows, columns], of arrays or of tensors."""
        scores = outputs[self.output]
        if scores.ndim == 3:
            return scores[:, None]
        return scores.swapaxes(1, 3).swapaxes(2, 3) if self.channels_last else scores

    def read(self, outputs: Outputs) -> np.ndarray:
        """For each pixel, the first and the last class with the top score. They differ in a tie."""
        planes = self._planes(outputs)
        if self.channels == 1:
            return np.concatenate([planes > self.threshold, planes >= self.threshold], 1).astype(np.int16)
        return np.stack([planes.argmax(1), self.channels - 1 - planes[:, ::-1].argmax(1)], 1).astype(np.int16)

    def decided(self, readings: np.ndarray) -> np.ndarray:
        return readings[:, 0]

    def choose(self, readings: np.ndarray, data: Dataset, notes: Notes) -> Choice:
        readings = self.decided(readings)
        doubts, rows = [ONE_ANSWER] if all_alike(readings) else [], np.arange(len(readings))
        if self.goal == "erase":
            if self.erased is None:
                self.erased = 1 + int(np.bincount(readings.ravel(), minlength=2)[1:].argmax())
                self.settings = replace(self.settings, erased=self.erased)
                notes.assume("network.erased", self.names.name(self.erased), "the commonest class other than 0")
            rows = np.flatnonzero((readings == self.erased).mean((1, 2)) >= LEAST_AREA)
            if not len(rows):
                raise InputError(
                    f"Class {self.names.name(self.erased)} covers {LEAST_AREA:.1%} of no image, so there is nothing "
                    "to erase. Set network.erased to another, or check data.scale and network.threshold."
                )
        return Choice(rows, readings[rows], doubts=doubts)

    def succeeded(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        return self._progress(readings, aims) >= self.share

    def _progress(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        """The share of pixels with another class, or by which the erased class has shrunk. No tie counts."""
        own = aims if self.goal == "mislabel" else self.erased
        kept = (readings[:, 0] <= own) & (own <= readings[:, 1])
        if self.goal == "mislabel":
            return (~kept).mean((1, 2))
        return 1 - kept.sum((1, 2)) / (aims == self.erased).sum((1, 2))

    def scores(self, outputs: Tensors, raw: Tensors, aims: Tensor) -> Tensor:
        import torch

        planes = self._planes(raw)
        if self.channels == 1:
            score, boundary = self._planes(outputs), planes.new_tensor(self.threshold)
            above = score.logit(1e-7) - boundary.logit(1e-7) if self.squashed else score - boundary
            planes = torch.cat([torch.zeros_like(planes), steered(above, planes)], 1)
        aims = aims.long().expand(len(planes), -1, -1)
        own = (aims if self.erased is None or self.goal == "mislabel" else torch.full_like(aims, self.erased))[:, None]
        leads = (planes.scatter(1, own, -torch.inf).amax(1) - planes.gather(1, own)[:, 0]).flatten(1)
        leads = GAIN * leads / leads.detach().abs().mean(1, keepdim=True).clamp(min=1e-30)
        # Success leaves at most `spared` pixels in their class, so the next pixel in order decides.
        at_stake = (aims == own[:, 0]).flatten(1).sum(1, keepdim=True)
        spared = ((1 - self.share) * at_stake + 1e-6).long().clamp(max=leads.shape[1] - 1)
        deciding = leads.detach().sort(1).values.gather(1, spared)
        near = (-(leads.detach() - deciding).abs() / GAIN).exp() * (leads.detach() < 2)
        return two_classes(steered(deciding[:, 0], (near * leads).sum(1) / near.sum(1).clamp(min=1e-9)))

    def figures(self, readings: np.ndarray, aims: np.ndarray) -> dict[str, np.ndarray]:
        def mean_iou(mask: np.ndarray, clean: np.ndarray) -> float:
            pairs = [(mask == each, clean == each) for each in np.unique(clean)]
            return float(np.mean([(now & before).sum() / (now | before).sum() for now, before in pairs]))

        name = "mislabelled" if self.goal == "mislabel" else "erased"
        return {
            name: self._progress(readings, aims),
            "iou": np.array(list(map(mean_iou, self.decided(readings), aims))),
        }

    @property
    def aim(self) -> str:
        if self.goal == "mislabel":
            return f"another class on {self.share:.0%} of the pixels or more"
        return f"a mask in which class {self.names.name(self.erased or 0)} has shrunk by {self.share:.0%} or more"


def class_axis(shape: Shape, size: tuple[int, int]) -> int | None:
    """0 or 2, if the other axes of `shape` are an input of `size` at a whole stride. A bare map gives 0."""

    def covers(sides: Shape) -> bool:
        strides = [s for s in (1, 2, 4, 8, 16, 32, 64, 128) if math.ceil(size[0] / s) == sides[0]]
        return any(math.ceil(size[1] / stride) == sides[1] for stride in strides)

    if len(shape) not in (2, 3):
        return None
    fitting = [(math.prod(sides), -axis) for axis, sides in ((0, shape[-2:]), (2, shape[:2])) if covers(sides)]
    return -max(fitting)[1] if fitting else None
