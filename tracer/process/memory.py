"""The memory of another process."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from btdsec.tracer.memory import PAGE
from btdsec.tracer.process import ptrace

PAGE_WORDS = PAGE // 4
LONGEST_COPY = 1 << 30  # bytes; Linux moves less than 2 GiB at a time
PRESENT, SWAPPED = 4, 2  # the top three bits of an entry in /proc/pid/pagemap; the third marks a page of a file


class Mapping(NamedTuple):
    start: int
    stop: int
    rights: str
    offset: int
    name: str

    @property
    def writable(self) -> bool:
        return self.rights.startswith("rw")


def runs_of(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions at which runs of consecutive numbers start, and their lengths."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    return starts, np.diff(starts, append=len(numbers))


class ProcessMemory:
    def __init__(self, process: int) -> None:
        self._process, self._listing = process, b""
        self._mappings: list[Mapping] = []

    def mappings(self) -> list[Mapping]:
        """The same list for as long as nothing changes."""
        listing = Path(f"/proc/{self._process}/maps").read_bytes()
        if listing != self._listing:
            rows = [[*line.decode(errors="replace").split(maxsplit=5), ""] for line in listing.split(b"\n")[:-1]]
            spans = [[int(bound, 16) for bound in row[0].split("-")] for row in rows]
            self._mappings = [Mapping(a, b, r[1], int(r[2], 16), r[5]) for (a, b), r in zip(spans, rows, strict=True)]
            self._listing = listing
        return self._mappings

    def holder(self, address: int) -> Mapping | None:
        return next((mapping for mapping in self.mappings() if mapping.start <= address < mapping.stop), None)

    def room(self, address: int) -> int:
        """How many words can be written from an address on."""
        end = address
        for mapping in self.mappings():
            end = mapping.stop if mapping.start <= end < mapping.stop and mapping.writable else end
        return (end - address) // 4

    def bias(self, address: int) -> int:
        """How far from its own addresses the file that holds an address was loaded."""
        name = getattr(self.holder(address), "name", "")
        start = min((mapping.start for mapping in self.mappings() if name and mapping.name == name), default=0)
        return start if start >> 32 else 0

    def shown(self, address: int) -> int:
        return address - self.bias(address)

    def read(self, address: int, count: int, dtype: type = np.uint32) -> np.ndarray:
        array: np.ndarray = np.empty(count, dtype)
        self._move(address, array, write=False)
        return array

    def write(self, address: int, array: np.ndarray) -> None:
        self._move(address, np.ascontiguousarray(array), write=True)

    def _move(self, address: int, array: np.ndarray, *, write: bool) -> None:
        for start in range(0, array.nbytes, LONGEST_COPY):
            ends = np.array([[array.ctypes.data + start], [address + start], [min(array.nbytes - start, LONGEST_COPY)]])
            ptrace.transfer(self._process, *ends, write=write)

    def pointer(self, address: int) -> int:
        return int(self.read(address, 1, np.uint64)[0])

    def string(self, address: int) -> bytes:
        text = self.read(address, PAGE - address % PAGE, np.uint8).tobytes()
        return (text if b"\0" in text else self.read(address, PAGE, np.uint8).tobytes()).partition(b"\0")[0]

    def pages(self, numbers: np.ndarray) -> np.ndarray:
        """One row of words per page. A page that cannot be written reads as zeros."""
        bounds = [bound // PAGE for m in self.mappings() if m.writable for bound in (m.start, m.stop)]
        rows = np.flatnonzero(np.searchsorted(bounds, numbers, "right") % 2)
        contents = (np.empty if len(rows) == len(numbers) else np.zeros)((len(numbers), PAGE_WORDS), np.uint32)
        self.move_pages(contents, rows, numbers[rows], write=False)
        return contents

    def move_pages(self, ours: np.ndarray, rows: np.ndarray, numbers: np.ndarray, *, write: bool) -> None:
        """Between rows of an array and pages. Consecutive pages must have consecutive rows."""
        starts, lengths = runs_of(numbers)
        local = ours.ctypes.data + rows[starts] * PAGE
        ptrace.transfer(self._process, local, numbers[starts] * PAGE, lengths * PAGE, write=write)

    def written(self) -> np.ndarray:
        """The numbers of the pages that were written: since the checkpoints' mark if there is one, and not dropped."""
        mappings = [mapping for mapping in self.mappings() if mapping.writable]
        pairs = zip(mappings, self.private_pages(mappings), strict=True)
        return np.concatenate([mapping.start // PAGE + pages for mapping, pages in pairs])

    def private_pages(self, mappings: list[Mapping]) -> list[np.ndarray]:
        """Per mapping, the indices of the pages that it does not share with a file: those that were written."""
        found = []
        with open(f"/proc/{self._process}/pagemap", "rb", buffering=0) as table:
            for mapping in mappings:
                table.seek(mapping.start // PAGE * 8)
                flags = np.frombuffer(table.read((mapping.stop - mapping.start) // PAGE * 8), np.uint8)[7::8] >> 5
                found.append(np.flatnonzero((flags == PRESENT) | (flags == SWAPPED)))
        return found
