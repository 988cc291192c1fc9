"""A kernel's summary answers one question: what is the formula of the element at this address?"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from btdsec.tracer.errors import LimitError
from btdsec.tracer.isa import instruction_set
from btdsec.tracer.program import Frame, Image
from btdsec.tracer.summary.formula import Formula, Formulas
from btdsec.tracer.summary.interpreter import Interpreter
from btdsec.tracer.summary.memory import Memory
from btdsec.tracer.summary.reading import Reader
from btdsec.tracer.summary.schedule import Schedule
from btdsec.tracer.summary.sharing import unshared
from btdsec.tracer.summary.shortcuts import Shortcuts
from btdsec.tracer.summary.sums import collapse
from btdsec.tracer.summary.unfolding import Unfolding
from btdsec.tracer.summary.values import DATA, free
from btdsec.tracer.summary.writers import Family, Writers, split_offset

MAX_DEPTH = 200_000  # of one expression: a fully unrolled sum is as deep as it is long


@contextmanager
def _deep() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(MAX_DEPTH)
    try:
        with np.errstate(all="ignore"):
            yield
    except RecursionError:
        raise LimitError(f"one of its expressions is nested deeper than the limit of {MAX_DEPTH:,}") from None
    finally:
        sys.setrecursionlimit(before)


class Summary:
    def __init__(self, image: Image, frame: Frame, tensors: tuple[range, ...] = ()) -> None:
        isa = instruction_set(image)
        self.memory = Memory((*image.segments, *frame.memory), isa.address_bits, tensors)
        interpreter = Interpreter(image, isa, self.memory)
        with _deep():
            interpreter.start(frame.entry, frame.arguments)
            self.schedule = Schedule(interpreter)
            self.writers = Writers(interpreter.machine.stores, self.schedule, self.memory.mask)
        self._loads = interpreter.machine.loads
        self._shortcuts = Shortcuts(self.writers, self.memory.mask)
        self.where = interpreter.where

    def formulas(
        self,
        addresses: np.ndarray,
        constants: Memory,
        make: Formulas,
        *,
        during: range | None = None,
        shallow: bool = False,
        expand: bool = False,
    ) -> list[Formula]:
        """What the addresses hold at the end of `during`, in terms of what memory held at its start.

        `shallow` keeps only the last iteration of each sum's loops: enough to tell where an element's weights lie.
        """
        during = during or range(self.schedule.end)
        with _deep():
            unfolding = Unfolding(self.writers, self._shortcuts, constants, since=during.start, shallow=shallow)
            dag = unfolding.run(addresses, during.stop)
            reader = Reader(dag, collapse(dag, expand=expand), make)
            return [unshared(reader.formula(root), make) for root in dag.roots.tolist()]

    @cached_property
    def readers(self) -> list[Family]:
        grouped = defaultdict(list)
        with _deep():
            for load, guard in self._loads:
                address, site, _ = load.args
                base, offset = split_offset(self.schedule.resolve.address(address))
                if DATA not in free(base):
                    grouped[site.loop, base, self.schedule.conditions(site.loop, guard)].append(offset)
        return [Family(self.schedule, *key, offsets, self.memory.mask) for key, offsets in grouped.items()]

    def extent(self, start: int, limit: int) -> tuple[int, int]:
        """How many bytes from `start` on, and below the address `limit`, the call reads and writes."""

        def reach(families: list) -> int:
            near = [family.addresses() for family in families if family.span[0] < limit and family.span[1] >= start]
            return max([int(a[(a >= start) & (a < limit)].max(initial=start - 4)) + 4 - start for a in near], default=0)

        return reach(self.readers), reach(self.writers.families)
