"""IREE's hardware abstraction layer, as a device that only notes what it is told to do."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.tensors import checked_shape, dtype_named
from btdsec.tracer.reader import printable

NUMBER_KINDS = {0x10: "int", 0x11: "int", 0x12: "uint", 0x21: "float"}  # the top byte of an element type
DEVICE_ANSWERS = {"hal.device.id": r"local.*", "hal.executable.format": r"(embedded|system)-elf-.*"}
INERT = re.compile(
    r"fence\.(create|join|signal)|devices\.get|device\.allocator|buffer\.assert|device\.queue\.(dealloca|barrier|flush)"
    r"|command_buffer\.(finalize|execution_barrier|advise_buffer|\w+_debug_group)|buffer\.allocation\.\w+"
)


@dataclass(eq=False)
class Storage:
    size: int
    data: np.ndarray | None = None


@dataclass(frozen=True)
class Place:
    """A position in some storage, or in a slot of the binding table that comes when the commands are run."""

    storage: Storage | int
    offset: int = 0


@dataclass(eq=False)
class BufferView:
    place: Place
    shape: tuple[int, ...] | None = None
    dtype: np.dtype | None = None


@dataclass(frozen=True)
class HalCommand:
    kind: str  # "fill", "copy" or "dispatch"
    places: tuple[Place, ...]  # a fill's or a copy's target comes first
    numbers: tuple[int, ...]  # fill: length, word; copy: length; dispatch: the counts of workgroups
    function: tuple[int, int | str] = (0, 0)  # the library's number, and the export's ordinal or name
    constants: tuple[int, ...] = ()


def _text(data: np.ndarray) -> str:
    return data[:1024].tobytes().decode(errors="replace")


def _dtype(element: int) -> np.dtype:
    return dtype_named(f"{NUMBER_KINDS.get(element >> 24, 'special ')}{element & 0xFF}")


def _at(buffer: Place | None, offset: int, slot: int = 0) -> Place:
    return Place(slot, offset) if buffer is None else Place(buffer.storage, buffer.offset + offset)


def _allocate(size: int) -> Place:
    return Place(Storage(limits.TENSOR_SIZE.check(size)))


def _constant(data: np.ndarray, offset: int, length: int) -> Place:
    data = data[offset:] if length < 0 else data[offset : offset + length]
    return Place(Storage(len(data), data))


def _fill(target: Place, length: int, pattern: int, width: int) -> HalCommand:
    if width not in (1, 2, 4):
        raise UnsupportedError("The module fills memory with 64-bit values. Use a float32 build.")
    word = (pattern % (1 << 8 * width)).to_bytes(width, "little") * (4 // width)
    return HalCommand("fill", (target,), (length, int.from_bytes(word, "little")))


def _flattened(buffers: list | None) -> list[HalCommand]:
    """Up to IREE 3.3, a queue takes a list of command buffers."""
    return [command for each in buffers or [] for command in (each if isinstance(each, list) else [each])]


def _assert_view(view: BufferView, _message: object, element: int, _encoding: int, shape: list[int]) -> None:
    view.dtype = _dtype(element)
    view.shape = checked_shape(shape, view.dtype)


def _dimension(view: BufferView, axis: int) -> int:
    if view.shape is None:
        raise InputError("The module leaves its input's shape open. Give it as target.input_shape=[1,3,224,224].")
    return view.shape[axis]


@dataclass
class Device:
    commands: list[HalCommand] = field(default_factory=list)
    libraries: list[np.ndarray] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # of the exports that were looked up; their ids are negative

    def __post_init__(self) -> None:
        def record(commands: list[HalCommand], command: HalCommand) -> None:
            commands.append(command)
            limits.KERNEL_CALLS.check(len(commands))

        self.record = record
        self.functions: dict[str, Callable[..., Any]] = {
            "devices.count": lambda: 1,
            "device.query.i64": lambda _, group, key: (
                1,
                bool(re.fullmatch(DEVICE_ANSWERS.get(_text(group), ""), _text(key))),
            ),
            "fence.await": lambda *_: 0,
            "fence.query": lambda *_: 0,
            "allocator.allocate": lambda *a: _allocate(a[4]),
            "allocator.import": lambda *a: _constant(*a[5:8]),
            "device.queue.alloca": lambda *a: _allocate(a[7]),
            "buffer.subspan": lambda buffer, offset, _length: _at(buffer, offset),
            "buffer_view.assert": _assert_view,
            "buffer_view.buffer": lambda view: view.place,
            "buffer_view.dim": _dimension,
            "buffer_view.create": lambda buffer, offset, _length, element, _encoding, shape: BufferView(
                _at(buffer, offset), checked_shape(shape, _dtype(element)), _dtype(element)
            ),
            "executable.create": self._library,
            "executable.lookup.function": self._look_up,
            "command_buffer.create": lambda *_: [],
            "command_buffer.fill_buffer": lambda commands, buffer, offset, length, slot, pattern, width, *_: record(
                commands, _fill(_at(buffer, offset, slot), length, pattern, width)
            ),
            "command_buffer.copy_buffer": lambda commands, *a: record(
                commands, HalCommand("copy", (_at(a[4], a[5], a[1]), _at(a[2], a[3], a[0])), (a[6],))
            ),
            "command_buffer.dispatch": self._dispatch,
            "device.queue.fill": lambda *a: record(self.commands, _fill(_at(a[4], a[5]), *a[6:9])),
            "device.queue.copy": lambda *a: record(
                self.commands, HalCommand("copy", (_at(*a[6:8]), _at(*a[4:6])), (a[8],))
            ),
            "device.queue.execute": lambda *a: self._execute(_flattened(a[4]), []),
            "device.queue.execute.indirect": lambda *a: self._execute(a[4], a[-1]),
        }

    def call(self, name: str, arguments: list[Any]) -> Any:
        short = name.removeprefix("hal.")
        if INERT.fullmatch(short):
            return self
        if short not in self.functions:
            raise UnsupportedError(f"The module calls {printable(name)}. Use a build with its weights embedded.")
        return self.functions[short](*arguments)

    def _library(self, *arguments: Any) -> list[int]:
        self.libraries.append([value for value in arguments if isinstance(value, np.ndarray)][1])  # after its format
        return [len(self.libraries) - 1]

    def _look_up(self, _library: object, name: np.ndarray) -> int:
        self.names.append(_text(name))
        return -len(self.names)

    def _dispatch(self, commands: list[HalCommand], library: list[int], export: int, *rest: Any) -> None:
        *counts, _flags, constants, bindings = rest
        places = tuple(_at(buffer, offset, slot) for _, slot, buffer, offset, _length in bindings)
        function = (library[0], self.names[-export - 1] if export < 0 else export)
        self.record(commands, HalCommand("dispatch", places, tuple(counts), function, tuple(constants)))

    def _execute(self, commands: list[HalCommand], table: list[list[Any]]) -> None:
        def bound(place: Place) -> Place:
            if isinstance(place.storage, Storage):
                return place
            buffer, offset, _length = table[place.storage]
            return _at(buffer, offset + place.offset)

        for command in commands or []:
            self.record(self.commands, replace(command, places=tuple(map(bound, command.places))))
