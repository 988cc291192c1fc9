"""What every way of executing code offers, and how each reports a failure."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Protocol

from btdsec.tracer.errors import RunError, UnsupportedError
from btdsec.tracer.instructions import decode, extensions
from btdsec.tracer.limits import Limit
from btdsec.tracer.program import Image

Step = tuple[int, tuple[int, ...]]  # a function's address, and its integer arguments


class Machine(Protocol):
    def execute(self, steps: Sequence[Step], seconds: Limit = ...) -> None: ...

    def abort(self) -> None:
        """From any thread: make `execute` fail soon."""

    def close(self) -> None: ...


class UnconfinableError(RunError):
    """This host cannot confine a child process."""


class AccessError(RunError):
    """The binary used memory that it does not own."""

    address = 0


def aborted() -> RunError:
    return RunError("The run was stopped before it finished.")


def missing_import(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"The binary calls {name}, which is neither in the file nor a known C library function. "
        "Use a build that links it in."
    )


def bad_access(image: Image, counter: int, address: int) -> AccessError:
    error = AccessError(
        f"The binary crashed: the instruction at {counter - image.base:#x} used the unmapped or protected "
        f"address {address:#x}. Check target.entry and target.input_shape."
    )
    error.address = address
    return error


def bad_instruction(image: Image, counter: int, processor: str) -> RunError:
    # A program counter does not tell ARM code from Thumb.
    found = [] if image.isa == "arm" else list(islice(decode(image, counter), 1))
    needs = "".join(f" ({name})" for name in list(extensions(image.isa, found))[-1:])
    what = f"`{found[0].mnemonic}`{needs}" if found else "the instruction"
    return RunError(
        f"{processor} cannot execute {what} at {counter - image.base:#x}. "
        "Use a machine that has this instruction, or a build for an older processor."
    )
