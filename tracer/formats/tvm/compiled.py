"""A Relax graph that is machine code. It runs in the emulator, which steps over each kernel.

The code moves values between the runtime's lists through imports, so we stand in for the runtime, and hand out
tensors whose data pointers are only labels. A call that receives such a pointer is a kernel.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from btdsec.tracer.errors import InputError
from btdsec.tracer.formats.stepper import Stepper
from btdsec.tracer.formats.tvm.builtins import Parameter, Runtime, resolved
from btdsec.tracer.formats.tvm.bytecode import Executable, RelaxFunction, dtype_or_void
from btdsec.tracer.formats.tvm.packed import DLTENSOR_TAG, Structures, dltensor
from btdsec.tracer.program import View
from btdsec.tracer.runners.libc import CallRegisters

NONE, INT, BOOL, FLOAT, POINTER, DTYPE, RAW_STRING, OBJECT = 0, 1, 2, 3, 4, 5, 8, 64
ANY = struct.Struct("<qq")  # a tag, then the value
REGISTERS, CONSTANTS, FUNCTIONS = 1, 2, 3  # stand for the addresses of the runtime's lists
LABELS, LABEL_STEP = 1 << 44, 1 << 12
MAX_ARGUMENTS = 256


class Tracer:
    def __init__(self, executable: Executable, runtime: Runtime, stepper: Stepper) -> None:
        self.runtime, self.emulator, self.space = runtime, stepper.emulator, stepper.emulator.space
        self.lists: dict[int, dict[int, Any]] = {
            REGISTERS: {},
            CONSTANTS: dict(enumerate(executable.constants)),
            FUNCTIONS: {i: function.name for i, function in enumerate(executable.functions)},
        }
        self.objects: dict[int, Any] = {}  # by handle
        self.labelled: dict[int, View] = {}  # the tensors handed out since the last call, by data pointer
        self.packed_kernels = set(runtime.kernels.values())
        self.count = 0  # of the values packed so far; a call that does not need this number may leave it out
        stepper.skips = self._stands_in
        imports: dict[str, tuple[Callable[..., None], int]] = {
            "TVMBackendAnyListSetPackedArg": (self._pack, 4),
            "TVMBackendAnyListMoveFromPackedReturn": (self._keep, 4),
            "TVMBackendAnyListResetItem": (lambda which, index: self.lists[which].update({index: None}), 2),
            "TVMFFIEnvModLookupFromImports": (self._look_up, 3),
            "TVMBackendGetFuncFromEnv": (self._look_up, 3),  # up to TVM 0.25
            "TVMFFIFunctionCall": (lambda handle, *rest: self._call(self.objects[handle], *rest), 4),
        }
        self.emulator.library.functions |= {name: partial(_serve, *row) for name, row in imports.items()}
        self.emulator.library.functions["TVMFFIHandleInitOnce"] = lambda cpu: cpu.jump(cpu.argument(1))

    def _handle(self, value: Any) -> int:
        handle = self.emulator.library.heap.allocate(0)
        self.objects[handle] = value
        return handle

    def _write(self, address: int, value: Any) -> None:
        if isinstance(value, View) or (isinstance(value, Parameter) and value.made):
            label, records = (
                LABELS + LABEL_STEP * len(self.objects),
                Structures(self.emulator.library.heap.allocate(512)),
            )
            tag, word = DLTENSOR_TAG, dltensor(records, resolved(value), label, self.emulator.image.isa, legacy=False)
            self.space.write(records.address, bytes(records.data))
            self.objects[word], self.labelled[label] = value, resolved(value)
        elif isinstance(value, int):
            tag, word = INT, value
        else:
            tag, word = (NONE, 0) if value is None else (OBJECT, self._handle(value))
        self.space.write(address, ANY.pack(tag, word))

    def _read(self, address: int) -> Any:
        raw = self.space.view(address, ANY.size).tobytes()
        tag, word = ANY.unpack(raw)
        readers: dict[int, Callable[[], Any]] = {
            NONE: lambda: None,
            POINTER: lambda: None,
            INT: lambda: word,
            BOOL: lambda: word,
            FLOAT: lambda: struct.unpack("<8xd", raw)[0],
            DTYPE: lambda: dtype_or_void(*struct.unpack("<8xBBH4x", raw)),
            RAW_STRING: lambda: self.space.string(word),
        }
        return readers.get(tag & 0xFFFF_FFFF, lambda: self.objects[word])()

    def _pack(self, which: int, index: int, arguments: int, position: int) -> None:
        self._write(arguments + ANY.size * position, self.lists[which].get(index))
        self.count = min(position + 1, MAX_ARGUMENTS)

    def _keep(self, which: int, index: int, arguments: int, position: int) -> None:
        self.lists[which][index] = self._read(arguments + ANY.size * position)
        self.labelled.clear()

    def _look_up(self, _module: int, name: int, result: int) -> None:
        self.space.write(result, struct.pack("<Q", self._handle(self.space.string(name))))

    def _call(self, name: str, arguments: int, count: int, result: int) -> None:
        values = [self._read(arguments + ANY.size * i) for i in range(min(count, MAX_ARGUMENTS))]
        self._write(result, self.runtime.call(name, values))
        self.labelled.clear()

    def _stands_in(self, target: int) -> bool:
        emulator, convention = self.emulator, self.emulator.convention
        words = [emulator.argument(i) for i in range(len(convention.arguments))]
        if target in self.packed_kernels:
            self.runtime.kernel(target, [resolved(self._read(words[1] + ANY.size * i)) for i in range(self.count)])
            self.labelled.clear()
            return True
        if not any(word in self.labelled for word in words):
            return False
        # The packed wrapper was inlined, and what remains takes bare pointers. Integers may follow the last one.
        stack = emulator.cpu.reg_read(convention.stack)
        spilled = [self.space.integer(stack + 8 * (i + convention.home), 8) for i in range(len(self.labelled) + 1)]
        words += spilled[: max(len(self.labelled) + 1 - len(words), 0)]
        firsts = {word: words.index(word) for word in self.labelled if word in words}
        arguments = [self.labelled[w] if firsts.get(w) == i else w * (w < 1 << 31) for i, w in enumerate(words)]
        self.runtime.kernel(target, arguments[: max(firsts.values()) + 2], packed=False)
        self.labelled.clear()
        return True


def _serve(behaviour: Callable[..., None], count: int, registers: CallRegisters) -> None:
    behaviour(*map(registers.argument, range(count)))
    registers.set_result(0)


def trace(executable: Executable, runtime: Runtime, function: RelaxFunction, arguments: list[Any]) -> Any:
    with closing(Stepper(runtime.calls.image)) as stepper:
        tracer, heap = Tracer(executable, runtime, stepper), stepper.emulator.library.heap
        tracer.lists[REGISTERS].update(enumerate(arguments))
        record, handles = heap.allocate(5 * ANY.size), (4, REGISTERS, CONSTANTS, FUNCTIONS)
        tracer.space.write(record, b"".join(ANY.pack(POINTER, handle) for handle in handles))
        if (
            stepper.call(runtime.kernels[f"__vmtir__{function.name}"], (0, record, 4, record + 4 * ANY.size))
            & 0xFFFF_FFFF
        ):
            raise InputError("The graph's code rejected its input. Check target.input_shape.")
        return tracer.lists[REGISTERS][len(arguments)]
