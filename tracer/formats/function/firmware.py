"""Bare-metal ARM firmware. The board is never booted: candidates are found in the code, then tried alone."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from itertools import combinations, islice

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.disassembly import FLOAT_PRODUCT, ExploredFunction, decode, explore, target_of
from btdsec.tracer.errors import BtdsecError, InputError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.entries import entry_named
from btdsec.tracer.formats.function import fillers
from btdsec.tracer.formats.function.calling import Arguments
from btdsec.tracer.formats.function.plain import arguments_of, load_with_weights, program_of
from btdsec.tracer.formats.function.ports import Signature
from btdsec.tracer.formats.function.routines import with_routines
from btdsec.tracer.formats.function.signature import signature_of
from btdsec.tracer.formats.function.statics import static_signature
from btdsec.tracer.formats.startup import started
from btdsec.tracer.memory import is_code, segment_at
from btdsec.tracer.program import RESERVED, Image, Program, Segment
from btdsec.tracer.runners.emulator import Emulator
from btdsec.tracer.target import Target

FORMAT = "bare-metal firmware"
FLOAT_WORK = re.compile(r"v(?!mov|cvt)\w+\.f32")
HEAP_SIZE = 8 * limits.MIB
CALL_SITE_REACH = 200  # instructions before a call that may set up its arguments


def _count(pattern: re.Pattern[str], function: ExploredFunction) -> int:
    return sum(bool(pattern.match(f"{row.mnemonic} {row.operands}")) for row in function.instructions.values())


def _likely_functions(image: Image) -> Iterator[int]:
    """Thumb functions that a stored pointer, or anything that looks like a BL instruction, leads to."""
    targets: set[int] = set()
    for segment in image.segments:
        data = segment.data[-segment.address % 4 :]
        words = data[: len(data) // 4 * 4].view("<u4")
        for code in (code for code in image.segments if code.executable):
            targets.update(words[(words & 1 == 1) & (words >= code.address) & (words < code.end)].tolist())
        halves = words.view("<u2")
        for i in np.flatnonzero((halves[:-1] >> 11 == 0b11110) & (halves[1:] & 0xD000 == 0xD000) & segment.executable):
            call = next(decode(image, segment.end - len(data) + 2 * int(i) + 1, window=4), None)
            if call is not None and call.mnemonic == "bl":
                targets.add((target_of(call) or 0) | 1)
    for target in sorted(targets):
        if any(row.mnemonic.startswith("push") for row in islice(decode(image, target, window=16), 3)):
            yield target


class CallGraph:
    def __init__(self, elf: Elf) -> None:
        self.elf, self.functions = elf, dict[int, ExploredFunction]()
        pending, total = [*_likely_functions(elf.image), *elf.functions.values(), elf.entry], 0
        while pending:
            if (entry := pending.pop()) not in self.functions and is_code(elf.image, entry):
                function = self.functions[entry] = explore(elf.image, entry)
                total = limits.CODE_SIZE.check(total + len(function.instructions))
                pending += function.calls.values()
        self.kernels = {entry for entry, f in self.functions.items() if f.loops and _count(FLOAT_WORK, f)}
        self.reach = cache(self._reach)

    def callees(self, entry: int) -> list[int]:
        return [callee for callee in dict.fromkeys(self.functions[entry].calls.values()) if callee in self.functions]

    def _reach(self, entry: int) -> frozenset[int]:
        """The kernels that a function is or calls."""
        seen, pending = {entry}, [entry]
        while pending:
            fresh = set(self.callees(pending.pop())) - seen
            seen |= fresh
            pending += fresh
        return frozenset(seen & self.kernels)

    def could_be_network(self, entry: int) -> bool:
        kernels = [self.functions[kernel] for kernel in self.reach(entry)]
        return any(
            kernel.loops + _count(FLOAT_PRODUCT, kernel) // 8 > 1 and _count(FLOAT_PRODUCT, kernel)
            for kernel in kernels
        )

    def roots(self) -> list[int]:
        called = {callee for entry in self.functions for callee in self.callees(entry) if callee != entry}
        return [entry for entry in self.functions if entry not in called]

    def constant_arguments(self, entry: int) -> dict[int, int]:
        """The arguments that point to initialised data, as the first caller sets them up."""
        sites = [(f, at) for f in self.functions.values() for at, callee in f.calls.items() if callee == entry]
        values = _arguments_at(self.elf.image, *sites[0]) if sites else []
        return {
            i: value
            for i, value in enumerate(values)
            if value and segment_at(self.elf.image.segments, value) and not any(value in s for s in self.elf.cleared)
        }


def _arguments_at(image: Image, caller: ExploredFunction, site: int) -> list[int]:
    """Step through the caller in address order, leaving out its calls, its branches and whatever faults."""
    flow, before = (
        ARCHITECTURES[image.isa].flow,
        sorted(row for row in caller.instructions.values() if row.address < site),
    )
    with closing(Emulator.of(image)) as emulator:
        emulator.prepare([0] * 4)
        for row in before[-CALL_SITE_REACH:]:
            text = f"{row.mnemonic} {row.operands}"
            if flow.call.match(text):
                emulator.prepare([0] * 4)
            elif not (flow.branch.match(text) or flow.end.match(text) or re.match(r"it[te]* |wf[ie]", text)):
                with suppress(BtdsecError):
                    emulator.resume(row.address, instructions=1)
        return [emulator.argument(i) for i in range(4)]


def _signatures(graph: CallGraph, image: Image, entry: int) -> Iterator[Signature]:
    """A constant argument is the weights or a sample input, so they are given up one by one, the last first."""
    constants = graph.constant_arguments(entry)
    for count in range(len(constants), -1, -1):
        for kept in combinations(constants, count):
            with suppress(BtdsecError if count else ()):  # type: ignore[arg-type]
                yield signature_of(image, entry, Arguments({i: constants[i] for i in kept}))
    with suppress(BtdsecError):
        yield static_signature(image, entry, graph.elf.cleared)


def _resolve(graph: CallGraph, image: Image, entry: int) -> Signature:
    tried = []
    for signature in _signatures(graph, image, entry):
        if signature.inputs and signature.outputs:
            return signature
        tried.append(signature)
    return tried[0]


def _search(graph: CallGraph) -> dict[int, tuple[Image, Signature]]:
    """The outermost functions that work alone. Start-up code does not: it touches the board, or never returns."""
    found, seen, pending = {}, set(), graph.roots()
    while pending:
        entry = pending.pop()
        if entry in seen or not graph.could_be_network(entry):
            continue
        seen.add(entry)
        wraps = any(graph.reach(callee) == graph.reach(entry) for callee in graph.callees(entry))
        if not wraps and graph.functions[entry].returns:
            with suppress(BtdsecError):
                image = with_routines(graph.elf.image, entry)
                signature = _resolve(graph, image, entry)
                if signature.inputs and signature.outputs:
                    found[entry] = image, signature
                    continue
        pending += graph.callees(entry)
    return {entry: row for entry, row in found.items() if not any(graph.reach(entry) < graph.reach(e) for e in found)}


def _with_heap(image: Image) -> Image:
    """A bare-metal malloc takes whatever RAM follows the variables, which the file does not list."""
    heaps = []
    for segment in (segment for segment in image.segments if segment.writable):
        others = [other.address for other in image.segments if other.end > segment.end]
        size = (
            min(segment.end + HEAP_SIZE, *others, *(a for a in [RESERVED.start] if a > segment.end), 1 << 32)
            - segment.end
        )
        heaps += [Segment(segment.end, np.zeros(size, np.uint8), writable=True)] if size > 0 else []
    return replace(image, segments=tuple(sorted([*image.segments, *heaps[-4:]], key=lambda segment: segment.address)))


def load(elf: Elf, target: Target) -> Program:
    elf = started(replace(elf, image=_with_heap(elf.image)), target.setup or ())
    graph = CallGraph(elf)
    if target.entry is not None:
        entry = entry_named(elf, target.entry)
        image = with_routines(elf.image, entry)
        if target.call is None or target.weights is not None:
            signature = _resolve(graph, image, entry)
        else:
            signature = signature_of(image, entry, arguments_of(target, image))
    elif target.call is not None:
        raise InputError("target.call gives the arguments of one function. Name that with target.entry.")
    else:
        found = _search(graph)
        if not found:
            raise UnsupportedError(
                f"{elf.path} is firmware, but no neural network in float32 was found in it. "
                "If it has one, give its function's address as target.entry."
            )
        if len(found) > 1:
            rows = (
                f"{at:#x} ({len(s.inputs[0]) // 4} in, {len(s.outputs[0]) // 4} out)" for at, (_, s) in found.items()
            )
            raise InputError(f"Several functions could be the network: {', '.join(rows)}. Choose with target.entry.")
        ((image, signature),) = found.values()
    if target.setup != ():
        names = {start: f"{start & -2:#x}" for start in graph.functions}
        image = replace(image, unknown=(*image.unknown, *fillers.named_by(elf, signature.entry, names)))
    if target.weights is not None:
        return load_with_weights(elf, target, FORMAT, image, signature.entry, target.weights)
    return program_of(elf, target, FORMAT, image, signature)
