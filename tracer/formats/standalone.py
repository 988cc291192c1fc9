"""An executable whose network can only run inside it, such as NNFusion's, with its kernel library and thread pool."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from btdsec.tracer.companions import head_of
from btdsec.tracer.errors import InputError, RunError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.elf_file import MAGIC
from btdsec.tracer.formats.entries import entry_named
from btdsec.tracer.formats.tensors import FLOAT, checked_shape
from btdsec.tracer.process import by_arguments, by_files
from btdsec.tracer.process.files import CONSTANTS, INPUT, OUTPUT
from btdsec.tracer.program import Buffer, Call, Frame, Launch, Program, View
from btdsec.tracer.target import Target

log = logging.getLogger(__name__)
FORMAT = "executable, run whole"


def _weights(target: Target) -> Path | None:
    """A link is not followed: an archive could bring one that leads to the user's own files."""
    if target.weights is not None and not target.weights.exists():
        raise InputError(f"{target.weights} does not exist. Check target.weights.")
    beside = target.path.parent / CONSTANTS
    return target.weights or (beside if beside.is_dir() and not beside.is_symlink() else None)


def claims(target: Target) -> bool:
    """Nothing is started unless the user has said how, or NNFusion's weights lie beside it."""
    return target.args is not None or _weights(target) is not None


def _libraries(path: Path) -> list[Path]:
    folders = [path.parent, *map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))]
    found = (file.absolute() for folder in folders for file in sorted(folder.glob("lib*.so*")))
    return [file for file in found if file.is_file() and head_of(file).startswith(MAGIC)]


def launch_of(elf: Elf, target: Target) -> Launch:
    """The files that its arguments name are the user's choice, so it may read them."""
    weights, folder = _weights(target), target.path.parent
    if weights is not None:
        folder = weights if weights.is_dir() and weights.name != CONSTANTS else weights.parent
    args = tuple(os.path.abspath(arg) if os.path.isfile(arg) else arg for arg in target.args or ())
    named = [folder / arg for arg in args if os.path.isfile(folder / arg)]
    readable = (*filter(None, [weights]), *named, *_libraries(target.path))
    entry = None if target.entry is None else entry_named(elf, target.entry) - elf.image.base
    size = None if target.input_shape is None else math.prod(checked_shape(target.input_shape, FLOAT))
    return Launch(target.path, args, folder, readable, entry, size)


def load(elf: Elf, target: Target) -> Program:
    if elf.image.isa != "x86-64":
        raise UnsupportedError(
            f"{elf.path} would have to run whole, which needs x86-64. Name a function with target.entry."
        )
    launch = launch_of(elf, target)
    with_files = launch.entry is None and all(any(name in arg for arg in launch.args) for name in (INPUT, OUTPUT))
    try:
        launch = by_files.with_input_size(launch) if with_files else by_arguments.with_ports(launch)
        inference = (by_files if with_files else by_arguments).locate(launch)
        with closing(inference.tracee) as tracee:
            tracee.files.check()
            tracee.files.warn_of_short_files()
            inference.checkpoints.restore()
            start = tracee.memory.shown(tracee.position.counter)
            if with_files:
                by_files.cross_check(launch, inference)
    except OSError as cause:
        raise RunError(f"{elf.path.name} could not be traced ({cause.strerror}). Check target.args.") from cause
    size = len(inference.input)
    inputs = (View(Buffer(size, FLOAT), target.input_shape if math.prod(target.input_shape or (0,)) == size else None),)
    outputs = tuple(View(Buffer(len(words), FLOAT)) for words in inference.outputs)
    call = Call(Frame(elf.image.base + start, (), ()), inputs, outputs)
    companions = _companions(tracee.files.opened)
    if target.entry is None and not with_files:
        certain = any(path.name == CONSTANTS for path in companions.values())
        message = "The function at %#x is taken for the network. What runs before or after it is left out."
        log.log(logging.INFO if certain else logging.WARNING, message, start)
    return Program(elf.path, FORMAT, elf.image, (call,), inputs, outputs, "steps", companions, launch)


def _companions(opened: Iterable[Path]) -> dict[str, Path]:
    """NNFusion's many files count as one folder."""
    paths = dict.fromkeys(path.parent if path.parent.name == CONSTANTS else path for path in opened if path.is_file())
    return {f"weights {number}" if number > 1 else "weights": path for number, path in enumerate(paths, 1)}
