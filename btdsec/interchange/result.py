"""What a reader gives: a graph, and the part of it that each of the file's operators accounts for."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from btdsec.graph.ir import Graph
from btdsec.interchange.values import Operand, UnreadableError, Value
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.limits import Limit

CONSTANTS = Limit("size of the constants that the model holds or computes", 1 << 30, "elements")
Key = int | str  # of a tensor in the file


@dataclass(frozen=True)
class Step:
    op: str  # as the file names it
    number: int  # its place in the file, from 1
    inputs: dict[Key, Value]  # those that depend on the network's input
    outputs: dict[Key, Value]
    rounds: bool = False  # it rounds floats to levels, so a value near a tie may go either way
    slack: float = 0  # of its largest input, by which it may be off: only the interpreter rounds that input to 8 bits


@dataclass(frozen=True)
class Imported:
    graph: Graph  # its inputs and outputs have their elements in the file's order
    steps: tuple[Step, ...]
    types: dict[Key, np.dtype]  # of the steps' tensors in the file. The graph holds 8-bit ones as whole floats


class Budget:
    """A few bytes of a file can ask for one large constant again and again."""

    def __init__(self) -> None:
        self._elements = 0

    def spent(self, x: Operand) -> Operand:
        if isinstance(x, Value):
            return x
        self._elements = CONSTANTS.check(self._elements + np.size(x))
        return np.asarray(x)


def refuse_operators(unknown: Iterable[str]) -> None:
    if names := sorted(set(unknown)):
        raise UnsupportedError(
            f"The model uses {', '.join(name[:60] for name in names[:20])}, which btdsec cannot read. "
            "Query attacks need no model: see recover=false."
        )


@contextmanager
def reading(part: str) -> Iterator[None]:
    """Names the part of the model in whatever goes wrong. A reader trusts no index, length or type in a file."""
    try:
        with np.errstate(all="ignore"):
            yield
    except UnreadableError as cause:
        raise UnsupportedError(f"The model's {part} {cause}, which btdsec cannot read.") from cause
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error) as cause:
        raise InputError(f"The model's {part} is damaged ({str(cause)[:200]}). Get an intact copy.") from cause
