"""Which vertices of a large directed graph can be reached from some others."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csgraph, csr_array

Vertices = Sequence[int] | np.ndarray


def reached_from_last(graph: csr_array) -> np.ndarray:
    """A mask over all vertices but the last, which stands for the starts and has an edge to each."""
    size = graph.shape[0] - 1
    found = np.zeros(size + 1, bool)
    found[csgraph.breadth_first_order(graph, size, return_predecessors=False)] = True
    return found[:size]


def reached(size: int, tails: Vertices, heads: Vertices, starts: Vertices) -> np.ndarray:
    """Per vertex, whether it is one of the starts, or edges lead there from one."""
    if not len(starts):
        return np.zeros(size, bool)
    edges = np.append(tails, np.full(len(starts), size)).astype(int), np.append(heads, starts).astype(int)
    return reached_from_last(csr_array((np.ones(len(edges[0])), edges), shape=(size + 1, size + 1)))
