"""A run's files appear together or not at all, and never replace another run's unless the user says so."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import subprocess
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from btdsec import janitor
from btdsec.tracer.errors import InputError

SCHEMA_VERSION = 1
REPORT = "report.json"
MAX_REPORT_BYTES = 256 * 2**20
# The names of a run's own files, so that overwriting removes all of those and nothing else.
_MANIFEST = ".btdsec-files"
_RUN_FILES = (REPORT, "report.html", "model.onnx", "model.py", "model.safetensors", "examples.npz", "recompiled.so")

Location = str | os.PathLike[str]


def check_free(folder: Location, overwrite: bool = False) -> None:
    """Raise now if a run could not be written to `folder` later."""
    folder = Path(folder).expanduser().absolute()
    try:
        nearest = _nearest_existing(folder)
    except OSError as cause:
        raise _unwritable(folder, cause) from cause
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, not a folder. Choose another output_dir.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{nearest} is not writable. Choose another output_dir.")
    if not overwrite:
        _refuse_taken(folder, _RUN_FILES)


@contextmanager
def staged(folder: Location, overwrite: bool = False) -> Iterator[Path]:
    """Yields a hidden folder to write into. Its files move to `folder` if the block succeeds, and vanish if not."""
    folder = Path(folder).expanduser().absolute()
    check_free(folder, overwrite)
    try:
        with _scratch(_nearest_existing(folder)) as scratch:
            stage = scratch / janitor.NEW
            stage.mkdir()
            yield stage
            (stage / _MANIFEST).write_bytes(b"\0".join(sorted(os.listdir(os.fsencode(stage)))))
            if folder == scratch.parent:
                _move_in(scratch, overwrite)
            elif folder.exists():  # it has been made meanwhile
                with _scratch(folder) as inner:
                    stage.rename(inner / janitor.NEW)
                    _move_in(inner, overwrite)
            else:
                folder.parent.mkdir(parents=True, exist_ok=True)
                stage.rename(folder)
    except OSError as cause:
        raise _unwritable(folder, cause) from cause


def read_report(folder: Location) -> dict[str, Any]:
    path = Path(folder).expanduser() / REPORT
    if not path.is_file():
        raise InputError(f"{path.parent} holds no {REPORT}. Give the output_dir of an earlier run.")
    if path.stat().st_size > MAX_REPORT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_REPORT_BYTES >> 20} MiB. Repeat the run that wrote it.")
    try:
        report = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as cause:
        raise InputError(f"{path} cannot be read ({cause}). Repeat the run that wrote it.") from cause
    version = report.get("schema_version") if isinstance(report, dict) else None
    if version is None:
        raise InputError(f"{path} is not a report of btdsec. Give the output_dir of an earlier run.")
    if version != SCHEMA_VERSION:
        raise InputError(
            f"{path} has schema_version {version!r}, and this btdsec reads {SCHEMA_VERSION}. "
            "Use the btdsec that wrote it, or repeat the run."
        )
    return report


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def _unwritable(folder: Path, cause: OSError) -> InputError:
    reason = cause.strerror or cause
    return InputError(
        f"Could not write {folder}: {reason}. Nothing was changed. Make room or choose another output_dir."
    )


def _refuse_taken(folder: Path, names: tuple[str, ...] | list[str]) -> None:
    for name in names:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder} already holds {name}. Choose another output_dir, or set overwrite=true.")


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    """A private folder in `parent` that is cleared even if this process is killed."""
    # A shared file system may not share locks, so each host clears only its own leftovers.
    prefix = f".btdsec-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
    for leftover in parent.glob(f"{prefix}*"):  # of a power cut, or of a kill that took the janitor too
        with suppress(OSError), _opened(leftover) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # An empty one may not be locked yet, and one with a journal holds files of an earlier run.
            if (names := os.listdir(handle)) and janitor.JOURNAL not in names:
                shutil.rmtree(leftover)
    scratch = parent / f"{prefix}{uuid.uuid4().hex[:12]}"
    scratch.mkdir(0o700)
    try:
        with _opened(scratch) as handle:
            with suppress(OSError):  # where folders cannot be locked, no leftover is cleared either
                fcntl.flock(handle, fcntl.LOCK_EX)
            command = [sys.executable, "-I", "-S", "-B", janitor.__file__, str(scratch)]
            watcher = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL,
                pass_fds=[handle], start_new_session=True,
            )  # fmt: skip
            with watcher:
                try:
                    yield scratch
                finally:
                    try:
                        janitor.clear(str(scratch))
                    finally:
                        watcher.kill()  # a forked worker may hold its input open
    finally:
        with suppress(OSError):
            scratch.rmdir()


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield handle
    finally:
        os.close(handle)


def _move_in(scratch: Path, overwrite: bool) -> None:
    """Move a run out of its scratch folder. The report leaves first and arrives last, as it marks a whole run."""
    folder, stage, aside = scratch.parent, scratch / janitor.NEW, scratch / janitor.OLD
    new = sorted(os.listdir(stage), key=lambda name: name == REPORT)
    if not overwrite:
        _refuse_taken(folder, [name for name in new if name != _MANIFEST])
    replaced = {*new, *_earlier_files(folder)} if overwrite else {_MANIFEST}
    old = sorted(replaced.intersection(os.listdir(folder)), key=lambda name: name != REPORT)
    aside.mkdir()
    (scratch / janitor.JOURNAL).write_bytes(b"\0".join(map(os.fsencode, new)))
    for name in old:
        (folder / name).rename(aside / name)
    for name in new:
        (stage / name).rename(folder / name)
    (scratch / janitor.JOURNAL).unlink()


def _earlier_files(folder: Path) -> list[str]:
    manifest = folder / _MANIFEST
    return os.fsdecode(manifest.read_bytes()).split("\0") if manifest.is_file() else []
