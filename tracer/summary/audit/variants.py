"""Sorts all elements of a tensor by the non-linear code that computes them, without computing them.

A sample of elements cannot find `if (x[21] == 1)`. Here each comparison, select and function gets a *motif*: its
operation and its constants, which lanes and unrolled copies share. An element's *variant* is the set of motifs behind
it. Elements of one variant differ only in sums and products, which any ordinary input shows.

Variants are arrays with one axis per depth of loop, and of length 1 where they do not change. Compiler output has
nearly always one variant, so the cost is that of the code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from functools import reduce
from typing import Any

import numpy as np

from btdsec.tracer.arrays import distinct
from btdsec.tracer.errors import LimitError
from btdsec.tracer.program import Segment
from btdsec.tracer.summary.accesses.dependences import LINEAR, Access, Dependences
from btdsec.tracer.summary.accesses.operands import varies
from btdsec.tracer.summary.accesses.schedule import holds
from btdsec.tracer.summary.audit.fixpoint import Fixpoint
from btdsec.tracer.symbolic.loops import Loop, loops_of
from btdsec.tracer.symbolic.memory import Memory
from btdsec.tracer.symbolic.numeric import evaluate
from btdsec.tracer.symbolic.values import DATA, Node, Value, free

MAX_EXECUTIONS = 1 << 25  # of one load, that are told apart
MAX_KEPT = 1 << 13  # executions of one load that are followed at once, and kept for the next round of a cycle
MANY_WORDS = 1 << 13  # from so many close together, going through the stores is quicker than searching them
WORD = 0xFFFF_FFFF
TABLE = "table"  # in a motif, stands for an operand that is a different constant in each iteration
Motif = tuple[Hashable, ...]
_OF_RELU = frozenset(
    [None, 0, 1, 0x7FFF_FFFF, 0x8000_0000, WORD, "fmax", "flt", "fle", "select", "choice", "bitwise", "and", "or"]
)
_WITH_CONSTANTS = frozenset(
    ["flt", "fle", "feq", "fmax", "fmin", "choice", "select", "bitwise", "pow", "lt", "ltu", "clip"]
)


class Variants:
    """The variants of what some executions of stores wrote. The graph's cuts wrote tensors, and add nothing."""

    def __init__(
        self, graph: Dependences, constants: Memory, last: np.ndarray, times: np.ndarray, *, exact: bool = False
    ) -> None:
        """Per element, `last` has the position of its store, or -1, and `times` when that ran.

        Unless `exact`, a load with very many executions is first followed in a sample of them: see `is_sure`.
        """
        self.segments_read: set[Segment] = set()  # for the constants in motifs
        self._exact, self._has_sampled = exact, False
        self.graph, self._writers, self._schedule, self._constants = graph, graph.writers, graph.schedule, constants
        self.last, self.times, self._cuts, self._operands = last, times, graph.cuts, graph.operands
        self.sets: list[frozenset[Motif]] = [frozenset()]
        self._numbers = {self.sets[0]: 0}
        self._rank = max((len(loop.nest) for loop in self._schedule.trips), default=0)
        self._env: dict[Any, Any] = {loop.counter: self._along(loop) for loop in self._schedule.trips}
        self._memo = Fixpoint(self._union)
        self._sources: dict[tuple[Node, frozenset[Loop], bool], tuple[np.ndarray, np.ndarray]] = {}
        self._carrying: dict[Hashable, set[Loop]] = {}
        self._chosen: dict[Node, Any] = {}  # nested choices share their arms, so the paths through them multiply

        self.motifs = {node: self._motif(node) for node in graph.nonlinear}
        self.patches = {store: motif for store in graph.stores if (motif := self._patch(store))}
        # What every element has tells none apart, and need not be followed.
        local = [self._certain(store) for store in graph.finals] or [frozenset()]
        self.common = frozenset(motif for motif in frozenset.intersection(*local) if TABLE not in motif)
        marked = [graph.vertices[node] for node, motif in self.motifs.items() if motif not in self.common]
        self._marked = graph.reaching([*marked, *self.patches])
        self.of_elements = np.broadcast_to(self._written(last, times, cut=False), last.shape)

    @property
    def is_sure(self) -> bool:
        """False if loads were sampled, and a motif that no ReLU has shows in no element: they may have missed it."""
        unusual = (motif for motif in {*self.motifs.values()} if not _OF_RELU.issuperset(motif))
        return not self._has_sampled or all(len(self.touched([motif])) for motif in unusual)

    def touched(self, motifs: Iterable[Motif]) -> np.ndarray:
        """The elements that have one of these motifs."""
        wanted = set(motifs)
        has = [any(motif[: len(own)] == own for own in wanted for motif in found | self.common) for found in self.sets]
        return np.flatnonzero(np.array(has)[self.of_elements])

    def constant(self, value: Any) -> Any:
        """The bits of a simple value in each iteration, if they do not depend on the data."""
        if not varies(value):
            return evaluate(value, self._env) & WORD
        if type(value) is Node and value.op in ("choice", "select") and value not in self.graph.nonlinear:
            if value not in self._chosen:
                self._chosen[value] = self._choice_of_constants(*self._operands.of(value))
            return self._chosen[value]
        access = self.graph.access_of.get(value)
        if access is None or len(access.stores):
            return None
        if (segment := self._constants.segment(access.span[len(access.span) // 2])) is None:
            return None
        self.segments_read.add(segment)
        bits, known = self._constants.read(np.asarray(self._address(value, self._env)), value.args[2])
        return bits if known.any() else None

    def _choice_of_constants(self, condition: Any, *arms: Any) -> np.ndarray | None:
        if (first := self.constant(arms[0])) is None or (second := self.constant(arms[1])) is None:
            return None
        return np.where(np.not_equal(evaluate(condition, self._env), 0), first, second)

    def _motif(self, node: Node) -> Motif:
        described: list[Hashable] = [node.args[0] if node.op == "bitwise" else node.op]
        for operand in self._operands.of(node):
            bits = self.constant(operand) if node.op in _WITH_CONSTANTS else None
            if bits is not None:
                described.append(TABLE if np.ptp(bits) else int(np.ravel(bits)[0]))
            else:
                described.append(operand.op if operand in self.graph.nonlinear else None)
        return tuple(described)

    def _patch(self, position: int) -> Motif | None:
        """A store outside all loops that changes an element of an array. Padding and copies change nothing."""
        store = self._writers.stores[position]
        if store.site.loop is not None:
            return None
        value = self._operands.stored(position)
        if not self._writers.in_array(self._address_of(store.address)):
            return None
        if (bits := self.constant(value)) is not None:
            is_padding = bits in (0, 0xFF80_0000, 0xFF7F_FFFF)
            return None if is_padding or self.graph.starts_constants(position) else ("patch", int(bits))
        if type(value) is not Node or value.op not in LINEAR:
            return None
        operands = self._operands.of(value)
        return ("patch", value.op, *[type(operand) is Node and operand.op for operand in operands])

    def _certain(self, position: int) -> frozenset[Motif]:
        """The motifs in every execution of a store."""
        found, seen, todo = set(), set(), [self._operands.stored(position)]
        while todo:
            value = todo.pop()
            if value not in seen and varies(value):
                seen.add(value)
                if value in self.motifs:
                    found.add(self.motifs[value])
                if value in self.motifs or type(value) is not Node or value.op in LINEAR:
                    todo += self._operands.of(value)
        return frozenset(found)

    def _along(self, loop: Loop, counts: np.ndarray | None = None) -> np.ndarray:
        counts = self._schedule.iterations[loop] if counts is None else counts
        return counts.reshape([-1 if depth == len(loop.nest) - 1 else 1 for depth in range(self._rank)])

    def _address_of(self, address: Value) -> int:
        return int(evaluate(self._schedule.resolve.address(address), self._env) & self._constants.mask)

    def _address(self, load: Node, env: dict[Any, Any]) -> Any:
        return evaluate(self._schedule.resolve.address(load.args[0]), env) & self._constants.mask

    def _number(self, motifs: frozenset[Motif]) -> int:
        if (motifs := motifs - self.common) not in self._numbers:
            self._numbers[motifs] = len(self.sets)
            self.sets.append(motifs)
        return self._numbers[motifs]

    def _union(self, a: Any, b: Any) -> Any:
        if type(a) is int and type(b) is int:
            return a or b if a == b or not (a and b) else self._number(self.sets[a] | self.sets[b])
        count = len(self.sets)
        pairs, inverse = np.unique(a * count + b, return_inverse=True)
        joined = np.array([self._union(*divmod(pair, count)) for pair in pairs.tolist()])
        return _squeezed(joined[inverse].reshape(np.broadcast_shapes(np.shape(a), np.shape(b))))

    def _over(self, variants: Any, loop: Loop, combine: Callable[..., np.ndarray]) -> Any:
        """The union along a loop's axis: of all iterations, or of those so far."""
        axis = len(loop.nest) - 1
        if type(variants) is int or variants.shape[axis] == 1:
            return variants
        parts = (combine(variants == number, axis) * number for number in distinct(variants).tolist())
        return reduce(self._union, parts, 0)

    def _value(self, value: Any) -> Any:
        if type(value) is int or not varies(value) or not self._marked[self.graph.vertices[value]]:
            return 0
        return self._memo.get(value, lambda: self._compute(value), head=type(value) is Node and value.op == "phi")

    def _compute(self, value: Any) -> Any:
        op = value.op if type(value) is Node else "add"
        if value in self.graph.access_of:
            return self._load(value)
        operands = self._operands.of(value)
        if op == "phi":
            return self._phi(value, *map(self._value, operands))
        if op in ("exit", "iteration"):
            return self._in_iteration(self._value(operands[0]), value)
        if op in ("choice", "select") and value not in self.motifs:
            first = np.not_equal(evaluate(operands[0], self._env), 0)
            arms = [
                self._value(arm) if taken.any() else 0 for arm, taken in zip(operands[1:], (first, ~first), strict=True)
            ]
            return _squeezed(np.where(first, *arms))
        own = self._own(value, operands) if value in self.motifs else 0
        return reduce(self._union, map(self._value, operands), own)

    def _own(self, node: Node, operands: tuple[Any, ...]) -> Any:
        motif, own = self.motifs[node], self._number(frozenset([self.motifs[node]]))
        for operand, described in zip(operands, motif[1:], strict=True):
            if described == TABLE:
                entries, inverse = np.unique(bits := self.constant(operand), return_inverse=True)
                numbers = np.array([self._number(frozenset([(*motif, number)])) for number in entries.tolist()])
                own = self._union(own, numbers[inverse].reshape(bits.shape))
        return own

    def _phi(self, phi: Node, first: Any, following: Any) -> Any:
        loop = phi.args[0]
        if phi in self._memo.guesses:  # it accumulates
            following = self._union(first, self._over(following, loop, np.logical_or.accumulate))
        if type(following) is not int:
            following = np.roll(following, 1, len(loop.nest) - 1)
        return _squeezed(np.where(self._env[loop.counter] == 0, first, following))

    def _in_iteration(self, variants: Any, node: Node) -> Any:
        loop, axis = node.args[0], len(node.args[0].nest) - 1
        if type(variants) is int or variants.shape[axis] == 1:
            return variants
        last = node.args[1] if node.op == "iteration" else self._schedule.resolve(loop.last)
        index = np.clip(0 if DATA in free(last) else evaluate(last, self._env), 0, variants.shape[axis] - 1)
        return _squeezed(np.take_along_axis(variants, index * np.ones([1] * self._rank, int), axis))

    def _store(self, position: int) -> Any:
        def compute() -> Any:
            own = self._number(frozenset([self.patches[position]])) if position in self.patches else 0
            variants = self._union(own, self._value(self._operands.stored(position)))
            for loop in self._carrying.pop(position, ()):
                variants = self._over(variants, loop, lambda found, axis: found.any(axis, keepdims=True))
            return variants

        return self._memo.get(position, compute, head=True)

    def _written(self, stores: np.ndarray, times: np.ndarray, *, cut: bool = True) -> Any:
        """The variants of what these executions of stores wrote. A store of -1 stands for none."""
        present = self._writers.among(stores)
        present = present[self._marked[present] & ~(self._cuts[present] & cut)].tolist()
        found = {position: self._store(position) for position in present}
        if all(type(variants) is int and not variants for variants in found.values()):
            return 0
        table = np.zeros(len(self._cuts) + 1, int)
        table[present] = [variants if type(variants) is int else 0 for variants in found.values()]
        result = table[stores]
        for position, variants in found.items():
            if type(variants) is not int:
                loop, own = self._writers.stores[position].site.loop, stores == position
                env = self._schedule.counters(loop, times[own] - self._writers.times[position])
                index = [
                    env[outer.counter] % size
                    for outer, size in zip(loop.nest if loop else (), variants.shape, strict=False)
                ]
                result[own] = variants[(*index, *[0] * (self._rank - len(index)))]
        return _squeezed(result)

    def _load(self, load: Node) -> Any:
        access, site = self.graph.access_of[load], load.args[1]
        stores = access.stores[self._marked[access.stores] & ~self._cuts[access.stores]]
        if access.nest is None:
            return self._memo.get(access, lambda: self._before_nest(access))
        start = self.graph.period(access)[0]
        inside = access.stores[self._writers.times[access.stores] > start]
        if not np.isin(stores, inside).any():
            held = self._memo.get(access, lambda: self._before_nest(access))
            if type(held) is int and not (held and len(inside)):
                return held
            if not len(inside):
                position = np.searchsorted(self.graph.words(access), self._address(load, self._env) & -access.size)
                return _squeezed(np.asarray(held.take(position, mode="clip")))
        # Which store it reads can change with the loops that move an address or decide a guard. Of the others, the
        # first and the last iteration stand for all, unless what is stored changes along them.
        families = [self._writers.families[index] for index in distinct(self._writers.family_of[inside])]
        moving = loops_of(
            self._schedule.resolve.address(load.args[0]), *[v for f in families for v in (f.base, *f.conditions)]
        )
        whole = {loop for loop in moving if loop in site.nest}
        if not self._exact and math.prod(self._schedule.trips[loop] for loop in whole) > MAX_KEPT:
            variants, changing = self._executions(load, whole, thinned=True)
            if type(variants) is int and not changing:
                self._has_sampled = True
                return variants
        while True:
            variants, changing = self._executions(load, whole)
            if changing <= whole:
                return variants
            whole |= changing

    def _before_nest(self, access: Access) -> Any:
        addresses, start = self.graph.words(access), self.graph.period(access)[0]
        if len(addresses) >= MANY_WORDS and addresses[-1] - addresses[0] < 2 * access.size * len(addresses):
            return self._written(*self._writers.find_all(addresses, start, access.size))
        return self._written(*self._writers.find(addresses, np.full(len(addresses), start), access.size))

    def _executions(self, load: Node, whole: set[Loop], *, thinned: bool = False) -> tuple[Any, set[Loop]]:
        """A load's variants, and the loops around it along which those of its writers change.

        Only the ends of a loop are looked at, unless it is `whole`. If `thinned`, that adds only its middle.
        """
        site, schedule = load.args[1], self._schedule
        ends = {loop: distinct([0, schedule.trips[loop] - 1]) for loop in site.nest if loop not in whole}
        trips = {loop: schedule.trips[loop] for loop in whole if thinned}
        counts = ends | {loop: distinct([0, count // 2, count - 1]) for loop, count in trips.items()}
        env: dict[Any, Any] = {loop.counter: self._along(loop, counts.get(loop)) for loop in site.nest}
        shape = np.broadcast_shapes(*[counter.shape for counter in env.values()])
        if math.prod(shape) > MAX_EXECUTIONS:
            raise LimitError(f"a special case in it would have to be followed through over {MAX_EXECUTIONS:,} loads")
        key = load, frozenset(whole), thinned
        stores, times = self._sources.get(key) or self._find(load, env, shape)
        if thinned or stores.size <= MAX_KEPT:
            self._sources[key] = stores, times
        variants, changing = self._written(stores, times), set[Loop]()
        for position in distinct(stores[stores >= 0]).tolist():
            shared = [loop for loop in self._writers.stores[position].site.nest if loop in site.nest]
            if position in self._memo.open:
                own = stores == position
                wrote = schedule.counters(
                    self._writers.stores[position].site.loop, times[own] - self._writers.times[position]
                )
                moved = (
                    loop
                    for loop in shared
                    if (wrote[loop.counter] != np.broadcast_to(env[loop.counter], shape)[own]).any()
                )
                self._carrying.setdefault(position, set()).update(moved)
            if type(known := self._memo.known(position)) is not int:
                changing.update(loop for loop in shared if known.shape[len(loop.nest) - 1] > 1)
        for loop in ends:
            variants = self._over(variants, loop, lambda found, axis: found.any(axis, keepdims=True))
        return variants, changing

    def _find(self, load: Node, env: dict[Any, Any], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """For each execution of a load, the store that it reads and that store's time."""
        site, schedule = load.args[1], self._schedule
        clock = sum(env[loop.counter] * schedule.period[loop] for loop in site.nest)
        addresses = np.broadcast_to(self._address(load, env), shape).ravel()
        stores, times = self._writers.find(addresses, np.ravel(clock) + schedule.time(site.tick), load.args[2])
        runs = holds(schedule.conditions(site.loop, True), env, shape)
        return np.where(runs, stores.reshape(shape), -1), times.reshape(shape)


def _squeezed(variants: np.ndarray) -> Any:
    """With length 1 on each axis along which nothing changes, or a plain number."""
    if not variants.size or variants.min() == variants.max():
        return int(variants.flat[0]) if variants.size else 0
    for axis in range(variants.ndim):
        if variants.shape[axis] > 1 and (variants == (first := variants.take([0], axis))).all():
            variants = first
    return variants
