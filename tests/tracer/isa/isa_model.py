"""Runs single instructions through the tables, on concrete or symbolic registers, to compare with a real executor."""

import numpy as np

from btdsec.tracer.isa import conditions, instruction_set
from btdsec.tracer.isa.base import Flow
from btdsec.tracer.program import Image, Segment
from btdsec.tracer.symbolic.arithmetic import OPERATIONS, compute, to_bits, to_float
from btdsec.tracer.symbolic.guards import as_value
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.memory import Memory
from btdsec.tracer.symbolic.values import Linear, integer, variable, wrap

CONDITIONS = ("eq", "lt", "le", "b", "be", "s", "o")
EDGES = np.array([0, 1, 2, 31, 32, 0x7F, 0x80, 0x8000, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFFE, 0xFFFF_FFFF], np.uint32)


def integers(rng, count):
    """Words with many ties and extremes, since random ones are never equal."""
    kinds = [rng.integers(0, 1 << 32, count), rng.choice(EDGES, count), rng.integers(0, 1 << 32, count) & 0x1F0F_1F0F]
    return np.choose(rng.integers(0, 3, count), kinds).astype(np.uint32)


def floats(rng, count, *, positive=False):
    """Multiples of a quarter: their products are exact, so fusing a multiply and an add changes nothing."""
    numbers = rng.integers(1, 13, count) / 4 * (1 if positive else rng.choice([-1, 1], count))
    return to_bits(numbers).astype(np.uint32)


def answers(zero, negative, borrow, overflow):
    less = negative ^ overflow
    return dict(zip(CONDITIONS, (zero, less, zero | less, borrow, zero | borrow, negative, overflow), strict=True))


def same_floats(ours, theirs, tolerance=0):
    a, b = to_float(ours), to_float(theirs)
    return bool(np.isnan(b) or a == b or abs(a - b) <= tolerance * abs(b))


class Undefined(Exception):
    pass


class Model:
    def __init__(self, isa, code, data, registers, flags, *, symbolic):
        self.isa = instruction_set(Image(isa, (code, data), {}))
        self.memory = Memory((code, data), self.isa.address_bits)
        self.called = None
        self.machine = Machine(self.memory, self._call)
        self._known = {}
        self.machine.state.update({name: self._value(number, symbolic) for name, number in registers.items()})
        self.machine.set_flags(conditions.flags(**{name: self._flag(bit, symbolic) for name, bit in flags.items()}))
        self.machine.state["float flags"] = self.machine.state["flags"]
        self._before = dict(self.machine.state)

    def _call(self, target):
        self.called = target

    def _value(self, number, symbolic):
        if not symbolic:
            return wrap(number)
        self._known[node := variable("bound")] = wrap(number)
        return node

    def _flag(self, bit, symbolic):
        value = conditions.is_zero(self._value(1 - bit, symbolic), 64)
        return lambda: value

    def step(self, address):
        """The address of the next instruction, or None after a return."""
        instruction = self.isa.decode(address)
        outcome = instruction.execute(self.machine, instruction)
        if self.called is not None or instruction.flow is Flow.INDIRECT:
            return self.number(outcome if self.called is None else self.called) & self.memory.mask
        if instruction.flow is Flow.JUMP or (instruction.flow is Flow.BRANCH and self.number(outcome)):
            pseudo = self.isa.shown(instruction.target) == self.isa.shown(address) and instruction.target != address
            return self.step(instruction.target) if pseudo else instruction.target
        return None if instruction.flow is Flow.RETURN else instruction.next

    def number(self, value):
        value = integer(value)
        if isinstance(value, int):
            return value
        if isinstance(value, Linear):
            return wrap(value.const + sum(factor * self.number(node) for node, factor in value.terms))
        if value not in self._known:
            self._known[value] = self._compute(value.op, value.args)
        return self._known[value]

    def _compute(self, op, args):
        if op in ("fetch", "table"):
            return int(self.memory.read(np.array([self.number(args[0])]), args[2])[0][0])
        if op == "select":
            return self.number(args[1 if self.number(args[0]) else 2])
        if op not in OPERATIONS:
            raise Undefined(op)
        return int(compute(op, *map(self.number, args)))

    def register(self, name, before):
        value = self.machine.state[name]
        return before if value is self._before[name] else self.number(value)

    def flags(self):
        """The conditions that the tables give a value. They leave out some that compilers never test."""
        found = {}
        for name in CONDITIONS:
            try:
                found[name] = self.number(self.machine.flags()(name))
            except Undefined:
                continue
        return found

    def written(self):
        found = {}
        for store in self.machine.stores:
            if self.number(as_value(store.guard)):
                address, value = self.number(store.address) & self.memory.mask, self.number(store.value)
                found |= {address + k: value >> 8 * k & 0xFF for k in range(store.size)}
        return found


def segment(address, data, **rights):
    return Segment(address, np.frombuffer(data, np.uint8), **rights)
