"""Each family's outputs, written out by hand for one object, decode to that object's box and score."""

import numpy as np
import pytest

from btdsec.attacks.networks.base import Context
from btdsec.attacks.networks.detector import Detector
from btdsec.attacks.networks.ends import Ends
from btdsec.attacks.networks.proposal import propose
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.notes import Notes

SIZE = (128, 192)
GRIDS = [(16, 24), (8, 12), (4, 6)]
CELLS = 16 * 24 + 8 * 12 + 4 * 6
CELL = 16 * 24 + 2 * 12 + 3  # row 2 and column 3 at stride 16, whose centre is (56, 40)
LOGIT = np.log(9)  # of 0.9


def noise(*shape):
    return np.random.default_rng(0).normal(0, 0.1, shape)


def retinaface(seen):
    outputs = []
    for grid in GRIDS[::-1]:
        scores, boxes = np.ones((4, *grid)) * [[[0.99]], [[0.99]], [[0.01]], [[0.01]]], noise(8, *grid)
        if seen and grid == (8, 12):
            scores[[1, 3], 2, 3], boxes[4:, 2, 3] = (0.1, 0.9), (0.25, 0, 0, np.log(0.5))
        outputs += [scores, boxes, noise(20, *grid)]
    return outputs, [40, 24, 104, 56]


def ssd_logits(seen):
    scores, boxes = np.tile([3.0, -3], (2 * CELLS, 1)), noise(2 * CELLS, 4)
    if seen:
        scores[2 * CELL], boxes[2 * CELL] = (0, LOGIT), (2.5, 0, 0, 5 * np.log(0.5))
    return [boxes, scores, noise(2 * CELLS, 10)], [40, 24, 104, 56]


def blazeface(seen):
    count, anchor = 2 * 16 * 24 + 6 * 8 * 12, 2 * 16 * 24 + 6 * (2 * 12 + 3)
    scores, boxes = np.full((count, 1), -5.0), noise(count, 16)
    if seen:
        scores[anchor], boxes[anchor, :4] = LOGIT, (16, 0, 64, 32)
    return [boxes, scores], [40, 24, 104, 56]


def yolo5(seen):
    rows = np.tile([90, 60, 9, 9, 0.01, 0.6, 0.3], (3 * CELLS, 1))
    if seen:
        rows[7] = (72, 40, 64, 32, 0.9, 0.1, 1)
    return [rows], [40, 24, 104, 56]


def yolo8(seen):
    rows = np.tile([90, 60, 9, 9, 0.01, 0.02], (CELLS, 1))
    if seen:
        rows[7] = (72, 40, 64, 32, 0.1, 0.9)
    return [rows.T], [40, 24, 104, 56]


def yolox(seen):
    rows = np.tile([0.5, 0.5, 1.5, 1.5, 0.01, 0.6], (CELLS, 1))
    if seen:
        rows[CELL] = (1.5, 0.5, np.log(4), np.log(2), 0.9, 1)
    return [rows], [40, 24, 104, 56]


def yolo_heads(seen):
    maps = [np.full((3 * 7, *grid), -5.0) for grid in GRIDS]
    if seen:
        maps[1][7:14, 2, 3] = (0, 0, 0, 0, LOGIT, -9, 30)
    return maps, [56 - 31, 40 - 22.5, 56 + 31, 40 + 22.5]


@pytest.mark.parametrize("family", [retinaface, ssd_logits, blazeface, yolo5, yolo8, yolox, yolo_heads])
def test_a_family_is_recognised_and_decoded(family):
    (quiet, _), (seen, box) = family(False), family(True)
    context = Context(Ends(tuple(each[None].astype(np.float32) for each in quiet)), SIZE)
    assert propose(context, None, None).kind == "detector"
    (reading,) = Detector(NetworkSettings(), "hide", context, Notes()).read(tuple(each[None] for each in seen))
    assert reading[0, :5] == pytest.approx([*box, 0.9], abs=1e-3) and not reading[1:].any()
