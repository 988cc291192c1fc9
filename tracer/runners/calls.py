"""Runs a program's calls on a machine, and moves tensors in and out."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Self

import numpy as np

from btdsec.tracer.errors import InputError
from btdsec.tracer.program import Buffer, Call, Frame, Program, View
from btdsec.tracer.runners.choice import Engine
from btdsec.tracer.runners.machine import Executor, Invocation, aborted
from btdsec.tracer.runners.placement import Placement, buffers_of, packed, size_of
from btdsec.tracer.runners.space import Space


class Calls:
    """A `Runner` that makes the calls itself. It starts on first use, and again after a failure."""

    def __init__(self, program: Program) -> None:
        self.program, self._lock = program, threading.RLock()
        self._closing = threading.Event()
        work = sum(size_of(buffer) for call in program.calls for buffer in buffers_of(call))
        if any(call.frame.floats or call.frame.result for call in program.calls):
            work = 0  # qemu-user, which large work is given to, passes integers only
        self._engine = Engine(
            program.image, [call.frame.entry for call in program.calls], work, linkage=program.linkage
        )
        self._machine: Executor | None = None
        self._steps: dict[Call, Invocation] = {}
        self._filled: set[Buffer] = set()
        self._folded: dict[Buffer, np.ndarray] | None = None
        self._frame: Frame | None = None
        self._varying = {view.buffer for view in program.inputs}
        self._constant_calls: list[Call] = []
        self._varying_calls: list[Call] = []
        for call in program.calls:
            varies = any(view.buffer in self._varying for view in call.inputs)
            self._varying.update(view.buffer for view in call.outputs if varies)
            (self._varying_calls if varies else self._constant_calls).append(call)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        return self._engine.name

    def close(self) -> None:
        self._closing.set()
        if (machine := self._machine) is not None:
            machine.abort()
        with self._lock:
            self._closing.clear()
            if self._machine is not None:
                self._machine.close()
            if "_space" in vars(self):
                self._space.close()
                del self._space
            self._machine, self._steps, self._filled, self._folded, self._frame = None, {}, set(), None, None

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            self._infer(inputs)
            return [self._home(view.buffer).copy() for view in self.program.outputs]

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[Buffer, np.ndarray]:
        with self._lock:
            self._infer(inputs)
            return {v.buffer: self._home(v.buffer).copy() for call in self._varying_calls for v in call.outputs}

    def constants(self) -> dict[Buffer, np.ndarray]:
        with self._lock:
            if self._folded is None:
                self._at_home(self._constant_calls)
                self._folded = {v.buffer: self._home(v.buffer) for call in self._constant_calls for v in call.outputs}
                for array in self._folded.values():
                    array.flags.writeable = False
            return dict(self._folded)

    def call(self, call: Call, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._lock:
            buffers, placement = buffers_of(call), self._placement
            addresses = list(packed(placement.spare, map(size_of, buffers)))
            for i, array in enumerate(conformed(call.inputs, inputs)):
                if self._is_held(buffers[i], array):
                    addresses[i] = self._address(buffers[i])
                else:
                    self._tensor(buffers[i], addresses[i])[:] = array
            outputs = [self._tensor(buffers[i], addresses[i]) for i in range(len(call.inputs), len(buffers))]
            for output in outputs:
                output[:] = 0
            if call.frame.movable:
                self._execute([placement.bind(self._space, call.frame, addresses, placement.spare_records)])
            else:
                self._in_place(call, addresses)
            return [output.copy() for output in outputs]

    @cached_property
    def _placement(self) -> Placement:
        return Placement(self.program)

    @cached_property
    def _space(self) -> Space:
        return self._engine.space(self._placement.addresses, self._placement.spans)

    def _tensor(self, buffer: Buffer, address: int) -> np.ndarray:
        return self._space.view(address, size_of(buffer)).view(buffer.dtype)

    def _address(self, buffer: Buffer) -> int:
        """Weights are copied to their aligned home when a call first needs them."""
        address = self._placement.homes[buffer]
        if buffer.data is not None and buffer not in self._filled:
            self._space.write(address, buffer.data)
            self._filled.add(buffer)
        return address

    def _home(self, buffer: Buffer) -> np.ndarray:
        return self._tensor(buffer, self._address(buffer))

    def _is_held(self, buffer: Buffer, array: np.ndarray) -> bool:
        held = (self._folded or {}).get(buffer, buffer.data)
        return held is not None and (held.ctypes.data, held.strides) == (array.ctypes.data, array.strides)

    def _infer(self, inputs: Sequence[np.ndarray]) -> None:
        arrays = conformed(self.program.inputs, inputs)
        if self._folded is None:
            self.constants()
        for view, array in zip(self.program.inputs, arrays, strict=True):
            self._home(view.buffer)[:] = array
        self._at_home(self._varying_calls)

    def _at_home(self, calls: list[Call]) -> None:
        for movable, group in groupby(calls, key=lambda call: call.frame.movable):
            if movable:
                self._execute([self._steps.get(call) or self._bind(call) for call in group])
                continue
            for call in group:
                self._in_place(call, [self._address(buffer) for buffer in buffers_of(call)])

    def _bind(self, call: Call) -> Invocation:
        addresses = [self._address(buffer) for buffer in buffers_of(call)]
        self._steps[call] = self._placement.bind(self._space, call.frame, addresses, self._placement.records[call])
        return self._steps[call]

    def _in_place(self, call: Call, addresses: list[int]) -> None:
        """Bring the tensors to where a frame that cannot move expects them, and fetch the results."""
        frame, count = call.frame, len(call.inputs)
        if frame is not self._frame:
            for segment in frame.memory:
                self._space.write(segment.address, segment.data)
            self._frame = frame
        rows = list(zip(buffers_of(call), frame.addresses, addresses, strict=True))
        for buffer, expected, actual in rows[:count]:
            self._tensor(buffer, expected)[:] = self._tensor(buffer, actual)
        self._execute([Invocation.of(frame.entry, frame.arguments, frame.floats, frame.result)])
        for buffer, expected, actual in rows[count:]:
            self._tensor(buffer, actual)[:] = self._tensor(buffer, expected)

    def _execute(self, steps: list[Invocation]) -> None:
        try:
            self._machine = self._machine or self._engine.start(self._space)
            if self._closing.is_set():
                raise aborted()
            self._machine.execute(steps)
        except BaseException:
            self.close()  # after a crash or an interruption, its memory cannot be relied on
            raise


def conformed(views: Sequence[View], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    wanted, given = [view.buffer.size for view in views], [np.size(array) for array in arrays]
    if wanted != given:
        raise InputError(f"The binary takes inputs of {wanted} elements, and was given {given}. Check their shape.")
    return [np.asarray(array, view.buffer.dtype).reshape(-1) for view, array in zip(views, arrays, strict=True)]
