"""A kernel's summary answers one question: what is the formula of the element at this address?"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from btdsec.tracer.errors import LimitError
from btdsec.tracer.isa import instruction_set
from btdsec.tracer.program import Frame, Image
from btdsec.tracer.summary import numeric
from btdsec.tracer.summary.dataflow import Dataflow
from btdsec.tracer.summary.formula import Formula, Formulas
from btdsec.tracer.summary.interpreter import Interpreter
from btdsec.tracer.summary.memory import Memory
from btdsec.tracer.summary.reading import Reader
from btdsec.tracer.summary.schedule import Schedule
from btdsec.tracer.summary.sharing import unshared
from btdsec.tracer.summary.shortcuts import Shortcuts
from btdsec.tracer.summary.stages import Stage, Stages
from btdsec.tracer.summary.sums import collapse
from btdsec.tracer.summary.unfolding import Unfolding
from btdsec.tracer.summary.writers import Writers

MAX_DEPTH = 12_000  # frames. A fully unrolled sum is as deep as it is long; much more would overflow the C stack


@contextmanager
def _limited() -> Iterator[None]:
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(MAX_DEPTH)
    token = numeric.deadline.set(time.thread_time() + numeric.MAX_SECONDS)
    try:
        with np.errstate(all="ignore"):
            yield
    except RecursionError:
        raise LimitError(f"one of its expressions is nested deeper than the limit of {MAX_DEPTH:,} frames") from None
    finally:
        sys.setrecursionlimit(before)
        numeric.deadline.reset(token)


class Summary:
    def __init__(self, image: Image, frame: Frame, tensors: tuple[range, ...] = ()) -> None:
        isa = instruction_set(image)
        self.memory = Memory((*image.segments, *frame.memory), isa.address_bits, tensors)
        interpreter = Interpreter(image, isa, self.memory)
        with _limited():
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
        until: int | None = None,
        aliases: np.ndarray | None = None,
        shallow: bool = False,
        expand: bool = False,
    ) -> list[Formula]:
        """What the addresses hold at the time `until`, or at the end, in terms of what memory held at the start.

        A store with an alias is not looked into: a load of what it wrote is a read at that much higher an address.
        `shallow` keeps only the last iteration of each sum's loops: enough to tell where an element's weights lie.
        """
        with _limited():
            unfolding = Unfolding(self.writers, self._shortcuts, constants, aliases=aliases, shallow=shallow)
            dag = unfolding.run(addresses, until or self.schedule.end)
            reader = Reader(dag, collapse(dag, expand=expand), make)
            return [unshared(reader.formula(root), make) for root in dag.roots.tolist()]

    def stages(self, inputs: range, outputs: list[range]) -> list[Stage]:
        with _limited():
            stages = Stages(Dataflow(self.writers, self._shortcuts, self._loads, inputs)).find(outputs)
        self.writers.add_arrays([range(stage.addresses[0], stage.addresses[-1] + 4) for stage in stages])
        self._shortcuts = Shortcuts(self.writers, self.memory.mask)
        return stages
