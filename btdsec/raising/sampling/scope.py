"""What a kernel's addresses mean: which are constants, and which are elements of which tensor."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from btdsec.graph.ir import FLOAT
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.sampling.sampled_tensor import Mismatch
from btdsec.raising.sampling.taps import Taps
from btdsec.tracer.summary.formulas.formula import Formula, Levels
from btdsec.tracer.symbolic.memory import Memory


@dataclass(frozen=True, eq=False)
class Region:
    address: int
    placed: Placed
    scattered: np.ndarray | None = None  # the address of each element, where there are gaps between them

    @property
    def end(self) -> int:
        size = self.placed.buffer.dtype.itemsize
        return self.address + self.placed.buffer.size * size if self.scattered is None else self.scattered[-1] + size

    @property
    def levels(self) -> Levels | None:
        """If its elements are integers that stand for real numbers, and no indices or masks."""
        dtype = self.placed.buffer.dtype
        if dtype.kind not in "iu" or self.placed.tensor.dtype != FLOAT:
            return None
        limits = np.iinfo(dtype)
        return Levels(self.address, int(self.end), dtype.itemsize, *(self.placed.bounds or (limits.min, limits.max)))

    def offsets(self, addresses: np.ndarray) -> np.ndarray:
        if self.scattered is None:
            return (addresses - self.address) // self.placed.buffer.dtype.itemsize
        return np.searchsorted(self.scattered, addresses)

    def indices(self, addresses: np.ndarray) -> np.ndarray:
        return self.placed.layout.indices(self.offsets(addresses))

    def taps(self, points: np.ndarray, formulas: Sequence[Formula]) -> Taps:
        """The formulas' own reads of this region."""
        owner = np.repeat(np.arange(len(formulas)), [len(formula.addresses) for formula in formulas])
        addresses = np.concatenate([formula.addresses for formula in formulas])
        weights = np.concatenate([formula.weights for formula in formulas])
        origins = np.concatenate([formula.origins for formula in formulas])
        own = (addresses >= self.address) & (addresses < self.end)
        return Taps(points, owner[own], self.indices(addresses[own]), weights[own], origins[own])


@dataclass(frozen=True)
class Scope:
    regions: tuple[Region, ...]
    constants: Memory
    zero_points: Collection[int] = ()  # those that the code was seen to take from levels

    def region(self, address: int) -> Region:
        for region in self.regions:
            if region.address <= address < region.end:
                return region
        raise Mismatch(f"it reads address {address:#x}, which holds neither an input nor a constant")

    def regions_read(self, formula: Formula) -> list[Region]:
        found, rest = [], formula.addresses
        while len(rest):
            found.append(self.region(int(rest[0])))
            rest = rest[rest >= found[-1].end]
        return found
