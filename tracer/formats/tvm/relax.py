"""A Relax module: follow its graph once, with shapes in place of tensors, and note each kernel call."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.tvm import compiled
from btdsec.tracer.formats.tvm.builtins import Parameter, Runtime, resolved
from btdsec.tracer.formats.tvm.bytecode import (
    FFI_TAGS,
    FIRST_FFI_TAGS,
    OWN_TAGS,
    ArgumentKind,
    Executable,
    RelaxFunction,
    Tags,
    read_executable,
)
from btdsec.tracer.formats.tvm.packed import PackedCalls
from btdsec.tracer.formats.tvm.serial import embedded, read_listed_modules, read_modules
from btdsec.tracer.memory import without
from btdsec.tracer.program import Program, View
from btdsec.tracer.reader import Reader, printable
from btdsec.tracer.target import Target


class Release(NamedTuple):
    read: Callable[[Reader], dict[str, np.ndarray]]
    tags: Tags
    prefix: str = ""  # of its kernels' symbols
    legacy: bool = False  # see PackedCalls


# By the symbol of the serialised modules: TVM 0.22 and later, 0.21, and 0.16 to 0.20.
RELEASES = {
    "__tvm_ffi__library_bin": Release(read_modules, FFI_TAGS, "__tvm_ffi_"),
    "__tvm_ffi_library_bin": Release(read_listed_modules, FIRST_FFI_TAGS),
    "__tvm_dev_mblob": Release(read_listed_modules, OWN_TAGS, legacy=True),
}
KINDS = {"relax.VMExecutable", "relax.Executable"}
CALL, RETURN, GOTO = 1, 2, 3
REGISTER, IMMEDIATE, CONSTANT, FUNCTION = range(4)
VALUE_BITS = 56


def claims(elf: Elf) -> bool:
    """The oldest symbol is Relay's too."""
    found = _release(elf)
    return found is not None and not (found[1].legacy and KINDS.isdisjoint(found[1].read(embedded(elf, found[0]))))


def _release(elf: Elf) -> tuple[int, Release] | None:
    return next(((elf.symbols[name], release) for name, release in RELEASES.items() if name in elf.symbols), None)


def load(elf: Elf, target: Target) -> Program:
    format, found = "TVM Relax " + ("executable" if elf.kind == "executable" else "library"), _release(elf)
    assert found is not None
    (address, release), reader = found, embedded(elf, found[0])
    modules = release.read(reader)
    if len(modules) != 1 or not KINDS.issuperset(modules):
        kinds = printable(", ".join(modules))
        raise UnsupportedError(f"{elf.path} holds TVM modules of the kinds [{kinds}]. Use a Relax build for a CPU.")
    executable = read_executable(Reader(next(iter(modules.values())), reader.what), release.tags)
    named = elf.symbols if release.prefix else elf.functions
    kernels = {name.removeprefix(release.prefix): at for name, at in named.items() if name.startswith(release.prefix)}
    image = without(elf.image, range(address, address + len(reader.data)))
    runtime = Runtime(kernels, PackedCalls(image, legacy=release.legacy))
    main = _main(executable, target)
    count = limits.TABLE_LENGTH.check(main.parameters)
    parameters = [Parameter(None if i else target.input_shape) for i in range(count)]
    try:
        outputs = tuple(_flatten(RelaxMachine(executable, runtime).invoke(main, list(parameters), 0), 0))
    except (TypeError, LookupError, ValueError, AttributeError, struct.error) as cause:
        # Bytecode is untyped, so damage shows as a builtin that gets the wrong arguments.
        raise reader.damaged(f"its graph is inconsistent ({printable(str(cause))})") from cause
    inputs = tuple(parameter.view() for parameter in parameters)
    return Program(elf.path, format, image, tuple(runtime.calls.calls), inputs, outputs)


def _main(executable: Executable, target: Target) -> RelaxFunction:
    graphs = {function.name: function for function in executable.functions if function.kind != ArgumentKind.PACKED}
    name = target.entry if target.entry is not None else next(iter(graphs)) if len(graphs) == 1 else "main"
    if name not in graphs:
        raise InputError(f"The module's graphs are [{printable(', '.join(graphs))}]. Choose one with target.entry.")
    return graphs[str(name)]


def _flatten(value: Any, depth: int) -> Iterator[View]:
    if isinstance(value, list):
        for item in value:
            yield from _flatten(item, limits.GRAPH_DEPTH.check(depth + 1))
    elif isinstance(view := resolved(value), View):
        yield view


class RelaxMachine:
    def __init__(self, executable: Executable, runtime: Runtime) -> None:
        self.executable, self.runtime, self.steps = executable, runtime, 0

    def invoke(self, function: RelaxFunction, arguments: list[Any], depth: int) -> Any:
        if function.kind == ArgumentKind.PACKED:
            return self.runtime.call(function.name, arguments)
        if function.kind == ArgumentKind.COMPILED:
            if self.runtime.calls.legacy:
                raise UnsupportedError("The graph is machine code from TVM 0.20 or older. Use exec_mode='bytecode'.")
            return compiled.trace(self.executable, self.runtime, function, arguments)
        return self._interpret(function, arguments, limits.GRAPH_DEPTH.check(depth + 1))

    def _interpret(self, function: RelaxFunction, arguments: list[Any], depth: int) -> Any:
        registers, counter, words = dict(enumerate(arguments)), function.start, self.executable.words
        while True:
            self.steps = limits.GRAPH_STEPS.check(self.steps + 1)
            at = self.executable.offsets[counter]
            if words[at] == RETURN:
                return registers[words[at + 1]]
            if words[at] == GOTO:
                counter += words[at + 1]
            elif words[at] == CALL:
                result, callee, count = words[at + 1 : at + 4]
                values = [self._operand(word, registers) for word in words[at + 4 : at + 4 + count]]
                registers[result] = self.invoke(self.executable.functions[callee], values, depth)
                counter += 1
            else:
                raise UnsupportedError("The graph branches on its data. Only a fixed sequence of layers is recovered.")

    def _operand(self, word: int, registers: dict[int, Any]) -> Any:
        sign = 1 << VALUE_BITS - 1
        kind, value = word >> VALUE_BITS & 0xFF, (word + sign) % (2 * sign) - sign
        if kind == REGISTER:
            return registers.get(value)
        if kind == CONSTANT:
            return self.executable.constants[value]
        return self.executable.functions[value].name if kind == FUNCTION else value
