"""What the user says about a binary."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Target:
    """A file, and the facts that it may not tell by itself. None means "find it out"."""

    path: Path
    entry: str | int | None = None  # a symbol, or an address as a disassembler shows it
    input_shape: tuple[int, ...] | None = None
    graph: Path | None = None
    weights: Path | None = None
    args: tuple[str, ...] | None = None
    setup: tuple[str | int, ...] | None = None  # functions to call once; none at all if it is empty
    call: tuple[str | int | float, ...] | None = None  # the entry's arguments
    member: str | None = None  # which network, where the file holds several
