"""Finds the tensors between the layers of a network that was inlined into one function.

Only what a reduction or a copy reads is taken for a tensor. Compilers keep such a buffer whole, whereas they
forward, fuse or drop the stores between element-wise layers, which therefore stay inside the formulas.

In `conv -> t1; relu(t1) -> t2; pool(t2) -> y`, the search starts at y's store. That reduces, so the stores of t2 which
it reads are a tensor's. They are element-wise, so t1 is not. Its store reduces in turn, and reads the input. There are
two stages: t2 = relu(conv(x)), and y.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from btdsec.tracer.summary.accesses.reaching_stores import WORD
from btdsec.tracer.summary.accesses.sources import Dataflow, Source
from btdsec.tracer.symbolic.loops import Loop

MAX_PADDING = 1 << 14  # constants between two rows or channels of a tensor
MAX_REMAINDER = 256  # bytes
MAX_SEAMS = 8
MANY = 3  # loads in one value that make it a reduction; one more outside loops, where tails are forwarded


@dataclass(frozen=True, eq=False)
class Stage:
    addresses: np.ndarray  # of its elements, ascending; constant padding between them is left out
    time: int  # by which it is complete
    stores: np.ndarray  # the positions of those that wrote it last
    address: int  # of the code that finishes it
    size: int  # of an element, in bytes
    holds_sums: bool = False  # of levels, as int32
    seams: tuple[int, ...] = ()  # the elements at which another loop nest takes over, if those are few

    def is_part_of(self, other: Stage) -> bool:
        """Some lanes of a tensor may seem a level further from the input than the rest, and make a run of their own."""
        is_smaller = other.time <= self.time and len(self.addresses) < len(other.addresses)
        is_inside = is_smaller and other.addresses[0] <= self.addresses[0] and self.addresses[-1] <= other.addresses[-1]
        return bool(is_inside and np.isin(self.stores, other.stores).all())


class _Span(NamedTuple):
    start: int
    stop: int
    store: int


class Stages:
    def __init__(self, dataflow: Dataflow) -> None:
        self._data, self._writers = dataflow, dataflow.writers
        self._elements: set[int] = set()  # the stores that may write a tensor's elements
        # Those that a loop reads or writes as an array. The others may be spills, and make no tensor alone.
        self._arrays: set[int] = set()
        self._readers: defaultdict[int, set[Loop | None]] = defaultdict(set)  # for each store, the nests that read it
        self._read_as: dict[int, int] = {}  # for each store, the narrowest load that reads it
        self._copiers: set[Loop | None] = set()  # the nests that only copy a tensor

    def find(self, outputs: list[range]) -> list[Stage]:
        """In the order in which they are finished; the outputs, whose steps are their elements' sizes, come last."""
        last = [self._stage(span) for span in outputs]
        seen: set[tuple[int, bool]] = set()
        for store in [store for stage in last for store in stage.stores.tolist()]:
            self._visit(store, False, seen)
        self._mark_siblings()
        self._mark_remainders()
        cuts = set(self._arrays)
        stages = self._cluster(cuts)
        # A stage holds stores that nothing was seen to read, and what follows it is a level further for them too.
        while more := {store for stage in stages for store in stage.stores.tolist()} - cuts:
            cuts |= more
            stages = self._cluster(cuts)
        return stages + last

    def _copies(self, store: int) -> bool:
        """As a tensor of its own, one branch of a concatenation stays apart from the next."""
        flow = self._data.flow(store)
        return (
            flow.copies
            and store in self._elements
            and self._data.family(store).base != 0
            and not flow.sources[0].inside
        )

    def _reduces(self, store: int) -> bool:
        data, flow = self._data, self._data.flow(store)
        count = sum(source.varies or any(map(data.varies, source.stores)) for source in flow.distinct)
        adds_to_itself = any(source.inside and max(source.stores) >= store for source in flow.sources)
        revisits = adds_to_itself and bool(data.family(store).revisiting)
        return flow.accumulates or revisits or count >= MANY + (data.nest(store) is None)

    def _visit(self, store: int, whole: bool, seen: set[tuple[int, bool]]) -> None:
        """Note what the reductions and copies behind a store read. It reads tensors `whole` if its user does."""
        if self._copies(store):
            whole = True
            self._copiers.add(self._data.nest(store))
        if (store, whole) in seen:
            return
        seen.add((store, whole))
        whole = whole or self._reduces(store)
        for source in dict.fromkeys(self._data.flow(store).sources):
            for other in [other for other in source.stores if self._data.varies(other)]:
                # Levels are a tensor whoever reads them, as nothing fuses a rounding away.
                is_tensor = whole or (source.size == 1 and not self._data.holds_floats(other))
                if is_tensor and not source.inside and self._is_kept(other, source, store):
                    self._elements.add(other)
                    if source.size < WORD and not self._data.holds_floats(other):
                        self._read_as[other] = min(source.size, self._read_as.get(other, source.size))
                    self._arrays.update([] if source.fixed else [other])
                    self._readers[other].add(self._data.nest(store))
                self._visit(other, whole and (source.inside or source.fixed), seen)

    def _is_kept(self, store: int, source: Source, reader: int) -> bool:
        """A layer's sums are its own affair, unless a pool takes in their rescaling, and reads many of them."""
        data = self._data
        if not data.is_working_copy(store, source.size):
            return True
        reads = sum(store in other.stores for other in data.flow(reader).distinct)
        is_pooled = reads > MANY or source.depth > len(self._writers.stores[reader].site.nest)
        return is_pooled and source.size == WORD and data.is_running_sum(store)

    def _mark_siblings(self) -> None:
        """Lanes and unrolled copies, and what else the same nest writes: a pool may skip a tensor's last rows."""
        arrays = {self._data.family(store) for store in self._arrays}
        nests = {self._data.nest(store) for store in self._elements}
        for family in self._writers.families:
            if family.base != 0 and family.span[0] <= family.span[1] and self._data.nest(family.members[0]) in nests:
                scratch = self._data.nest(family.members[0]) in family.revisiting
                scratch |= family.size == 2 and self._data.is_working_copy(int(family.members[0]), family.size)
                if family in arrays or not scratch:
                    self._elements.update(family.members.tolist())
                    self._arrays.update(family.members.tolist() if family in arrays else [])

    def _mark_remainders(self) -> None:
        """What a vector loop leaves over is written by other code, which a sample of the reads is likely to miss."""
        ends = {self._span(store).stop for store in self._arrays}
        for family in (family for family in self._writers.families if not family.revisiting):
            length = family.span[1] - family.span[0] - np.ptp(family.offsets) + family.size
            starts = family.span[0] - family.offsets.min() + family.offsets
            for store, start in zip(family.members.tolist(), starts.tolist(), strict=True):
                is_next = 0 < length <= MAX_REMAINDER and start in ends and self._data.varies(store)
                if is_next and not self._data.is_working_copy(store, self._data.width(store)):
                    self._elements.add(store)
                    ends.add(start + length)

    def _cluster(self, cuts: set[int]) -> list[Stage]:
        """A stage for each run of stores that touch in memory, and have as many `cuts` between them and the input."""
        levels: dict[int, int] = {}
        by_level = defaultdict(list)
        for store in sorted(filter(self._data.varies, self._elements)):
            by_level[self._data.level(store, cuts, levels)].append(self._span(store))
        runs = [run for spans in by_level.values() for run in self._touching(sorted(spans))]
        joined: list[list[_Span]] = []
        for run in sorted(run for run in runs if any(span.store in self._arrays for span in run)):
            before = next((other for other in joined if self._continues(other, run)), None)
            if before is None:
                joined.append(run)
            else:
                before.extend(run)
        stages = []
        for run in joined:
            starts, ends = zip(*[self._period(span.store) for span in run], strict=True)
            extent = range(run[0].start, max(span.stop for span in run), min(self._width(span.store) for span in run))
            stages.append(self._stage(extent, range(min(starts), max(ends) + 1)))
        whole = [stage for stage in stages if len(stage.addresses) and not any(map(stage.is_part_of, stages))]
        return sorted(whole, key=lambda stage: stage.time)

    def _width(self, store: int) -> int:
        return min(self._data.width(store), self._read_as.get(store, WORD))

    def _period(self, store: int) -> tuple[int, int]:
        return self._data.period(self._writers.stores[store].site)

    def _span(self, store: int) -> _Span:
        start, stop = self._writers.extents[:, store].tolist()
        return _Span(start, stop, store)

    def _touching(self, spans: list[_Span]) -> list[list[_Span]]:
        runs, reach = [[spans[0]]], spans[0].stop
        for span in spans[1:]:
            before = runs[-1][-1].store
            apart = span.start >= reach and self._copied_apart(before, span.store)
            if apart or (
                span.start > reach
                and not self._is_padding(range(reach, span.start, self._width(before)), before, span.store)
            ):
                runs.append([])
            runs[-1].append(span)
            reach = max(reach, span.stop)
        return runs

    def _copied_apart(self, first: int, second: int) -> bool:
        """A copy takes a whole tensor, so a neighbour in memory that something else reads is another."""
        a, b = self._readers[first], self._readers[second]
        return bool(a and b and not a & b and (a | b) & self._copiers)

    def _is_padding(self, gap: range, before: int, store: int) -> bool:
        if len(gap) > MAX_PADDING or self._data.nest(before) is not self._data.nest(store):
            return False
        writers = np.unique(
            self._writers.find(np.array(gap), np.full(len(gap), self._period(store)[1]), gap.step)[0]
        ).tolist()
        return all(writer >= 0 and not self._data.varies(writer) for writer in writers)

    def _continues(self, first: list[_Span], second: list[_Span]) -> bool:
        """The pieces of a concatenation may be of different levels. They meet, have one reader, and are unrelated."""
        if max(span.stop for span in first) < second[0].start or self._data.is_running_sum(second[0].store):
            return False
        a, b = ({span.store for span in run} for run in (first, second))
        if not set().union(*[self._readers[s] for s in a]) & set().union(*[self._readers[s] for s in b]):
            return False
        return all(self._data.level(max(later), earlier, {}) == 1 for earlier, later in ((a, b), (b, a)))

    def _is_sum(self, store: int) -> bool:
        """Whether a store writes a sum of levels. A short one may have been unrolled."""
        return self._data.is_running_sum(store) or self._data.is_working_copy(store, WORD)

    def _stage(self, span: range, during: range | None = None) -> Stage:
        """With no time given it is an output, which owns all of its span."""
        addresses, time = (
            np.arange(span.start, span.stop, span.step),
            during.stop if during else self._writers.schedule.end,
        )
        writers, times = self._writers.find_all(addresses, time, span.step)
        stores = np.flatnonzero(np.bincount(writers[times >= (during.start if during else 0)]))
        if during:
            stores = stores[[self._data.varies(store) for store in stores.tolist()]]
            addresses, writers = addresses[own := np.isin(writers, stores, kind="table")], writers[own]
        code = next((nest.address for store in stores.tolist() if (nest := self._data.nest(store))), 0)
        holds_sums = bool(during) and span.step == WORD and any(map(self._is_sum, stores.tolist()))
        return Stage(addresses, time, stores, code, span.step, holds_sums, self._seams(writers, stores))

    def _seams(self, writers: np.ndarray, stores: np.ndarray) -> tuple[int, ...]:
        nests = np.zeros(len(self._writers.stores) + 1, int)
        nests[stores] = [nest.start if (nest := self._data.nest(store)) else 0 for store in stores.tolist()]
        if len({*nests[stores].tolist()}) < 2:
            return ()
        seams = np.flatnonzero(np.diff(nests[writers])) + 1
        return tuple(seams.tolist()) if len(seams) <= MAX_SEAMS else ()
