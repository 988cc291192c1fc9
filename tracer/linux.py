"""Linux calls that some builds of Python leave out of `os`, `fcntl` and `signal`.

Python has a wrapper only if the C library that it was built against had the call. conda-forge builds against an old
one, so these go through the C library of the machine that runs them.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys

from btdsec.tracer.errors import UnsupportedError

MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_SEAL_SHRINK, F_SEAL_GROW = 1033, 2, 4
SYS_PIDFD_SEND_SIGNAL, SYS_PIDFD_OPEN = 424, 434  # the same on every architecture
PR_SET_PDEATHSIG = 1


def require_linux() -> None:
    if sys.platform != "linux":
        raise UnsupportedError(
            f"btdsec needs Linux to confine a binary, and this host runs {sys.platform}. "
            "Use x86-64 Linux, in a virtual machine or WSL 2 if need be."
        )


def memory_file(name: str) -> int:
    """The descriptor of a new, empty file in RAM. See memfd_create(2)."""
    return _call("memfd_create", name.encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING)


def seal_size(descriptor: int) -> None:
    """From now on, no process can make this memory file shorter or longer."""
    _call("fcntl", descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW)


def process_handle(pid: int) -> int:
    """A descriptor that still means this process when its number has been given to another. See pidfd_open(2)."""
    return _call("syscall", SYS_PIDFD_OPEN, pid, 0)


def kill(handle: int) -> None:
    """Send SIGKILL to the process of a `process_handle`."""
    _call("syscall", SYS_PIDFD_SEND_SIGNAL, handle, signal.SIGKILL, 0, 0)


def die_with(parent: int) -> None:
    """Have the kernel kill this process when the thread of process `parent` that started it ends."""
    _call("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:  # it ended before the request
        os._exit(1)


def _call(function: str, *arguments: int | bytes) -> int:
    require_linux()
    words = [argument if isinstance(argument, bytes) else ctypes.c_long(argument) for argument in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
