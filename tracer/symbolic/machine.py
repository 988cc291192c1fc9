"""What an instruction can do: use registers, flags and memory, and call a function."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, TypeGuard

from btdsec.tracer.errors import LimitError, UnsupportedError
from btdsec.tracer.symbolic.demanded import Demanded
from btdsec.tracer.symbolic.guards import Guard, Guards
from btdsec.tracer.symbolic.loops import Loop, State
from btdsec.tracer.symbolic.memory import HEAP, STACK, Memory, Site, Store, fetched
from btdsec.tracer.symbolic.values import Linear, Node, Value, add, apply, integer, negation, sub, truncated, zext
from btdsec.tracer.symbolic.words import choice, deposit, field, high, join, project

NULL_PAGE = 0x1000
Flags = Callable[[str], Value]  # from a condition's name to whether it holds


@dataclass(frozen=True)
class _Condition:
    name: str

    def __call__(self, flags: Any) -> Value:
        return flags.args[0](self.name) if isinstance(flags, Node) and flags.op == "flags" else Node("undefined")


def lanes_of(address: Value, size: int) -> range | None:
    """The bytes of a spilled vector, if the address is that of its lane with a masked index."""
    if not isinstance(address, Linear) or len(address.terms) != 1 or address.const not in STACK:
        return None
    ((index, factor),) = address.terms
    while index.op == "zext" and isinstance(index.args[0], Node):
        index = index.args[0]
    is_masked = index.op == "and" and factor == size and index.args[1] in (1, 3, 7, 15, 31, 63)
    return range(address.const, address.const + size * (index.args[1] + 1)) if is_masked else None


def _is_either(address: Value) -> TypeGuard[Node]:
    """Whether it is a variable on the stack or else another: the reference that unoptimised std::min returns."""
    if type(address) is not Node or address.op != "select":
        return False
    return any(arm & 0xFFFF_FFFF in STACK if isinstance(arm, int) else _is_either(arm) for arm in address.args[1:])


class Machine:
    """Stack words at known addresses are tracked like registers, under their addresses, since spills go there.

    The same words may be an array at another time, so each access is also recorded for the table of writers.
    """

    def __init__(
        self, memory: Memory, call: Callable[[Value], None], stale: Set[tuple[int, int]] = frozenset()
    ) -> None:
        """`stale` holds the instructions, each with a word, that must load it from memory after all."""
        self.memory, self.call, self._stale = memory, call, stale
        self.tracked: list[tuple[int, int, Site, Any]] = []  # each such load's instruction, word, site and value
        self.state = State(self._initial)
        self.guard: Guard = True
        self.loop: Loop | None = None
        self.guards = Guards()
        self.at = 0  # the instruction being interpreted
        self.tick = 1
        self.loops: list[Loop] = []
        self.stores: list[Store] = []
        self.loads: list[tuple[Node, Guard]] = []
        self.wide_loads: list[Node] = []  # the upper words of the 64-bit loads that were not tracked
        self.paired: set[int] = set()  # the words that it has written as halves of 64 bits
        self._stored: set[int] = set()  # the words at known addresses that it has written so far
        self.whole_vectors: dict[int, list[Value]] = {}  # what an instruction next stores in place of one lane
        self._indexed: set[int] = set()  # those that an indexed lane or an unaligned store has hit since
        self._heap = HEAP.start
        self._demanded = Demanded()

    def _initial(self, location: Any) -> Value:
        return Node("load", location, Site(None, 0, self.memory), 4) if type(location) is int else 0

    def set_flags(self, flags: Flags) -> None:
        self.state["flags"] = Node("flags", flags)

    def flags(self) -> Flags:
        current = self.state["flags"]
        return lambda name: self._demanded(integer(project(_Condition(name), current)))

    def allocate(self, size: int) -> int:
        start, self._heap = self._heap, self._heap + (size + 0x1FFF & -0x1000)
        if size < 0 or self._heap > HEAP.stop:
            raise LimitError(f"it allocates {size:,} bytes of memory, and a kernel's limit is {len(HEAP):,} in all")
        return start

    def _slot(self, address: Value, size: int) -> int | None:
        if not isinstance(address, int):
            return None
        address &= self.memory.mask
        if address not in STACK:
            segment = self.memory.segment(address)
            if segment is None and address < NULL_PAGE:
                raise UnsupportedError(f"it would crash: it uses address {address:#x}, where nothing is mapped")
            if segment is None or not segment.writable:
                return None
        return address if address % min(size, 4) == 0 else None

    def _site(self) -> Site:
        self.tick += 1
        return Site(self.loop, self.tick, self.memory)

    def load(self, address: Value, size: int) -> Value:
        """1, 2, 4 or 8 bytes, zero-extended."""
        address = integer(address)
        chosen = address.args[0] if type(address) is Node and address.op == "zext" else address
        if _is_either(chosen):
            condition, *arms = chosen.args
            return choice(condition, *(self.load(arm, size) for arm in arms))
        slot = self._slot(address, size)
        parts = [self._fetch(address, min(size, 4)), *([self._fetch(add(address, 4), 4)] if size == 8 else [])]
        loaded = parts[0] if size < 8 else Node("join", *parts)
        if slot is None:
            self.wide_loads += parts[1:]
            return loaded
        if (self.at, slot) in self._stale or not self._indexed.isdisjoint(range(slot & -4, slot + size, 4)):
            for part in parts:
                part.reading = fetched(*part.args)
            return loaded
        if slot not in STACK and self._stored.isdisjoint(range(slot & -4, slot + size, 4)):
            value: Value = loaded  # most likely a constant, such as a layer's description. As such, no loop carries it
        elif size < 4:
            value = field(self.state[slot & -4], 8 * (slot & 3), 8 * size)
        else:
            stored = self.state[slot] if size == 4 else join(self.state[slot], self.state[slot + 4])
            value = stored if isinstance(stored, Linear) else Node("spill", loaded, stored)
        self.tracked.append((self.at, slot, parts[0].args[1], value))
        return value

    def _fetch(self, address: Value, size: int) -> Node:
        node = Node("load", address, self._site(), size)
        self.loads.append((node, self.guard))
        return node

    def store(self, address: Value, size: int, value: Value) -> None:
        address = integer(address)
        if size == 8:
            self.store(address, 4, value)
            self.store(add(address, 4), 4, high(value))
            self.paired.update([address, address + 4] if isinstance(address, int) else [])
            return
        if self.at in self.whole_vectors and (vector := lanes_of(address, size)):
            self.store_words(vector.start, self.whole_vectors.pop(self.at))
            return
        slot = self._slot(address, size)
        if slot is not None:
            self._stored.add(word := slot & -4)
            self.state[word] = value if size == 4 else deposit(self.state[word], value, 8 * (slot & 3), 8 * size)
            self._indexed.difference_update([word] * (size == 4))
        elif vector := lanes_of(address, size):
            self._indexed.update(vector[::4])
        elif isinstance(address, int) and address % size:
            self._indexed.update(at & self.memory.mask & -4 for at in (address, address + size - 1))
        self.stores.append(Store(self._site(), self.guard, address, size, value, self.at))

    def load_words(self, address: Value, count: int) -> list[Value]:
        load = self._fetch if type(address := integer(address)) is Linear else self.load  # no slot lies at a sum
        return [load(add(address, 4 * i) if i else address, 4) for i in range(count)]

    def store_words(self, address: Value, words: list[Value]) -> None:
        for i, word in enumerate(words):
            self.store(add(address, 4 * i) if i else address, 4, word)

    def store_if(self, condition: Value, address: Value, word: Value) -> None:
        outer, slot = self.guard, self._slot(address, 4)
        kept = None if slot is None else choice(condition, word, self.state[slot])
        self.guard = self.guards.both(outer, self.guards.of(condition))
        if self.guard is not False:
            self.store(address, 4, word)
        if kept is not None:
            self.state[slot] = kept
        self.guard = outer

    def fill(self, target: Value, length: Value, word_at: Callable[[Value], Value]) -> None:
        """Store `length` bytes, a word at a time; `word_at` takes the offset of each."""
        length, guard = zext(length, self.memory.address_bits), self.guard
        if isinstance(length, int) and length % 4 == 2:  # it may be a float16, which is to stay in one piece
            self.store(add(target, length := length - 2), 2, field(word_at(length), 0, 16))
        elif truncated(length, 2) != 0:
            whole = apply("and", length, -4)
            for byte in range(3):
                self.guard = self.guards.both(guard, self.guards.of(apply("lt", byte, apply("and", length, 3))))
                if self.guard is not False:
                    self.store(add(add(target, whole), byte), 1, field(word_at(whole), 8 * byte, 8))
            length, self.guard = whole if isinstance(whole, int) else length, guard
        if isinstance(length, int) and length <= 64:
            self.store_words(target, [word_at(offset) for offset in range(0, length - 3, 4)])
            return
        loop = self.open(self.state, self.guards.both(guard, self.guards.of(apply("lt", 3, length))), self.at)
        offset = add(0, loop.counter, 4)
        self.store(add(target, offset), 4, word_at(offset))
        loop.repeats = negation(apply("zero", sub(add(loop.counter, 1), apply("shr", length, 2))))
        self.close(loop)
        self.guard = guard

    def mark(self) -> Callable[[], None]:
        """A function that forgets the accesses and the loops from here on."""
        records: list[list] = [self.stores, self.loads, self.loops, self.tracked, self.wide_loads]
        counts = [len(record) for record in records]

        def forget() -> None:
            for record, count in zip(records, counts, strict=True):
                del record[count:]

        return forget

    def open(self, entry: State, guard: Guard, address: int) -> Loop:
        self.tick += 1
        loop = self.loop = Loop(self.loop, entry, guard, address, self.tick)
        self.loops.append(loop)
        self.state, self.guard = State(loop.carried), True
        return loop

    def close(self, loop: Loop) -> None:
        self.tick += 1
        loop.end, self.loop = self.tick, loop.parent
        self.state, self.guard = loop.entry, loop.guard
