"""Linux's debugging calls on x86-64, without any policy. See ptrace(2) and process_vm_readv(2)."""

from __future__ import annotations

import ctypes
import os

import numpy as np

PEEK, POKE, CONTINUE, SINGLE_STEP, GET_REGISTERS, SET_REGISTERS = 1, 4, 7, 9, 12, 13
GET_SET, SET_SET, SEIZE, INTERRUPT, PEEK_SIGNALS, VECTOR_STATE = 0x4204, 0x4205, 0x4206, 0x4207, 0x4209, 0x202
EVENT_EXEC, EVENT_SECCOMP, EVENT_STOP = 4, 7, 128
OPTIONS = 0x8 | 0x10 | 0x80 | 0x10_0000  # follow threads, report execve and seccomp, and kill if the tracer ends
OWN_TRACEES = 0x4000_0000 | 0x2000_0000  # __WALL | __WNOTHREAD: other threads' children are left alone
MAX_VECTORS, MAX_SIGNALS = 1024, 32
NO_CALL = (1 << 64) - 1
ARGUMENTS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
CALL_ARGUMENTS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")  # of a system call
_NAMES = """r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss
fs_base gs_base ds es fs gs"""

_libc = ctypes.CDLL(None, use_errno=True)
_Word = ctypes.c_uint64


class Registers(ctypes.Structure):
    _fields_ = tuple((name, _Word) for name in _NAMES.split())

    def copy(self) -> Registers:
        return Registers.from_buffer_copy(self)


def _system_call(number: int, *arguments: int) -> int:
    _libc.syscall.restype = ctypes.c_long
    result: int = _libc.syscall(*map(_Word, (number, *arguments)))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def request(what: int, thread: int, address: int = 0, data: int = 0) -> None:
    _system_call(101, what, thread, address, data)


def registers(thread: int) -> Registers:
    found = Registers()
    request(GET_REGISTERS, thread, 0, ctypes.addressof(found))
    return found


def set_registers(thread: int, values: Registers) -> None:
    request(SET_REGISTERS, thread, 0, ctypes.addressof(values))


def raised_signals(thread: int) -> list[int]:
    """The signals that the kernel has raised in a stopped thread, and that the thread has yet to report."""
    queue, wanted = np.zeros((MAX_SIGNALS, 32), np.int32), np.array([0, 0, 0, MAX_SIGNALS], np.int32)
    request(PEEK_SIGNALS, thread, wanted.ctypes.data, queue.ctypes.data)
    return [number for number, _, code in queue[:, :3].tolist() if code > 0]


def vector_state(thread: int) -> bytes:
    buffer = ctypes.create_string_buffer(1 << 14)
    vector = (_Word * 2)(ctypes.addressof(buffer), len(buffer))
    request(GET_SET, thread, VECTOR_STATE, ctypes.addressof(vector))
    return buffer.raw[: vector[1]]


def set_vector_state(thread: int, state: bytes) -> None:
    buffer = ctypes.create_string_buffer(state)
    vector = (_Word * 2)(ctypes.addressof(buffer), len(state))
    request(SET_SET, thread, VECTOR_STATE, ctypes.addressof(vector))


def patch(thread: int, address: int, byte: int) -> int:
    """Replace one byte of code, and return the old one."""
    word, shift = _Word(), 8 * (address % 8)
    request(PEEK, thread, address & ~7, ctypes.addressof(word))
    request(POKE, thread, address & ~7, word.value & ~(0xFF << shift) | byte << shift)
    return word.value >> shift & 0xFF


def transfer(process: int, ours: np.ndarray, theirs: np.ndarray, sizes: np.ndarray, *, write: bool) -> None:
    """Copy runs of bytes between addresses in this process and in another."""
    local, remote = (np.stack([starts, sizes], 1).astype(np.uint64) for starts in (ours, theirs))
    for start in range(0, len(sizes), MAX_VECTORS):
        count = min(len(sizes) - start, MAX_VECTORS)
        vectors = (local[start:].ctypes.data, count, remote[start:].ctypes.data, count)
        if _system_call(310 + write, process, *vectors, 0) != sizes[start : start + count].sum():
            raise OSError(14, os.strerror(14))
