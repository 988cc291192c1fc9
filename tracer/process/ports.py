"""Which arguments of a running function are its input and its outputs, and how long those are."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from btdsec.tracer.errors import InputError
from btdsec.tracer.noise import noise
from btdsec.tracer.process.checkpoints import Checkpoints
from btdsec.tracer.process.effects import LOUD, Step
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.memory import ProcessMemory
from btdsec.tracer.process.ptrace import ARGUMENTS
from btdsec.tracer.process.survey import walk
from btdsec.tracer.process.tracee import Stop, StrayedError, Tracee
from btdsec.tracer.process.walk import Walker
from btdsec.tracer.process.words import Words
from btdsec.tracer.program import Port

GLIMPSE = 4  # floats, by which an argument is taken for a tensor
LONGEST_OUTPUT = 1 << 24
MAX_OPENED, MAX_STEPS = 4, 4000  # calls and loops around the last layer, and steps in each


def _floatlike(words: np.ndarray) -> np.ndarray:
    """The upper half of a pointer, and a small integer, would be denormal."""
    exponents = words >> 23 & 0xFF
    return np.asarray((words << 1 == 0) | ((exponents > 0) & (exponents < 0xFF)))


def _leading(mask: np.ndarray) -> int:
    return int(np.append(mask, False).argmin())


def _block_size(memory: ProcessMemory, address: int) -> int | None:
    """The most floats that fit in a block of glibc's malloc, from the size that stands before it."""
    if address % 16 or memory.room(address - 8) < 4:
        return None
    header = memory.pointer(address - 8)
    size = header & ~7
    return size // 4 - 2 if size >= 32 and not size % 16 and size // 4 <= memory.room(address) else None


class Entered:
    """A function that is about to run. The checkpoints' mark must lie here."""

    def __init__(self, tracee: Tracee, walker: Walker, at: Stop) -> None:
        self.tracee, self.memory, self.walker, self.at = tracee, tracee.memory, walker, at
        self.registers, self.end = tracee.registers(), Stop(self.memory.pointer(at.stack), at.stack + 8)
        values = {name: getattr(self.registers, name) for name in ARGUMENTS}
        self.pointers = {name: at for name, at in values.items() if not at % 4 and self.memory.room(at) >= 2}
        self.sources = [name for name, at in self.pointers.items() if _floatlike(self._head(at)).all()]

    def inference(self, checkpoints: Checkpoints, source: Port, *results: Port) -> Inference:
        words = Words.run(self.pointers[source.register], source.size)
        trial = Inference(self.tracee, checkpoints, self.walker, words, (), (self.end,))
        if results:
            trial.run(noise(source.size))
        return replace(trial, outputs=tuple(Words.run(self._address(port), port.size) for port in results))

    def _address(self, port: Port) -> int:
        """Once the function has returned."""
        address = self.tracee.registers().rax if port.register == "rax" else self.pointers[port.register]
        return self.memory.pointer(address) if port.indirect else address

    def _head(self, start: int) -> np.ndarray:
        return self.memory.read(start, min(self.memory.room(start), GLIMPSE))

    def ports(self, checkpoints: Checkpoints, size: int | None) -> tuple[Port, ...]:
        """None at all, if it is no network."""
        found = []
        for name in self.sources:
            room = _block_size(self.memory, self.pointers[name])
            if (size or GLIMPSE) <= (room or self.memory.room(self.pointers[name])):
                trial = self.inference(checkpoints, Port(name, size=size or room or GLIMPSE))
                with self.tracee.files_frozen(), suppress(StrayedError):
                    if self._is_used(trial, name) and (results := self._results(trial, name)):
                        found.append((name, room, trial, results))
                checkpoints.restore()
        found = [entry for entry in found if size and 0 <= (entry[1] or 0) - size < 4] or found
        if not found:
            return ()
        name, room, trial, results = found[0]
        if len(found) > 1 or not (size or room):
            raise InputError(
                f"The function at {self.memory.shown(self.at.counter):#x} looks like a network, but its input "
                "cannot be told from its other arguments or its neighbours in memory. Give target.input_shape."
            )
        outputs = [replace(port, size=self._extent(trial, start)) for port, start in results.items()]
        if room and not (size and room - size < 4):
            block = self.inference(checkpoints, Port(name, size=room), *outputs)
            if size and self._reads_beyond(block, size):
                raise InputError(f"The binary reads more than the {size:,} values of target.input_shape. Correct it.")
            size = size or self._filled_part(block)
        return Port(name, size=size or 0), *outputs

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

    def _results(self, trial: Inference, source: str) -> dict[Port, int]:
        """Where the outputs start: behind an argument, behind a pointer that it receives, or behind the result."""
        ports = [Port(name, indirect) for name in self.pointers if name != source for indirect in (False, True)]
        heads: dict[tuple[Port, int], set[bytes]] = {}
        for seed, scale in enumerate((1, LOUD, -LOUD)):
            values = noise(len(trial.input), seed > 0) * scale
            trial.run(values)
            for port in (*ports, Port("rax")):
                head = self._head(start := self._address(port)).tobytes()
                heads.setdefault((port, start), set()).add(b"" if head == values[:GLIMPSE].tobytes() else head)
        varying = {start: port for (port, start), seen in reversed(heads.items()) if len(seen) > 1}
        given = {
            port: start for start, port in varying.items() if port in ports and self._is_used(trial, port.register)
        }
        return dict(reversed(given.items())) or {port: start for start, port in varying.items() if port not in ports}

    def _reads_beyond(self, block: Inference, size: int) -> bool:
        values = noise(len(block.input))
        louder = [np.where(np.arange(len(values)) < size, values, loud) for loud in (LOUD**3, -(LOUD**3))]
        return len({np.concatenate(block.run(changed)).tobytes() for changed in louder}) > 1

    def _filled_part(self, block: Inference) -> int:
        """A block has up to three floats to spare. Those that were left empty and do not matter are no input."""
        block.checkpoints.restore()
        given = block.input.read(self.memory).view(np.uint32)
        empty = (size for size in range(len(given) - 3, len(given)) if not (given[size] and _floatlike(given[size])))
        return next((size for size in empty if not self._reads_beyond(block, size)), len(given))

    def _extent(self, trial: Inference, start: int) -> int:
        """An output may lie in a pool, among other tensors. It ends where the step that produces it stops writing."""
        with trial.checkpoints.excursion():
            trial.input.write(self.memory, noise(len(trial.input)))
            trial.checkpoints.mark()
            trial.replay([], trial.route)
            block = _block_size(self.memory, start)
            after = self.memory.read(start, min(block or self.memory.room(start), LONGEST_OUTPUT))
            self._mark_producer(trial, start)
            if _block_size(self.memory, start) != block:  # that step allocates it, and cannot be shown other contents
                return _leading(_floatlike(after) & (np.arange(len(after)) <= np.flatnonzero(after).max(initial=0)))
            before = self.memory.read(start, min(len(after), self.memory.room(start)))
            window = Words.run(start, _leading(_floatlike(before) | (before != after[: len(before)])))
            written = np.zeros(len(window), bool)
            for sign in (1, -1):
                trial.replay([(window, values := sign * LOUD * noise(len(window)))], trial.route)
                written |= window.read(self.memory) != values
        return _leading(written)

    def _mark_producer(self, trial: Inference, start: int) -> None:
        """The last step that changes the output's head. One that changes it twice holds several layers."""
        opened: Step | None = None
        for _ in range(MAX_OPENED):
            steps = walk(trial, [opened.end] if opened else trial.route, opened, MAX_STEPS)
            changes = self._changes(trial, steps, start)
            if len(changes) < (2 if opened else 1):
                break
            trial.replay([], [step.end for step in steps[: changes[-1]]])
            trial.checkpoints.mark()
            opened = steps[changes[-1]]
            if opened.piece.kind != "call" and not opened.piece.has_calls:
                break
        trial.checkpoints.restore()

    def _changes(self, trial: Inference, steps: list[Step], start: int) -> list[int]:
        """None, if the steps are a thread pool's and differ from one run to the next."""
        trial.checkpoints.restore()
        heads = [self._head(start).tobytes()]
        try:
            for step in steps:
                trial.follow([step.end])
                heads.append(self._head(start).tobytes())
        except StrayedError:
            return []
        return [position for position, (before, after) in enumerate(pairwise(heads)) if before != after]
