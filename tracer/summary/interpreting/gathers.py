"""Vectors that are filled a lane at a time, as a compiler spells a masked or strided load that the processor lacks.

It starts from whatever a register held last. That junk would tie each vector to all earlier ones, so it is replaced
by an undefined value. A result that does depend on it is then refused, and never misread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from btdsec.tracer.isa.lanes import split
from btdsec.tracer.symbolic.loops import Loop
from btdsec.tracer.symbolic.machine import lanes_of
from btdsec.tracer.symbolic.memory import Store
from btdsec.tracer.symbolic.values import DATA, Node, Value, free, is_literal
from btdsec.tracer.symbolic.words import choice

FEW_LANES = 32  # that branches insert; more are those of masked loads
MAX_TILES = 8  # iterations of a loop that is unrolled for its masks


def _is(value: Value, op: str) -> bool:
    return type(value) is Node and value.op == op


def _is_junk(value: Value) -> bool:
    return not is_literal(value) and not _is(value, "undefined")


def overwritten(loop: Loop, stores: Sequence[Store]) -> list[Any]:
    """The registers that enter a loop with junk, if it spills a vector, stores one lane there and reloads it."""
    indexed = [store for store in stores if type(store.address) is not int]
    if len(indexed) != 1 or any(store.site.loop is not loop for store in stores):
        return []
    (lane,), vector = indexed, lanes_of(indexed[0].address, indexed[0].size)
    # Under a mask, a word that is left out may be meant to stay.
    if not vector or (lane.size == 4 and lane.guard is not True) or not isinstance(last := loop.last, int):
        return []
    end = min(vector.stop, vector.start + (last + 1) * lane.size)
    spills: list[Any] = [s.value for s in stores if s is not lane and vector.start <= s.address <= end - 4]  # type: ignore[operator]
    return [x.args[1] for x in spills if _is(x, "phi") and x.args[0] is loop and _is_junk(x.args[2])]


class Masks:
    """The tests of the branches that each insert one byte or skip it, which a masked load has hundreds of.

    Merging their paths would never end. So the loop that they depend on is found, and unrolled to make them constant.
    """

    def __init__(self) -> None:
        self._seen, self._tests = 0, set[Value]()
        self._kept: set[int] = set()  # the loops that cannot be unrolled, and in which paths are merged after all

    def either(self, loop: Loop, condition: Value, first: Value, second: Value) -> Value:
        """A word of a vector register, where two paths meet. It is undefined if that loop is being looked for."""
        is_masked = (_is_inserted(first) or _is_inserted(second)) and DATA not in free(condition)
        if is_masked and self._kept.isdisjoint(outer.address for outer in loop.nest):
            self._seen += 1
            if self._seen > FEW_LANES:
                self._tests.add(condition)
                return Node("undefined")
        return choice(condition, first, second)

    def end_at(self, loop: Loop, unrolled: set[int]) -> bool:
        """Whether the search ends at a loop that has just been interpreted. That pass is then to be forgotten."""
        self._tests = set(map(loop.closed, self._tests))
        is_own = any(loop.counter in free(test) for test in self._tests)
        if not self._tests or not (is_own or loop.parent is None):
            return False
        is_short = is_own and isinstance(loop.last, int) and loop.last < MAX_TILES
        (unrolled if is_short else self._kept).add(loop.address)
        self._tests.clear()
        return True


def _is_inserted(word: Any) -> bool:
    lanes = split([word], 8) if _is(word, "deposit") and word.args[3] == 8 else []
    return any(_is(lane, "field") and _is(lane.args[0], "load") and lane.args[0].args[2] == 1 for lane in lanes)  # type: ignore[union-attr]
