"""Progress bars, shown only to a caller who has asked for this package's log."""

from __future__ import annotations

import logging
import sys

from tqdm import tqdm

log = logging.getLogger(__name__)
SHARE_ONLY = "{l_bar}{bar}| [{elapsed}<{remaining}]"


def progress(what: str, total: float, unit: str | None = "image") -> tqdm:
    """With no unit, the bar takes fractions and shows only the share done and the time."""
    return tqdm(
        desc=what,
        total=total if unit else total * (1 + 1e-9),  # fractions may sum to a hair over the total
        unit=unit or "",
        bar_format=None if unit else SHARE_ONLY,
        disable=not log.isEnabledFor(logging.INFO),
        mininterval=0.2 if sys.stderr.isatty() else 15,  # a log file keeps every redraw
        maxinterval=60,
        delay=1,
    )
