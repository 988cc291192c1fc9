"""From a detector's outputs to boxes, for the published families. Each gives None if the outputs are not its own.

The anchors' sizes live in the application, not in the binary, so they are each family's published defaults.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from btdsec.attacks.networks.anchors import Anchors, AnchorTable, Boxes, Size, class_scores, joined, tables
from btdsec.attacks.networks.ends import Ends

Levels = dict[int, Sequence[float]]  # for each stride, the sides of the square anchors at a cell
SSD_PRIORS: list[Levels] = [
    {8: (16, 32), 16: (64, 128), 32: (256, 512)},  # RetinaFace in PyTorch
    {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)},  # UltraFace, YuNet
]
SSD_VARIANCES = (0.1, 0.2)
RETINAFACE: Levels = {8: (32, 16), 16: (128, 64), 32: (512, 256)}
BLAZEFACE: list[Levels] = [{8: (1,) * 2, 16: (1,) * 6}, {16: (1,) * 2, 32: (1,) * 6}, {4: (1,)}]
YOLO = {8: (10, 13, 16, 30, 33, 23), 16: (30, 61, 62, 45, 59, 119), 32: (116, 90, 156, 198, 373, 326)}


def ssd(ends: Ends, size: Size) -> Anchors | None:
    """A list of scores beside a list of boxes, or such a pair of maps for each stride, as in RetinaFace."""
    everything = tables(ends, size)
    grids = list(dict.fromkeys(table.grid for table in everything))
    pairs = [_scores_and_boxes(ends, [table for table in everything if table.grid == grid]) for grid in grids]
    if not pairs or None in pairs or (None in grids and len(grids) > 1):
        return None
    levels = [pair for pair in pairs if pair]
    parts = [class_scores(ends, scores, 1 if boxes.grid is None else boxes.columns // 4) for scores, boxes in levels]
    if grids == [None]:
        return joined(parts, _listed_boxes(ends, levels[0][1].positions[:, :4], size))
    strides = [_stride(boxes, size) for _, boxes in levels]
    if sorted(strides) != sorted(RETINAFACE) or any(boxes.columns != 8 for _, boxes in levels):
        return joined(parts, None)
    offsets = np.concatenate([boxes.positions.reshape(-1, 4) for _, boxes in levels])
    # These anchors are laid around the middle of a first cell of 16 pixels, whatever the stride.
    priors = np.concatenate([_priors({s: RETINAFACE[s]}, size) + np.array([8 - s / 2] * 2 + [0, 0]) for s in strides])
    return joined(parts, lambda values: _from_offsets(values[offsets], priors, (1, 1)))


def blazeface(ends: Ends, size: Size) -> Anchors | None:
    """One logit for each anchor, and a box and key points in pixels from its centre. Either may come in two parts."""
    lists = sorted((table for table in tables(ends, size) if table.grid is None), key=lambda table: -table.rows)
    scores = [table.positions for table in lists if table.columns == 1]
    boxes = [table.positions[:, :4] for table in lists if table.columns > 4 and table.columns % 2 == 0]
    if not scores or list(map(len, scores)) != list(map(len, boxes)):
        return None
    positions, offsets = np.concatenate(scores), np.concatenate(boxes)
    for priors in (_priors(levels, size) for levels in BLAZEFACE):
        if len(priors) == len(positions):
            centres, logits = priors[:, :2], not ends.probability[positions].all()
            return Anchors(
                positions,
                logits=logits,
                boxes=lambda values: _corners(values[offsets[:, :2]] + centres, values[offsets[:, 2:]]),  # noqa: B023
            )
    return None


def yolo(ends: Ends, size: Size) -> Anchors | None:
    """One list in which each anchor has a box and its scores, or the heads' own maps with three anchors to a cell."""
    everything, cells = tables(ends, size), _priors({stride: (stride,) for stride in YOLO}, size)
    for table in everything:
        if table.grid is None and table.columns > 4 and table.rows in (len(cells), 3 * len(cells)):
            # From version 8 on, the anchors run along the last axis and there is no objectness.
            has_objectness = table.columns > 5 and ends.shapes[table.output][-1] != table.rows
            return _yolo_list(ends, table.positions, cells, has_objectness)
    widths = {table.columns for table in everything}
    if len(widths) != 1 or (width := widths.pop()) % 3 or width < 18:
        return None
    if any(table.grid is None or _stride(table, size) not in YOLO for table in everything):
        return None
    rows = np.concatenate([table.positions.reshape(-1, width // 3) for table in everything])
    strides = [_stride(table, size) for table in everything]
    priors = np.concatenate([_priors({stride: (stride,) * 3}, size) for stride in strides])
    sides = np.concatenate([np.resize(YOLO[s], (3 * t.rows, 2)) for s, t in zip(strides, everything, strict=True)])
    logits = not ends.probability[rows].all()

    def boxes(values: np.ndarray) -> np.ndarray:
        twice = 1 + np.tanh(values[rows[:, :4]] / 2) if logits else 2 * values[rows[:, :4]]  # twice the sigmoid
        return _corners(priors[:, :2] + (twice[:, :2] - 1) * priors[:, 2:], twice[:, 2:] ** 2 * sides)

    return Anchors(rows[:, 5:], objectness=rows[:, 4], logits=logits, boxes=boxes)


DECODERS: dict[str, Callable[[Ends, Size], Anchors | None]] = {
    "blazeface": blazeface,
    "yolo": yolo,
    "ssd": ssd,
    "retinaface": ssd,
}


def _yolo_list(ends: Ends, rows: np.ndarray, cells: np.ndarray, has_objectness: bool) -> Anchors | None:
    if not ends.probability[rows[:, 4:]].all():
        return None
    centres = ends.quiet[rows[:, 0]]
    in_pixels, unplaced = centres.max() > 8, len(rows) == len(cells) and has_objectness

    def boxes(values: np.ndarray) -> np.ndarray:
        centre, sides = values[rows[:, :2]], values[rows[:, 2:4]]
        if in_pixels:
            return _corners(centre, sides)
        if unplaced:  # YOLOX leaves the grid to the application
            return _from_offsets(np.hstack([centre - 0.5, sides]), cells, (1, 1))
        extent = cells[:, :2].max(0) + min(YOLO) / 2
        return _corners(centre * extent, sides * extent)

    objectness = rows[:, 4] if has_objectness else None
    return Anchors(rows[:, 4 + has_objectness :], objectness=objectness, boxes=boxes)


def _scores_and_boxes(ends: Ends, level: list[AnchorTable]) -> tuple[AnchorTable, AnchorTable] | None:
    """Among tables of one grid. Landmarks and the like may lie beside the two."""
    if len({table.rows for table in level}) != 1:
        return None
    probable = [table for table in level if ends.probability[table.positions].all()]
    pairs = []
    for boxes in level:
        listed = boxes.grid is None
        per_row = 1 if listed else boxes.columns // 4
        if boxes.columns in (4, 14) if listed else boxes.columns % 4 == 0:  # 14: with five landmarks
            others = [table for table in probable or level if table is not boxes and table.columns % per_row == 0]
            # Ten numbers for each anchor are five landmarks, if there is anything else to take for the scores.
            others = [table for table in others if table.columns != 10 * per_row] or others
            pairs += [(scores, boxes) for scores in others]
    # Of pairs that fit, the likeliest has its boxes outside any sigmoid, in the narrowest table with several classes.
    return min(
        pairs,
        key=lambda pair: (
            any(pair[1] is table for table in probable),
            np.median(ends.quiet[pair[0].positions].min(1)) > -1 and not probable,
            pair[1].columns,
            -pair[0].columns,
        ),
        default=None,
    )


def _listed_boxes(ends: Ends, offsets: np.ndarray, size: Size) -> Boxes | None:
    quiet = ends.quiet[offsets]
    if np.mean(quiet[:, 2:] > quiet[:, :2]) > 0.99:  # the binary has made corners of them already
        scale = 1 if quiet.max() > 8 else np.tile(size[::-1], 2)
        return lambda values: values[offsets] * scale
    priors = next((each for levels in SSD_PRIORS if len(each := _priors(levels, size)) == len(offsets)), None)
    return None if priors is None else lambda values: _from_offsets(values[offsets], priors, SSD_VARIANCES)


def _stride(table: AnchorTable, size: Size) -> int:
    return 2 ** round(math.log2(size[0] / (table.grid or size)[0]))


def _priors(levels: Levels, size: Size) -> np.ndarray:
    """[anchors, 4] as centre and sides, by stride, row, column and anchor."""
    parts = []
    for stride, sides in levels.items():
        rows, columns = ((np.arange(math.ceil(length / stride)) + 0.5) * stride for length in size)
        y, x, side = np.meshgrid(rows, columns, sides, indexing="ij")
        parts.append(np.stack([x, y, side, side], -1).reshape(-1, 4))
    return np.concatenate(parts)


def _from_offsets(offsets: np.ndarray, priors: np.ndarray, variances: tuple[float, float]) -> np.ndarray:
    centres = priors[:, :2] + offsets[:, :2] * variances[0] * priors[:, 2:]
    return _corners(centres, priors[:, 2:] * np.exp((offsets[:, 2:] * variances[1]).clip(max=10)))


def _corners(centres: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return np.hstack([centres - sides / 2, centres + sides / 2])
