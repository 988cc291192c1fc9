"""Builds an AOTInductor model and runs it, with btdsec answering in place of libtorch and libstdc++."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from btdsec.tracer import limits
from btdsec.tracer.errors import RunError, UnsupportedError
from btdsec.tracer.formats.aoti import cxx
from btdsec.tracer.formats.aoti.shim import ARITHMETIC, METHODS, PREFIX, Call, Shim
from btdsec.tracer.formats.aoti.tensors import Tensor
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.supplied.assembly import Routine
from btdsec.tracer.formats.supplied.session import Handler, Session, Stopped
from btdsec.tracer.memory import PAGE, AddressSpace, segment_at
from btdsec.tracer.reader import printable

CREATE, RUN = "AOTInductorModelCreate", "AOTInductorModelRun"
DEVICE_PARSER = "_ZN5torch12aot_inductor16parse_device_str"  # it would need std::regex, and so all of std::locale
MAX_PORTS, PORT_SIZE = 16, 256 * limits.MIB
WORK = {"empty_strided", "_reinterpret_tensor", *ARITHMETIC}
INSERTION = re.compile(r"_ZSt16__ostream_insert|_ZStlsISt11char_traits.*PKc$|_ZNSo(lsE|9_M_insertI)[ilm]")


class ComplaintError(UnsupportedError):
    """The model's own check of its inputs has failed. The message is the model's, up to the value that it wanted."""


class _CheckedError(Exception):
    """The model has got past any check of its inputs."""


class Model:
    def __init__(self, elf: Elf) -> None:
        self.elf, addresses = elf, AddressSpace(elf.image)
        sizes = (PAGE, 64 * limits.MIB, limits.HEAP_SIZE.maximum, *[PORT_SIZE] * MAX_PORTS)
        self.areas = [range(start := addresses.allocate(size), start + size) for size in sizes]
        handles, records, arena, *self.ports = self.areas
        self.inputs, self.outputs, self._own = (handles.start + part * PAGE // 4 for part in range(3))
        self._handlers = {at: handler for at, name in elf.image.imports.items() if (handler := self._handler(at, name))}
        self._handlers |= {at: _on_cpu for name, at in elf.functions.items() if name.startswith(DEVICE_PARSER)}
        self.session = Session(elf.image, [elf.functions[RUN]], self._handlers, self.areas)
        self.shim = Shim(self.session.space, records, arena)
        self.shim.moved = self._source_of
        self.recorded: defaultdict[int, list[bytes]] = defaultdict(list)  # by import: the code for each call of a run
        self.computed: set[str] = set()
        self._copies: list[tuple[range, int]] = []
        self._said, self._thread, self._only_checks = "", 0, False

    def create(self) -> None:
        for constructor in self.elf.constructors:
            self.session.run(constructor, (), self._handlers)
        self._succeed(CREATE, self._own, 0)
        self.handle = self.session.space.integer(self._own, 8)
        if self.computed:
            raise UnsupportedError("The network folds its constants as it is loaded. Compile it without that option.")

    def run(
        self, inputs: Sequence[Tensor], *, shapeless: bool, until_checked: bool = False
    ) -> tuple[list[int], list[Tensor]]:
        """The handles of the inputs that the model took, and its outputs. It may be stopped at its first tensor."""
        space, handles = self.session.space, [self.shim.handle(tensor) for tensor in inputs]
        self.shim.top, self.shim.shapeless, self._said = self.shim.arena.start, set(handles * shapeless), ""
        self.recorded.clear()
        space.view(self.inputs, PAGE // 2)[:] = 0
        space.write(self.inputs, struct.pack(f"<{len(handles)}Q", *handles))
        self._only_checks = until_checked
        with suppress(_CheckedError):
            self._succeed(RUN, self.handle, self.inputs, self.outputs)
        left, given = (space.view(at, PAGE // 4).view("<u8").tolist() for at in (self.inputs, self.outputs))
        taken = [handle for handle, now in zip(handles, left, strict=False) if not now]
        return taken, [self.shim.tensor(handle) for handle in given if handle]

    def _succeed(self, name: str, *arguments: int) -> None:
        if self.session.run(self.elf.functions[name], arguments, self._handlers) & 0xFF:
            raise RunError(f"{name} failed. {printable(self._said, 300)}")

    def _handler(self, address: int, name: str) -> Handler | None:
        if name.removeprefix(PREFIX) in METHODS and name.startswith(PREFIX):
            return partial(self._shim, address, name)
        if name in cxx.STREAMS or cxx.STREAM_PARTS.fullmatch(name):
            return partial(self._stream, address, cxx.STREAMS.get(name))
        if INSERTION.match(name):
            return partial(self._insert, name)
        own = {"memcpy": self._copy, "getenv": self._variable, "__cxa_allocate_exception": self._throw}
        return (own | {"__tls_get_addr": partial(self._thread_local, address)}).get(name) or cxx.handler_of(name)

    def _shim(self, address: int, name: str, stopped: Stopped) -> int:
        if self._only_checks and name.removeprefix(PREFIX) in WORK:
            raise _CheckedError
        call = Call(stopped, name)
        result = METHODS[name.removeprefix(PREFIX)](self.shim, call) or 0
        self.computed |= {name} if name.removeprefix(PREFIX) in ARITHMETIC else set()
        self.recorded[address].append(call.routine.finish(result))
        return result

    def _thread_local(self, address: int, call: Stopped) -> int:
        self._thread = self._thread or call.heap.allocate(16 * PAGE)
        result = self._thread + call.space.integer(call[0] + 8, 8)
        self.recorded[address].append(Routine().finish(result))
        return result

    def _stream(self, address: int, offset: int | None, call: Stopped) -> None:
        routine = Routine()
        if offset is not None:
            call.space.write(call[0] + offset, bytes(8))
            routine.store(routine.argument(0) + offset, 0)
        self.recorded[address].append(routine.finish())

    def _copy(self, call: Stopped) -> int:
        """Weights are copied out of the file. They are read where they came from, so that they can be traced to it."""
        if call[2]:
            call.space.view(call[0], call[2])[:] = call.space.view(call[1], call[2])
        if (segment := segment_at(self.elf.image.segments, call[1])) and call[0] in call.heap.span:
            self._copies += [(range(call[0], call[0] + call[2]), call[1])] * (call[1] + call[2] <= segment.end)
        return call[0]

    def _source_of(self, address: int) -> int:
        view = self.session.space.view
        for span, source in reversed(self._copies):
            if address in span and (view(span.start, len(span)) == view(source, len(span))).all():
                return source + address - span.start
        return address

    def _variable(self, call: Stopped) -> int:
        """The model's checks of its inputs are turned on: their complaints tell what it takes."""
        call.space.write(self._own + 8, b"1\0")
        return (self._own + 8) * (call.space.string(call[0]) == "AOTI_RUNTIME_CHECK_INPUTS")

    def _insert(self, name: str, call: Stopped) -> int:
        if "but got" in self._said:
            raise ComplaintError(self._said)
        self._said += str(call[1] & 0xFFFF_FFFF) if name.startswith("_ZNSo") else call.space.string(call[1])
        return call[0]

    def _throw(self, _: Stopped) -> None:
        raise RunError(f"The network throws an exception. Check target.input_shape. {printable(self._said, 300)}")


def _on_cpu(call: Stopped) -> None:
    call.space.write(call[1], struct.pack("<i", 0))
    call.space.write(call[2], struct.pack("<i", -1))
