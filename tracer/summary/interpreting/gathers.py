"""Vectors that are filled a lane at a time, as a compiler spells a masked or strided load that the processor lacks.

It starts from whatever a register held last. That junk would tie each vector to all earlier ones, so it is replaced
by an undefined value. A result that does depend on it is then refused, and never misread.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

from btdsec.tracer.isa.lanes import pack, split
from btdsec.tracer.symbolic.guards import Guard, Guards, as_value
from btdsec.tracer.symbolic.loops import Loop, State
from btdsec.tracer.symbolic.machine import Machine, lanes_of
from btdsec.tracer.symbolic.memory import Store
from btdsec.tracer.symbolic.slices import Slices
from btdsec.tracer.symbolic.substitution import substitute
from btdsec.tracer.symbolic.values import DATA, Node, Value, add, free, integer, is_literal, negation, truncated
from btdsec.tracer.symbolic.words import choice

FEW_LANES = 32  # that branches insert; more are those of masked loads
MAX_WORDS = 16  # of a vector
MAX_TILES = 8  # iterations of a loop that is unrolled for its masks


def _is(value: Value, *ops: str) -> TypeGuard[Node]:
    return type(value) is Node and value.op in ops


def _is_same(test: Value, guard: Guard) -> bool:
    diagrams = Guards()
    return diagrams.nested(integer(test)) is diagrams.nested(as_value(guard))


class Gather(NamedTuple):
    """A loop that spills a vector, stores one element from memory over a lane, and loads the vector again."""

    loop: Loop
    spills: list[Store]
    lane: Store
    offsets: list[int]  # of the lane in each iteration, from the first spill
    source: Value  # the element's address
    kept: list[Store]  # of the vector's words, where it lives in a slot of the stack between iterations

    @staticmethod
    def of(loop: Loop, stores: Sequence[Any]) -> Gather | None:
        """`stores` are the loop's."""
        if not 2 < len(stores) <= 2 * MAX_WORDS + 1 or any(store.site.loop is not loop for store in stores):
            return None
        count = len(stores) // 2 if isinstance(stores[-1].address, int) else len(stores) - 1
        spills, lane, kept = [*stores[:count]], stores[count], [*stores[count + 1 :]]
        vector = lanes_of(lane.address, lane.size)
        if not vector or [(spill.address, spill.guard) for spill in spills] != [(at, lane.guard) for at in vector[::4]]:
            return None
        element: Any = lane.value if lane.size == 4 else truncated(lane.value, 8 * lane.size)
        if not _is(element, "load", "fetch") or element.args[1].loop is not loop or element.args[2] != lane.size:
            return None
        if not isinstance(loop.last, int) or loop.last >= len(vector):
            return None
        target, source = loop.closed(lane.address), loop.closed(element.args[0])
        addresses: list[Any] = [substitute(target, {loop.counter: k}) for k in range(loop.last + 1)]
        if DATA in free(source) or not all(isinstance(address, int) for address in addresses):
            return None
        return Gather(loop, spills, lane, [address - vector.start for address in addresses], source, kept)

    def is_in_one_register(self, last: State) -> bool:
        """Whether each word goes back where it came from, also in the state in which the loop is left."""
        homes = [phi.args[1] for phi in self._phis if self._is_carried(phi) and type(phi.args[1]) is int]
        if [store.address for store in self.kept] != homes or (homes and self.lane.guard is True):
            return False
        for spill, phi in zip(self.spills, self._phis, strict=True):
            if not self._is_carried(phi) or (value := last[phi.args[1]]) is not self.loop.following(phi):
                return False
            if self.lane.guard is not True:
                if not _is(value, "choice") or phi not in value.args[1:]:
                    return False
                is_stored = value.args[0] if value.args[2] is phi else negation(integer(value.args[0]))
                value = value.args[1 + (value.args[1] is phi)] if _is_same(is_stored, self.lane.guard) else 0
            if not self._is_reload(value, spill.address):
                return False
        return True

    @property
    def _phis(self) -> list[Any]:
        return [spill.value.args[1] if _is(spill.value, "spill") else spill.value for spill in self.spills]

    @property
    def keeps_its_lanes(self) -> bool:
        """Whether it has no mask, and each byte that it has stored comes round again, through whichever registers."""
        lanes, start = split([spill.value for spill in self.spills], 8), self.spills[0].address
        if self.lane.guard is not True or self.lane.size != 1 or self.kept:
            return False
        return all(
            self._is_carried(phi := lanes[offset])
            and self._is_reload(truncated(Slices().low(integer(self.loop.following(phi)), 0, 8), 8), add(start, offset))
            for offset in self.offsets[:-1]
        )

    def _is_carried(self, value: Value) -> TypeGuard[Node]:
        return _is(value, "phi") and value.args[0] is self.loop

    def _is_reload(self, value: Value, address: Value) -> bool:
        return _is(value, "load", "fetch") and value.args[0] == address and value.args[1].tick > self.lane.site.tick

    def loaded(self, machine: Machine, words: list[Value]) -> list[Value]:
        """The words with every lane filled, by loads that are made outside the loop."""
        loop, size, guard = self.loop, self.lane.size, machine.guard
        lanes, mask = split(words, 8 * size), loop.closed(as_value(self.lane.guard))
        for k, offset in enumerate(self.offsets):
            is_loaded, old = substitute(mask, {loop.counter: k}), lanes[offset // size]
            machine.guard = machine.guards.both(guard, machine.guards.of(is_loaded))
            if machine.guard is not False:
                element = machine.load(substitute(self.source, {loop.counter: k}), size)
                is_junk = size < 4 and not is_literal(words[offset // 4])  # a float may be meant to stay
                lanes[offset // size] = choice(is_loaded, element, Node("undefined") if is_junk else old)
        machine.guard = guard
        return pack(lanes, 8 * size)

    def fill_register(self, machine: Machine, last: State) -> None:
        """After the loop, whose own stores are to be dropped. It was left in the state `last`."""
        for location, value in last.items():  # the registers that the vector only passed through
            arms = value.args[1:] if _is(value, "choice") else (value,)
            if any(self._is_reload(arm, spill.address) for arm in arms for spill in self.spills):
                machine.state[location] = Node("undefined")
        homes = [phi.args[1] for phi in self._phis]
        machine.state.update(zip(homes, [phi.args[2] for phi in self._phis], strict=True))
        before = [machine.load(home, 4) if type(home) is int else machine.state[home] for home in homes]
        for home, word in zip(homes, self.loaded(machine, before), strict=True):
            if type(home) is int:
                machine.store(home, 4, word)
            else:
                machine.state[home] = word
        machine.store_words(self.spills[0].address, [Node("undefined")] * len(homes))

    def fill_at_once(self, machine: Machine) -> None:
        """Before the loop, which is to be interpreted again: each iteration then stores what the last one would."""
        lanes = split([spill.value for spill in self.spills], 8)
        words = pack([lane if isinstance(lane, int) else Node("undefined") for lane in lanes], 8)
        machine.whole_vectors[self.lane.at] = self.loaded(machine, words)


class Masks:
    """The tests of the branches that each insert one byte or skip it, which a masked load has hundreds of.

    Merging their paths would never end. So the loop that they depend on is found, and unrolled to make them constant.
    """

    def __init__(self) -> None:
        self._seen, self._tests = 0, set[Value]()
        self.unrolled: set[int] = set()
        self._kept: set[int] = set()  # the loops that are not unrolled, and in which paths are merged after all

    def either(self, loop: Loop, condition: Value, first: Value, second: Value) -> Value:
        """A word of a vector register, where two paths meet. It is undefined if that loop is being looked for."""
        is_masked = (_is_inserted(first) or _is_inserted(second)) and DATA not in free(condition)
        if is_masked and self._kept.isdisjoint(outer.address for outer in loop.nest):
            self._seen += 1
            if self._seen > FEW_LANES:
                self._tests.add(condition)
                return Node("undefined")
        return choice(condition, first, second)

    def end_at(self, loop: Loop) -> bool:
        """Whether the search ends at a loop that has just been interpreted. That pass is then to be forgotten."""
        self._tests = set(map(loop.closed, self._tests))
        is_own = any(loop.counter in free(test) for test in self._tests)
        if not self._tests or not (is_own or loop.parent is None):
            return False
        is_short = is_own and isinstance(loop.last, int) and loop.last < MAX_TILES
        (self.unrolled if is_short else self._kept).add(loop.address)
        self._tests.clear()
        return True


def _is_inserted(word: Any) -> bool:
    lanes = split([word], 8) if _is(word, "deposit") and word.args[3] == 8 else []
    return any(_is(lane, "field") and _is(lane.args[0], "load") and lane.args[0].args[2] == 1 for lane in lanes)
