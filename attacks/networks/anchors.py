"""Where a detector keeps its scores. An *anchor* is one place at which it may report an object."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from btdsec.attacks.networks.base import steered
from btdsec.attacks.networks.ends import Ends
from btdsec.attacks.networks.segmenter import class_axis

if TYPE_CHECKING:
    from torch import Tensor

SATURATED = 15  # log-odds beyond which float32 cannot tell a probability from 1
Size = tuple[int, int]  # height, width
Boxes = Callable[[np.ndarray], np.ndarray]  # from one image's value at each position, to [anchors, 4] corners in pixels


@dataclass(frozen=True)
class Anchors:
    """The arrays hold positions (see `Ends`), with one row for each anchor."""

    scores: np.ndarray  # [anchors, classes], without any background class
    background: np.ndarray | None = None  # if the classes share a softmax with one
    objectness: np.ndarray | None = None  # if that multiplies the classes' scores
    logits: bool = False  # the application applies the softmax or the sigmoid
    boxes: Boxes | None = None

    def confidence(self, values: Tensor) -> Tensor:
        """[batch, anchors, classes] from 0 to 1, from [batch, positions]."""
        scores = values[:, self.scores]
        if self.logits and self.background is not None:
            return (scores - scores.logsumexp(2, True).logaddexp(values[:, self.background, None])).exp()
        scores = scores.sigmoid() if self.logits else scores
        if self.objectness is None:
            return scores
        present = values[:, self.objectness, None]
        return scores * (present.sigmoid() if self.logits else present)

    def log_odds(self, values: Tensor, raw: Tensor) -> Tensor:
        """The logit of `confidence`, with a gradient that does not vanish where the detector is sure."""
        ahead = raw[:, self.scores]
        if self.background is not None:
            ahead = ahead - raw[:, self.background, None]
        if self.objectness is not None:
            ahead = ahead.minimum(raw[:, self.objectness, None])
        odds = self.confidence(values).logit(1e-7)
        # A query attack goes by the value. Where that has rounded to its limit, the background's may still move.
        return steered(odds + 0.01 * ahead * (odds.abs() > SATURATED), ahead)


@dataclass(frozen=True)
class AnchorTable:
    """One output, with a row for each anchor or for each cell of a grid."""

    output: int
    positions: np.ndarray  # [rows, columns]
    grid: Size | None

    @property
    def rows(self) -> int:
        return self.positions.shape[0]

    @property
    def columns(self) -> int:
        return self.positions.shape[1]


def tables(ends: Ends, size: Size) -> list[AnchorTable]:
    found = []
    for output, positions in enumerate(ends.positions):
        if positions.ndim == 4 and class_axis(positions.shape[1:], size) == 2:  # [anchors, rows, columns, fields]
            positions = np.concatenate(list(positions), 2)
        if positions.ndim == 3 and (axis := class_axis(positions.shape, size)) is not None:
            cells = np.moveaxis(positions, axis, 2)
            found.append(AnchorTable(output, cells.reshape(-1, cells.shape[2]), (cells.shape[0], cells.shape[1])))
        elif positions.squeeze().ndim in (1, 2):
            rows = positions.reshape(positions.squeeze().shape[0], -1)
            found.append(AnchorTable(output, rows if len(rows) >= rows.shape[1] else rows.T, None))
    return found


def class_scores(ends: Ends, table: AnchorTable, per_row: int) -> Anchors:
    """The scores in a table with `per_row` anchors to a row, whose columns run by anchor or by class."""
    logits, classes = not ends.probability[table.positions].all(), table.columns // per_row
    by_anchor = table.positions.reshape(-1, classes)
    by_class = table.positions.reshape(-1, classes, per_row).transpose(0, 2, 1).reshape(-1, classes)
    for rows in (by_anchor, by_class) if classes > 1 else ():
        quiet = ends.quiet[rows]
        if not logits and np.allclose(quiet.sum(1), 1, atol=1e-3):
            return _without_background(ends, rows, logits)
        # Where there is nothing to find, a softmax has its background on top, and every sigmoid is off.
        if logits and any(np.mean((quiet.argmax(1) == end) & (quiet[:, end] > 0)) > 0.9 for end in (0, classes - 1)):
            return _without_background(ends, rows, logits)
    return Anchors(by_anchor, logits=logits)


def from_graph(ends: Ends, allowed: np.ndarray) -> Anchors | None:
    """Whichever `allowed` positions a last softmax writes, or failing that a last sigmoid, however they are moved."""
    positions = allowed[ends.groups[allowed] >= 0]
    if not len(positions):
        return None
    positions = positions[np.argsort(ends.groups[positions], kind="stable")]
    sizes = np.unique(ends.groups[positions], return_counts=True)[1]
    if (classes := sizes.max()) == 1:
        return Anchors(positions[:, None])
    rows = positions[np.repeat(sizes == classes, sizes)].reshape(-1, classes)
    whole = np.allclose(ends.quiet[rows].sum(1), 1, atol=1e-3)  # or else the background was cut off
    return _without_background(ends, rows, False) if whole else Anchors(rows)


def joined(parts: list[Anchors], boxes: Boxes | None) -> Anchors | None:
    """None if the parts do not keep their scores alike."""
    if len({(part.scores.shape[1], part.logits, part.background is None) for part in parts}) != 1:
        return None
    backgrounds = [part.background for part in parts if part.background is not None]
    background = np.concatenate(backgrounds) if backgrounds else None
    return Anchors(np.concatenate([part.scores for part in parts]), background, None, parts[0].logits, boxes)


def _without_background(ends: Ends, rows: np.ndarray, logits: bool) -> Anchors:
    """The background is the first class, unless noise is clearly put in the last."""
    column = -1 if np.mean(ends.quiet[rows].argmax(1) == rows.shape[1] - 1) > 0.9 else 0
    return Anchors(np.delete(rows, column, 1), rows[:, column], logits=logits)
