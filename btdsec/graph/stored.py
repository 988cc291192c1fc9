"""Where a kernel read a matrix of weights, and how that matrix became a constant of the graph.

Nothing here grows with the number of weights, unless a compiler has scattered a layer's one by one.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from btdsec.tracer.arrays import distinct

Move = tuple[Literal["reshape", "transpose"], tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class WeightAddresses:
    """The weight in a row and a column lies at first[row] + relative[column], in the memory of one kernel call.

    A row is an output channel, so all of its weights share whatever factor is folded into them.
    """

    first: np.ndarray
    relative: np.ndarray  # one row, or one for each row where the packing has no pattern

    @staticmethod
    def of(addresses: np.ndarray) -> WeightAddresses:
        """The shortest form of a whole matrix of addresses."""
        relative = addresses - addresses[:, :1]
        return WeightAddresses(
            addresses[:, 0].copy(), relative[:1].copy() if (relative == relative[0]).all() else relative
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.first), self.relative.shape[1]

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest address and the highest."""
        return int((self.first + self.relative.min(1)).min()), int((self.first + self.relative.max(1)).max())

    @property
    def has_repeats(self) -> bool:
        """Whether some of its first rows share a weight."""
        some = self.at(np.arange(min(self.shape[0], 64)), np.arange(min(self.shape[1], 256)))
        return len(distinct(some)) < some.size

    def at(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The addresses of every pair of these rows and columns."""
        return (
            self.first[rows, None]
            + self.relative[np.ix_(rows if len(self.relative) > 1 else np.zeros(1, int), columns)]
        )


@dataclass(frozen=True)
class Stored:
    addresses: WeightAddresses
    moves: tuple[Move, ...] = ()  # from the matrix to the constant

    def moved(self, move: Move) -> Stored:
        return replace(self, moves=(*self.moves, move))

    def in_another_call(self) -> Stored:
        """The same addresses under a new identity, which is what ties them to a call."""
        return replace(self, addresses=replace(self.addresses))

    def positions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The flat indices, in the constant, of every pair of these rows and columns."""
        shape: tuple[int, ...] = self.addresses.shape
        indices = rows[:, None] * shape[1] + columns
        for kind, argument in self.moves:
            if kind == "reshape":
                shape = argument
            else:
                coordinates, shape = np.unravel_index(indices.ravel(), shape), tuple(shape[axis] for axis in argument)
                indices = np.ravel_multi_index([coordinates[axis] for axis in argument], shape)
        return indices.reshape(len(rows), len(columns))
