"""Finds the network of an executable that makes up its own input, as NNFusion's does.

It is the function that turns the floats behind one of its arguments into others behind the rest.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

from btdsec.tracer.errors import InputError, LimitError, UnsupportedError
from btdsec.tracer.noise import noise
from btdsec.tracer.process.checkpoints import Checkpoints
from btdsec.tracer.process.files import INPUT, OFFERED
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.ports import Entered
from btdsec.tracer.process.tracee import ExitedError, Stop, StrayedError, Tracee
from btdsec.tracer.process.walk import Walker
from btdsec.tracer.program import Launch, Port

SEARCH_SECONDS = 120
MAX_DEPTH = 3  # calls between `main` and the network


def _calls(tracee: Tracee, walker: Walker, depth: int) -> Iterator[Stop | None]:
    """The start of each function that is called so far below `main`. None marks the end of an outermost iteration."""
    at = main = walker.to_main()
    piece, frames, loops = walker.ahead(at), [main.stack], list[int]()
    program = tracee.memory.holder(main.counter)
    while at.stack <= main.stack:
        frames = [frame for frame in frames if frame >= at.stack]
        if piece.kind == "loop" and piece.has_calls and at.counter not in loops:
            loops.append(at.counter)
            at, piece = walker.into(at, piece)
        if piece.kind == "call":
            at, inner = walker.into(at, piece)
            if len(frames) == depth:
                yield at
            elif tracee.memory.holder(at.counter) == program and inner.exits:
                frames.append(at.stack)
                piece = inner
                continue
        at = walker.over(piece)
        if at.counter in loops:  # one iteration shows all that it calls
            yield from [None] * (len(loops) == 1)
            walker.close_loop(at.counter)
            at = walker.over(walker.ahead(at))
            loops.pop()
        piece = walker.ahead(at)


def _started(launch: Launch) -> Tracee:
    return Tracee(launch, noise(launch.input_size or OFFERED).tobytes() if INPUT in "".join(launch.args) else b"")


def _candidates(launch: Launch, depth: int, deadline: float) -> dict[int, tuple[Port, ...]]:
    found: dict[int, tuple[Port, ...]] = {}
    with closing(_started(launch)) as tracee:
        walker, checkpoints = Walker(tracee), None
        try:
            for at in _calls(tracee, walker, depth):
                if time.monotonic() > deadline:
                    raise LimitError(
                        f"No neural network was found in {launch.path.name} within the limit of {SEARCH_SECONDS} "
                        "seconds. Check that its output depends on its input, and name the function with target.entry."
                    )
                if at is None and found:  # a benchmark's loop, which would only repeat itself
                    break
                if (
                    at
                    and tracee.memory.shown(at.counter) not in found
                    and (call := Entered(tracee, walker, at)).sources
                ):
                    tracee.files.check()
                    checkpoints = checkpoints or Checkpoints(tracee)
                    checkpoints.mark()
                    ports = call.ports(checkpoints, launch.input_size)
                    found |= {tracee.memory.shown(at.counter): ports} if ports else {}
                    checkpoints.restore()
        except StrayedError as cause:
            tracee.files.check()
            if not found and (not isinstance(cause, ExitedError) or cause.status):
                raise
    return found


def _enter(tracee: Tracee, entry: int) -> Entered:
    try:
        return Entered(tracee, Walker(tracee), tracee.run_to([entry + tracee.memory.bias(tracee.entry)]))
    except ExitedError as cause:
        raise InputError(f"The function at {entry:#x} is never called. {cause}") from cause
    finally:
        tracee.files.check()


def with_ports(launch: Launch) -> Launch:
    """And with its entry, if the user has named none."""
    if launch.entry is not None:
        with closing(_started(launch)) as tracee:
            if ports := _enter(tracee, launch.entry).ports(Checkpoints(tracee), launch.input_size):
                return replace(launch, ports=ports)
        raise UnsupportedError(
            f"The function at {launch.entry:#x} is not a neural network: nothing behind its arguments depends "
            "on an array of floats behind another. Check target.entry and target.input_shape."
        )
    deadline = time.monotonic() + SEARCH_SECONDS
    advice = "with target.entry, or have it read @input and save @output with target.args."
    for depth in range(1, MAX_DEPTH + 1):
        if len(found := _candidates(launch, depth, deadline)) > 1:
            entries = ", ".join(map(hex, list(found)[:10]))
            raise InputError(
                f"Several functions of {launch.path.name} could be the network: {entries}. Choose {advice}"
            )
        for entry, ports in found.items():
            return replace(launch, entry=entry, ports=ports)
    raise UnsupportedError(
        f"No neural network was found in {launch.path.name}: no function near its `main` turns one array of floats "
        f"into another. Name one {advice}"
    )


def locate(launch: Launch) -> Inference:
    assert launch.entry is not None
    with ExitStack() as cleanup:
        tracee = cleanup.enter_context(closing(_started(launch)))
        inference = _enter(tracee, launch.entry).inference(Checkpoints(tracee), *launch.ports)
        cleanup.pop_all()
        return inference
