"""The limits of loading and running. Each lies well above what VGG16 needs."""

from __future__ import annotations

from dataclasses import dataclass

from btdsec.tracer.errors import LimitError

MIB, GIB = 1 << 20, 1 << 30


@dataclass(frozen=True)
class Limit:
    name: str
    maximum: int
    unit: str

    def check(self, amount: int) -> int:
        if amount > self.maximum:
            raise self.passed(amount)
        return amount

    def passed(self, amount: int | None = None) -> LimitError:
        found = "" if amount is None else f" ({amount:,})"
        return LimitError(
            f"The {self.name}{found} is over the limit of {self.maximum:,} {self.unit}. "
            "Check that the file is intact and holds one network of fixed size."
        )


FILE_SIZE = Limit("file size", 8 * GIB, "bytes")
IMAGE_SIZE = Limit("size of the loaded image", 8 * GIB, "bytes")
ZEROED_SIZE = Limit("part of the loaded image that starts as zeros", 1 * GIB, "bytes")
OBJECT_SIZE = Limit("size of the linked objects", 500 * MIB, "bytes")
TABLE_LENGTH = Limit("length of a table in the file", 1_000_000, "entries")
LIBRARIES = Limit("number of libraries that it needs from its folder", 64, "files")
ARCHIVE_DEPTH = Limit("nesting of archives", 6, "levels")
ARCHIVE_MEMBERS = Limit("number of members in an archive and those inside it", 100_000, "files")
UNPACKED_SIZE = Limit("unpacked size of an archive and those inside it", 4 * GIB, "bytes")
MEMBER_SIZE = Limit("unpacked size of a member of an archive", 1 * GIB, "bytes")
FLASH_SIZE = Limit("size of a flash image", 128 * MIB, "bytes")
GRAPH_SIZE = Limit("size of the graph description", 64 * MIB, "bytes")
TENSOR_SIZE = Limit("size of a tensor", 2 * GIB, "bytes")
TENSOR_RANK = Limit("rank of a tensor", 16, "axes")
GRAPH_STEPS = Limit("length of the graph's program", 1_000_000, "steps")
GRAPH_DEPTH = Limit("nesting of the graph's functions", 64, "levels")
KERNEL_CALLS = Limit("number of kernel calls", 20_000, "calls")
TRACED_INSTRUCTIONS = Limit("emulated graph code", 2_000_000, "instructions")
CODE_SIZE = Limit("firmware code to search", 5_000_000, "instructions")
BOOT_INSTRUCTIONS = Limit("start-up of a firmware", 30_000_000, "instructions")
BOOT_ACCESSES = Limit("use of peripherals in the start-up of a firmware", 200_000, "accesses")
FIRMWARE_INSTRUCTIONS = Limit(
    "length of a trial run in a firmware, which may be an endless loop,", 1_000_000_000, "instructions"
)
IDLE_INSTRUCTIONS = Limit("length of a trial run outside any kernel", 5_000_000, "instructions")
TENSOR_MEMORY = Limit("memory for all tensors", 16 * GIB, "bytes")
HEAP_SIZE = Limit("memory that the binary allocates", 2 * GIB, "bytes")
PROBE_SECONDS = Limit("time of a native trial run, which may be an endless loop,", 15, "seconds")
EMULATED_PROBE_SECONDS = Limit("time of an emulated trial run, which may be an endless loop,", 300, "seconds")
SEARCH_SECONDS = Limit("time after which no further member of an archive is tried", 60, "seconds")
EXPORT_SECONDS = Limit("time of a trial of another exported function", 3, "seconds")
NATIVE_SECONDS = Limit("time of one native run", 300, "seconds")
EMULATED_SECONDS = Limit("time of one emulated run", 1800, "seconds")
STEP_SECONDS = Limit("time of one step of an executable, which may be an endless loop,", 60, "seconds")
STEPS = Limit("number of calls and loops to step through in an executable", 20_000, "steps")
THREADS = Limit("number of threads that an executable starts", 64, "threads")
WRITTEN_SIZE = Limit("size of what an executable prints or saves", 256 * MIB, "bytes")
