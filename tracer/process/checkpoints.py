"""Takes a whole process back to an earlier moment: memory, heap, and every thread's registers.

Its writable memory is replaced by a private mapping of a shadow file that holds the checkpoint. The pages that it
then writes are the ones that it no longer shares with that file, which any Linux can list.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import RunError
from btdsec.tracer.memory import PAGE
from btdsec.tracer.process.files import STACK_SIZE
from btdsec.tracer.process.memory import PAGE_WORDS, Mapping
from btdsec.tracer.process.tracee import Thread, Tracee

SYS_MMAP, SYS_MUNMAP, SYS_BRK = 9, 11, 12
PRIVATE_FIXED_UNRESERVED = 0x4012
SHADOW = "/memfd:shadow (deleted)"


@dataclass(frozen=True)
class _Moment:
    mappings: list[Mapping]
    threads: dict[int, Thread]
    heap_end: int
    used: int  # pages of the shadow file

    @property
    def shadowed(self) -> list[Mapping]:
        return [mapping for mapping in self.mappings if mapping.writable]


class Checkpoints:
    """It starts with a mark at the process's present state."""

    def __init__(self, tracee: Tracee) -> None:
        self._tracee, self._memory = tracee, tracee.memory
        self._file = mmap.mmap(tracee.files.shadow.fileno(), 0)
        self._shadow = np.frombuffer(self._file, np.uint32).reshape(-1, PAGE_WORDS)
        self._moment = _Moment([], {}, 0, 0)
        self._undo: list[list[tuple[np.ndarray, np.ndarray]]] = []  # per excursion: rows of the shadow as they were
        self.mark()

    def mark(self) -> None:
        """From now on, `restore` comes back here."""
        used, mappings = self._moment.used, [mapping for mapping in self._memory.mappings() if mapping.writable]
        for mapping, pages in zip(mappings, self._memory.private_pages(mappings), strict=True):
            numbers, own = mapping.start // PAGE + pages, mapping
            if mapping.name != SHADOW:
                if mapping.name.startswith("/"):
                    numbers = np.arange(mapping.start // PAGE, mapping.stop // PAGE)
                start = min(mapping.start, mapping.stop - STACK_SIZE) if mapping.name == "[stack]" else mapping.start
                own = mapping._replace(start=start, offset=used * PAGE)
                used += (own.stop - own.start) // PAGE
                if used > len(self._shadow):
                    raise limits.HEAP_SIZE.passed()
            elif not len(pages):
                continue
            rows = numbers + (own.offset - own.start) // PAGE
            if self._undo and own is mapping:
                self._remember(rows)
            self._memory.move_pages(self._shadow, rows, numbers, write=False)
            self._map(own)
        heap_end = self._tracee.system_call(SYS_BRK, 0)
        self._moment = _Moment(self._memory.mappings(), self._tracee.threads(), heap_end, used)

    def _remember(self, rows: np.ndarray) -> None:
        for earlier, _ in self._undo[-1]:
            rows = np.setdiff1d(rows, earlier, assume_unique=True)
        if len(rows):
            self._undo[-1].append((rows, self._shadow[rows]))

    def _map(self, mapping: Mapping) -> None:
        rights = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC * ("x" in mapping.rights)
        file = self._tracee.files.shadow.fileno()
        arguments = (mapping.start, mapping.stop - mapping.start, rights, PRIVATE_FIXED_UNRESERVED, file)
        if self._tracee.system_call(SYS_MMAP, *arguments, mapping.offset) != mapping.start:
            raise RunError("The binary's memory could not be saved. It may have closed a file that it was handed.")

    def restore(self, *, drop: bool = False) -> None:
        """Written pages are refilled, which suits a replay that writes them again, or else dropped."""
        moment = self._moment
        self._tracee.set_threads(moment.threads)
        moved = self._memory.mappings() != moment.mappings
        if moved:
            self._tracee.system_call(SYS_BRK, moment.heap_end)
            for start, stop in _uncovered(self._memory.mappings(), moment.mappings):
                self._tracee.system_call(SYS_MUNMAP, start, stop - start)
        for mapping, pages in zip(moment.shadowed, self._memory.private_pages(moment.shadowed), strict=True):
            if moved or (drop and len(pages)):
                self._map(mapping)
            elif len(pages):
                rows, numbers = mapping.offset // PAGE + pages, mapping.start // PAGE + pages
                self._memory.move_pages(self._shadow, rows, numbers, write=True)

    @contextmanager
    def excursion(self) -> Iterator[None]:
        """From the mark and back to it, whatever marks are set meanwhile."""
        moment = self._moment
        self.restore(drop=True)
        self._undo.append([])
        try:
            yield
        finally:
            for rows, contents in self._undo.pop():
                self._shadow[rows] = contents
            if extra := self._moment.used - moment.used:
                self._file.madvise(mmap.MADV_REMOVE, moment.used * PAGE, extra * PAGE)
            self._moment = moment
            if self._tracee.close.alive:
                self.restore(drop=True)


def _uncovered(mappings: list[Mapping], by: list[Mapping]) -> Iterator[tuple[int, int]]:
    for mapping in mappings:
        start = mapping.start
        for other in by:
            if other.start < mapping.stop and other.stop > start:
                if other.start > start:
                    yield start, other.start
                start = other.stop
        if start < mapping.stop:
            yield start, mapping.stop
