"""Execution in Unicorn. Emulated code can reach its own memory and nothing else: a system call stops it."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any, cast

import unicorn as uc
from unicorn import arm64_const as a64
from unicorn import arm_const as a32
from unicorn import x86_const as x86

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES, pointer_size
from btdsec.tracer.errors import RunError
from btdsec.tracer.memory import PAGE, PERIPHERALS, AddressSpace, is_code
from btdsec.tracer.program import Image, Isa
from btdsec.tracer.runners import windows
from btdsec.tracer.runners.libc import Heap, Library, get_float
from btdsec.tracer.runners.machine import Invocation, aborted, bad_access, bad_instruction
from btdsec.tracer.runners.space import READ, WRITE, Space, Span

STACK_SIZE = 256 * limits.MIB
# Unicorn's default is a gigabyte for each emulator, and it ends the process if a cap on memory denies it that.
TRANSLATIONS_SIZE = 64 * limits.MIB


@dataclass(frozen=True)
class Convention:
    arch: int
    mode: int
    model: int
    arguments: tuple[int, ...]
    result: int
    stack: int
    counter: int
    link: int | None  # None: the return address is on the stack
    floats: dict[int, int]  # the first floating-point register, by the operand's size
    ret: bytes
    home: int = 0  # words that the caller leaves free below the arguments on the stack


CONVENTIONS: dict[Isa, Convention] = {
    "x86-64": Convention(
        uc.UC_ARCH_X86, uc.UC_MODE_64, x86.UC_CPU_X86_WESTMERE,
        tuple(getattr(x86, f"UC_X86_REG_{name}") for name in ("RDI", "RSI", "RDX", "RCX", "R8", "R9")),
        x86.UC_X86_REG_RAX, x86.UC_X86_REG_RSP, x86.UC_X86_REG_RIP, None,
        {4: x86.UC_X86_REG_XMM0, 8: x86.UC_X86_REG_XMM0}, b"\xc3",
    ),
    "aarch64": Convention(
        uc.UC_ARCH_ARM64, uc.UC_MODE_ARM, a64.UC_CPU_ARM64_MAX,
        tuple(a64.UC_ARM64_REG_X0 + i for i in range(8)),
        a64.UC_ARM64_REG_X0, a64.UC_ARM64_REG_SP, a64.UC_ARM64_REG_PC, a64.UC_ARM64_REG_LR,
        {4: a64.UC_ARM64_REG_S0, 8: a64.UC_ARM64_REG_D0}, bytes.fromhex("c0035fd6"),
    ),
    # The widest model also runs the Thumb-2 and FPv5 of a Cortex-M.
    "arm": Convention(
        uc.UC_ARCH_ARM, uc.UC_MODE_ARM, a32.UC_CPU_ARM_MAX,
        tuple(a32.UC_ARM_REG_R0 + i for i in range(4)),
        a32.UC_ARM_REG_R0, a32.UC_ARM_REG_SP, a32.UC_ARM_REG_PC, a32.UC_ARM_REG_LR,
        {4: a32.UC_ARM_REG_S0, 8: a32.UC_ARM_REG_D0}, bytes.fromhex("1eff2fe1"),
    ),
}  # fmt: skip
WINDOWS = replace(
    CONVENTIONS["x86-64"], arguments=tuple(getattr(x86, f"UC_X86_REG_{n}") for n in ("RCX", "RDX", "R8", "R9")), home=4
)
THUMB_RETURN = bytes.fromhex("7047")
FPU_ENABLED, SSE_ENABLED = 1 << 30, 0x600


def release(cpu: Any) -> None:
    """Free an emulator's buffers now. Its hooks refer back to it, so otherwise only a rare collection would."""
    cpu._Uc__finalizer()
    cpu._callbacks.clear()
    vars(cpu).pop("_uch", None)  # so that a later use fails in Python


def convention_of(image: Image) -> Convention:
    return WINDOWS if image.windows else CONVENTIONS[image.isa]


@dataclass(frozen=True)
class Workspace:
    """The stack and the heap of emulated code."""

    stack: range
    heap: Heap
    boot: int  # left free for the program that qemu-user starts

    @classmethod
    def reserve(cls, image: Image, addresses: AddressSpace) -> Workspace:
        share = ARCHITECTURES[image.isa].memory_divisor
        stack_size, heap_size = STACK_SIZE // share, limits.HEAP_SIZE.maximum // share
        # A bare-metal malloc fails if its heap lies above the stack.
        stack, heap = addresses.allocate(stack_size, PERIPHERALS.stop), addresses.allocate(heap_size)
        boot = addresses.allocate(limits.MIB)
        return cls(range(stack, stack + stack_size), Heap(range(heap, heap + heap_size)), boot)

    def spans(self) -> list[Span]:
        return [(self.stack, READ | WRITE), (range(self.heap.span.start, self.heap.reserved + 2 * PAGE), READ | WRITE)]


class Emulator:
    """Never give it VEX-encoded x86 code: Unicorn drops the extra operand and reports nothing."""

    def __init__(self, space: Space, workspace: Workspace) -> None:
        self.space, self.image, self.workspace = space, space.image, workspace
        self.convention, self.width = convention_of(self.image), pointer_size(self.image.isa)
        self.library = Library(space, workspace.heap)
        self.cpu = cast(Any, uc.Uc(self.convention.arch, self.convention.mode))  # its stubs lack the controls
        self.cpu.ctl_set_cpu_model(self.convention.model)
        self.cpu.ctl_set_tcg_buffer_size(TRANSLATIONS_SIZE)
        self.worker = ThreadPoolExecutor(1)
        self.fault, self.aborted = 0, False
        for region in space.regions:
            self.cpu.mem_map_ptr(
                region.address, region.size, region.protection, space.bytes[region.offset :].ctypes.data
            )
        self.cpu.hook_add(uc.UC_HOOK_MEM_INVALID, self._on_fault)
        self.cpu.hook_add(uc.UC_HOOK_INTR, self._on_trap)
        if self.image.isa == "x86-64":
            self.cpu.hook_add(uc.UC_HOOK_INSN, self._on_trap, None, 1, 0, x86.UC_X86_INS_SYSCALL)
            self.cpu.reg_write(x86.UC_X86_REG_FS_BASE, workspace.heap.reserved + PAGE)  # for the stack canary
            self.cpu.reg_write(x86.UC_X86_REG_CR4, self.cpu.reg_read(x86.UC_X86_REG_CR4) | SSE_ENABLED)
        if self.image.windows:
            self.cpu.reg_write(x86.UC_X86_REG_GS_BASE, windows.thread_block(space))
        if self.image.isa == "arm":
            self.cpu.reg_write(a32.UC_ARM_REG_FPEXC, FPU_ENABLED)
        for address in space.stubs:
            space.write(address & ~1, THUMB_RETURN if address & 1 else self.convention.ret)
        if space.stubs:
            self.cpu.hook_add(uc.UC_HOOK_CODE, self._on_import, begin=min(space.stubs) & ~1, end=max(space.stubs))

    @classmethod
    def of(cls, image: Image, spans: Sequence[Span] = ()) -> Emulator:
        addresses = AddressSpace(image, (span for span, _ in spans))
        workspace = Workspace.reserve(image, addresses)
        return cls(Space(image, addresses, [*spans, *workspace.spans()]), workspace)

    def abort(self) -> None:
        self.aborted = True

    def close(self) -> None:
        self.worker.shutdown()
        release(self.cpu)
        self.space.close()

    def execute(self, steps: Sequence[Invocation], seconds: limits.Limit = limits.EMULATED_SECONDS) -> int:
        results = [0]
        self.within(seconds, lambda: results.extend(self.call(*step) for step in steps))
        return results[-1]

    def within(self, seconds: limits.Limit, work: Callable[[], object]) -> None:
        """Emulate on another thread, so that this one can stop it at the limit or on Ctrl-C."""
        future, deadline = self.worker.submit(work), time.monotonic() + seconds.maximum
        try:
            while not wait([future], 0.05).done:
                if self.aborted or time.monotonic() > deadline:
                    raise aborted() if self.aborted else seconds.passed()
            future.result()
        finally:
            while not future.done():
                self.cpu.emu_stop()
                wait([future], 0.01)

    def call(self, entry: int, arguments: Sequence[int] = (), floats: Sequence[int] = (), result: int = 0) -> int:
        self.prepare(arguments)
        for index, bits in enumerate(floats):
            self.set_float_bits(index, self.width, bits)
        self.resume(entry)
        if self.counter != self.space.exit:
            raise RunError(f"The binary halted at {self.counter - self.image.base:#x}. Check target.entry.")
        if result:
            self.space.write(result, struct.pack("<f", get_float(self, 0, 4, self.image.soft_float)))
        return int(self.cpu.reg_read(self.convention.result))

    def prepare(self, arguments: Sequence[int]) -> None:
        convention, top = self.convention, self.workspace.stack.stop - PAGE
        words = [*[0] * convention.home, *arguments[len(convention.arguments) :]]
        if convention.link is None:
            words, top = [self.space.exit, *words], top - self.width
        else:
            self.cpu.reg_write(convention.link, self.space.exit)
        self.space.write(top, b"".join(word.to_bytes(self.width, "little") for word in words))
        self.cpu.reg_write(convention.stack, top)
        for register, value in zip(convention.arguments, arguments, strict=False):
            self.cpu.reg_write(register, value)

    def resume(self, address: int, *, instructions: int = 0) -> None:
        try:
            self.cpu.emu_start(address, self.space.exit, count=instructions)
        except uc.UcError as cause:
            if cause.errno in (uc.UC_ERR_INSN_INVALID, uc.UC_ERR_EXCEPTION):
                raise bad_instruction(self.image, self.counter, "The emulator") from cause
            raise bad_access(self.image, self.counter, self.fault) from cause

    @property
    def counter(self) -> int:
        return int(self.cpu.reg_read(self.convention.counter))

    @property
    def next_address(self) -> int:
        """Where to resume: the program counter, with the Thumb bit."""
        return self.counter | (self.image.isa == "arm" and self.cpu.reg_read(a32.UC_ARM_REG_CPSR) >> 5 & 1)

    def forget_translations(self) -> None:
        """Code and pages that have been used already would pass a new hook by."""
        self.cpu.ctl_flush_tb()
        self.cpu.ctl(uc.UC_CTL_TLB_FLUSH, uc.UC_CTL_IO_WRITE)

    def argument(self, index: int) -> int:
        convention = self.convention
        if index < len(convention.arguments):
            return int(self.cpu.reg_read(convention.arguments[index]))
        word = index - len(convention.arguments) + convention.home + (convention.link is None)
        return self.space.integer(self.cpu.reg_read(convention.stack) + self.width * word, self.width)

    def set_argument(self, index: int, value: int) -> None:
        self.cpu.reg_write(self.convention.arguments[index], value)

    def set_result(self, value: int) -> None:
        self.cpu.reg_write(self.convention.result, value)

    def float_bits(self, index: int, size: int) -> int:
        return int(self.cpu.reg_read(self.convention.floats[size] + index)) & (1 << 8 * size) - 1

    def set_float_bits(self, index: int, size: int, bits: int) -> None:
        self.cpu.reg_write(self.convention.floats[size] + index, bits)

    def jump(self, address: int) -> None:
        self.cpu.reg_write(self.convention.counter, address)

    def _on_import(self, _cpu: object, address: int, _size: int, _user: object) -> None:
        stubs = self.space.stubs
        if address not in stubs and is_code(self.image, address):
            return
        self.library.serve(stubs.get(address) or stubs.get(address | 1, "an address between its imports"), self)

    def _on_fault(self, _cpu: object, _access: int, address: int, *_: object) -> bool:
        self.fault = address
        return False

    def _on_trap(self, *_: object) -> None:
        raise RunError(
            f"The binary made a system call or trapped near {self.counter - self.image.base:#x}. "
            "An inference function needs neither: check target.entry."
        )
