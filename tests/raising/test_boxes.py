"""The looseness of all maps at once is that of each map's own boxes."""

import numpy as np
import pytest

from btdsec.raising.search import boxes, shapes


@pytest.mark.parametrize("seed", range(4))
def test_runs_of_reads_give_the_same_boxes_as_single_reads(seed):
    rng, maps = np.random.default_rng(seed), list(shapes.maps(360))
    runs = (np.add.outer(rng.integers(0, 350, 3), np.arange(rng.integers(1, 11))) for _ in range(12))
    found = [boxes.Reads(element, np.unique(reads)) for element, reads in enumerate(runs)]
    low, high, counts = map(np.array, zip(*(boxes.boxes(layout, found) for layout in maps), strict=True))
    expected = boxes._looseness(np.array([m.shape for m in maps]), low.swapaxes(1, 2), high.swapaxes(1, 2), counts[0])
    np.testing.assert_array_equal(boxes.looseness(maps, found), expected)
