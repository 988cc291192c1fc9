"""What the library functions that kernels call do."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.runners.libc import CLOCKS, HARMLESS, ONCE_DONE, TO_INTEGER, plain_name
from btdsec.tracer.runners.rtabi import HELPERS
from btdsec.tracer.summary.interpreting import rtabi
from btdsec.tracer.symbolic.arithmetic import ONE, to_bits
from btdsec.tracer.symbolic.memory import HEAP, STACK
from btdsec.tracer.symbolic.values import Node, Value, add, apply, integer, zext
from btdsec.tracer.symbolic.words import choice

if TYPE_CHECKING:
    from btdsec.tracer.summary.interpreting.interpreter import Interpreter

MATHS: dict[str, Callable[..., Value]] = {
    **{
        f"{op}f": (lambda x, y, op=op: Node(op, x))
        for op in ["exp", "log", "tanh", "erf", "sqrt", "sin", "cos", "floor", "ceil", "trunc", "rint"]
    },
    "nearbyintf": lambda x, y: Node("rint", x),
    "roundevenf": lambda x, y: Node("rint", x),
    "roundf": lambda x, y: _rounded_away(x),
    "fabsf": lambda x, y: Node("fabs", x),
    "powf": lambda x, y: Node("pow", x, y),
    "fmaxf": lambda x, y: Node("fmax", x, y),
    "fminf": lambda x, y: Node("fmin", x, y),
    "exp2f": lambda x, y: Node("exp", Node("fmul", x, int(to_bits(math.log(2))))),
    "expm1f": lambda x, y: Node("fsub", Node("exp", x), ONE),
    "log1pf": lambda x, y: Node("log", Node("fadd", x, ONE)),
}
# The position of the size among each allocator's arguments
ALLOCATORS = {"malloc": 0, "aligned_alloc": 1, "memalign": 1, "TVMBackendAllocWorkspace": 2}
IGNORED = {*HARMLESS, "free", "TVMBackendFreeWorkspace", "TVMBackendParallelBarrier", "TVMAPISetLastError"}
MAX_TEXT, STRUCT_SIZE = 1 << 16, 128
HALF = int(to_bits(0.5))
FATAL = {"abort", "exit", "_exit", "__stack_chk_fail", "__assert_fail", "__assert_func"}
THROWS = re.compile(r"__cxa_(allocate_exception|(re)?throw)|_ZS(t|t3__1)\d+(__throw_|terminate)|_Unwind_Resume")


def call(name: str, interpreter: Interpreter) -> None:
    isa, machine = interpreter.isa, interpreter.machine
    plain = plain_name(name)
    if name in FATAL or THROWS.match(name):
        machine.guard = False
    elif plain == "fmaf":
        a, b, c = (isa.float_argument(machine, i) for i in range(3))
        isa.give_float(machine, Node("fadd", Node("fmul", a, b), c))
    elif plain in MATHS:
        isa.give_float(machine, MATHS[plain](isa.float_argument(machine, 0), isa.float_argument(machine, 1)))
    elif f"{plain}f" in MATHS:
        isa.give_double(machine, MATHS[f"{plain}f"](isa.double_argument(machine, 0), isa.double_argument(machine, 1)))
    elif plain in TO_INTEGER:
        rounding = TO_INTEGER[plain]
        operand = (isa.float_argument if rounding.endswith("f") else isa.double_argument)(machine, 0)
        _give_wide(interpreter, Node("ftoi", MATHS[rounding.removesuffix("f") + "f"](operand, 0)))
    elif plain in HELPERS:
        rtabi.call(plain, machine.state)
    elif plain in CLOCKS:
        isa.give(machine, Node("undefined"))
    elif plain in IGNORED:
        isa.give(machine, 0)
    elif plain in ALLOCATORS:
        isa.give(
            machine, _allocate(interpreter, isa.argument(machine, ALLOCATORS[plain]), may_be_struct=plain == "malloc")
        )
    elif plain in _PROCEDURES:
        isa.give(machine, _PROCEDURES[plain](interpreter, *[isa.argument(machine, i) for i in range(3)]))
    else:
        raise UnsupportedError(f"it calls {name!r}, an imported function whose code is not in the file")
    isa.leave(machine)


def _rounded_away(x: Value) -> Value:
    """To the nearest whole number, and a tie away from zero."""
    return choice(Node("flt", x, 0), Node("ceil", Node("fsub", x, HALF)), Node("floor", Node("fadd", x, HALF)))


def _give_wide(interpreter: Interpreter, result: Value) -> None:
    """An integer of up to 64 bits, which takes two registers on 32-bit ARM."""
    interpreter.isa.give(interpreter.machine, result)
    if interpreter.isa.address_bits == 32:
        interpreter.machine.state["r1"] = apply("sar", result, 32)


def _text(interpreter: Interpreter, address: Value) -> bytes:
    memory, address = interpreter.machine.memory, integer(address)
    segment = memory.segment(address & memory.mask) if isinstance(address, int) else None
    if not isinstance(address, int) or segment is None or segment.writable:
        raise UnsupportedError("it measures or compares text that is only known when it runs")
    return segment.data[(address & memory.mask) - segment.address :][:MAX_TEXT].tobytes().partition(b"\0")[0]


def _strcmp(interpreter: Interpreter, first: Value, second: Value, _: Value) -> Value:
    a, b = _text(interpreter, first), _text(interpreter, second)
    return (a > b) - (a < b)


def _allocate(interpreter: Interpreter, size: Value, *, may_be_struct: bool = False) -> int:
    size = integer(size)
    if not isinstance(size, int):
        raise UnsupportedError("it allocates an amount of memory that is only known when it runs")
    address = interpreter.machine.allocate(size & interpreter.machine.memory.mask)
    # A small block may be a struct of pointers. Words are followed through memory on the stack, so it goes there.
    return STACK.start + (address - HEAP.start) // 16 if may_be_struct and 0 < size <= STRUCT_SIZE else address


def _memset(interpreter: Interpreter, target: Value, byte: Value, length: Value) -> Value:
    interpreter.machine.fill(target, length, lambda offset: add(0, zext(byte, 8), 0x0101_0101))
    return target


def _memcpy(interpreter: Interpreter, target: Value, source: Value, length: Value) -> Value:
    interpreter.machine.fill(target, length, lambda offset: interpreter.machine.load(add(source, offset), 4))
    return target


def _calloc(interpreter: Interpreter, count: Value, size: Value, _: Value) -> Value:
    length = apply("mul", count, size)
    return _memset(interpreter, _allocate(interpreter, length), 0, length)


def _once(interpreter: Interpreter, control: Value, *_: Value) -> Value:
    if integer(interpreter.machine.load(control, 4)) != ONCE_DONE:
        raise UnsupportedError("it runs set-up code that its first call did not")
    return 0


def _memcmp(*_: object) -> Value:
    raise UnsupportedError("it compares memory with memcmp, which is a special case and no layer of a network")


def _launch(interpreter: Interpreter, task: Value, closure: Value, count: Value) -> Value:
    """TVM's parallel launch, as one task: task(0, &{sync handle, number of tasks}, closure)."""
    machine, isa = interpreter.machine, interpreter.isa
    environment = STACK.stop - 0x100  # above the first frame
    machine.store(environment + isa.address_bits // 8, 4, 1)
    isa.invoke(machine, task, (0, environment, closure))
    return 0


_PROCEDURES: dict[str, Callable[[Interpreter, Value, Value, Value], Value]] = {
    "memset": _memset,
    "memcpy": _memcpy,
    "memmove": _memcpy,
    "TVMBackendParallelLaunch": _launch,
    **dict.fromkeys(("__aeabi_memcpy", "__aeabi_memmove"), _memcpy),
    "__aeabi_memclr": lambda i, to, length, _: _memset(i, to, 0, length),
    "__aeabi_memset": lambda i, to, length, byte: _memset(i, to, byte, length),
    "calloc": _calloc,
    "bzero": lambda i, to, length, _: _memset(i, to, 0, length),
    "strlen": lambda i, text, *_: len(_text(i, text)),
    "strcmp": _strcmp,
    "pthread_once": _once,
    **dict.fromkeys(("memcmp", "bcmp"), _memcmp),
}
