"""Finds the network among a file's functions: the likeliest by their code are tried by running them."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from btdsec.tracer.errors import BtdsecError, InputError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.entries import listed
from btdsec.tracer.formats.function.candidates import CallGraph
from btdsec.tracer.program import Program
from btdsec.tracer.reader import printable

log = logging.getLogger(__name__)
MAX_TRIED, SECONDS = 24, 30  # after the first candidate
MINOR = 4  # a function with this many times less work than a network is a helper of it


def _entries(elf: Elf) -> list[int]:
    """What the file offers. A program exports nothing, so all of its functions count."""
    names = [*elf.functions] if elf.kind == "executable" else elf.exports
    start_up = {*elf.setup, *elf.constructors}
    return [entry for entry in (elf.functions[name] for name in names) if entry not in start_up]


def name_of(elf: Elf, entry: int) -> str:
    names = (name for name in (*elf.exports, *elf.functions) if elf.functions[name] == entry)
    return printable(next(names, f"{entry - elf.image.base:#x}"))


def _sizes(program: Program) -> tuple[int, int]:
    inputs, outputs = (sum(view.buffer.size for view in views) for views in (program.inputs, program.outputs))
    return inputs, outputs


def only_network(elf: Elf, load: Callable[[int], Program]) -> Program:
    """The outermost function that multiplies in loops, and that turns an input into an output when it is run."""
    entries, is_program = _entries(elf), elf.kind == "executable"
    graph = CallGraph(elf, [elf.entry] if is_program else entries)
    if not is_program and len(roots := graph.roots(entries)) == 1 and graph.ranked(entries) in ([], roots):
        return load(roots[0])
    ranked = graph.ranked([entry for entry in graph.functions if entry != elf.entry] if is_program else entries)
    found, failures = _tried(graph, ranked, load)
    # A normalisation or a softmax gives as many elements as it takes.
    found = {entry: program for entry, program in found.items() if len(set(_sizes(program))) > 1} or found
    if len(found) > 1:
        rows = (f"{name_of(elf, at)} ({' in, '.join(map(str, _sizes(each)))} out)" for at, each in found.items())
        raise InputError(f"Several functions could be the network: {listed(rows)}. Choose with target.entry.")
    if not found:
        raise _nothing(elf, [*ranked, *entries], failures)
    ((entry, program),) = found.items()
    log.log(logging.WARNING if failures else logging.INFO, "%s is taken for the network.%s", name_of(elf, entry),
            "".join(f" What {name_of(elf, at)} does around it is left out." for at in failures
                    if entry in graph.reach(at)))  # fmt: skip
    return program


def _tried(
    graph: CallGraph, ranked: list[int], load: Callable[[int], Program]
) -> tuple[dict[int, Program], dict[int, BtdsecError]]:
    found, failures, inside = dict[int, Program](), dict[int, BtdsecError](), set[int]()
    deadline, most = None, 0
    for entry in ranked:
        work = graph.work(entry)
        if len(failures) >= MAX_TRIED or MINOR * work < most or time.monotonic() > (deadline or float("inf")):
            break
        # A part of a function that failed is a layer, and not the network.
        if entry in inside or any(entry in graph.reach(at) and not graph.wraps(at, entry) for at in failures):
            continue
        try:
            found[entry] = load(entry)
            inside, most = inside | graph.reach(entry), max(most, work)
        except BtdsecError as failure:
            failures[entry] = failure
        deadline = deadline or time.monotonic() + SECONDS
    return found, failures


def _nothing(elf: Elf, entries: list[int], failures: dict[int, BtdsecError]) -> BtdsecError:
    names = list(dict.fromkeys(name_of(elf, entry) for entry in dict.fromkeys(entries[:200])))
    offers = f" It offers {listed(names, len(set(entries)))}." if names else ""
    first = next(iter(failures), None)
    tried = "" if first is None else f" The likeliest, {name_of(elf, first)}, failed: {failures[first]}"
    return UnsupportedError(
        f"{elf.path} is not a model in a known format. "
        f"If one of its functions is a neural network, name it with target.entry.{offers}{tried}"
    )
