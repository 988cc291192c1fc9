"""What every way of executing code offers, and how each reports a failure."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.disassembly import decode, extensions
from btdsec.tracer.errors import RunError, UnsupportedError
from btdsec.tracer.limits import Limit
from btdsec.tracer.program import Image


class Invocation(NamedTuple):
    """One call of a function."""

    entry: int
    arguments: tuple[int, ...] = ()
    floats: tuple[int, ...] = ()  # the bits of each floating-point argument's register
    result: int = 0  # where to put the float that it returns, if anywhere

    @staticmethod
    def of(entry: int, arguments: tuple[int, ...], floats: Sequence[np.floating], result: int = 0) -> Invocation:
        return Invocation(
            entry, arguments, tuple(int.from_bytes(value.tobytes(), "little") for value in floats), result
        )


class Executor(Protocol):
    def execute(self, steps: Sequence[Invocation], seconds: Limit = ...) -> int:
        """The integer that the last step returns."""

    def abort(self) -> None:
        """From any thread: make `execute` fail soon."""

    def close(self) -> None: ...


class AccessError(RunError):
    """The binary used memory that it does not own."""

    address = 0


def aborted() -> RunError:
    return RunError("The run was stopped before it finished.")


class MissingImportError(UnsupportedError):
    """The binary called a function that it does not have."""


def missing_import(name: str) -> MissingImportError:
    return MissingImportError(
        f"The binary calls {name}, which is neither in the file nor a known C library function. "
        "Use a build that links it in."
    )


def bad_access(image: Image, counter: int, address: int) -> AccessError:
    crash = (
        f"The binary crashed: the instruction at {counter - image.base:#x} used the unmapped or protected "
        f"address {address:#x}. Check target.entry and target.input_shape."
    )
    missing = (unknown.refusal for unknown in image.unknown if any(address in span for span in unknown.spans))
    error = AccessError(str(next(missing, crash)))
    error.address = address
    return error


def bad_instruction(image: Image, counter: int, processor: str) -> RunError:
    # A program counter does not tell ARM code from Thumb.
    found = [] if ARCHITECTURES[image.isa].has_thumb else list(islice(decode(image, counter), 1))
    needs = "".join(f" ({name})" for name in list(extensions(image.isa, found))[-1:])
    what = f"`{found[0].mnemonic}`{needs}" if found else "the instruction"
    return RunError(
        f"{processor} cannot execute {what} at {counter - image.base:#x}. "
        "Use a machine that has this instruction, or a build for an older processor."
    )
