"""A program with a TVM model linked in. Its constructors hand the model's symbols to the runtime by name."""

from __future__ import annotations

from contextlib import closing, suppress
from dataclasses import replace

from btdsec.tracer.errors import RunError, UnsupportedError
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.stepper import Stepper
from btdsec.tracer.memory import is_code
from btdsec.tracer.runners.libc import CallRegisters

REGISTRARS = ("TVMFFIEnvModRegisterSystemLibSymbol", "TVMBackendRegisterSystemLibSymbol")


def claims(elf: Elf) -> bool:
    return any(name in REGISTRARS for name in elf.image.imports.values())


def with_registered_symbols(elf: Elf) -> Elf:
    symbols: dict[str, int] = {}
    with closing(Stepper(elf.image)) as stepper:

        def register(registers: CallRegisters) -> None:
            symbols[stepper.emulator.space.string(registers.argument(0))] = registers.argument(1)
            registers.set_result(0)

        stepper.emulator.library.functions |= dict.fromkeys(REGISTRARS, register)
        for constructor in elf.constructors:
            with suppress(RunError, UnsupportedError):  # the others need a C++ runtime, and are of no interest
                stepper.call(constructor)
    functions = {name: address for name, address in symbols.items() if is_code(elf.image, address)}
    return replace(elf, symbols=elf.symbols | symbols, functions=elf.functions | functions)
