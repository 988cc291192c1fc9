"""Cleans up after a run that was being written, however that run ended.

A run is written in a scratch folder, which holds a client's weights. No handler runs on SIGKILL, so each scratch folder
has a process that waits for the end of its input and then calls `clear`. That process runs this file as a script, on
the bare standard library.
"""

from __future__ import annotations

import os
import shutil
import sys

NEW, OLD = "new", "old"  # the run being written, and the files that it replaces
# Exists while files move into the scratch folder's parent, and names those that arrive.
JOURNAL = "moving"


def clear(scratch: str) -> None:
    """Undo an unfinished move, then remove `scratch`. If the undoing fails, the earlier run's files stay in it."""
    folder, journal = os.path.dirname(scratch), os.path.join(scratch, JOURNAL)
    if os.path.exists(journal):
        with open(journal, "rb") as file:
            arriving = set(os.fsdecode(file.read()).split("\0"))
        for name in arriving.intersection(os.listdir(folder)).difference(os.listdir(os.path.join(scratch, NEW))):
            os.rename(os.path.join(folder, name), os.path.join(scratch, NEW, name))
        # The report goes back last, as it marks a whole run.
        for name in sorted(os.listdir(os.path.join(scratch, OLD)), key=lambda name: name == "report.json"):
            os.rename(os.path.join(scratch, OLD, name), os.path.join(folder, name))
        os.remove(journal)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.stdin.buffer.read()
    clear(sys.argv[1])
