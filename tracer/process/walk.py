"""Steps through a running function: over one call, one loop nest or one stretch of straight code at a time."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import csgraph, csr_array

from btdsec.tracer import limits
from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.disassembly import ExploredFunction, explore, target_of
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.process.memory import Mapping
from btdsec.tracer.process.tracee import Stop, Tracee
from btdsec.tracer.program import Image, Segment

FLOW = ARCHITECTURES["x86-64"].flow
WORKS = re.compile(r"\w+ ptr (es:)?\[|.*mm\d")  # the operands of a store, or of work on floats
PieceKind = Literal["call", "loop", "straight"]


@dataclass(frozen=True)
class Piece:
    """The code that lies ahead."""

    kind: PieceKind
    exits: frozenset[int] = frozenset()  # none, if it is one instruction that leads who knows where
    floor: int = 0  # of the stack pointer at an exit
    callee: int | None = None
    idle: bool = False  # it only moves integers between registers and the stack
    has_calls: bool = False


class _Code:
    """The control flow that is reached from one address. A loop that has been opened has lost its way back."""

    def __init__(self, function: ExploredFunction, opened: set[int]) -> None:
        self.function, self.next = function, dict[int, list[int]]()
        self.calls, self.leaves = set[int](), set[int]()
        for address, instruction in function.instructions.items():
            text = f"{instruction.mnemonic} {instruction.operands}"
            target = target_of(instruction) if FLOW.branch.match(text) else None
            ways = [] if FLOW.end.match(text) else [address + instruction.size]
            self.next[address] = [way for way in (*ways, target) if way in function.instructions and way is not None]
            if FLOW.call.match(text):
                self.calls.add(address)
            elif not self.next[address]:
                self.leaves.add(address)
        places = {address: place for place, address in enumerate(self.next)}
        edges = [(places[a], places[b]) for a, ways in self.next.items() for b in ways if b not in opened]
        rows, columns = np.array(edges, int).reshape(-1, 2).T
        graph = csr_array((np.ones(len(edges)), (rows, columns)), shape=(len(places),) * 2)
        labels = csgraph.connected_components(graph, connection="strong")[1]
        looped = (np.bincount(labels)[labels] > 1) | (graph.diagonal() > 0)
        self.loops = {address: labels[place] for address, place in places.items() if looped[place]}


class Walker:
    def __init__(self, tracee: Tracee) -> None:
        self._tracee, self._taken = tracee, 0
        self._segments: dict[Mapping, Segment] = {}
        self._functions: list[ExploredFunction] = []
        self._opened: set[int] = set()
        self._code: dict[int, _Code] = {}  # by the entry of its function

    def _code_at(self, address: int) -> _Code:
        function = next((f for f in reversed(self._functions) if address in f.instructions), None)
        if function is None:
            memory = self._tracee.memory
            mapping = memory.holder(address)
            if mapping is not None and mapping not in self._segments:
                code = memory.read(mapping.start, mapping.stop - mapping.start, np.uint8)
                self._segments[mapping] = Segment(mapping.start, code, executable=True)
            function = explore(Image("x86-64", tuple(self._segments.values()), {}), address)
            if address not in function.instructions:
                raise UnsupportedError(f"The instruction at {memory.shown(address):#x} cannot be decoded.")
            self._functions.append(function)
        if function.entry not in self._code:
            self._code[function.entry] = _Code(function, self._opened)
        return self._code[function.entry]

    def ahead(self, at: Stop, *, inside: bool = False) -> Piece:
        """`inside` takes a function that was jumped to for a part of its caller."""
        code, start = self._code_at(at.counter), at.counter
        instructions, tail_calls = code.function.instructions, code.function.tail_calls
        if start in tail_calls and not inside and self._is_code(back := self._tracee.memory.pointer(at.stack)):
            return Piece("call", frozenset([back]), at.stack + 8, start)
        loop = code.loops.get(start)
        if start in code.calls and loop is None:
            back = start + instructions[start].size
            return Piece("call", frozenset([back]), at.stack, code.function.calls.get(start))
        body, exits, pending = {start}, set(), [start]
        while pending:
            for way in code.next[pending.pop()]:
                if loop is None:
                    ends = way in code.calls or way in code.loops or way in code.leaves or way in tail_calls
                else:
                    ends = code.loops.get(way) != loop
                if ends or way in self._opened:
                    exits.add(way)
                elif way not in body:
                    body.add(way)
                    pending.append(way)
        if loop is not None:
            return Piece("loop", frozenset(exits), at.stack, has_calls=bool(body & code.calls))
        return Piece("straight", frozenset(exits), idle=not any(WORKS.match(instructions[a].operands) for a in body))

    def _is_code(self, address: int) -> bool:
        return getattr(self._tracee.memory.holder(address), "rights", "").startswith("r-x")

    def over(self, piece: Piece) -> Stop:
        self._taken = limits.STEPS.check(self._taken + 1)
        if piece.kind == "loop" or piece.exits:
            return self._tracee.run_to(piece.exits, piece.floor)
        return self._tracee.step()

    def into(self, at: Stop, piece: Piece) -> tuple[Stop, Piece]:
        """Enter a call or a loop, and look ahead from there."""
        if piece.kind == "loop":
            self._opened.add(at.counter)
            self._code.clear()
        elif piece.callee != at.counter:
            at = self._tracee.step()
        return at, self.ahead(at, inside=True)

    def close_loop(self, header: int) -> None:
        self._opened.discard(header)
        self._code.clear()

    def to_main(self) -> Stop:
        """The entry point hands `main` to the C library as its first argument."""
        at = self._tracee.position
        while (piece := self.ahead(at)).kind != "call":
            at = self.over(piece)
        while not self._is_code(main := self._tracee.registers().rdi):  # musl has a function in between
            at, piece = self.into(at, piece)
            while piece.kind != "call":
                piece = self.ahead(at := self.over(piece))
        return self._tracee.run_to([main])
