"""The command line. Whatever is slow to import waits until a task needs it."""

from __future__ import annotations

import atexit
import gc
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from btdsec.cli.arguments import Command, parse
from btdsec.cli.console import complain, show_log
from btdsec.recovery.collector import only_job
from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.linux import require_linux

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # Unwinding stops the binary's process and removes a half-written run.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    atexit.register(gc.freeze)  # or the interpreter's last collection takes a second
    try:
        with show_log():
            return _dispatch(parse(words))
    except KeyboardInterrupt:
        complain("Interrupted. No unfinished run was written.")
        return INTERRUPTED
    except Exception as error:
        if "--debug" in words:
            raise
        complain(_explain(error))
        return 1
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _dispatch(command: Command) -> int:
    require_linux()
    from btdsec.cli import dispatch, sweep
    from btdsec.tasks import settings

    if command.show_config:
        print(settings.as_yaml(command.overrides), end="")
        return 0
    if command.multirun:
        return sweep.run(command.overrides)
    composed = settings.compose(command.overrides)
    with only_job() if composed.task == "decompile" else nullcontext():
        return dispatch.run(composed)


def _explain(error: Exception) -> str:
    if isinstance(error, BtdsecError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Free some and try again. In an attack, lower attack.batch_size or data.limit."
    if isinstance(error, OSError):
        return f"{error}. Put that right, and run the command again."
    return f"Unexpected {type(error).__name__}: {error}\nThis is a bug in btdsec. Add --debug to see where it arose."
