"""x86-64 code on the host's processor, in a confined child that maps the image itself.

The file is never opened by a dynamic loader, so its constructors do not run and it needs none of its libraries.
"""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Sequence
from dataclasses import astuple

from btdsec.tracer import limits
from btdsec.tracer.errors import BtdsecError, RunError
from btdsec.tracer.runners.libc import ERROR_REPORTERS, MATH, plain_name, rejection
from btdsec.tracer.runners.machine import Step, bad_access, bad_instruction, missing_import
from btdsec.tracer.runners.process import Process
from btdsec.tracer.runners.space import Space

MAX_THREADS = 8
SLOT = 32  # in each stub, the offset of the pointer to the host's function
HOST_FUNCTIONS = {*MATH, "memcpy", "memmove", "memset", "bzero", "malloc", "calloc", "aligned_alloc", "memalign",
                  "posix_memalign", "free"}  # fmt: skip
TRAP = bytes.fromhex("0f0b")  # ud2
JUMP = bytes.fromhex("ff251a000000")  # jmp [slot]
# name: (the stub's code, the child's name for what goes in its slot)
ADAPTERS = {
    # mov rsi, rdx; mov edi, 64; jmp [slot]
    "TVMBackendAllocWorkspace": (bytes.fromhex("4889d6 bf40000000 ff2512000000"), "memalign"),
    # mov rdi, rdx; push rax; call [slot]; pop rcx; xor eax, eax; ret
    "TVMBackendFreeWorkspace": (bytes.fromhex("4889d7 50 ff1516000000 59 31c0 c3"), "free"),
    "TVMBackendParallelLaunch": (JUMP, "launch"),
    "TVMBackendParallelBarrier": (JUMP, "wait"),
}


def thread_count() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, min(int(asked) if asked.isdecimal() else os.cpu_count() or 1, MAX_THREADS))


class Native:
    def __init__(self, space: Space) -> None:
        self.space, slots, threads = space, [], thread_count()
        for address, name in space.stubs.items():
            name = plain_name(name)
            code, target = ADAPTERS.get(name, (JUMP, name) if name in HOST_FUNCTIONS else (TRAP, None))
            space.write(address, code)
            if target:
                slots.append((space.offset(address + SLOT), target))
        stacks_and_interpreter = (threads + 1) * 256 * limits.MIB
        plan = {
            "mode": "native",
            "file": space.file.fileno(),
            "regions": [astuple(region) for region in space.regions],
            "slots": slots,
            "threads": threads,
            "memory": len(space.bytes) + limits.HEAP_SIZE.maximum + stacks_and_interpreter,
        }
        self.process = Process(plan, (space.file.fileno(),))

    def abort(self) -> None:
        self.process.abort()

    def close(self) -> None:
        self.process.close()

    def execute(self, steps: Sequence[Step], seconds: limits.Limit = limits.NATIVE_SECONDS) -> None:
        status, counter, address = self.process.ask(steps, seconds)
        if status:
            raise self._failure(status, counter, address)

    def _failure(self, status: int, counter: int, address: int) -> BtdsecError:
        image, name = self.space.image, self.space.stubs.get(counter)
        if name is not None:
            return rejection() if name.startswith(ERROR_REPORTERS) else missing_import(name)
        if status == errno.ENOMEM << 8:
            return limits.HEAP_SIZE.passed()
        if status == signal.SIGILL:
            return bad_instruction(image, counter, "This processor")
        if status in (signal.SIGSEGV, signal.SIGBUS):
            return bad_access(image, counter, address)
        return RunError(f"The binary crashed at {counter - image.base:#x} with signal {status}. Check target.entry.")
