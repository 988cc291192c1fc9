"""Forked processes that work through a list from its end, while their parent works from its start.

The parent never waits for one, so a worker that crashes or hangs costs only the time that it would have saved.
"""

from __future__ import annotations

import json
import mmap
import os
import signal
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import numpy as np

from btdsec.tracer import linux

MAX_WORKERS = 3
Answer = tuple[Any, list[bytes]]  # what JSON can hold, and bytes
Work = Callable[[int], Answer | None]


def worker_count() -> int:
    """One for each further processor. OMP_NUM_THREADS=1 keeps btdsec to one."""
    asked, processors = os.environ.get("OMP_NUM_THREADS", ""), len(os.sched_getaffinity(0))
    return max(0, min(int(asked) if asked.isdecimal() else processors, processors, MAX_WORKERS + 1) - 1)


class Workers:
    """Items are numbers, which the parent takes in ascending order. A group's items go to one worker."""

    def __init__(self, groups: Sequence[Sequence[int]], work: Work) -> None:
        self._answers: dict[int, Answer] = {}
        self._reached = np.frombuffer(mmap.mmap(-1, 8), np.int64)  # the parent's item, which the workers see too
        self._pids: list[int] = []
        count, inlets = min(worker_count(), len(groups) - 1), []
        with suppress(OSError):  # too little memory, or too many processes
            for number in range(count):
                inlets.append(self._start([item for group in groups[:0:-1][number::count] for item in group], work))
        for inlet in inlets:
            threading.Thread(target=self._collect, args=(inlet,), daemon=True).start()

    def take(self, item: int) -> Answer | None:
        """A worker's answer, if one has come. No worker starts on this item or an earlier one from now on."""
        self._reached[0] = item
        return self._answers.pop(item, None)

    def close(self) -> None:
        for pid in self._pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _start(self, items: list[int], work: Work) -> Connection:
        (inlet, outlet), parent = Pipe(duplex=False), os.getpid()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # that it might hang
            pid = os.fork()
        if not pid:
            self._serve(items, work, outlet, parent)
        self._pids.append(pid)
        outlet.close()
        return inlet

    def _serve(self, items: list[int], work: Work, outlet: Connection, parent: int) -> NoReturn:
        try:
            linux.die_with(parent)
            for item in items:
                if item > self._reached[0] and (answer := work(item)) is not None:
                    for message in (json.dumps([item, answer[0], len(answer[1])], default=int).encode(), *answer[1]):
                        outlet.send_bytes(message)
        finally:
            os._exit(0)  # none of the parent's clean-up may run here

    def _collect(self, inlet: Connection) -> None:
        with inlet, suppress(EOFError, OSError):
            while True:
                item, facts, count = json.loads(inlet.recv_bytes())
                self._answers[item] = facts, [inlet.recv_bytes() for _ in range(count)]
