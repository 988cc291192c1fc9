"""The files of a running executable: those that it is given, and a watch on those that it opens."""

from __future__ import annotations

import errno
import logging
import os
import re
import resource
import shutil
import struct
from pathlib import Path
from typing import IO, Any

from btdsec.tracer import limits, linux
from btdsec.tracer.companions import files_below
from btdsec.tracer.errors import InputError
from btdsec.tracer.program import Launch
from btdsec.tracer.reader import printable
from btdsec.tracer.sandbox.parent import MAX_THREADS, SYSTEM_LIBRARIES, thread_count

log = logging.getLogger(__name__)
INPUT, OUTPUT = "@input", "@output"
OFFERED = 1 << 22  # floats in the input file, when nobody knows how many the program wants
CONSTANTS = "Constant"  # NNFusion's folder of weights
STACK_SIZE = 16 * limits.MIB
OWN_MEMORY = 2 * limits.GIB  # for libraries, their threads' stacks and a BLAS's buffers
SYSTEM = ("/dev/", "/etc/", "/lib", "/proc/", "/sys/", "/usr/")  # a program copes without these
# One heap that never shrinks keeps every block at its address from one replay to the next.
ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.arena_max=1:glibc.malloc.trim_threshold=0xffffffffff"


def _in_memory(name: str, contents: bytes = b"") -> IO[bytes]:
    file = open(linux.memory_file(name), "r+b", buffering=0)  # noqa: SIM115
    file.write(contents)
    return file


def _path_of(file: IO[bytes]) -> str:
    return f"/proc/self/fd/{file.fileno()}"


class Files:
    """Every file that it can write lies in memory, and has a cap."""

    def __init__(self, launch: Launch, data: bytes) -> None:
        self.launch, self.input_reads = launch, 0
        self.input, self.output, self.log = _in_memory("input", data), _in_memory("output"), _in_memory("log")
        self.shadow, self._copy = _in_memory("shadow"), _in_memory("program")
        self.all = (self.input, self.output, self.log, self.shadow, self._copy)
        sizes = (file.stat().st_size for path in (launch.path, *launch.readable) for file in files_below(path))
        self.memory = limits.IMAGE_SIZE.check(sum(sizes)) + limits.HEAP_SIZE.maximum + OWN_MEMORY
        self.shadow.truncate(self.memory + -self.memory % limits.MIB)
        # It would crash btdsec by cutting short a file that both have mapped.
        linux.seal_size(self.shadow.fileno())
        self.opened: dict[Path, None] = {}
        self._exhausted: dict[str, None] = {}

    def close(self) -> None:
        for file in self.all:
            file.close()

    def plan(self) -> dict[str, Any]:
        launch, program = self.launch, str(self.launch.path)
        if not os.access(program, os.X_OK):  # as after a download
            with launch.path.open("rb") as original:
                shutil.copyfileobj(original, self._copy)
            program = _path_of(self._copy)
        names = {INPUT: _path_of(self.input), OUTPUT: _path_of(self.output)}
        system = [path for path in (*SYSTEM_LIBRARIES, "/etc/ld.so.cache") if Path(path).exists()]
        libraries = dict.fromkeys(str(path.parent) for path in launch.readable if ".so" in path.name)
        return {
            "mode": "program",
            "parent": os.getpid(),
            "program": program,
            "command": [str(launch.path), *(re.sub("|".join(names), lambda m: names[m[0]], a) for a in launch.args)],
            "environment": [
                "LD_BIND_NOW=1",
                f"LD_LIBRARY_PATH={':'.join(libraries)}",
                f"GLIBC_TUNABLES={ALLOCATOR}",
                f"OMP_NUM_THREADS={thread_count()}",
            ],
            "folder": str(launch.folder),
            "readable": [*system, *map(str, (launch.path, *launch.readable))],
            "processors": sorted(os.sched_getaffinity(0))[:MAX_THREADS],
            "log": self.log.fileno(),
            "memory": self.memory,
            "limits": [
                (resource.RLIMIT_FSIZE, limits.WRITTEN_SIZE.maximum),
                (resource.RLIMIT_STACK, STACK_SIZE),
                (resource.RLIMIT_NOFILE, 1024),
            ],
        }

    def contents(self, file: IO[bytes]) -> bytes:
        return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)

    def setup_error(self) -> int:
        """The errno with which the child gave up before it became the executable."""
        answer = self.contents(self.log)
        return struct.unpack("<3Q", answer)[2] if len(answer) == 24 else errno.EIO

    def last_words(self) -> str:
        lines = self.contents(self.log)[-2000:].decode(errors="replace").strip().splitlines()
        return f' It printed "{printable(lines[-1], 300)}".' if lines else ""

    def on_open(self, name: str) -> None:
        path = self.launch.folder / name
        if not name.startswith(SYSTEM) and (not name.startswith("/") or os.path.exists(path)):
            limits.TABLE_LENGTH.check(len(self.opened))
            self.opened[path] = None

    def on_read(self, process: int, descriptor: int) -> None:
        link = f"/proc/{process}/fd/{descriptor}"
        status, path = os.stat(link), Path(os.readlink(link))
        self.input_reads += os.path.samestat(status, os.fstat(self.input.fileno()))
        if path.parent.name == CONSTANTS:
            position = int(Path(f"/proc/{process}/fdinfo/{descriptor}").read_text().split()[1])
            self._exhausted |= {path.name: None} if position >= status.st_size else {}

    def check(self) -> None:
        """C++ streams fail silently, and a network that lacks a weight file runs all the same."""
        granted = [path.resolve() for path in (self.launch.path, *self.launch.readable)]
        for path in self.opened:
            shown = f"{self.launch.path.name} opens {printable(str(path), 300)}"
            if not os.path.exists(path):
                raise InputError(f"{shown}, which does not exist. Put it there, or name its folder as target.weights.")
            if not any(map(Path(os.path.realpath(path)).is_relative_to, granted)):
                raise InputError(f"{shown}, which it may not read. If it holds weights, name it as target.weights.")

    def warn_of_short_files(self) -> None:
        for name in self._exhausted:
            log.warning("The binary reads past the end of %s/%s, which may be truncated.", CONSTANTS, printable(name))
