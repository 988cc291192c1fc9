"""A set of 32-bit words in a process's memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from btdsec.tracer.process.memory import ProcessMemory


class Words:
    """Those of `start, start + 4, ...` that the mask picks. It is trimmed so that it picks its first and last."""

    def __init__(self, start: int, mask: np.ndarray) -> None:
        self.size = int(np.count_nonzero(mask))
        first = int(mask.argmax()) if self.size else 0
        self.mask = mask[first : len(mask) - int(mask[::-1].argmax())] if self.size else mask[:0]
        self.start = start + 4 * first
        self.stop = self.start + 4 * len(self.mask)

    @staticmethod
    def run(start: int, count: int) -> Words:
        return Words(start, np.ones(count, bool))

    @staticmethod
    def union(parts: Sequence[Words]) -> Words:
        start, stop = min(part.start for part in parts), max(part.stop for part in parts)
        return Words(start, np.logical_or.reduce([part.within(start, stop) for part in parts]))

    def __len__(self) -> int:
        return self.size

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.flatnonzero(self.mask).astype(np.int32)

    def within(self, start: int, stop: int) -> np.ndarray:
        """Its mask over another span."""
        mask, low, high = np.zeros((stop - start) // 4, bool), max(start, self.start), min(stop, self.stop)
        if low < high:
            mask[(low - start) // 4 : (high - start) // 4] = self.mask[(low - self.start) // 4 :][: (high - low) // 4]
        return mask

    def touches(self, other: Words) -> bool:
        return self.start <= other.stop and other.start <= self.stop

    def overlaps(self, others: Iterable[Words]) -> bool:
        return any(self.touches(o) and (self.mask & o.within(self.start, self.stop)).any() for o in others)

    def without(self, others: Iterable[Words]) -> Words:
        mask = self.mask
        for other in filter(self.touches, others):
            mask = mask & ~other.within(self.start, self.stop)
        return self if np.count_nonzero(mask) == self.size else Words(self.start, mask)

    def read(self, memory: ProcessMemory) -> np.ndarray:
        span = memory.read(self.start, len(self.mask), np.float32)
        return span if self.size == len(span) else span[self.offsets]

    def write(self, memory: ProcessMemory, values: np.ndarray) -> None:
        span = np.asarray(values, np.float32)
        if self.size < len(self.mask):
            span = memory.read(self.start, len(self.mask), np.float32)
            span[self.offsets] = values
        memory.write(self.start, span)


def joined(parts: Iterable[Words]) -> list[Words]:
    """With those that adjoin or interleave made one."""
    groups: list[Words] = []
    for part in sorted(parts, key=lambda part: part.start):
        groups.append(Words.union([groups.pop(), part]) if groups and groups[-1].touches(part) else part)
    return groups
