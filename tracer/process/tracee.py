"""A confined executable under ptrace. Between requests, all of its threads stand still."""

from __future__ import annotations

import errno
import json
import os
import signal
import struct
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from btdsec.tracer import limits, linux
from btdsec.tracer.errors import RunError
from btdsec.tracer.process import ptrace
from btdsec.tracer.process.files import STACK_SIZE, Files
from btdsec.tracer.process.memory import ProcessMemory
from btdsec.tracer.process.ptrace import Registers
from btdsec.tracer.program import Launch
from btdsec.tracer.sandbox.parent import require_host, spawn

P = ParamSpec("P")
T = TypeVar("T")
Job = tuple[Future[Any], Callable[[], Any]]
BREAKPOINT, GATE = 0xCC, bytes.fromhex("0f05cc")  # int3; syscall and int3
FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGSYS)
TRAPS = frozenset([*FAULTS, signal.SIGTRAP])
AT_ENTRY, SYS_OPEN, SYS_CLOSE, SYS_SEEK, SYS_EXIT, SYS_RESTART, SYS_OPENAT = 9, 2, 3, 8, 60, 219, 257
RED_ZONE = 128
RESTARTS = {(1 << 64) - code for code in (512, 513, 514, 516)}  # what an interrupted system call returns for now


class Stop(NamedTuple):
    """A place in the main thread's run."""

    counter: int
    stack: int


class Thread(NamedTuple):
    registers: Registers
    vectors: bytes


class StrayedError(RunError):
    """It crashed, or missed the place where it should have stopped. A checkpoint can still bring it back."""


class ExitedError(StrayedError):
    status = 0


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        try:
            job[0].set_result(job[1]())
        except BaseException as cause:
            job[0].set_exception(cause)
        del job
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, ptrace.OWN_TRACEES)


def _end(jobs: SimpleQueue[Job | None], handles: list[int], files: Files, owner: int) -> None:
    for handle in handles if os.getpid() == owner else ():  # a forked worker must leave its parent's child alone
        with suppress(ProcessLookupError):
            linux.kill(handle)
        os.close(handle)
    jobs.put(None)
    files.close()


def _traced(method: Callable[Concatenate[Tracee, P], T]) -> Callable[Concatenate[Tracee, P], T]:
    """Linux takes requests only from the thread that attached."""

    @wraps(method)
    def request(self: Tracee, /, *args: P.args, **keywords: P.kwargs) -> T:
        if not self.close.alive:
            raise RunError("The run was stopped before it finished.")
        done: Future[T] = Future()
        self._jobs.put((done, partial(method, self, *args, **keywords)))
        try:
            return done.result(self.seconds.maximum)
        except StrayedError:
            raise
        except BaseException as cause:
            self.close()
            if isinstance(cause, TimeoutError):
                raise self.seconds.passed() from None
            if isinstance(cause, OSError):
                raise RunError(f"The binary's process was lost ({cause.strerror}). Check target.args.") from cause
            raise

    return request


class Tracee:
    """It starts at the executable's entry point, with its libraries loaded."""

    def __init__(self, launch: Launch, data: bytes = b"") -> None:
        self.files, self.seconds = Files(launch, data), limits.STEP_SECONDS
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._handles: list[int] = []
        self._threads: set[int] = set()
        self._running: set[int] = set()
        self._breakpoints: set[int] = set()
        self._frozen: set[int] = set()
        self._started = False
        self.close = weakref.finalize(self, _end, self._jobs, self._handles, self.files, os.getpid())
        threading.Thread(target=_serve, args=(self._jobs,), name="btdsec-tracer", daemon=True).start()
        self._attach()
        self.run_to([self.entry])
        self._started = True

    @_traced
    def _attach(self) -> None:
        try:
            require_host()
            child = spawn(tuple(file.fileno() for file in self.files.all))
            self.pid, child.returncode = child.pid, 0  # it is reaped here, and not by `subprocess`
            self._handles.append(linux.process_handle(self.pid))
            assert child.stdin and child.stdout
            with child.stdin, child.stdout:
                child.stdin.write(json.dumps(self.files.plan()).encode() + b"\n")
                child.stdout.read(1)  # or Python's own start could be taken for the executable's
                ptrace.request(ptrace.SEIZE, self.pid, 0, ptrace.OPTIONS)
                child.stdin.write(b"\n")
            while os.WIFSTOPPED(status := os.waitpid(self.pid, ptrace.OWN_TRACEES)[1]):
                if status >> 16 == ptrace.EVENT_EXEC:
                    break
                if os.WSTOPSIG(status) == signal.SIGSYS:
                    raise OSError(self.files.setup_error(), "")
                ptrace.request(ptrace.CONTINUE, self.pid)
            else:
                raise OSError(self.files.setup_error(), "")
        except OSError as cause:
            raise RunError(
                f"{self.files.launch.path.name} could not be started confined ({os.strerror(cause.errno or 0)}). "
                "Use an x86-64 Linux host that allows ptrace, seccomp and Landlock, and has the program's C library."
            ) from cause
        self._threads.add(self.pid)
        self.memory = ProcessMemory(self.pid)
        self.entry = dict(struct.iter_unpack("QQ", Path(f"/proc/{self.pid}/auxv").read_bytes()))[AT_ENTRY]

    @_traced
    def registers(self) -> Registers:
        return ptrace.registers(self.pid)

    @_traced
    def set_registers(self, values: Registers) -> None:
        ptrace.set_registers(self.pid, values)

    @_traced
    def vectors(self) -> np.ndarray:
        return np.frombuffer(ptrace.vector_state(self.pid), np.uint32)

    @_traced
    def set_vectors(self, state: np.ndarray) -> None:
        ptrace.set_vector_state(self.pid, state.tobytes())

    def dead_stacks(self) -> list[range]:
        """What lies below the main thread's stack pointer, and the other threads' stacks up to their own variables."""
        spans = []
        for number, thread in self.threads().items():
            top, own = thread.registers.rsp, thread.registers.fs_base
            stop = top - RED_ZONE if number == self.pid else own if 0 < own - top < STACK_SIZE else top
            spans.append(range(getattr(self.memory.holder(top), "start", top), stop))
        return spans

    @property
    def position(self) -> Stop:
        registers = self.registers()
        return Stop(registers.rip, registers.rsp)

    @_traced
    def step(self) -> Stop:
        """One instruction of the main thread."""
        registers = self._alone(self.pid, ptrace.SINGLE_STEP)
        return Stop(registers.rip, registers.rsp)

    @_traced
    def run_to(self, addresses: Collection[int], floor: int = 0) -> Stop:
        """Until the main thread comes to one of the addresses, with its stack no deeper than `floor`."""
        thread = self.pid
        self._breakpoints = set(addresses)
        while True:
            if ptrace.registers(thread).rip in addresses:
                self._alone(thread, ptrace.SINGLE_STEP)
            saved = {address: ptrace.patch(self.pid, address, BREAKPOINT) for address in self._breakpoints}
            try:
                for thread in self._threads:
                    self._resume(thread)
                while (thread := self._next_event(halting=False)) == 0:
                    pass
            finally:
                self._halt()
                for address, byte in saved.items():
                    ptrace.patch(self.pid, address, byte)
            registers = ptrace.registers(thread)
            if thread == self.pid and registers.rsp >= floor and registers.rip in addresses:
                return Stop(registers.rip, registers.rsp)

    def _resume(self, thread: int) -> None:
        self._running.add(thread)
        ptrace.request(ptrace.CONTINUE, thread)

    def _next_event(self, *, halting: bool) -> int:
        """The thread that reached a breakpoint, or 0."""
        thread, status = os.waitpid(-1, ptrace.OWN_TRACEES)
        self._running.discard(thread)
        if not os.WIFSTOPPED(status):
            self._threads.discard(thread)
            if thread == self.pid:
                raise OSError(errno.ESRCH, "it was killed")
            return 0
        self._threads.add(thread)
        limits.THREADS.check(len(self._threads))
        event, number, registers = status >> 16, os.WSTOPSIG(status), ptrace.registers(thread)
        if not event and number == signal.SIGTRAP and registers.rip - 1 in self._breakpoints:
            registers.rip -= 1
            ptrace.set_registers(thread, registers)
            return thread
        if halting and event in (0, ptrace.EVENT_STOP):
            # An interruption is reported ahead of the thread's own fault or breakpoint, which no checkpoint undoes
            # and which would strike in a later run. Resumed, the thread reports it before its next instruction.
            if TRAPS.intersection(ptrace.raised_signals(thread)):
                self._resume(thread)
            return 0
        if not event and number in FAULTS:
            raise self._fault(number, registers)
        if event == ptrace.EVENT_SECCOMP and self._started:
            self._watch(registers)
        self._resume(thread)
        if halting:  # it stood inside a system call, where its registers cannot be replaced
            ptrace.request(ptrace.INTERRUPT, thread)
        return 0

    def _halt(self) -> None:
        for thread in self._running:
            with suppress(ProcessLookupError):  # it is ending, and will say so
                ptrace.request(ptrace.INTERRUPT, thread)
        while True:
            while self._running:
                self._next_event(halting=True)
            self._running = set(map(int, os.listdir(f"/proc/{self.pid}/task"))) - self._threads  # these stop unasked
            if not self._running:
                return

    def _alone(self, thread: int, how: int) -> Registers:
        """Run one thread to its next trap."""
        while True:
            ptrace.request(how, thread)
            status = os.waitpid(thread, ptrace.OWN_TRACEES)[1]
            if not os.WIFSTOPPED(status):
                self._threads.discard(thread)
                return Registers()
            if not status >> 16 and os.WSTOPSIG(status) in FAULTS:
                raise self._fault(os.WSTOPSIG(status), ptrace.registers(thread))
            if not status >> 16 and os.WSTOPSIG(status) == signal.SIGTRAP:
                return ptrace.registers(thread)

    def _watch(self, registers: Registers) -> None:
        opens = registers.orig_rax in (SYS_OPEN, SYS_OPENAT)
        if not opens and registers.rdi in self._frozen:
            raise StrayedError("It uses a file that was opened earlier, and cannot be replayed.")
        if self._frozen:  # a trial may have spoilt a file's name
            return
        with suppress(OSError):  # the call will fail as well
            if opens:
                name = registers.rdi if registers.orig_rax == SYS_OPEN else registers.rsi
                self.files.on_open(os.fsdecode(self.memory.string(name)))
            elif registers.orig_rax not in (SYS_CLOSE, SYS_SEEK):
                self.files.on_read(self.pid, registers.rdi)

    @contextmanager
    def files_frozen(self) -> Iterator[None]:
        """No checkpoint holds a file's position, so a trial run must not move one."""
        self._frozen = set(map(int, os.listdir(f"/proc/{self.pid}/fd")))
        try:
            yield
        finally:
            self._frozen = set()

    def _fault(self, number: int, registers: Registers) -> StrayedError:
        if number != signal.SIGSYS:
            where = f"{self.memory.shown(registers.rip):#x}"
            advice = "Use a processor that has its instructions" if number == signal.SIGILL else "Check target.args"
            return StrayedError(
                f"The binary crashed at {where} ({signal.strsignal(number)}).{self.files.last_words()} {advice}."
            )
        advice = "Check target.args" if self._started else "Install the libraries that it needs, or put them beside it"
        status = registers.rdi & 0xFF
        error = ExitedError(f"The binary exited with status {status}.{self.files.last_words()} {advice}.")
        error.status = status
        return error

    @_traced
    def system_call(self, number: int, *arguments: int) -> int:
        return self._system_call(self.pid, number, *arguments)

    def _system_call(self, thread: int, number: int, *arguments: int) -> int:
        """The entry point has done its work, and lends its bytes."""
        for offset, byte in enumerate(GATE):
            ptrace.patch(self.pid, self.entry + offset, byte)
        saved = ptrace.registers(thread)
        registers = saved.copy()
        registers.rip, registers.rax, registers.orig_rax = self.entry, number, ptrace.NO_CALL
        for name, value in zip(ptrace.CALL_ARGUMENTS, arguments, strict=False):
            setattr(registers, name, value)
        ptrace.set_registers(thread, registers)
        result: int = self._alone(thread, ptrace.CONTINUE).rax
        if thread in self._threads:
            ptrace.set_registers(thread, saved)
        return result

    @_traced
    def threads(self) -> dict[int, Thread]:
        """A thread that waits in a system call is set to make the call again."""
        found = {}
        for thread in self._threads:
            registers = ptrace.registers(thread)
            if registers.orig_rax == SYS_RESTART:
                registers.rax = (1 << 64) - errno.EINTR
            elif registers.orig_rax != ptrace.NO_CALL and registers.rax in RESTARTS:
                registers.rax, registers.rip = registers.orig_rax, registers.rip - 2
            registers.orig_rax = ptrace.NO_CALL
            found[thread] = Thread(registers, ptrace.vector_state(thread))
        return found

    @_traced
    def set_threads(self, threads: dict[int, Thread]) -> None:
        if not threads.keys() <= self._threads:
            raise RunError("The binary ends one of its threads while it runs the network, so it cannot be replayed.")
        for thread in self._threads - threads.keys():
            self._system_call(thread, SYS_EXIT, 0)
        for thread, state in threads.items():
            ptrace.set_registers(thread, state.registers)
            ptrace.set_vector_state(thread, state.vectors)
