"""Memoises a recursion that has cycles, by iterating each strongly connected part until nothing grows."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np


class Fixpoint:
    """Results are numbers or arrays that only grow under `join`, from 0. Every cycle must pass through a *head*.

    The parts are found as in Tarjan's algorithm: a result is provisional while it rests on an unfinished head.
    """

    def __init__(self, join: Callable[[Any, Any], Any]) -> None:
        self._join = join
        self.open: dict[Hashable, int] = {}  # the heads that are being computed, to their numbers
        self.guesses: dict[Hashable, Any] = {}  # for the heads that were needed while they were open
        self._results: dict[Hashable, Any] = {}
        self._provisional: dict[Hashable, int] = {}  # in order, each to the lowest number that it rests on
        self._count, self._lowest, self._grew = 0, math.inf, False

    def known(self, key: Hashable) -> Any:
        """The result so far."""
        return self._results.get(key, self.guesses.get(key, 0))

    def get(self, key: Hashable, compute: Callable[[], Any], *, head: bool = False) -> Any:
        if key in self.open:
            self._lowest = min(self._lowest, self.open[key])
            return self.guesses.setdefault(key, 0)
        if key in self._results:
            self._lowest = min(self._lowest, self._provisional.get(key, math.inf))
            return self._results[key]
        outer, grew, number, first = self._lowest, self._grew, self._count, len(self._provisional)
        self._count += 1
        if head:
            self.open[key] = number
        while True:
            self._lowest, self._grew = math.inf, False
            result = self._grown(key, compute())
            if self._lowest < number:  # an earlier head will decide whether to try again
                self._provisional[key] = int(self._lowest)
                break
            while len(self._provisional) > first:
                member, _ = self._provisional.popitem()
                if self._grew:
                    del self._results[member]
            if not self._grew:
                self._lowest = math.inf
                break
        self.open.pop(key, None)
        self._results[key], self._lowest, self._grew = result, min(outer, self._lowest), grew or self._grew
        return result

    def _grown(self, key: Hashable, result: Any) -> Any:
        if key in self.guesses:
            result = self._join(self.guesses[key], result)
            self._grew |= not np.array_equal(result, self.guesses[key])
            self.guesses[key] = result
        return result
