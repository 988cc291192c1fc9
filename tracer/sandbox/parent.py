"""Starting the confined child, and talking to it. Whatever it says is untrusted, and of a fixed size."""

from __future__ import annotations

import json
import os
import platform
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from btdsec.tracer.errors import RunError, UnconfinableError
from btdsec.tracer.limits import NATIVE_SECONDS, Limit

MAX_THREADS = 8
SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")
SYSTEM_FILES = (*SYSTEM_LIBRARIES, "/usr/local/lib", "/etc/ld.so.cache")  # what a loader may need


def thread_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(asked) if asked.isdecimal() else os.cpu_count() or 1, MAX_THREADS))


def require_host() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UnconfinableError("Only x86-64 Linux can confine a native run")


def spawn(files: tuple[int, ...], script: str = "child.py") -> subprocess.Popen[bytes]:
    """The child waits for its plan. Linux kills it when the thread that started it ends."""
    command = [sys.executable, "-I", "-S", "-B", str(Path(__file__).with_name(script))]
    environment = {key: os.environ[key] for key in ("LD_LIBRARY_PATH",) if key in os.environ}
    try:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0,
            cwd="/", env=environment, pass_fds=files, start_new_session=True,
        )  # fmt: skip
    except OSError as cause:
        raise RunError(f"No child process could be started: {cause.strerror}.") from cause


def _keep(started: Future[subprocess.Popen[bytes]], files: tuple[int, ...], script: str) -> None:
    try:
        started.set_result(spawn(files, script))
    except RunError as cause:
        started.set_exception(cause)
    else:
        started.result().wait()


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must leave its parent's child alone
        process.kill()
        process.wait()
    for pipe in (process.stdin, process.stdout):
        if pipe is not None:
            pipe.close()


class Process:
    def __init__(self, plan: dict[str, Any], files: tuple[int, ...], script: str = "child.py") -> None:
        require_host()
        from btdsec.tracer.sandbox import child

        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=_keep, args=(started, files, script), daemon=True).start()
        self.process, self.layout = started.result(), child.REPLY
        self.close = weakref.finalize(self, _stop, self.process, os.getpid())
        assert self.process.stdin and self.process.stdout
        self.input, self.output = self.process.stdin.fileno(), self.process.stdout.fileno()
        os.set_blocking(self.input, False)
        status, _, detail = self.ask({**plan, "parent": os.getpid()}, NATIVE_SECONDS)
        if status != child.DONE:
            self.close()
        if status == child.UNCONFINABLE:
            raise UnconfinableError(f"This host refuses to confine a child process ({os.strerror(detail)})")
        if status == child.ADDRESS_TAKEN:
            raise UnconfinableError(f"The binary must load at {detail:#x}, which a child process cannot map")

    def abort(self) -> None:
        self.process.kill()

    def start_clock(self, seconds: Limit) -> None:
        self.seconds, self.deadline = seconds, time.monotonic() + seconds.maximum

    def ask(self, request: object, seconds: Limit) -> tuple[int, ...]:
        self.start_clock(seconds)
        self.send(json.dumps(request).encode() + b"\n")
        return self.layout.unpack(self.receive(self.layout.size))

    def send(self, data: bytes) -> None:
        while data:
            self._wait(self.input, select.POLLOUT)
            try:
                data = data[os.write(self.input, data) :]
            except BrokenPipeError:
                raise self._ended() from None

    def receive(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            self._wait(self.output, select.POLLIN)
            if not (part := os.read(self.output, size - len(data))):
                raise self._ended()
            data += part
        return data

    def _wait(self, pipe: int, event: int) -> None:
        poll, left = select.poll(), self.deadline - time.monotonic()
        poll.register(pipe, event)
        if left <= 0 or not poll.poll(1000 * left):
            raise self.seconds.passed()

    def _ended(self) -> RunError:
        self.close()
        status = self.process.returncode
        how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return RunError(f"The binary {how} in its confined process. Check target.entry and target.input_shape.")
