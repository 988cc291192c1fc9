"""Results go to standard output; progress and errors go to standard error."""

from __future__ import annotations

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Names from a binary or a folder reach the terminal, where a control character would be a command.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def say(text: object) -> None:
    print(_printable(str(text)), flush=True)


def complain(text: str) -> None:
    print(f"btdsec: {_printable(text)}", file=sys.stderr)


@contextmanager
def show_log() -> Iterator[None]:
    log, handler = logging.getLogger("btdsec"), logging.StreamHandler()
    handler.setFormatter(_PlainText())
    earlier = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate = earlier[:2]
        log.setLevel(earlier[2])


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _printable(record.getMessage())


def _printable(text: str) -> str:
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
