"""The library functions that kernels may call, and their behaviour for emulated code."""

from __future__ import annotations

import ctypes
import re
import struct
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Protocol

from btdsec.tracer import limits
from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.errors import RunError
from btdsec.tracer.memory import PAGE, align
from btdsec.tracer.runners.machine import missing_import
from btdsec.tracer.runners.rtabi import HELPERS, Helper
from btdsec.tracer.runners.space import Space

UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt tanh sinh cosh erf erfc sin cos tan asin acos atan "
    "asinh acosh atanh fabs floor ceil round rint nearbyint trunc"
)
BINARY = "pow fmod fmax fmin atan2 hypot copysign"
# name: (struct format of its operands, their number)
MATH = {
    name + suffix: (suffix or "d", arity)
    for arity, names in enumerate((UNARY, BINARY, "fma"), start=1)
    for name in names.split()
    for suffix in ("f", "")
}
# Roundings whose result is an integer. name: the function in MATH that rounds alike
TO_INTEGER = {long + name: name for long in ("l", "ll") for name in ("rint", "rintf", "round", "roundf")}
ERROR_REPORTERS = ("TVMAPISetLastError", "TVMFFIErrorSetRaised")


# They answer zero here. A result must not depend on them, so the summary takes their answers for unknown.
CLOCKS = {
    *("clock", "time", "clock_gettime", "gettimeofday", "getpid", "mach_absolute_time", "omp_get_wtime"),
    *("_ZNSt6chrono3_V212steady_clock3nowEv", "_ZNSt6chrono3_V212system_clock3nowEv"),
    *("_ZNSt3__16chrono12steady_clock3nowEv", "_ZNSt6__ndk16chrono12steady_clock3nowEv"),
    *("QueryPerformanceCounter", "QueryPerformanceFrequency", "GetTickCount", "GetTickCount64"),
}
# What has no effect on a result: printing, locks in a lone thread, and arranging for the process's end.
HARMLESS = {
    *("printf", "fprintf", "vprintf", "vfprintf", "puts", "fputs", "putchar", "putc", "fputc", "fflush"),
    *("pthread_mutex_init", "pthread_mutex_lock", "pthread_mutex_unlock", "android_log_print", "mprotect"),
    *("atexit", "cxa_atexit", "aeabi_atexit", "cxa_thread_atexit", "register_atfork", "register_frame_info"),
    *("_ZNSt8ios_base4InitC1Ev", "getauxval", "getenv"),
    *("fwrite", "perror", "syslog", "android_log_write", "android_log_vprint", "OutputDebugStringA"),
    *("stdio_common_vfprintf", "acrt_iob_func", "usleep", "nanosleep", "sched_yield", "pthread_mutex_destroy"),
    *("pthread_rwlock_rdlock", "pthread_rwlock_wrlock", "pthread_rwlock_unlock", "cxa_finalize"),
    # C++ streams. Their result is only ever passed to the next of them.
    *("_ZSt16__ostream_insertIcSt11char_traitsIcEERSt13basic_ostreamIT_T0_ES6_PKS3_l", "_ZNSo3putEc", "_ZNSo5flushEv"),
    *(f"_ZNSo9_M_insertI{kind}EERSoT_" for kind in "lmdb"),
    *(f"_ZNSolsE{kind}" for kind in "ilmjfd"),
    *(f"_ZStlsISt11char_traitsIcEERSt13basic_ostreamIcT_ES5_{kind}" for kind in ("c", "PKc")),
    *CLOCKS,
}
ALLOCATION = ("malloc", "calloc", "realloc", "aligned_alloc", "memalign", "posix_memalign", "free")
MEMORY = ("memcpy", "memmove", "memset", "bzero", "memcmp", "bcmp", "strlen", "strcmp", "strncmp", "strncpy")
ONCE = ("pthread_once", "cxa_guard_acquire", "cxa_guard_release")
ONCE_DONE = 2  # in a pthread_once_t, as glibc and Bionic mark it


def plain_name(name: str) -> str:
    """`__expf_finite`, `__memcpy_chk` and C++'s `new` act as `expf`, `memcpy` and `malloc` do."""
    if name in ("__divsi3", "__udivsi3"):  # libgcc's names
        return f"aeabi_{'u' * name.startswith('__u')}idiv"
    if name in ("_errno", "__errno", "__error"):  # on Windows, Android and macOS
        return "errno_location"
    if name.startswith("__aeabi_mem"):
        return name.rstrip("48")
    if re.fullmatch(r"_Zn[wa][mj](RKSt9nothrow_t)?|_Zd[la]Pv\w*", name):
        return "malloc" if name.startswith("_Zn") else "free"
    return name.removesuffix("_finite").removesuffix("_chk").removeprefix("__") if name.startswith("__") else name


def is_served(name: str) -> bool:
    known = (*MATH, *TO_INTEGER, *HELPERS, *HARMLESS, *ALLOCATION, *MEMORY, *ONCE, "errno_location")
    return plain_name(name) in known or name.startswith("TVM")


@cache
def host_math(name: str) -> Callable[..., float]:
    kind, arity = MATH[name]
    number = ctypes.c_float if kind == "f" else ctypes.c_double
    return ctypes.CFUNCTYPE(number, *[number] * arity)((name, ctypes.CDLL(None)))


class CallRegisters(Protocol):
    """A processor stopped on the first instruction of a function. It returns to the caller unless told to jump."""

    def argument(self, index: int) -> int: ...

    def set_argument(self, index: int, value: int) -> None: ...

    def set_result(self, value: int) -> None: ...

    def float_bits(self, index: int, size: int) -> int: ...

    def set_float_bits(self, index: int, size: int, bits: int) -> None: ...

    def jump(self, address: int) -> None: ...


class Heap:
    def __init__(self, span: range) -> None:
        """Its last two pages are `reserved` for the runner's own records."""
        self.span, self.top, self.reserved = span[: -2 * PAGE], span.start, span.stop - 2 * PAGE
        self.sizes: dict[int, int] = {}
        self.spare: dict[int, list[int]] = defaultdict(list)

    def allocate(self, size: int) -> int:
        size = align(size + 1, 64)
        if self.spare[size]:
            address = self.spare[size].pop()
        elif self.top + size > self.span.stop:
            raise limits.HEAP_SIZE.passed(self.top + size - self.span.start)
        else:
            address, self.top = self.top, self.top + size
        self.sizes[address] = size
        return address

    def free(self, address: int) -> int:
        if address in self.sizes:
            self.spare[self.sizes.pop(address)].append(address)
        return 0


class Library:
    """Serves an emulated binary's imports. It touches nothing but the binary's own memory."""

    def __init__(self, space: Space, heap: Heap) -> None:
        self.space, self.heap, self.width = space, heap, pointer_size(space.image.isa)
        self.one_task = heap.reserved  # a TVMParallelGroupEnv: a handle, then the number of tasks
        space.write(self.one_task + self.width, b"\1")
        self.on_copy: Callable[[int, int], None] = lambda source, size: None
        allocate, free = self.heap.allocate, self.heap.free
        # name: (behaviour, the positions of the arguments that it takes)
        table: dict[str, tuple[Callable[..., int], tuple[int, ...]]] = {
            "memcpy": (self._copy, (0, 1, 2)),
            "memmove": (self._copy, (0, 1, 2)),
            "memset": (self._fill, (0, 2, 1)),
            "bzero": (self._fill, (0, 1)),
            "__aeabi_memcpy": (self._copy, (0, 1, 2)),
            "__aeabi_memmove": (self._copy, (0, 1, 2)),
            "__aeabi_memset": (self._fill, (0, 1, 2)),
            "__aeabi_memclr": (self._fill, (0, 1)),
            "malloc": (allocate, (0,)),
            "calloc": (lambda number, size: self._fill(allocate(number * size), number * size), (0, 1)),
            "realloc": (self._reallocate, (0, 1)),
            "memcmp": (self._compare, (0, 1, 2)),
            "bcmp": (self._compare, (0, 1, 2)),
            "strlen": (self._length, (0,)),
            "strcmp": (self._compare_text, (0, 1)),
            "strncmp": (self._compare_text, (0, 1, 2)),
            "strncpy": (lambda to, text, n: self._copy(self._fill(to, n), text, min(self._length(text), n)), (0, 1, 2)),
            "cxa_guard_acquire": (lambda guard: int(not space.integer(guard, 1)), (0,)),
            "cxa_guard_release": (lambda guard: self._fill(guard, 1, 1), (0,)),
            **dict.fromkeys(HARMLESS, (lambda: 0, ())),
            "errno_location": (lambda: heap.reserved + 2 * self.width, ()),
            "aligned_alloc": (allocate, (1,)),
            "memalign": (allocate, (1,)),
            "posix_memalign": (self._allocate_into, (0, 2)),
            "free": (free, (0,)),
            "TVMBackendAllocWorkspace": (allocate, (2,)),
            "TVMBackendFreeWorkspace": (free, (2,)),
            "TVMBackendParallelBarrier": (lambda: 0, ()),
        }
        self.functions: dict[str, Callable[[CallRegisters], None]] = {
            name: partial(self._integers, *row) for name, row in table.items()
        }
        self.functions |= {name: partial(self._math, name) for name in MATH}
        self.functions |= {name: partial(self._rounded, name) for name in TO_INTEGER}
        self.functions["TVMBackendParallelLaunch"] = self._launch
        self.functions["pthread_once"] = self._once
        self.functions |= {name: partial(_help, helper) for name, helper in HELPERS.items()}

    def serve(self, name: str, registers: CallRegisters) -> None:
        function = self.functions.get(plain_name(name))
        if function is None and name.startswith(ERROR_REPORTERS):
            raise rejection()
        if function is None:
            raise missing_import(name)
        function(registers)

    def _integers(self, behaviour: Callable[..., int], positions: tuple[int, ...], registers: CallRegisters) -> None:
        registers.set_result(behaviour(*map(registers.argument, positions)))

    def _math(self, name: str, registers: CallRegisters) -> None:
        kind, arity = MATH[name]
        size, soft = struct.calcsize(kind), self.space.image.soft_float
        operands = [get_float(registers, index, size, soft) for index in range(arity)]
        set_float(registers, 0, size, soft, host_math(name)(*operands))

    def _rounded(self, name: str, registers: CallRegisters) -> None:
        rounding = TO_INTEGER[name]
        operand = get_float(registers, 0, struct.calcsize(MATH[rounding][0]), self.space.image.soft_float)
        value = host_math(rounding)(operand)
        bits = int(value) % (1 << 64) if abs(value) < 1 << 63 else 1 << 63
        registers.set_result(bits % (1 << 8 * self.width))
        if self.width == 4:
            registers.set_argument(1, bits >> 32)

    def _copy(self, target: int, source: int, size: int) -> int:
        if size:
            self.on_copy(source, size)
            self.space.view(target, size)[:] = self.space.view(source, size)
        return target

    def _fill(self, target: int, size: int, byte: int = 0) -> int:
        if size:
            self.space.view(target, size)[:] = byte & 0xFF
        return target

    def _allocate_into(self, pointer: int, size: int) -> int:
        self.space.write(pointer, self.heap.allocate(size).to_bytes(self.width, "little"))
        return 0

    def _reallocate(self, old: int, size: int) -> int:
        if old and old not in self.heap.sizes:
            raise RunError("The binary resizes a block that an earlier call allocated: it keeps state between calls.")
        new = self._copy(self.heap.allocate(size), old, min(size, self.heap.sizes.get(old, 0)))
        self.heap.free(old)
        return new

    def _compare(self, first: int, second: int, size: int) -> int:
        a, b = (self.space.view(address, size).tobytes() for address in (first, second))
        return (a > b) - (a < b) & 0xFFFF_FFFF

    def _compare_text(self, first: int, second: int, most: int = 1 << 30) -> int:
        return self._compare(first, second, min(self._length(first) + 1, self._length(second) + 1, most))

    def _length(self, text: int) -> int:
        return next(length for length in count() if not self.space.integer(text + length, 1))

    def _once(self, registers: CallRegisters) -> None:
        """The routine returns straight to the caller, which then sees its junk in place of the status."""
        control, routine = registers.argument(0), registers.argument(1)
        registers.set_result(0)
        if not self.space.integer(control, 4):
            self._fill(control, 1, ONCE_DONE)
            registers.jump(routine)

    def _launch(self, registers: CallRegisters) -> None:
        body, closure = registers.argument(0), registers.argument(1)
        for index, value in enumerate((0, self.one_task, closure)):
            registers.set_argument(index, value)
        registers.jump(body)


def rejection() -> RunError:
    return RunError("A kernel rejected its arguments. Check that the graph and the parameters belong to this library.")


def get_float(registers: CallRegisters, index: int, size: int, soft: bool) -> float:
    if soft:
        bits = sum(registers.argument(index * size // 4 + word) << 32 * word for word in range(size // 4))
    else:
        bits = registers.float_bits(index, size)
    return float(struct.unpack("<f" if size == 4 else "<d", bits.to_bytes(size, "little"))[0])


def set_float(registers: CallRegisters, index: int, size: int, soft: bool, value: float) -> None:
    bits = int.from_bytes(struct.pack("<f" if size == 4 else "<d", value), "little")
    if not soft:
        registers.set_float_bits(index, size, bits)
        return
    for word in range(size // 4):
        registers.set_argument(index * size // 4 + word, bits >> 32 * word & 0xFFFF_FFFF)


def _help(helper: Helper, registers: CallRegisters) -> None:
    for index, word in enumerate(helper([registers.argument(index) for index in range(4)])):
        registers.set_argument(index, word)
