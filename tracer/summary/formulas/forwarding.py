"""A result that is stored in a tensor may reach its next user in a register all the same.

That user must be seen to read the tensor, or a layer would come apart into the elements that were loaded and the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from btdsec.tracer.summary.accesses.copy_propagation import CopyPropagation
from btdsec.tracer.summary.accesses.reaching_stores import WORD
from btdsec.tracer.symbolic.arithmetic import REAL
from btdsec.tracer.symbolic.memory import Store
from btdsec.tracer.symbolic.values import LOADS, Node, Value, interned

_COMPUTED = frozenset(["exit", *REAL])


class Forwarded(NamedTuple):
    """The element that holds a value."""

    store: Store
    offset: int  # from the store's address to the element's alias
    size: int


def forwarded(stores: list[Store], aliases: np.ndarray, plain: CopyPropagation) -> dict[Value, Forwarded]:
    """The floats that the stores with an alias write; and outside loops their levels, as extended from 8 bits."""
    found: dict[Value, Forwarded] = {}
    for position in np.flatnonzero(aliases).tolist():
        store, alias = stores[position], int(aliases[position])
        if store.guard is not True:
            continue
        op = value.op if type(value := plain(store.value)) is Node else None
        if op in _COMPUTED and store.size == WORD:
            found[value] = Forwarded(store, alias, WORD)
        elif store.site.loop is None and op not in LOADS and len(levels := [*_levels(store, plain)]) == store.size:
            for byte, level in enumerate(levels):
                found |= {interned(way, level, 8): Forwarded(store, alias + byte, 1) for way in ("sext", "zext")}
    return found


def _levels(store: Store, plain: CopyPropagation) -> Iterator[Node]:
    """The conversions from floats that give its leading bytes."""
    for byte in range(store.size):
        lane = plain.part(store.value, byte, 1)
        while type(lane) is Node and lane.op in ("sext", "zext"):
            lane = lane.args[0]
        if type(lane) is not Node or lane.op != "ftoi":
            return
        yield lane
