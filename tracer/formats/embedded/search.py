"""Where TFLite and ONNX models lie in a file, whatever else it is."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from btdsec.tracer.errors import InputError
from btdsec.tracer.formats import networks
from btdsec.tracer.limits import Limit
from btdsec.tracer.reader import Member, printable

MODELS = Limit("number of embedded models", 256, "models")
_TRIES = 200_000  # of places in one file where an ONNX model may start
_IDENTIFIER = re.compile(rb"TFL3")  # four bytes into a model. A runtime's own code has it too, with no model around it


@dataclass(frozen=True, eq=False)
class Found:
    format: str
    file: Path
    offset: int
    data: np.ndarray
    model: Any  # parsed
    weights: range  # in `data`

    @property
    def name(self) -> str:
        """For `target.member`."""
        if not isinstance(self.file, Member):
            return f"{self.offset:#x}"
        if self.file.part.address is not None and not isinstance(self.file.container, Member):
            return f"{self.file.part.address + self.offset:#x}"
        return networks.name_of(self.file) + (f"{networks.INSIDE}{self.offset:#x}" if self.offset else "")

    @property
    def fingerprint(self) -> bytes:
        """Equal for the copies that an app holds for each processor."""
        return hashlib.sha256(self.data[: self.model.length if self.format == "TFLite" else None].data).digest()


def tflite_models(file: Path, data: np.ndarray) -> Iterator[Found]:
    """Raises for a file that is one model alone, and damaged."""
    for match in islice(_IDENTIFIER.finditer(data.data, 4), 4 * MODELS.maximum):
        from btdsec.tracer.formats.embedded import tflite  # most files have no such mark

        offset = match.start() - 4
        try:
            model = tflite.parse(data[offset:])
        except tflite.DAMAGE as cause:
            if offset or isinstance(file, Member):
                continue
            reason = printable(str(cause), 120)
            raise InputError(f"{file} is a truncated or damaged TFLite model ({reason}). Copy it again.") from cause
        yield Found("TFLite", file, offset, data[offset : offset + model.length + tflite.TAIL], model, model.weights)


def onnx_models(file: Path, data: np.ndarray, *, anywhere: bool) -> Iterator[Found]:
    if not anywhere and data[:1].tobytes() != b"\x08":
        return
    from btdsec.tracer.formats.embedded import onnx_model

    end = 0
    for offset in islice(onnx_model.starts(data), _TRIES) if anywhere else [0]:
        if offset >= end and (parsed := onnx_model.parse(data[offset:])):
            end = offset + parsed[1]
            yield Found("ONNX", file, offset, data[offset:end], parsed[0], range(parsed[1]))
