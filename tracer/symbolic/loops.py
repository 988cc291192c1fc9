"""A loop whose body was interpreted once, and the closed forms of the integers that it carries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from btdsec.tracer.symbolic import carries, numeric
from btdsec.tracer.symbolic.demanded import Demanded
from btdsec.tracer.symbolic.guards import Guard, Guards, as_value
from btdsec.tracer.symbolic.restored import restored
from btdsec.tracer.symbolic.substitution import rebuilt, substitute
from btdsec.tracer.symbolic.values import (
    DATA,
    Linear,
    Node,
    Value,
    add,
    apply,
    free,
    integer,
    interned,
    linear,
    parts,
    sext,
    sub,
    truncated,
    variable,
    weighted,
)
from btdsec.tracer.symbolic.words import Projection, project

MAX_REACH = 64  # variables that an index depends on. More are the lanes of vectors, with no closed form worth finding
Simplify = Callable[[Value], Value]


class State(dict[Any, Value]):
    """The registers and stack slots written since the current iteration began."""

    def __init__(self, inherited: Callable[[Any], Value], changes: Any = ()) -> None:
        super().__init__(changes)
        self.inherited = inherited

    def __missing__(self, location: Any) -> Value:
        if isinstance(location, Projection):
            return project(location.function, *[self[source] for source in location.sources])
        return self.inherited(location)

    def fork(self) -> State:
        return State(self.inherited, self)


class Loop:
    def __init__(self, parent: Loop | None, entry: State, guard: Guard, address: int, start: int) -> None:
        self.nest: tuple[Loop, ...] = (*parent.nest, self) if parent else (self,)
        self.parent, self.entry, self.guard, self.address = parent, entry, guard, address
        self.start = self.end = start  # ticks of the memory accesses inside it
        self.counter = variable("counter", self)
        self.repeats: Value = 0
        self.back: State | None = None  # at the end of an iteration that is followed by another
        self.is_pointer: Callable[[Any, Value], bool] = lambda location, value: False
        self.pinned: dict[Any, Value] = {}  # pointers that the body was allowed to take for invariant
        self._phis: dict[Any, Value] = {}
        self._following: dict[Node, Value] = {}
        self._uses: dict[Node, frozenset[Node]] = {}
        self._closed: dict[Any, Value] = {}
        self._last: Value | None = None
        self._tracing = False
        self._demanded: Demanded = parent._demanded if parent else Demanded()

    def carried(self, location: Any) -> Value:
        """What a register or slot holds when an iteration begins."""
        value = self._phis.get(location)
        if value is None:
            first = self.entry[location]
            if self.is_pointer(location, first):
                value = self.pinned[location] = integer(first)
            else:
                value = variable("phi", self, location, first)
            self._phis[location] = value
        return value

    def following(self, phi: Node) -> Value:
        if self.back is None:
            return phi
        if phi not in self._following:  # a projection is made of new nodes each time that it is read
            self._following[phi] = self.back[phi.args[1]]
        return self._following[phi]

    def leaving(self, value: Value) -> Value:
        """A value of the last iteration, seen from outside."""
        return value if isinstance(value, int) else Node("exit", self, value)

    def _restored(self, value: Value) -> Value | None:
        outermost = self.nest[0]
        if outermost._tracing:  # a search evaluates other values, whose own searches would lead back here
            return None
        outermost._tracing = True
        try:
            return restored(value, self.nest)
        finally:
            outermost._tracing = False

    def at_exit(self, value: Value) -> Value | None:
        if (copied := self._restored(value)) is not None:
            return copied
        if _sums_products(value := integer(value)):
            return None
        value = self.closed(value)
        if DATA in free(value):
            return None
        return substitute(value, {self.counter: self.last}) if self.counter in free(value) else value

    @property
    def last(self) -> Value:
        """The counter in the last iteration."""
        if self._last is None:
            self._last = _last_iteration(self.counter, self._demanded(self.closed(integer(self.repeats))))
        return self._last

    def closed(self, value: Value) -> Value:
        """An integer in terms of this loop's counter, and of what outer loops carry."""
        phis = self._own(value)
        for phi in phis:
            if phi not in self._closed:
                self._solve(phi)
        # A flag in a register's low byte would otherwise drag the history of its other bytes through every outer loop.
        return self._demanded(substitute(value, self._closed, phis)) if phis else value

    def _own(self, value: Value) -> frozenset[Node]:
        return frozenset([v for v in free(value) if v is not DATA and v.op == "phi" and v.args[0] is self])

    def _reach(self, phi: Node) -> set[Node]:
        """The loop's own variables that a variable's next value depends on, over any number of iterations."""
        seen: set[Node] = set()
        todo = [phi]
        while todo:
            if (used := self._uses.get(member := todo.pop())) is None:
                used = self._uses[member] = self._own(integer(self.following(member)))
            new = used - seen
            seen |= new
            todo.extend(new)
        return seen

    def _solve(self, phi: Node) -> None:
        if (copied := self._restored(phi)) is not None:
            self._closed[phi] = copied
            return
        if _sums_products(integer(self.following(phi))) or len(reach := self._reach(phi)) > MAX_REACH:
            self._closed[phi] = Node("opaque", phi)
            return
        is_fixed = phi in reach and isinstance(start := integer(phi.args[2]), int)
        if is_fixed and substitute(integer(self.following(phi)), {phi: start}) == start:  # some paths compute it afresh
            self._closed[phi] = start
            return
        cycle = [phi, *[other for other in reach - {phi} if phi in self._reach(other)]]
        earlier = frozenset(reach.difference(cycle))
        forms = {other: self.closed(other) for other in earlier}
        starts = [integer(member.args[2]) for member in cycle]
        steps = [self._demanded(substitute(integer(self.following(member)), forms)) for member in cycle]
        form = self._affine(phi, starts[0], steps[0]) if len(cycle) == 1 else None
        if form is None and any(DATA in free(value) for value in (starts + steps if phi in reach else steps)):
            form = Node("opaque", phi)
        elif form is None:
            form = self._tabulated(cycle, starts, steps) if phi in reach else self._delayed(starts[0], steps[0])
        self._closed[phi] = form

    def _affine(self, phi: Node, start: Value, following: Value) -> Value | None:
        if isinstance(following, Node) and following.op in ("zext", "sext"):
            inner, bits = following.args
            form = self._affine(phi, start, inner)
            return None if form is None else apply(following.op, form, bits)
        step = sub(following, phi)
        total = None if free(step) & {phi, DATA} else carries.summed(step, self.counter)
        return None if total is None else add(start, total)

    def _delayed(self, start: Value, following: Value) -> Value:
        previous = substitute(following, {self.counter: sub(self.counter, 1)})
        if substitute(previous, {self.counter: 0}) == start:
            return previous
        return apply("select", apply("zero", self.counter), start, previous)

    def _tabulated(self, cycle: list[Node], starts: list[Value], steps: list[Value]) -> Value:
        fresh = {old: variable("bound") for old in (self.counter, *cycle)}
        rows = [
            (fresh[phi], start, substitute(step, fresh)) for phi, start, step in zip(cycle, starts, steps, strict=True)
        ]
        system = rebuilt("system", [numeric.Steps(), fresh[self.counter], *[cell for row in rows for cell in row]])
        return interned("recurrence", self.counter, system)


def loops_of(*values: Value) -> list[Loop]:
    """The loops whose counters occur, outermost first."""
    counters = {variable for value in values for variable in free(value) if variable is not DATA}
    return sorted([counter.args[0] for counter in counters], key=lambda loop: len(loop.nest))


def _sums_products(value: Value) -> bool:
    """Whether it adds up weighted data. That has no closed form, and a search for one would visit every lane."""
    return isinstance(value, Linear) and any(node.op == "mul" and DATA in node.free for node, _ in value.terms)


def _last_iteration(counter: Node, repeats: Value) -> Value:
    if DATA in free(repeats):  # each arm of a branch on the data may have its own copy of the loop's test
        repeats = as_value(Guards().nested(repeats))
    if DATA in free(repeats):
        return Node("undefined")
    if isinstance(repeats, Node) and repeats.op == "select" and repeats.args[1:] == (0, 1):
        root = _root(counter, repeats.args[0])
        if root is not None:
            return root
    fresh, allowed = variable("bound"), numeric.patience.get(None) or numeric.Patience(numeric.MAX_STEPS)
    return rebuilt("last", [fresh, substitute(repeats, {counter: fresh}), allowed])


def _root(counter: Node, stop: Value) -> Value | None:
    """The counter at which `rest + step * counter == 0`, if that is the test."""
    if not isinstance(stop, Node) or stop.op != "zero":
        return None
    difference, bits = stop.args[0], 64
    if isinstance(difference, Node) and difference.op == "zext":
        difference, bits = difference.args
    terms, const = parts(difference)
    step = terms.pop(counter, 0)
    rest = sext(linear(terms, const), bits)
    if not step or counter in free(rest):
        return None
    terms, const = parts(rest)
    if all(number % step == 0 for number in (const, *terms.values())):
        return linear({node: -factor // step for node, factor in terms.items()}, -const // step)
    return apply("sdiv", rest, -step) if terms else numeric.NEVER


def _phis(variables: frozenset[Any]) -> list[Node]:
    return [each for each in variables if each is not DATA and each.op == "phi"]


def _kept(value: Value) -> Value:
    return value


class Resolver:
    """Rewrites integers in terms of loop counters alone.

    `sliced` simplifies those that depend on the data, `settled` the tests that an address depends on, and `plain`
    the address itself.
    """

    def __init__(
        self, address_bits: int, sliced: Simplify = _kept, settled: Simplify = _kept, plain: Simplify = _kept
    ) -> None:
        self._bits, self._demanded = address_bits, Demanded()
        self._sliced, self._settled, self._plain = sliced, settled, plain
        self._done: dict[Any, Value] = {}
        self._with_addresses: dict[Node, Value] = {}
        self._addresses: dict[Value, Value] = {}

    def __call__(self, value: Value) -> Value:
        value = integer(value)
        if type(value) is int:
            return value
        if type(value) is Linear and value.const:
            return add(self(Linear(value.terms, 0)), value.const)
        found = self._done.get(value)
        if found is None:
            found = self._done[value] = self._resolved(value)
        return found

    def _resolved(self, value: Value) -> Value:
        if DATA in free(value):
            value = self._located(value)
        if loops := [phi.args[0] for phi in _phis(free(value))]:
            return self(max(loops, key=lambda loop: len(loop.nest)).closed(value))
        return self._sliced(self._demanded(value)) if DATA in free(value) else value

    def _located(self, item: Any) -> Any:
        """With the addresses of its loads resolved. Otherwise all above them is rebuilt once for each loop."""
        if type(item) is Linear:
            terms = [(self._located(node), factor) for node, factor in item.terms]
            return item if item.terms.issuperset(terms) else weighted(terms, item.const)
        if type(item) is not Node or DATA not in item.free or not _phis(item.free):
            return item
        found = self._with_addresses.get(item)
        if found is None:
            args = [self(item.args[0]), *item.args[1:]] if item.op == "fetch" else [*map(self._located, item.args)]
            found = self._with_addresses[item] = item if (*args,) == item.args else rebuilt(item.op, args)
        return found

    def address(self, value: Value) -> Value:
        if (found := self._addresses.get(value)) is None:
            found = self._addresses[value] = self._address(value)
        return found

    def _address(self, value: Value) -> Value:
        value = self._plain(self(value) if self._bits == 64 else truncated(self(value), self._bits))
        for node, factor in value.terms if isinstance(value, Linear) else ():
            if node.op == "select" and isinstance(outcome := self._settled(node.args[0]), int):
                return self.address(add(value, sub(node.args[2 - outcome], node), factor))
        return value
