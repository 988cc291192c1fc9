"""Finds the network of an executable that reads its input from a file and saves its output to another.

It lies between the last step that reads the one file and the first step after which memory holds the other.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from itertools import count, islice

import numpy as np

from btdsec.tracer.errors import InputError, UnsupportedError, VerificationError
from btdsec.tracer.memory import PAGE
from btdsec.tracer.noise import noise
from btdsec.tracer.process.checkpoints import Checkpoints
from btdsec.tracer.process.files import OFFERED
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.memory import PAGE_WORDS, ProcessMemory
from btdsec.tracer.process.tracee import ExitedError, Stop, StrayedError, Tracee
from btdsec.tracer.process.walk import Walker
from btdsec.tracer.process.words import Words
from btdsec.tracer.program import Launch

MAX_OPENED = 12  # calls and loops, nested around the network
SHORTEST_INPUT = 2


@dataclass(frozen=True)
class _Run:
    """Steps are counted from the start of `main`."""

    last_read: int
    first_write: int
    output: np.ndarray


def _steps(tracee: Tracee, walker: Walker, opened: list[int]) -> Iterator[Stop]:
    """Once `main` has returned, the rest is one step."""
    at = main = walker.to_main()
    piece = walker.ahead(at)
    for number in count():
        if at.stack > main.stack:
            tracee.run_to([])
        if number in opened and piece.kind != "straight":
            at, piece = walker.into(at, piece)
        else:
            piece = walker.ahead(at := walker.over(piece))
        yield at


def _observe(launch: Launch, data: np.ndarray, opened: list[int]) -> _Run:
    with closing(Tracee(launch, data.tobytes())) as tracee:
        files, reads, sizes = tracee.files, [], []
        try:
            for _ in _steps(tracee, Walker(tracee), opened):
                reads.append(files.input_reads)
                sizes.append(len(files.contents(files.output)))
        except StrayedError as cause:
            files.check()
            if not isinstance(cause, ExitedError) or cause.status:
                raise InputError(f"{str(cause)[:-1]} and target.input_shape.") from cause
        output = files.contents(files.output)
        if not files.input_reads or not output or len(output) % 4:
            fault = "saves no float32 values to @output" if files.input_reads else "does not read @input"
            raise InputError(f"{launch.path.name} {fault}.{files.last_words()} Check target.args.")
        last_read, first_write = np.searchsorted(reads, files.input_reads), np.searchsorted(sizes, 1)
        return _Run(int(last_read), int(first_write), np.frombuffer(output, np.uint32))


def _copies(memory: ProcessMemory, pages: np.ndarray, values: np.ndarray) -> list[Words]:
    """Each place in these pages that holds the values, or a beginning of them; the longest first."""
    key, found = int(np.flatnonzero(values)[0]) if values.any() else 0, []
    for chunk in np.array_split(pages, 1 + len(pages) // 8192):
        rows, columns = np.divmod(np.flatnonzero(memory.pages(chunk) == values[key])[:64], PAGE_WORDS)
        for start in (chunk[rows] * PAGE + 4 * (columns - key)).tolist():
            held = memory.read(start, min(len(values), memory.room(start)))
            found.append(Words.run(start, int(np.append(held == values[: len(held)], False).argmin())))
    return sorted(found, key=len, reverse=True)


def _locate(launch: Launch, data: np.ndarray, opened: list[int], run: _Run) -> Inference | int:
    """Or the number of the step that hides its start or its end."""
    with ExitStack() as cleanup:
        tracee = cleanup.enter_context(closing(Tracee(launch, data.tobytes())))
        memory, walker = tracee.memory, Walker(tracee)
        steps = _steps(tracee, walker, opened)
        list(islice(steps, run.last_read + 1))
        sources = _copies(memory, memory.written(), data.view(np.uint32))
        checkpoints, route = Checkpoints(tracee), []
        for stop in islice(steps, run.first_write - run.last_read - 1):
            route.append(stop)
            results = _copies(memory, memory.written(), run.output)
            if results and len(results[0]) == len(run.output):
                break
        else:
            return run.first_write if _still_held(memory, sources, data) else run.last_read
        route = [stop for stop in route if stop == route[-1]]
        for source in (source for source in sources if len(source) >= (launch.input_size or SHORTEST_INPUT)):
            inference = Inference(tracee, checkpoints, walker, source, (results[0],), tuple(route))
            with suppress(StrayedError):
                if (inference.run(noise(len(source), 1))[0].view(np.uint32) != run.output).any():
                    cleanup.pop_all()
                    return inference
        return run.last_read


def _still_held(memory: ProcessMemory, sources: list[Words], data: np.ndarray) -> bool:
    return any(np.array_equal(source.read(memory), data[: len(source)]) for source in sources)


def locate(launch: Launch) -> Inference:
    data, opened = noise(launch.input_size or OFFERED), list[int]()
    for _ in range(MAX_OPENED):
        run = _observe(launch, data, opened)
        found = _locate(launch, data, opened, run) if run.last_read < run.first_write else run.first_write
        if isinstance(found, Inference):
            return found
        if found in opened:
            break
        opened = [*(number for number in opened if number < found), found]
    raise UnsupportedError(
        f"{launch.path.name} holds no neural network that turns the float32 values of @input into those of @output. "
        "If it reads another format, name the function that runs the network with target.entry."
    )


def with_input_size(launch: Launch) -> Launch:
    """It is offered more than it needs. Few programs notice a short file, so a stated size comes second."""
    try:
        inference = locate(replace(launch, input_size=None))
    except (InputError, UnsupportedError):
        if launch.input_size is None:
            raise
        return launch
    inference.tracee.close()
    if launch.input_size is None and len(inference.input) == OFFERED:
        raise InputError(f"{launch.path.name} reads as much input as it is given. Give target.input_shape.")
    return launch if len(inference.input) == OFFERED else replace(launch, input_size=len(inference.input))


def cross_check(launch: Launch, inference: Inference) -> None:
    """A replay must give what a fresh run of the whole program saves."""
    data = noise(len(inference.input), 2)
    saved, (replayed,) = _observe(launch, data, []).output.view(np.float32), inference.run(data)
    if len(saved) != len(replayed) or not np.allclose(saved, replayed, 1e-4, 1e-6, equal_nan=True):
        raise VerificationError(
            f"The output of {launch.path.name} depends on more than its input file. Check target.input_shape, "
            "or name the function that runs the network with target.entry."
        )
