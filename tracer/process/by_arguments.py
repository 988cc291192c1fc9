"""Finds the network of an executable that makes up its own input, as NNFusion's does.

It is the function that turns the floats behind one of its arguments into others behind the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

import numpy as np

from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.process.checkpoints import Checkpoints
from btdsec.tracer.process.inference import Inference, noise
from btdsec.tracer.process.memory import Memory
from btdsec.tracer.process.ptrace import ARGUMENTS
from btdsec.tracer.process.tracee import ExitedError, Stop, StrayedError, Tracee
from btdsec.tracer.process.walk import Walker
from btdsec.tracer.process.words import Words
from btdsec.tracer.program import Launch

MAX_DEPTH = 3  # calls between `main` and the network
GLIMPSE = 4  # floats, by which an argument is taken for a tensor
LONGEST_OUTPUT = 1 << 24
LOUD = 1024


def _are_floats(words: np.ndarray) -> bool:
    """The upper half of a pointer, and a small integer, would be denormal."""
    exponents = words >> 23 & 0xFF
    return bool(((words << 1 == 0) | ((exponents > 30) & (exponents < 200))).all())


def _block_size(memory: Memory, address: int) -> int | None:
    """The most floats that fit in a block of glibc's malloc, from the size that stands before it."""
    if address % 16 or memory.room(address - 8) < 4:
        return None
    header = memory.pointer(address - 8)
    size = header & ~7
    return size // 4 - 2 if size >= 32 and not size % 16 and size // 4 <= memory.room(address) else None


class _Call:
    """A function that is about to run."""

    def __init__(self, tracee: Tracee, walker: Walker, at: Stop) -> None:
        self.tracee, self.memory, self.walker, self.at = tracee, tracee.memory, walker, at
        self.registers, self.end = tracee.registers(), Stop(self.memory.pointer(at.stack), at.stack + 8)
        values = {name: getattr(self.registers, name) for name in ARGUMENTS}
        self.pointers = {name: at for name, at in values.items() if not at % 4 and self.memory.room(at) >= GLIMPSE}
        self.sources = [name for name, at in self.pointers.items() if _are_floats(self.memory.read(at, GLIMPSE))]

    def inference(self, checkpoints: Checkpoints, size: int | None) -> Inference | None:
        found = []
        for name in self.sources:
            start = self.pointers[name]
            room = _block_size(self.memory, start)
            if size and size > (room or self.memory.room(start)):
                continue
            words = Words.run(start, size or GLIMPSE)
            trial = Inference(self.tracee, checkpoints, self.walker, words, (), (self.end,))
            with suppress(StrayedError):
                if self._is_used(trial, name) and (starts := self._results(trial, name)):
                    found.append((trial, room, starts))
            checkpoints.restore()
        found = [entry for entry in found if size and 0 <= (entry[1] or 0) - size < 4] or found
        if not found:
            return None
        trial, room, starts = found[0]
        if len(found) > 1 or not (size or room):
            raise InputError(
                f"The function at {self.memory.shown(self.at.counter):#x} looks like the network, but its input "
                "cannot be told from its other arguments or its neighbours in memory. Give target.input_shape."
            )
        if not size and room:
            trial = replace(trial, input=self._filled_part(trial, room, starts[0]))
        return replace(trial, outputs=tuple(self._extent(trial, start) for start in starts))

    def _is_used(self, trial: Inference, name: str) -> bool:
        """A register may hold a pointer that is left over from earlier work."""
        trial.checkpoints.restore()
        registers = self.registers.copy()
        setattr(registers, name, 0)
        self.tracee.set_registers(registers)
        try:
            trial.follow(trial.route)
        except StrayedError:
            return True
        return False

    def _results(self, trial: Inference, source: str) -> list[int]:
        """Where the outputs start: behind an argument, behind a pointer that it receives, or behind the result."""
        seen = []
        for seed in range(3):
            values = noise(len(trial.input), seed) * LOUD ** (seed - 1)
            trial.run(values)
            places = [(name, at) for name, at in self.pointers.items() if name != source]
            places += [(name, self.memory.pointer(at)) for name, at in places]
            places.append(("rax", self.tracee.registers().rax))
            held = {place: self.memory.read(place[1], GLIMPSE) for place in places if self.memory.room(place[1]) > 3}
            seen.append({place: words for place, words in held.items() if words[0] != values.view(np.uint32)[0]})
        varying = [
            place
            for place, words in seen[0].items()
            if all(place in run for run in seen) and any((run[place] != words).any() for run in seen)
        ]
        starts = [at for name, at in varying if name != "rax" and self._is_used(trial, name)]
        return list(dict.fromkeys(starts or [at for name, at in varying if name == "rax"]))

    def _filled_part(self, trial: Inference, room: int, result: int) -> Words:
        """A block has up to three floats to spare. Those that were left empty and do not matter are no input."""
        start, size = trial.input.start, room
        trial.checkpoints.restore()
        given, whole = self.memory.read(start, room), replace(trial, input=Words.run(start, room))
        whole, values = replace(whole, outputs=(Words.run(result, GLIMPSE),)), noise(room)
        while size > room - 3 and (not given.any() or not given[size - 1] or not _are_floats(given[size - 1 : size])):
            changed = values.copy()
            changed[size - 1] = LOUD**2
            if not all(np.array_equal(whole.run(s * values)[0], whole.run(s * changed)[0]) for s in (1, -1)):
                break
            size -= 1
        return Words.run(start, size)

    def _extent(self, trial: Inference, start: int) -> Words:
        """An output may lie in a pool, among other tensors. It ends where the step that produces it stops writing."""
        runs = []
        for seed in range(2):
            trial.run(noise(len(trial.input), seed))
            runs.append(self.memory.read(start, min(self.memory.room(start), LONGEST_OUTPUT)))
        fixed = (runs[0] == runs[1]) & (runs[0] != 0)
        # Two neighbours that never change are not results, although one may be a saturated probability.
        fixed &= np.append(fixed[1:] | (runs[0][1:] == 0), True) & ~np.isin(runs[0], np.float32([1, -1]).view("u4"))
        window = Words.run(start, int(np.append(fixed, True).argmax()))
        with trial.checkpoints.excursion():
            trial.input.write(self.memory, noise(len(trial.input), 2))
            trial.checkpoints.mark()
            at, route, producer, head = self.at, [], 0, self._head(start)
            while at != self.end:
                route.append(at := self.walker.over(self.walker.ahead(at, inside=not route)))
                before, head = head, self._head(start)
                producer = len(route) - 1 if before != head else producer
            trial.replay([], route[:producer])
            trial.checkpoints.mark()
            written = np.zeros(len(window), bool)
            for sign in (1, -1):
                values = sign * LOUD * noise(len(window))
                if self.memory.room(start) < len(window):  # it is yet to be allocated
                    return Words.run(start, int(np.flatnonzero(runs[0] != runs[1])[-1]) + 1)
                trial.replay([(window, values)], trial.route)
                written |= window.read(self.memory) != values
                trial.checkpoints.restore()
        return Words.run(start, int(np.append(written, False).argmin()))

    def _head(self, start: int) -> bytes:
        return self.memory.read(start, GLIMPSE).tobytes() if self.memory.room(start) >= GLIMPSE else b""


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


def find_entry(launch: Launch) -> int:
    for depth in range(1, MAX_DEPTH + 1):
        entries: dict[int, None] = {}
        with closing(Tracee(launch)) as tracee:
            walker, checkpoints = Walker(tracee), None
            try:
                for at in _calls(tracee, walker, depth):
                    if at is None and entries:  # a benchmark's loop, which would only repeat itself
                        break
                    if at is None:
                        continue
                    entry, call = tracee.memory.shown(at.counter), _Call(tracee, walker, at)
                    if entry in entries or not call.sources:
                        continue
                    tracee.files.check()
                    checkpoints = checkpoints or Checkpoints(tracee)
                    checkpoints.mark()
                    entries |= {entry: None} if call.inference(checkpoints, launch.input_size) else {}
                    checkpoints.restore()
            except StrayedError as cause:
                tracee.files.check()
                if not entries and (not isinstance(cause, ExitedError) or cause.status):
                    raise
        if len(entries) > 1:
            raise InputError(
                f"Several functions of {launch.path.name} could be the network: {', '.join(map(hex, [*entries][:10]))}. "
                "Choose with target.entry, or have it read @input and save @output with target.args."
            )
        if entries:
            return next(iter(entries))
    raise UnsupportedError(
        f"No neural network was found in {launch.path.name}: no function near its `main` turns one array of floats "
        "into another. Name one with target.entry, or have it read @input and save @output with target.args."
    )


def locate(launch: Launch) -> Inference:
    assert launch.entry is not None
    with ExitStack() as cleanup:
        tracee = cleanup.enter_context(closing(Tracee(launch, noise(launch.input_size or 1 << 22).tobytes())))
        try:
            at = tracee.run_to([launch.entry + tracee.memory.bias(tracee.entry)])
        except ExitedError as cause:
            raise InputError(f"The function at {launch.entry:#x} is never called. {cause}") from cause
        finally:
            tracee.files.check()
        inference = _Call(tracee, Walker(tracee), at).inference(Checkpoints(tracee), launch.input_size)
        if inference is None:
            raise UnsupportedError(
                f"The function at {launch.entry:#x} is not a neural network: nothing behind its arguments depends "
                "on an array of floats behind another. Check target.entry and target.input_shape."
            )
        cleanup.pop_all()
        return inference
