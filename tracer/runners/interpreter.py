"""An embedded model, run by its format's own interpreter in a confined child. None of the file's code runs."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import RunError, UnconfinableError, UnsupportedError
from btdsec.tracer.program import Buffer, Call, Program
from btdsec.tracer.reader import printable
from btdsec.tracer.sandbox.parent import Process

MEMORY = 8 * limits.GIB
_PIECE, _LONGEST_TEXT = 1 << 16, 1 << 20


class Interpreter:
    """`appended` goes behind the model's bytes. That is how an ONNX model is given more outputs."""

    def __init__(self, program: Program, appended: bytes = b"") -> None:
        assert program.embedded is not None
        self._program, self._embedded, self._appended = program, program.embedded, appended
        self._process: Process | None = None
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        return f"{self._embedded.library} interpreter, confined"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if (process := self._process) is not None:
            process.abort()
        with self._lock:
            self._stop()

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        buffers = (view.buffer for view in self._program.outputs)
        found = self.tensors(inputs, dict(zip(self._embedded.outputs, buffers, strict=True)))
        return [found[key] for key in self._embedded.outputs]

    def trace(self, inputs: Sequence[np.ndarray]) -> dict[Buffer, np.ndarray]:
        return dict(zip((view.buffer for view in self._program.outputs), self.run(inputs), strict=True))

    def constants(self) -> dict[Buffer, np.ndarray]:
        return {}

    def call(self, call: Call, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise UnsupportedError("An embedded model has no kernels to call.")

    def tensors(self, inputs: Sequence[np.ndarray], wanted: Mapping[int | str, Buffer]) -> dict[int | str, np.ndarray]:
        """Any of the model's tensors, flat, by their keys in it."""
        if not wanted:  # onnxruntime would take that for all outputs
            return {}
        sizes = [buffer.size * buffer.dtype.itemsize for buffer in wanted.values()]
        data = self._evaluate(inputs, list(wanted), limits.TENSOR_MEMORY.check(sum(sizes)))
        if len(data) != sum(sizes):
            raise RunError(f"{self._embedded.library} gave tensors of other sizes than the model states.")
        starts = np.cumsum([0, *sizes]).tolist()
        pairs = zip(wanted.items(), starts, strict=False)
        return {key: np.frombuffer(data, buffer.dtype, buffer.size, start).copy() for (key, buffer), start in pairs}

    def shapes(self) -> list[tuple[int, ...]]:
        """Of the outputs, on blank inputs."""
        blank = [np.zeros(view.buffer.size, view.buffer.dtype) for view in self._program.inputs]
        text = self._evaluate(blank, list(self._embedded.outputs), _LONGEST_TEXT, shapes=True)
        try:
            shapes = json.loads(text)
            return [tuple(map(int, shapes[index])) for index in range(len(self._embedded.outputs))]
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as cause:
            raise RunError(f"{self._embedded.library} gave no shapes for the model's outputs.") from cause

    def _evaluate(self, inputs: Sequence[np.ndarray], wanted: list, most: int, shapes: bool = False) -> bytearray:
        ports = zip(inputs, self._program.inputs, strict=True)
        parts = [np.ascontiguousarray(x, view.buffer.dtype).reshape(view.buffer.size).tobytes() for x, view in ports]
        with self._lock:
            try:
                return self._ask(self._process or self._start(), {"wanted": wanted, "shapes": shapes}, parts, most)
            except BaseException:
                self._stop()  # it may be in the middle of an answer
                raise

    def _start(self) -> Process:
        ports = zip(self._embedded.inputs, self._program.inputs, strict=True)
        plan = {
            "library": self._embedded.library,
            "inputs": [(key, view.buffer.dtype.name, view.shape) for key, view in ports],
            "path": [os.path.abspath(folder) for folder in sys.path],
            "memory": MEMORY,
        }
        try:
            self._process = Process(plan, (), "interpreter.py")
        except UnconfinableError:
            raise
        except RunError as cause:
            raise RunError(f"{self._embedded.library} did not start. Install btdsec's dependencies again.") from cause
        self._ask(self._process, {}, [self._embedded.data.tobytes() + self._appended], 0)
        return self._process

    def _ask(self, process: Process, request: dict, parts: list[bytes], most: int) -> bytearray:
        library, data = self._embedded.library, bytearray()
        process.start_clock(limits.NATIVE_SECONDS)
        try:
            for part in (json.dumps(request | {"sizes": list(map(len, parts))}).encode() + b"\n", *parts):
                for start in range(0, len(part), _PIECE):
                    process.send(part[start : start + _PIECE])
            status, size, _ = process.layout.unpack(process.receive(process.layout.size))
            if size > (_LONGEST_TEXT if status else most):
                status, size, data = 1, 0, bytearray(b"its tensors are larger than it states")
            while len(data) < size:
                data += process.receive(min(size - len(data), _PIECE))
        except RunError as cause:
            raise RunError(f"{library} crashed on the model, in its confined process. Get an intact copy.") from cause
        if status:
            reason = printable(" ".join(data.decode(errors="replace").split()), 400).rstrip(".")
            raise RunError(f"{library} cannot run the model, so there is nothing to check it against: {reason}.")
        return data

    def _stop(self) -> None:
        if self._process is not None:
            self._process.close()
        self._process = None
