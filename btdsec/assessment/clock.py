"""The time budget, shown as one progress bar."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

log = logging.getLogger(__name__)
WRITING_SHARE = 0.05  # of the budget, kept for writing the report


class Clock:
    def __init__(self, seconds: float) -> None:
        self.seconds, self.started = seconds, time.monotonic()
        self.deadline = self.started + (1 - WRITING_SHARE) * seconds
        self._bar: tqdm | None = None

    @property
    def used(self) -> float:
        return time.monotonic() - self.started

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    def doing(self, what: str) -> None:
        if self._bar is not None:
            self._bar.set_description_str(what)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Draws the bar, in place of the attacks' own bars and notes. The report holds those notes."""
        attacks, done = logging.getLogger("btdsec.attacks"), threading.Event()
        bar = self._bar = tqdm(
            total=self.seconds,
            initial=min(self.used, self.seconds),
            bar_format="{desc:<28} |{bar}| {n:.0f} of at most {total:.0f} s",
            disable=not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()),  # a log file keeps every redraw
            leave=False,
        )

        def tick() -> None:
            while not done.wait(0.5):
                bar.n = min(self.used, self.seconds)
                bar.refresh()

        ticker, level = threading.Thread(target=tick, daemon=True), attacks.level
        attacks.setLevel(logging.ERROR)
        ticker.start()
        try:
            with nullcontext() if bar.disable else logging_redirect_tqdm([logging.getLogger("btdsec")]):
                yield
        finally:
            done.set()
            ticker.join()
            bar.close()
            attacks.setLevel(level)
