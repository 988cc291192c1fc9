"""Where each byte that a call reads comes from: the file and its set-up, this call, an earlier call, or nobody knows.

Interpreting takes two short cuts. It reads an integer in writable memory as the image has it, and it tracks a word at a
constant address like a register. Both are checked here once all stores are known, and undone where they were wrong.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.memory import Spans
from btdsec.tracer.program import Unknown
from btdsec.tracer.summary.accesses.dependences import Dependences
from btdsec.tracer.summary.accesses.reaching_stores import WORD, ReachingStores
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.memory import Memory
from btdsec.tracer.symbolic.values import Node, integer


def stale_spills(machine: Machine, writers: ReachingStores) -> set[tuple[int, int]]:
    """The instructions, with their words, that took an integer which a loop had since overwritten."""
    schedule, in_array, rows, keys, tracked = writers.schedule, cache(writers.in_array), [], [], []
    indexed_in, stale = cache(writers.is_indexed_in), set()
    for at, slot, site, value in machine.tracked:
        op = value.op if type(value) is Node else None
        is_untracked = op == "load" or (op == "join" and value.args[0].op == "load")
        words = (value, *value.args) if op == "join" else (value,)  # a vector's lanes are read one by one
        is_integer = not (is_untracked or op == "spill") or any(word.reading is not None for word in words)
        if is_integer and (is_untracked or in_array(slot & -4)):
            last = sum((schedule.trips[loop] - 1) * schedule.period[loop] for loop in site.nest)
            rows += [(slot & -4, schedule.time(site.tick) + clock) for clock in (0, last)]
            keys += [(at, slot)] * 2
            tracked += [not is_untracked] * 2
            if site.loop and in_array(slot & -4) and indexed_in(site.loop, slot & -4):  # a lane at a time, perhaps
                stale.add((at, slot))
    stores = writers.find(*np.array(rows, np.int64).reshape(-1, 2).T)[0].tolist()
    return stale | {
        key
        for key, store, is_tracked in zip(keys, stores, tracked, strict=True)
        if store >= 0 and not (is_tracked and writers.is_tracked(store))
    }


def overwritten(machine: Machine, writers: ReachingStores) -> set[int]:
    """The words of arrays that were taken for constants because a load's address became one after it had run."""
    tracked = {slot & -4 for _, slot, _, _ in machine.tracked}
    words = np.array([at for at in machine.memory.assumed if at not in tracked and at - 4 not in tracked], np.int64)
    return set(words[writers.find(words, np.full(len(words), writers.schedule.end))[0] >= 0].tolist())


def left_changed(writers: ReachingStores, memory: Memory, carried: Spans, addresses: np.ndarray) -> np.ndarray:
    """Which words the next call may not find as the image has them. One that is put back at the end is unchanged."""
    stores = writers.find(addresses, np.full(len(addresses), writers.schedule.end))[0]
    changed = stores >= 0
    for position in np.unique(stores[changed]).tolist():
        store, own = writers.stores[position], stores == position
        value = writers.effect(position)
        if type(value) is Node and value.op in ("join", "deposit", "field"):
            value = integer(value)
        if isinstance(value, int):
            changed[own] = memory.stored(addresses[own], store.size)[0] != value & (1 << 8 * store.size) - 1
    return changed | carried.holds(addresses)


def first_unknown(unknowns: tuple[Unknown, ...], addresses: np.ndarray) -> BtdsecError | None:
    return next((u.refusal for u in unknowns if len(addresses) and Spans(u.spans).holds(addresses).any()), None)


def read_from_outside(graph: Dependences, spans: Spans, *, before_loop: bool = False) -> np.ndarray:
    """The words among `spans` that the graph's loads read, and that are unwritten when their loop ends, or else begins.

    Narrow integers always count from the end, as a loop fills its own scratch with them.
    """
    found = [np.zeros(0, np.int64)]
    for access in graph.accesses:
        if spans.overlaps(access.span):
            addresses = graph.words(access)
            addresses = addresses[spans.holds(addresses)]
            addresses = addresses[graph.are_read(access, addresses)] if len(addresses) else addresses
            times = np.full(len(addresses), graph.period(access)[not before_loop or access.size < WORD])
            found.append(addresses[graph.writers.find(addresses, times, access.size)[0] < 0])
    return np.unique(np.concatenate(found))
