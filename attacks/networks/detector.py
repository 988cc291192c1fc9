"""Scores and boxes at many anchors. The goal is to `hide` every detection, or to `fabricate` a new one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.networks.anchors import Anchors, from_graph, tables
from btdsec.attacks.networks.base import ONE_ANSWER, Choice, Context, Network, all_alike, steered, two_classes
from btdsec.attacks.networks.decoders import DECODERS
from btdsec.attacks.networks.ends import Outputs
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.notes import Notes
from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from btdsec.attacks.networks.base import Tensors

USUAL_THRESHOLD = 0.5
MOST_DETECTIONS, MOST_CANDIDATES = 100, 3000
SAME_OBJECT = 0.45  # the IoU above which the weaker of two boxes is suppressed
NEW_OBJECT = 0.1  # a new box shares less than this of its own area, or of the other's, with each clean box
NEAR = 2.0  # in log-odds: anchors this far below the threshold are pushed down too, lest they take over
BUSY = 0.5  # a share of the anchors that no detector fires on for noise
SCORE = 4  # the column of a reading


class Detector(Network):
    """A reading lists (x0, y0, x1, y1, score, class) by falling score, and an aim is the clean reading.

    Its first row is the best anchor, even below the threshold. Unused rows have score 0, and unknown corners are NaN.
    """

    kind = "detector"

    def __init__(self, settings: NetworkSettings, goal: str, context: Context, notes: Notes) -> None:
        super().__init__(settings, goal, context, notes)
        self.threshold = settings.threshold or USUAL_THRESHOLD
        self.found_in_graph = False
        self.own = _own_decoder(settings.decoder)
        self.anchors = None if self.own else self._find_anchors(notes)
        if settings.threshold is None:
            notes.assume("network.threshold", self.threshold, "a usual least score; the application has its own")

    @property
    def has_boxes(self) -> bool:
        return self.anchors is None or self.anchors.boxes is not None

    def _find_anchors(self, notes: Notes) -> Anchors:
        stated, size = self.settings.decoder, self.context.size
        if stated is not None:
            return DECODERS[stated](self.ends, size) or self.refuse(f"those of network.decoder={stated}")
        if self.settings.output is None and self.settings.elements is None:
            for name, decoder in DECODERS.items():
                if found := decoder(self.ends, size):
                    boxes = "its usual anchors" if found.boxes else "unknown anchors, so no box is drawn"
                    notes.assume("network.decoder", name, f"the outputs have that family's form, with {boxes}")
                    return found
        allowed = self._allowed()
        found = from_graph(self.ends, allowed)
        self.found_in_graph = found is not None
        if found is None and self.settings.output is not None:
            found = Anchors(allowed[:, None], logits=not self.ends.probability[allowed].all())
        if found is None or len(found.scores) == 1:
            self.refuse("scores that btdsec can find (network.output or network.decoder can say where they are)")
        reason = f"{found.scores.size} outputs were taken for scores, and no box is drawn"
        notes.assume("network.decoder", "none", reason)
        return found

    def _allowed(self) -> np.ndarray:
        """The positions in `network.output` and, of its channels, in `network.elements`."""
        if self.settings.output is None and self.settings.elements is None:
            return np.arange(len(self.ends.quiet))
        output = self.only_output(list(range(len(self.ends.shapes))), "scores", Notes())
        table = next((t.positions for t in tables(self.ends, self.context.size) if t.output == output), None)
        if table is None or table.shape[1] == 1:
            table = self.ends.positions[output].reshape(1, -1)
        return table[:, self.elements_of(table.shape[1])].ravel()

    def _decoded(self, outputs: Tensors) -> tuple[Tensor, np.ndarray]:
        """Each anchor's confidence in each class, and its box."""
        if self.anchors is None:
            corners, scores = self._ask_own(outputs)
            return scores, corners.detach().cpu().numpy()
        values = _joined(outputs)
        if self.anchors.boxes is None:
            return self.anchors.confidence(values), np.full((len(values), len(self.anchors.scores), 4), np.nan)
        return self.anchors.confidence(values), np.stack(list(map(self.anchors.boxes, values.detach().cpu().numpy())))

    def _ask_own(self, outputs: Tensors) -> tuple[Tensor, Tensor]:
        try:
            corners, scores = self.own(outputs, self.context.size)  # type: ignore[misc]
            scores = scores.reshape(*corners.shape[:2], -1)
            if corners.shape != (len(outputs[0]), scores.shape[1], 4) or not 0 <= scores.min() <= scores.max() <= 1:
                raise ValueError("its results have another shape or range")
        except Exception as cause:  # it is the user's code
            raise InputError(
                f"network.decoder={self.settings.decoder} failed: {cause}\nIt takes (outputs, (height, width)), and "
                "returns tensors: corners [batch, anchors, 4] and scores [batch, anchors] from 0 to 1."
            ) from cause
        return corners, scores

    def read(self, outputs: Outputs) -> np.ndarray:
        import torch
        from torchvision.ops import batched_nms

        confidence, corners = self._decoded(tuple(torch.tensor(output).float() for output in outputs))
        readings = np.zeros((len(corners), MOST_DETECTIONS, 6))
        for reading, each, boxes in zip(readings, confidence, torch.from_numpy(corners).float(), strict=True):
            scores, classes = each.max(1)
            kept = scores.topk(int((scores >= self.threshold).sum().clamp(1, MOST_CANDIDATES))).indices
            if self.has_boxes:
                kept = kept[batched_nms(boxes[kept], scores[kept], classes[kept], SAME_OBJECT)]
            kept = kept[:MOST_DETECTIONS]
            reading[: len(kept)] = torch.column_stack([boxes[kept], scores[kept], classes[kept]]).numpy()
        return readings

    def choose(self, readings: np.ndarray, data: Dataset, notes: Notes) -> Choice:
        counts, top = self._counts(readings), readings[:, 0, SCORE]
        room = MOST_DETECTIONS if self.has_boxes else 1  # without boxes, only a first detection is surely new
        rows = np.flatnonzero(counts > 0 if self.goal == "hide" else counts < room)
        if not len(rows) and self.goal == "hide":
            raise InputError(
                f"No detection reaches network.threshold={self.threshold:g}, so there is nothing to hide: the best "
                f"score is {top.max():.3g}. Lower the threshold, give images with objects, or check data.scale."
            )
        if not len(rows):
            raise InputError(
                "Every image has detections already, and a new one could not be told from those. "
                "Give images with none, raise network.threshold, or name a network.decoder."
            )
        doubts = [ONE_ANSWER] if all_alike(readings) else []
        if self._share_fired_by_noise() > BUSY:
            doubts.append("most anchors fire on noise, so the scores may be misread (set network.decoder or .output)")
        return Choice(rows, readings[rows], doubts=doubts)

    def _share_fired_by_noise(self) -> float:
        import torch

        confidence, _ = self._decoded(tuple(torch.tensor(output[:1]).float() for output in self.ends.probes))
        return float((confidence.amax(2) >= self.threshold).float().mean())

    def _counts(self, readings: np.ndarray) -> np.ndarray:
        return (readings[..., SCORE] >= self.threshold).sum(1)

    def _is_new(self, boxes: np.ndarray, clean: np.ndarray) -> np.ndarray:
        """Whether each of `boxes` lies apart from every detection in the reading `clean`."""
        first, second = boxes[:, None, :4], clean[None, clean[:, SCORE] >= self.threshold, :4]
        shared = (np.minimum(first, second)[..., 2:] - np.maximum(first, second)[..., :2]).clip(0).prod(2)
        areas = [(each[..., 2:] - each[..., :2]).prod(2) for each in (first, second)]
        return (shared < NEW_OBJECT * np.minimum(*areas)).all(1)

    def succeeded(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        return (self._deciding_scores(readings, aims) >= self.threshold) == (self.goal == "fabricate")

    def _deciding_scores(self, readings: np.ndarray, aims: np.ndarray) -> np.ndarray:
        if self.goal == "hide":
            return readings[:, 0, SCORE]
        pairs = zip(readings, aims, strict=True)
        return np.array([(reading[:, SCORE] * self._is_new(reading, clean)).max() for reading, clean in pairs])

    def scores(self, outputs: Tensors, raw: Tensors, aims: Tensor) -> Tensor:
        if self.anchors is None:
            confidence = self._decoded(outputs)[0].double()
            odds = ((confidence + 1e-30).log() - (1 - confidence + 1e-9).log()).float()
        else:
            odds = self.anchors.log_odds(_joined(outputs), _joined(raw))
        leads = odds - math.log(self.threshold / (1 - self.threshold))
        if self.goal == "hide":
            top = leads.flatten(1).amax(1)
            return two_classes(-steered(top, top + (leads + NEAR).relu().flatten(1).sum(1)))
        cleans = aims.expand(len(leads), -1, -1).cpu().numpy()
        new = np.stack(list(map(self._is_new, self._decoded(outputs)[1], cleans)))
        leads = (leads - 100 * leads.new_tensor(~new)[..., None]).flatten(1)
        return two_classes(steered(leads.amax(1), leads.logsumexp(1)))

    def figures(self, readings: np.ndarray, aims: np.ndarray) -> dict[str, np.ndarray]:
        return {"top_score": readings[:, 0, SCORE], "detections": self._counts(readings)}

    def record(self) -> dict[str, Any]:
        return super().record() | {"scores_from_graph": self.found_in_graph}

    def sites(self, aims: np.ndarray) -> np.ndarray | None:
        return (aims[:, 0, :2] + aims[:, 0, 2:4]) / 2 if self.goal == "hide" and self.has_boxes else None

    @property
    def aim(self) -> str:
        if self.goal == "hide":
            return f"an image in which no detection reaches a score of {self.threshold:.3g}"
        return f"a detection with a score of {self.threshold:.3g} or more, where there was none"


def _own_decoder(name: str | None) -> Callable[..., Any] | None:
    if name is None or name in DECODERS:
        return None
    from hydra.utils import get_method

    try:
        return get_method(name)
    except (ImportError, ValueError) as cause:
        raise InputError(
            f"network.decoder={name} cannot be imported. Choose one of {', '.join(DECODERS)}, or name a function "
            "on PYTHONPATH, such as my_module.decode."
        ) from cause


def _joined(outputs: Tensors) -> Tensor:
    import torch

    return torch.cat([output.flatten(1).float() for output in outputs], 1)
