"""What finding kernels hands to identifying them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from btdsec.raising.audit import Audit
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.result import Kernel, Raised
from btdsec.raising.sampling.scope import Region
from btdsec.tracer.program import Call, View
from btdsec.tracer.summary.summary import Summary


class Identified(NamedTuple):
    method: str  # as `Kernel.method`
    inputs: tuple[Placed, ...]
    outputs: tuple[Placed, ...]
    special_cases: tuple[dict[str, str], ...] = ()


class Recogniser(NamedTuple):
    """One way to identify a kernel. `run` raises if it does not."""

    method: str
    run: Callable[[], Identified]


class Code(NamedTuple):
    """A kernel's part of a summary, for people to look at."""

    summary: Summary
    regions: Sequence[Region]  # its inputs
    buffers: dict[str, range]  # the addresses of the call's arguments, by name
    output: Audit  # of its first output


def buffers_of(call: Call, constant: Callable[[View], bool]) -> dict[str, range]:
    """The addresses of a call's tensors, as x, x2, … for inputs, w, w2, … for constants and y, y2, … for outputs."""
    letters, buffers = [*("w" if constant(view) else "x" for view in call.inputs), *"y" * len(call.outputs)], {}
    for position, (at, view) in enumerate(zip(call.frame.addresses, (*call.inputs, *call.outputs), strict=True)):
        number = letters[: position + 1].count(letter := letters[position])
        buffers[f"{letter}{number if number > 1 else ''}"] = range(
            at, at + view.buffer.size * view.buffer.dtype.itemsize, view.buffer.dtype.itemsize
        )
    return buffers


@dataclass(frozen=True)
class KernelSite:
    address: int  # as a disassembler shows it
    inputs: tuple[Placed, ...]  # those that depend on the network's input, as far as they are known beforehand
    outputs: tuple[View, ...]
    recognisers: Sequence[Recogniser]  # the most trusted first
    code: Callable[[], Code]  # raises if the kernel cannot be summarised
    stored: Callable[[], Sequence[tuple[Path, range]]]  # the bytes that hold its constants


class Partitioner(Protocol):
    """Cuts a program into kernels: at its calls, at the stages of one function, or at the steps of a process."""

    def attempt(self, identify: Callable[[KernelSite], Kernel], layout: Layout, *, final: bool) -> Raised | Layout:
        """The network, with its first input in `layout`. Unless `final`, a better layout once a layer shows one."""
