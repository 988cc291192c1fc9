"""Interprets a function with each loop body run once, its counter symbolic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Set
from typing import Any

import numpy as np

from btdsec.tracer.errors import BtdsecError, LimitError, UnsupportedError
from btdsec.tracer.isa.base import Flow, Instruction, InstructionSet
from btdsec.tracer.program import Frame, Image
from btdsec.tracer.summary.interpreting import gathers, library
from btdsec.tracer.summary.interpreting.flow import Block, Cycle, structure
from btdsec.tracer.symbolic import numeric
from btdsec.tracer.symbolic.guards import Guard, as_value
from btdsec.tracer.symbolic.loops import Loop, Resolver, State
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.memory import ENTRY_STACK, STACK, Memory
from btdsec.tracer.symbolic.values import DATA, Node, Value, apply, free, integer, sub, zext
from btdsec.tracer.symbolic.words import choice, is_wide

RESUME = "resume"  # a register of our own: the number of the block at which an iteration begins
MAX_INTERPRETED = 3_000_000  # instructions per kernel
MAX_CALL_DEPTH = 64
MAX_UNROLLED = 1024  # iterations
MAX_BOOKKEEPING = 24  # iterations of a loop over a shape's sides, or over their bytes
RETURNED = -1
Path = tuple[State, Guard]
Edges = defaultdict[int, list[Path]]  # the paths that wait at each address


class UnknownTargetError(UnsupportedError):
    """An indirect call. It may be known in each single iteration of a loop around it."""


class Interpreter:
    def __init__(
        self,
        image: Image,
        isa: InstructionSet,
        memory: Memory,
        stale: Set[tuple[int, int]] = frozenset(),
        duplicated: Set[int] = frozenset(),
        unrolled: Set[int] = frozenset(),
        *,
        keeps_books: bool = False,
    ) -> None:
        self._keeps_books = keeps_books  # whether short loops over shapes are looked for, and unrolled
        self._unrolled = set(unrolled)  # the starts of the cycles that are interpreted one iteration after another
        self.image, self.isa, self._duplicated = image, isa, duplicated
        self.machine = Machine(memory, self.call, stale)
        self.guards = self.machine.guards
        self._functions: dict[int, list[Block | Cycle]] = {}
        self._varying: defaultdict[int, set[Any]] = defaultdict(set)
        self._interpreted = self._depth = 0
        self._masks = gathers.Masks()
        self._is_masked = False  # inside a loop that is unrolled to make its masks constant
        self.stops: list[int] = []  # the instructions at which a path ended without returning

    def call(self, target: Value) -> None:
        """Run a function, whose return address is already in place, up to its return."""
        machine, address = self.machine, integer(target)
        if not isinstance(address, int):
            raise UnknownTargetError("it jumps to an address that is only known when it runs")
        address &= machine.memory.mask
        if address in self.image.imports:
            library.call(self.image.imports[address], self)
            return
        if not address:  # a callback that was never set, on a path that reports an error
            machine.guard = False
            return
        if self._depth > MAX_CALL_DEPTH:
            raise LimitError(f"its calls are nested deeper than the limit of {MAX_CALL_DEPTH}")
        if address not in self._functions:
            self._functions[address] = structure(self.isa, address, self.image.imports, self._duplicated)
        self._depth += 1
        edges = self._run(self._functions[address], defaultdict(list, {address: [(machine.state, machine.guard)]}))
        self._depth -= 1
        machine.state, machine.guard = self._merge(edges[RETURNED]) if edges[RETURNED] else (machine.state, False)

    def _run(self, body: list[Block | Cycle], edges: Edges) -> Edges:
        for item in body:
            if isinstance(item, Cycle):
                self._cycle(item, edges)
            elif item.start in edges:
                self._block(item, self._merge(edges.pop(item.start)), edges)
        return edges

    def _merge(self, paths: list[Path]) -> Path:
        state, guard = paths[-1]
        for other, other_guard in reversed(paths[:-1]):
            guard = self.guards.either(guard, other_guard)
            condition = as_value(self.guards.given(other_guard, guard))
            differing = [key for key in {**state, **other} if state.get(key) is not other.get(key)]
            state.update({key: self._either(key, condition, other[key], state[key]) for key in differing})
        return state, guard

    def _either(self, key: Any, condition: Value, first: Value, second: Value) -> Value:
        if type(key) is str and self.machine.loop and not self.isa.holds_pointers(key):
            return self._masks.either(self.machine.loop, condition, first, second)
        return choice(condition, first, second)

    def _block(self, block: Block, path: Path, edges: Edges) -> None:
        machine, outcome = self.machine, None
        machine.state, machine.guard = path
        self._interpreted += len(block.instructions)
        if self._interpreted > MAX_INTERPRETED:
            raise LimitError(f"it takes more than the limit of {MAX_INTERPRETED:,} instructions to summarise")
        for instruction in block.instructions:
            machine.at = instruction.address
            outcome = instruction.execute(machine, instruction)
            if machine.guard is False:  # an error path contributes nothing
                self.stops.append(instruction.address)
                return
        self._leave(block.instructions[-1], outcome, edges)

    def _leave(self, instruction: Instruction, outcome: Any, edges: Edges) -> None:
        machine, flow = self.machine, instruction.flow
        if flow is Flow.INDIRECT:
            self.call(outcome)
        if flow is Flow.BRANCH:
            taken = self.guards.of(outcome)
            ways = [(instruction.target, taken), (instruction.next, self.guards.negate(taken))]
        else:
            ways = [({Flow.NEXT: instruction.next, Flow.JUMP: instruction.target}.get(flow, RETURNED), True)]
        for target, condition in ways:
            guard = self.guards.both(machine.guard, condition)
            if guard is not False:
                edges[target].append((machine.state if condition is True else machine.state.fork(), guard))

    def _cycle(self, cycle: Cycle, edges: Edges) -> None:
        # Jump threading enters a loop in mid-body. That part of an iteration is peeled.
        side = {start: edges.pop(start) for start in list(edges) if start in cycle.members.difference(cycle.starts)}
        if side:
            for target, paths in self._run(cycle.body, defaultdict(list, side)).items():
                edges[target].extend(paths)
        if not (entry := self._arrivals(cycle, edges)):
            return
        machine, outer, depth, forget = self.machine, self.machine.loop, self._depth, self.machine.mark()
        if self._keeps_books and outer is None:
            if self._bookkeeping(cycle, entry, edges):
                return
            forget()
        try:
            while cycle.start not in self._unrolled and not self._loop(cycle, entry, edges):
                forget()
        except UnknownTargetError:
            forget()
            machine.loop, self._depth = outer, depth
            self._unrolled.add(cycle.start)
        else:
            if cycle.start not in self._unrolled:
                return
        was_masked, self._is_masked = self._is_masked, self._is_masked or cycle.start in self._masks.unrolled
        try:
            self._unroll(cycle, entry, edges)
        finally:
            self._is_masked = was_masked

    def _bookkeeping(self, cycle: Cycle, entry: Path, edges: Edges) -> bool:
        """Unroll a loop if it soon ends by known tests, loads no tensor's bytes, and stores only to the stack."""
        if any(isinstance(item, Cycle) for item in cycle.body):
            return False
        machine, path = self.machine, (entry[0].fork(), entry[1])
        loops, loads, stores = len(machine.loops), len(machine.loads), len(machine.stores)
        for _ in range(MAX_BOOKKEEPING):
            exits = self._run(cycle.body, self._departures(cycle, *path))
            places = [store.address for store in machine.stores[stores:]]
            places += [load.args[0] for load, _ in machine.loads[loads:] if load.args[2] == 1]
            is_local = all(isinstance(at, int) and at & machine.memory.mask in STACK for at in places)
            if not is_local or len(machine.loops) > loops or ((again := self._arrivals(cycle, exits)) and exits):
                return False
            if again is None:
                for target, paths in exits.items():
                    edges[target].extend(paths)
                return True
            path = again
        return False

    def _unroll(self, cycle: Cycle, entry: Path, edges: Edges) -> None:
        """For a loop over a table of functions or of layers, whose iterations have nothing in common."""
        path: Path | None = entry[0].fork(), entry[1]
        for _ in range(MAX_UNROLLED):
            if path is None:
                return
            exits = self._run(cycle.body, self._departures(cycle, *path))
            path = self._arrivals(cycle, exits)
            for target, paths in exits.items():
                edges[target].extend(paths)
        raise UnknownTargetError(f"a loop that calls through a table has over {MAX_UNROLLED:,} iterations")

    def _arrivals(self, cycle: Cycle, edges: Edges) -> Path | None:
        """The paths that begin an iteration, as one. If they may begin at several blocks, its state says at which."""
        paths = []
        for number, start in enumerate(cycle.starts):
            for state, guard in edges.pop(start, []):
                state.update({RESUME: number} if cycle.other_starts else {})
                paths.append((state, guard))
        return self._merge(paths) if paths else None

    def _departures(self, cycle: Cycle, state: State, rest: Guard) -> Edges:
        """The path from the beginning of an iteration to each block at which it may resume."""
        edges: Edges = defaultdict(list)
        for number, start in enumerate(cycle.other_starts, 1):
            here = self.guards.of(apply("zero", sub(state[RESUME], number)))
            edges[start].append((state.fork(), self.guards.both(rest, here)))
            rest = self.guards.both(rest, self.guards.negate(here))
        edges[cycle.start].append((state, rest))
        return edges

    def _loop(self, cycle: Cycle, entry: Path, edges: Edges) -> bool:
        """Calls and spills need concrete pointers, so those count as invariant until the body moves one.

        So do the sizes from a layer's description, which settle most branches of a kernel that serves every layer.
        """
        machine, varying = self.machine, self._varying[cycle.start]
        forget, earlier = machine.mark(), len(machine.stores)
        loop = machine.open(*entry, cycle.start)
        varying |= cycle.stepped
        loop.is_pointer = lambda location, value: location not in varying and self._is_pointer(location, value)
        exits = self._run(cycle.body, self._departures(cycle, machine.state, True))
        machine.close(loop)
        if again := self._arrivals(cycle, exits):
            back, repeats = again
            loop.back, loop.repeats = back, as_value(repeats)
            moved, checked = set(), 0
            while checked < len(loop.pinned):  # checking one pointer may pin another
                pinned, checked = list(loop.pinned.items())[checked:], len(loop.pinned)
                moved |= {location for location, value in pinned if not _keeps(back[location], value, location)}
            if moved:
                varying |= moved
                return False
            if not exits and loop.parent is None and loop.guard is True:
                machine.at = cycle.start
                raise UnsupportedError("it has a loop that never terminates")
        if self._masks.end_at(loop):
            self._unrolled |= self._masks.unrolled
            return False
        loop.is_pointer = lambda location, value: False
        merged = {target: self._merge(paths) for target, paths in exits.items()}
        gather = gathers.Gather.of(loop, machine.stores[earlier:]) if len(merged) == 1 and again else None
        is_plain = gather and gather.is_in_one_register(next(iter(merged.values()))[0])
        if gather and not is_plain and gather.keeps_its_lanes:
            forget()
            gather.fill_at_once(machine)
            return self._loop(cycle, entry, edges)
        self._exit(loop, merged, edges)
        if gather and is_plain:
            del machine.stores[earlier:]
            machine.state, machine.guard = edges[next(iter(merged))][-1]
            gather.fill_register(machine, next(iter(merged.values()))[0])
        return True

    def _is_pointer(self, location: Any, value: Value) -> bool:
        if self._is_masked and isinstance(location, str | int) and location != RESUME and _is_number(value):
            return True  # a mask stays constant in the loops inside, wherever it is kept
        if isinstance(location, str):
            if location == RESUME or not self.isa.holds_pointers(location):
                return False
        elif not (type(location) is int or is_wide(location)) or location in self.machine.paired:
            return False
        # To read a variable as an integer is to assume its value, so a float in a scratch arena only gets a glance.
        low: Any = value
        while type(low) is Node and low.op in ("spill", "join"):
            low = low.args[low.op == "spill"]
        if type(low) is Node and low.op == "load" and type(low.args[0]) is int:
            glances = (
                self.machine.memory.stored(np.array([low.args[0]]), size)[0][0]
                for size in (4, self.isa.address_bits // 8)
            )
            if not (0 < next(glances) < 1 << 16 or self._is_address(int(next(glances)))):
                return False
        elif type(location) is int and self.isa.address_bits == 64 and not isinstance(low, int):
            return False
        number = None
        with numeric.glance():  # a register that nested loops set on some paths may take seconds to work out
            number = integer(value)
        is_whole = type(location) is not int or self.isa.address_bits == 32
        return isinstance(number, int) and (
            number in self.machine.memory.sizes or (is_whole and self._is_address(number))
        )

    def _is_address(self, address: int) -> bool:
        address &= self.machine.memory.mask
        mapped = address > 0xFFF and self.machine.memory.segment(address) is not None
        return mapped or address in STACK or address in self.image.imports

    def _exit(self, loop: Loop, exits: dict[int, Path], edges: Edges) -> None:
        remaining = loop.guard
        for count, (target, (state, guard)) in enumerate(exits.items(), 1):
            taken = True if count == len(exits) else self.guards.of(loop.leaving(as_value(guard)))
            outside = loop.entry.fork()
            outside.update({key: loop.leaving(state[key]) for key in {**(loop.back or {}), **state}})
            if (reached := self.guards.both(remaining, taken)) is not False:
                edges[target].append((outside, reached))
            remaining = self.guards.both(remaining, self.guards.negate(taken))

    def start(self, frame: Frame) -> None:
        self.isa.begin(self.machine, ENTRY_STACK, self._arguments(frame))
        try:
            self.call(frame.entry)
        except BtdsecError as error:
            raise type(error)(f"at {self.where(self.machine.at)}, {error}") from None
        if self.machine.guard is False:
            raise UnsupportedError(f"it stops at {self.where(self.machine.at)} and never returns")
        if frame.result:
            self.machine.store(frame.result, 4, self.isa.float_argument(self.machine, 0))

    def _arguments(self, frame: Frame) -> list[Value]:
        """The integer ones. This also fills the floating-point registers."""
        if frame.unspecified is None:
            return list(frame.arguments)
        registers, state = self.isa.float_registers, self.machine.state
        state.update(
            {word: Node("argument", "floating-point", n + 1) for n, pair in enumerate(registers) for word in pair}
        )
        for value, pair in zip(frame.floats, registers, strict=False):
            state.update(zip(pair, np.frombuffer(value.tobytes(), "<u4").tolist(), strict=False))
        given = {n: value for n, value in enumerate(frame.arguments) if n not in frame.unspecified}
        count = max(len(frame.arguments), len(self.isa.arguments))
        return [given[n] if n in given else Node("argument", "integer or pointer", n + 1) for n in range(count)]

    def split_loops(self) -> set[int]:
        """The starts of the cycles around one that ends on the data. The two may be one loop, torn apart."""
        resolve, outer = Resolver(self.isa.address_bits), dict[int, int]()
        todo = [x for body in self._functions.values() for x in body]
        while todo:
            if isinstance(cycle := todo.pop(), Cycle):
                outer |= {inner.start: cycle.start for inner in cycle.body if isinstance(inner, Cycle)}
                todo += cycle.body
        torn = [loop for loop in self.machine.loops if DATA in free(resolve(loop.last))]
        around = {loop.parent for loop in torn}
        return {outer[loop.address] for loop in torn if loop not in around and loop.address in outer}

    def instructions(self, loops: Container[int] | None = None) -> Iterator[Instruction]:
        """Those of every function that was entered, or only of the loops that start at some addresses."""
        todo = [(item, loops is None) for body in self._functions.values() for item in body]
        while todo:
            item, wanted = todo.pop()
            if isinstance(item, Cycle):
                todo += [(inner, wanted or item.start in (loops or ())) for inner in item.body]
            elif wanted:
                yield from item.instructions

    def where(self, address: int) -> str:
        return f"{self.isa.shown(address) - self.image.base:#x}"


def _is_number(value: Any) -> bool:
    while type(value) is Node and value.op == "spill":
        value = value.args[1]
    return type(value) is int


def _keeps(following: Value, pinned: Value, location: Any) -> bool:
    return integer(following) == pinned or (type(location) is int and zext(following, 32) == pinned)
