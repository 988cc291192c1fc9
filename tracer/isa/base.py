"""What an instruction set gives the summariser: decoded instructions and a calling convention."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.isa.doubles import narrowed, widened
from btdsec.tracer.program import Image
from btdsec.tracer.symbolic.machine import Machine
from btdsec.tracer.symbolic.values import Value


class Flow(Enum):
    NEXT = auto()  # calls too: they run the callee through `Machine.call`
    JUMP = auto()
    BRANCH = auto()  # `execute` returns the condition for going to `target`
    INDIRECT = auto()  # `execute` returns the address of a function to end with
    RETURN = auto()


Handler = Callable[[Machine, "Instruction"], Value | None]


@dataclass(slots=True)
class Instruction:
    address: int  # an instruction set may use bits above the address for a decoding mode
    next: int
    mnemonic: str
    operands: tuple[Any, ...]
    execute: Handler
    flow: Flow = Flow.NEXT
    target: int = 0
    steps: str | None = None  # a register that it increments; naming it spares its loops a second pass
    sets: str | None = None  # a register that it may overwrite, which undoes that hint

    @staticmethod
    def leaving(address: int) -> Instruction:
        """Stands at an import's address, where a jump is a tail call."""
        return Instruction(address, address, "import", (), lambda machine, instruction: address, Flow.INDIRECT)

    @staticmethod
    def unknown(address: int, text: str) -> Instruction:
        """Fails only if it is reached: what follows a call that never returns need not be code."""

        def refuse(machine: Machine, instruction: Instruction) -> None:
            raise UnsupportedError(f"the instruction {text!r} is not supported")

        return Instruction(address, address, text, (), refuse, Flow.RETURN)


class InstructionSet(ABC):
    address_bits: int
    arguments: tuple[str, ...]  # the registers of a call's integers and pointers
    result: str
    float_registers: tuple[tuple[str, ...], ...] = tuple((f"v{n}.0", f"v{n}.1") for n in range(8))  # by word

    def __init__(self, image: Image) -> None:
        self.image = image

    def code(self, address: int, length: int) -> bytes:
        for segment in self.image.segments:
            if segment.executable and segment.address <= address < segment.end:
                return segment.data[address - segment.address :][:length].tobytes()
        return b""

    def shown(self, address: int) -> int:
        """An instruction's address without the bits that tell how to decode it."""
        return address

    @abstractmethod
    def decode(self, address: int) -> Instruction: ...

    @abstractmethod
    def holds_pointers(self, register: str) -> bool: ...

    @abstractmethod
    def begin(self, machine: Machine, stack: int, arguments: Sequence[Value]) -> None:
        """Set the state in which a function finds itself when it is called."""

    @abstractmethod
    def invoke(self, machine: Machine, function: Value, arguments: Sequence[Value]) -> None:
        """Call back from a library function, with arguments that fit in registers."""

    @abstractmethod
    def argument(self, machine: Machine, position: int) -> Value: ...

    @abstractmethod
    def float_argument(self, machine: Machine, position: int) -> Value: ...

    @abstractmethod
    def give(self, machine: Machine, result: Value) -> None: ...

    @abstractmethod
    def give_float(self, machine: Machine, result: Value) -> None: ...

    @abstractmethod
    def double_words(self, position: int) -> tuple[str, str]:
        """The registers of an argument that is a double. The first's also take the result."""

    def double_argument(self, machine: Machine, position: int) -> Value:
        return narrowed([machine.state[name] for name in self.double_words(position)])[0]

    def give_double(self, machine: Machine, result: Value) -> None:
        machine.state.update(zip(self.double_words(0), widened([result]), strict=True))

    @abstractmethod
    def leave(self, machine: Machine) -> None:
        """Do what the return from a library function does to the registers."""
