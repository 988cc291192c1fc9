"""What raising produces: a graph, and the part of it that each kernel accounts for."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from btdsec.graph.ir import Graph
from btdsec.raising.layouts.placed import Placed
from btdsec.tracer.errors import SpecialCaseError, StateError


@dataclass(frozen=True)
class Kernel:
    address: int  # as a disassembler shows it for the file
    inputs: tuple[Placed, ...]  # those that depend on the network's input
    outputs: tuple[Placed, ...]
    method: str = "summary"  # or "transcription", or "probes" for a kernel that was identified by running it
    failure: str | None = None  # why it was not recovered; its outputs are then `Unknown` tensors
    refusal: SpecialCaseError | StateError | None = None  # the failure, where it has a type of its own
    special_cases: tuple[dict[str, str], ...] = ()  # those that its operators reproduce
    attempts: tuple[str, ...] = ()  # why each recogniser, and each of its rules, failed
    stored: tuple[tuple[Path, range], ...] = ()  # the bytes that hold its constants


@dataclass(frozen=True)
class Raised:
    graph: Graph  # its inputs and outputs have their elements in the binary's own order
    kernels: tuple[Kernel, ...]
    caveats: tuple[str, ...] = ()  # what the binary does beyond the graph
    compared: frozenset[float] = frozenset()  # the constants that its code compares data against
    stored: tuple[tuple[Path, range], ...] = ()  # the bytes that hold its constants

    @property
    def is_half(self) -> bool:
        """Whether some kernel writes float16."""
        return any(placed.buffer.dtype == "float16" for kernel in self.kernels for placed in kernel.outputs)


def refusal_of(error: Exception) -> SpecialCaseError | StateError | None:
    return error if isinstance(error, SpecialCaseError | StateError) else None
