"""The confined child. It runs as a script on the bare standard library, and locks itself in before any foreign code.

Requests come as JSON lines on its input. Each is answered with one REPLY on its output.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import resource
import signal
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

REPLY = struct.Struct("<3Q")  # a status, the program counter, the faulting address
DONE, UNCONFINABLE, ADDRESS_TAKEN, NOT_OPENED = 0, 1000, 1001, 1002  # a lower status is a signal's number
STACK_SIZE = 256 << 20

# x86-64 system call numbers: memory, locks, signals, time, and the descriptors that are already open.
COMPUTING = {
    "read": 0, "write": 1, "mmap": 9, "mprotect": 10, "munmap": 11, "brk": 12, "rt_sigprocmask": 14,
    "rt_sigreturn": 15, "sched_yield": 24, "mremap": 25, "exit": 60, "futex": 202, "restart_syscall": 219,
    "clock_gettime": 228, "exit_group": 231,
}  # fmt: skip
# What the dynamic loader and qemu-user need besides.
EMULATING = {
    "close": 3, "fstat": 5, "lseek": 8, "rt_sigaction": 13, "pread64": 17, "writev": 20, "nanosleep": 35,
    "getpid": 39, "uname": 63, "getrlimit": 97, "sysinfo": 99, "getuid": 102, "getgid": 104,
    "geteuid": 107, "getegid": 108, "sigaltstack": 131, "arch_prctl": 158, "gettid": 186, "set_tid_address": 218,
    "clock_nanosleep": 230, "newfstatat": 262, "set_robust_list": 273, "getrandom": 318,
}  # fmt: skip
# What a whole program's start-up and its thread pool need besides.
STARTING = {
    "stat": 4, "access": 21, "getcwd": 79, "readlink": 89, "gettimeofday": 96, "getrusage": 98, "time": 201,
    "sched_getaffinity": 204, "clock_getres": 229, "statx": 332,
}  # fmt: skip
WATCHED = {"read": 0, "close": 3, "lseek": 8, "pread64": 17, "readv": 19}
SYS_OPEN, SYS_CLONE, SYS_EXECVE, SYS_EXIT_GROUP, SYS_OPENAT = 2, 56, 59, 231, 257
SYS_PRLIMIT, SYS_SECCOMP, SYS_CLONE3, CLONE_THREAD, CLONE_UNTRACED = 302, 317, 435, 0x10000, 0x80_0000
SYS_LANDLOCK_CREATE, SYS_LANDLOCK_ADD, SYS_LANDLOCK_RESTRICT = 444, 445, 446
PR_SET_PDEATHSIG, PR_SET_DUMPABLE, PR_SET_NO_NEW_PRIVS = 1, 4, 38
ARCH_SET_GS = 0x1001
MAP_SHARED, MAP_FIXED_NOREPLACE = 1, 0x100000
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8
LOAD, MASK, EQUALS, GIVE = 0x20, 0x54, 0x15, 0x06  # classic BPF
ALLOW, TRACE, REFUSE, TRAP, KILL = 0x7FFF_0000, 0x7FF0_0000, 0x0005_0000, 0x0003_0000, 0x8000_0000
ALL = 0xFFFF_FFFF
FilterRow = tuple[int, int, int, int]  # an operation, the rows to skip if true and if false, an operand

libc = ctypes.CDLL(None, use_errno=True)
errno_location = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int))(("__errno_location", libc))
word = ctypes.c_uint64
Task = ctypes.CFUNCTYPE(ctypes.c_int, word, ctypes.c_void_p, word)
BridgedTask = ctypes.CFUNCTYPE(ctypes.c_int, word, word, ctypes.c_void_p, *[word] * 7)
requests, replies = sys.stdin.buffer, 1
library: OpenedLibrary | None = None


def reply(status: int, counter: int = 0, address: int = 0) -> None:
    os.write(replies, REPLY.pack(status, counter, address))


def checked(result: int) -> int:
    if result < 0:
        reply(UNCONFINABLE, 0, ctypes.get_errno())
        os._exit(1)
    return result


def system_call(number: int, *arguments: Any) -> int:
    return checked(libc.syscall(*(word(a) if isinstance(a, int) else a for a in (number, *arguments))))


def prctl(option: int, value: int) -> None:
    checked(libc.prctl(option, word(value), word(0), word(0), word(0)))


def limit_resources(
    parent: int, memory: int, others: Sequence[tuple[int, int]] = ((resource.RLIMIT_FSIZE, 0),)
) -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    for which, amount in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_CORE, 0), *others):
        ceiling = resource.getrlimit(which)[1]
        resource.setrlimit(which, (amount if ceiling == resource.RLIM_INFINITY else min(amount, ceiling),) * 2)


def allow_only(calls: dict[str, int], special: Sequence[FilterRow] = ()) -> None:
    """A seccomp filter on every thread. Any system call that neither argument covers fails with EPERM."""
    rows = [(LOAD, 0, 0, 4), (EQUALS, 1, 0, 0xC000_003E), (GIVE, 0, 0, KILL), *special]  # x86-64 calls only
    rows += [*(row for number in calls.values() for row in rule(number, ALLOW)), (GIVE, 0, 0, REFUSE | errno.EPERM)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
    if system_call(SYS_SECCOMP, 1, 1, struct.pack("HP", len(rows), ctypes.addressof(code))):
        checked(-1)  # a thread could not be included


def rule(number: int, verdict: int, *tests: tuple[int, int, int]) -> list[FilterRow]:
    """Each test is (a 32-bit word of the arguments, a mask, a value). Argument n has words 2n and 2n + 1."""
    rows = [(GIVE, 0, 0, verdict)]
    for index, mask, value in tests:
        rows[:0] = [(LOAD, 0, 0, 16 + 4 * index), (MASK, 0, 0, mask), (EQUALS, 0, len(rows), value)]
    return [(LOAD, 0, 0, 0), (EQUALS, 0, len(rows), number), *rows]


def opening_to_read() -> list[FilterRow]:
    """Landlock's first version does not cover truncation."""
    return rule(SYS_OPENAT, ALLOW, (4, os.O_ACCMODE | os.O_CREAT | os.O_TRUNC, 0))


def read_only(paths: list[str]) -> None:
    """A Landlock domain that can read and execute the files below `paths`, and touch no others."""
    every_right, execute_and_read = (1 << 13) - 1, 0b101
    ruleset = system_call(SYS_LANDLOCK_CREATE, struct.pack("Q", every_right), 8, 0)
    for path in paths:
        handle = os.open(path, os.O_PATH)
        system_call(SYS_LANDLOCK_ADD, ruleset, 1, struct.pack("<Qi", execute_and_read, handle), 0)
        os.close(handle)
    system_call(SYS_LANDLOCK_RESTRICT, ruleset, 0)


class Pool:
    """TVMBackendParallelLaunch. ctypes lets go of the interpreter's lock while a task runs."""

    def __init__(self, size: int, bridge: int | None) -> None:
        """Windows code is called through the `bridge`."""
        self.bridge = bridge
        self.queues: list[SimpleQueue[Callable[[], int]]] = [SimpleQueue() for _ in range(size - 1)]
        self.results: SimpleQueue[int] = SimpleQueue()
        self.barrier, self.busy = threading.Barrier(size), False
        for queue in self.queues:
            threading.Thread(target=self._work, args=(queue,), daemon=True).start()

    def _work(self, queue: SimpleQueue[Callable[[], int]]) -> None:
        while True:
            self.results.put(queue.get()())

    def _task(self, body: int) -> Callable[..., int]:
        if self.bridge is None:
            return Task(body)
        bridged = BridgedTask(self.bridge)
        return lambda *arguments: bridged(body, *arguments, *[0] * 6)

    def launch(self, body: int, closure: int, _tasks: int) -> int:
        if self.busy:
            return int(self._task(body)(0, struct.pack("QQ", 0, 1), closure))
        self.busy, task, group = True, self._task(body), struct.pack("QQ", 0, len(self.queues) + 1)
        for index, queue in enumerate(self.queues, start=1):
            queue.put(lambda index=index: task(index, group, closure))  # type: ignore[misc]
        statuses = [task(0, group, closure), *(self.results.get() for _ in self.queues)]
        self.busy = False
        return int(min(statuses))

    def wait(self, *_: int) -> int:
        self.barrier.wait()
        return 0


def on_crash(number: int, details: int, context: int) -> int:
    starved = errno_location().contents.value == errno.ENOMEM  # the crash follows an allocation that failed
    counter, address = word.from_address(context + 168).value, word.from_address(details + 16).value  # RIP, si_addr
    if library is not None and 0 <= counter - library.start < 1 << 32:
        counter += library.base - library.start
    reply(errno.ENOMEM << 8 if starved else number, counter, address)
    os._exit(1)


def map_regions(file: int, regions: list[list[int]]) -> None:
    libc.mmap.restype, libc.mmap.argtypes = word, [word] * 6
    for address, size, protection, offset in regions:
        if libc.mmap(address, size, protection, MAP_SHARED | MAP_FIXED_NOREPLACE, file, offset) != address:
            reply(ADDRESS_TAKEN, 0, address)
            os._exit(1)


class OpenedLibrary:
    """A file that the system's loader has opened. Requests name its code by the addresses of the parent's image."""

    def __init__(self, request: dict[str, Any]) -> None:
        libc.dlopen.restype = libc.dlsym.restype = ctypes.c_void_p
        first, *siblings = map(os.fsencode, request["paths"])
        handle = libc.dlopen(first, os.RTLD_LAZY)
        if not handle:  # it does not say where its libraries lie, but those that are open are found by name
            for path in reversed(siblings):
                libc.dlopen(path, os.RTLD_LAZY | os.RTLD_GLOBAL)
            handle = libc.dlopen(first, os.RTLD_LAZY)
        if not handle:
            reply(NOT_OPENED)
            os._exit(1)
        self.handle, self.base, self.names = word(handle), request["base"], dict(request["names"])
        self.start = word.from_address(handle).value  # a handle is a link_map, which begins with the load address
        for address in request["provided"]:
            word.from_address(address - self.base + self.start).value = word.from_address(address).value

    def find(self, address: int) -> int:
        exported = address in self.names and libc.dlsym(self.handle, self.names[address].encode())
        return int(exported or address - self.base + self.start)


def serve() -> None:
    global library
    for line in requests:
        steps, returned = json.loads(line), 0
        if isinstance(steps, dict):
            library, steps = OpenedLibrary(steps), []
        for entry, arguments, floats, result in steps:
            # A double fills the low half of its register, so it can carry the bits of a float.
            numbers = [ctypes.c_double.from_buffer_copy(word(bits)) for bits in floats]
            kinds = [ctypes.c_float if result else word, *[word] * len(arguments), *map(type, numbers)]
            returned = ctypes.CFUNCTYPE(*kinds)(library.find(entry) if library else entry)(*arguments, *numbers)
            if result:
                ctypes.c_float.from_address(result).value, returned = returned, 0
        reply(DONE, returned)
    os._exit(0)


def forwarders(statuses: dict[str, int]) -> dict[str, Any]:
    """Allocation functions that the parent serves, from memory that it shares."""

    def forward(status: int, first: int, second: int, _: int) -> int:
        reply(status, first, second)
        return int(requests.readline())

    def into(pointer: int, _alignment: int, size: int) -> int:  # the pointer may lie on this process's own stack
        word.from_address(pointer).value = forward(statuses["malloc"], size, 0, 0)
        return 0

    callback = ctypes.CFUNCTYPE(word, word, word, word)
    return {name: callback(into if name == "posix_memalign" else partial(forward, n)) for name, n in statuses.items()}


def set_pipes_aside() -> None:
    """A library that prints, or reads its input, must not disturb the requests."""
    global requests, replies
    requests, replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    for number in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), number)


def run_natively(plan: dict[str, Any]) -> None:
    for option, value in ((M_ARENA_MAX, 1), (M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 1 << 30)):
        libc.mallopt(option, value)  # workspaces come and go with every kernel: keep their pages
    if "readable" in plan:  # before any thread starts, since Landlock covers only the later ones
        set_pipes_aside()
        prctl(PR_SET_NO_NEW_PRIVS, 1)
        read_only(plan["readable"])
    threading.stack_size(STACK_SIZE)
    windows = plan.get("windows", {})
    if windows:  # later threads inherit it
        system_call(EMULATING["arch_prctl"], ARCH_SET_GS, windows["thread"])
    pool, callback = Pool(plan["threads"], windows.get("call")), ctypes.CFUNCTYPE(ctypes.c_int, word, word, word)
    own = {"launch": callback(pool.launch), "wait": callback(pool.wait), "crash": callback(on_crash)}
    own |= forwarders(plan["forwarded"])
    pointers = {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in own.items()}
    for offset, name in plan["slots"]:
        pointer = pointers.get(name) or ctypes.cast(libc[name], ctypes.c_void_p).value
        os.pwrite(plan["file"], struct.pack("Q", pointer), offset)
    map_regions(plan["file"], plan["regions"])
    os.close(plan["file"])
    for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP):
        libc.sigaction(number, struct.pack("Q128xi12x", pointers["crash"], 4), None)  # SA_SIGINFO
    # The requests' thread starts before the filter forbids new threads, and gets no request until the reply.
    threading.Thread(target=serve).start()
    limit_resources(plan["parent"], plan["memory"])
    prctl(PR_SET_DUMPABLE, 0)
    allow_only(*((COMPUTING | EMULATING | STARTING, opening_to_read()) if "readable" in plan else (COMPUTING,)))
    reply(DONE)
    threading.Event().wait()


def confine_for_exec(plan: dict[str, Any], calls: dict[str, int], special: list[FilterRow]) -> int:
    """A thread that ran another program would no longer die with the parent. So execve needs a ticket, in an
    argument that it does not use, and the ticket is lost with this program."""
    read_only(plan["readable"])
    ticket = int.from_bytes(os.urandom(4))
    special = special + rule(SYS_EXECVE, ALLOW, (6, ALL, ticket))
    special += rule(SYS_CLONE, ALLOW, (0, CLONE_THREAD | CLONE_UNTRACED, CLONE_THREAD))
    special += rule(SYS_CLONE3, REFUSE | errno.ENOSYS)  # a filter cannot see its flags: back to clone
    allow_only(COMPUTING | EMULATING | calls, special)
    return ticket


def execute(path: str, command: list[str], environment: list[str], ticket: int) -> None:
    lists = ((ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words)) for words in (command, environment))
    system_call(SYS_EXECVE, os.fsencode(path), *lists, ticket)


def run_qemu(plan: dict[str, Any]) -> None:
    limit_resources(plan["parent"], plan["memory"])
    ticket = confine_for_exec(plan, {}, opening_to_read())
    reply(DONE)
    execute(plan["command"][0], plan["command"], [], ticket)


def run_program(plan: dict[str, Any]) -> None:
    """The parent traces this process. It sees what is opened and read, and an exit is only a signal to it."""
    reply(DONE)
    if not sys.stdin.buffer.readline():  # which comes once the parent has attached
        return
    os.chdir(plan["folder"])
    os.sched_setaffinity(0, plan["processors"])
    limit_resources(plan["parent"], plan["memory"], plan["limits"])
    special = [row for number in WATCHED.values() for row in rule(number, TRACE)]
    for number, flags in ((SYS_OPEN, 2), (SYS_OPENAT, 4)):
        special += rule(number, TRACE, (flags, os.O_ACCMODE | os.O_TRUNC, os.O_RDONLY))
        # Landlock leaves only files in memory to write to. It checks these modes before a file is truncated.
        for mode in (os.O_WRONLY, os.O_RDWR):
            special += rule(number, ALLOW, (flags, os.O_ACCMODE, mode))
    special += rule(SYS_EXIT_GROUP, TRAP)
    special += rule(SYS_PRLIMIT, ALLOW, (0, ALL, 0), (4, ALL, 0), (5, ALL, 0))  # only to read its own limits
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (plan["log"], 1), (plan["log"], 2)):
        os.dup2(source, target)  # so a failure from here on is answered in the log
    execute(plan["program"], plan["command"], plan["environment"], confine_for_exec(plan, STARTING, special))


if __name__ == "__main__":
    request = json.loads(sys.stdin.buffer.readline())
    {"native": run_natively, "qemu": run_qemu, "program": run_program}[request["mode"]](request)
