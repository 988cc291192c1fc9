"""x86-64 code on the host's processor, in a confined child.

The child maps btdsec's image of the file, or else has the system's loader open the file itself. The second way shares
nothing with recovery, so it shows a mistake in loading.
"""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, cast

from btdsec.tracer import limits
from btdsec.tracer.errors import BtdsecError, RunError
from btdsec.tracer.program import Linkage
from btdsec.tracer.runners import windows
from btdsec.tracer.runners.libc import (
    ALLOCATION,
    ERROR_REPORTERS,
    HARMLESS,
    MATH,
    MEMORY,
    TO_INTEGER,
    CallRegisters,
    Heap,
    Library,
    plain_name,
    rejection,
)
from btdsec.tracer.runners.machine import Invocation, bad_access, bad_instruction, missing_import
from btdsec.tracer.runners.space import Space
from btdsec.tracer.sandbox.parent import SYSTEM_FILES, Process, thread_count

FORWARDED = 2000  # the child answers with this, plus the position in ALLOCATION of the function that it was to call
SLOT = 32  # in each stub, the offset of the pointer to the host's function
HOST_FUNCTIONS = {*MATH, *TO_INTEGER, *MEMORY, *ALLOCATION, "pthread_once"}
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
    "errno_location": (JUMP, "__errno_location"),
    "cxa_guard_acquire": (bytes.fromhex("31c0 803f00 0f94c0 c3"), None),  # xor eax, eax; cmp [rdi], 0; sete al; ret
    "cxa_guard_release": (bytes.fromhex("c60701 c3"), None),  # mov byte [rdi], 1; ret
    **dict.fromkeys(HARMLESS, (bytes.fromhex("31c0 c3"), None)),  # xor eax, eax; ret
}


@dataclass
class _Forwarded:
    """The registers of a call that the child has passed on."""

    arguments: tuple[int, int]
    result: int = 0

    def argument(self, index: int) -> int:
        return self.arguments[index]

    def set_result(self, value: int) -> None:
        self.result = value


class Native:
    """With a `heap`, the child's allocations are served from it."""

    def __init__(self, space: Space, *, heap: Heap | None = None, linkage: Linkage | None = None) -> None:
        self.space, slots, threads = space, [], thread_count()
        self.library = heap and Library(space, heap)
        for address, name in space.stubs.items():
            name = plain_name(name)
            code, target = ADAPTERS.get(name, (JUMP, name) if name in HOST_FUNCTIONS else (TRAP, None))
            if space.image.windows and code != TRAP:
                address = windows.bridge_stub(space, address)
            space.write(address, code)
            if target:
                slots.append((space.offset(address + SLOT), target))
        stacks_and_interpreter = (threads + 1) * 256 * limits.MIB
        plan: dict[str, Any] = {
            "mode": "native",
            "file": space.file.fileno(),
            "regions": [astuple(region) for region in space.regions],
            "slots": slots,
            "threads": threads,
            "memory": len(space.bytes) + limits.HEAP_SIZE.maximum + stacks_and_interpreter,
            "forwarded": {name: FORWARDED + index for index, name in enumerate(ALLOCATION) if heap},
        }
        if space.image.windows:
            plan["windows"] = {"call": windows.write_bridges(space), "thread": windows.thread_block(space)}
        if linkage is not None:
            files = [linkage.path, *linkage.siblings]
            plan["readable"] = [*map(str, files), *filter(os.path.exists, SYSTEM_FILES)]
            plan["memory"] += sum(file.stat().st_size for file in files) + sum(
                len(s.data) for s in space.image.segments
            )
        self.process = Process(plan, (space.file.fileno(),))
        if linkage is not None:
            self._open(linkage)

    def _open(self, linkage: Linkage) -> None:
        request = {
            "paths": [str(path) for path in (linkage.path, *linkage.siblings)],
            "base": self.space.image.base,
            "names": list(linkage.names.items()),
            "provided": linkage.provided,
        }
        try:
            if self.process.ask(request, limits.PROBE_SECONDS)[0]:
                raise RunError(f"It cannot open {linkage.path.name} here, as when a library that it needs is missing.")
            self.execute([Invocation(entry) for entry in linkage.setup], limits.PROBE_SECONDS)
        except BaseException:
            self.close()
            raise

    def abort(self) -> None:
        self.process.abort()

    def close(self) -> None:
        self.process.close()

    def execute(self, steps: Sequence[Invocation], seconds: limits.Limit = limits.NATIVE_SECONDS) -> int:
        if self.space.image.windows:
            steps = [windows.bridged(self.space, Invocation(*step)) for step in steps]
        status, first, second = self.process.ask([Invocation(*step) for step in steps], seconds)
        while self.library and 0 <= status - FORWARDED < len(ALLOCATION):
            registers = _Forwarded((first, second))
            self.library.serve(ALLOCATION[status - FORWARDED], cast(CallRegisters, registers))
            self.process.send(b"%d\n" % registers.result)
            status, first, second = self.process.layout.unpack(self.process.receive(self.process.layout.size))
        if status:
            raise self._failure(status, first, second)
        return first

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
