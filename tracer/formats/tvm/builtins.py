"""The Relax runtime's builtins, acting on shapes alone. A call to anything else is a kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.tensors import FLOAT, new_view, reshaped
from btdsec.tracer.formats.tvm.packed import PackedCalls
from btdsec.tracer.program import Buffer, View
from btdsec.tracer.reader import printable

EQUALS, STORE, ANY, EQUALS_STORED = range(4)  # how match_shape treats an axis


@dataclass(eq=False)
class Parameter:
    """An input of the graph. The graph's own checks reveal its type and shape."""

    shape: tuple[int, ...] | None
    dtype: np.dtype = FLOAT
    made: View | None = None

    def view(self) -> View:
        if self.shape is None:
            raise InputError("The graph leaves its input's shape open. Give it as target.input_shape=[1,3,224,224].")
        self.made = self.made or new_view(self.shape, self.dtype)
        return self.made


class ShapeHeap(list[int]):
    """Holds the symbolic sizes of a graph."""


def resolved(value: Any) -> Any:
    return value.view() if isinstance(value, Parameter) else value


class Runtime:
    def __init__(self, kernels: Mapping[str, int], calls: PackedCalls) -> None:
        self.kernels, self.calls = kernels, calls
        self.unwritten: set[Buffer] = set()
        self.builtins: dict[str, Callable[..., Any]] = {
            "alloc_shape_heap": lambda _vm, size: ShapeHeap([0] * limits.TABLE_LENGTH.check(size)),
            "alloc_storage": lambda *_: None,
            "alloc_tensor": self._alloc_tensor,
            "call_tir_dyn": lambda name, *arguments: self.call(name, [*arguments[:-1], *arguments[-1]]),
            "check_tensor_info": _check_tensor,
            "copy": lambda value: value,
            "ensure_zero_offset": lambda value: value,
            "make_prim_value": lambda heap, stored, value: heap[value] if stored else value,
            "make_shape": _make_shape,
            "make_tuple": lambda *values: list(values),
            "match_shape": _match_shape,
            "null_value": lambda: None,
            "reshape": lambda value, shape: reshaped(resolved(value), shape),
            "shape_of": lambda value: resolved(value).shape,
            "tensor_to_shape": _tensor_to_shape,
            "to_device": lambda value, *_: value,
            "tuple_getitem": lambda values, index: values[index],
            "tuple_reset_item": lambda *_: None,
        }
        for kind in ("shape", "tuple", "prim_value", "string", "func"):
            self.builtins[f"check_{kind}_info"] = lambda *_: None

    def call(self, name: str, arguments: Sequence[Any]) -> Any:
        if name in self.kernels:
            return self.kernel(self.kernels[name], [resolved(argument) for argument in arguments])
        builtin = self.builtins.get(name.removeprefix("vm.builtin."))
        if builtin is None:
            raise UnsupportedError(
                f"The graph calls {printable(name)}, whose code is not in this file. "
                "Use a build without external libraries or control flow."
            )
        return builtin(*arguments)

    def _alloc_tensor(self, _storage: None, _offset: int, shape: tuple[int, ...], dtype: np.dtype, *_: str) -> View:
        view = new_view(shape, dtype)
        self.unwritten.add(view.buffer)
        return view

    def kernel(self, entry: int, arguments: list[Any], *, packed: bool = True) -> None:
        if any(isinstance(argument, ShapeHeap) for argument in arguments):
            raise UnsupportedError("The graph computes its shapes at run time. Use a build with a fixed input shape.")
        written = [i for i, value in enumerate(arguments) if isinstance(value, View) and value.buffer in self.unwritten]
        if not written:
            address = entry - self.calls.image.base
            raise UnsupportedError(f"The kernel at {address:#x} works in place. Use a build without in-place kernels.")
        self.unwritten -= {arguments[i].buffer for i in written}
        self.calls.add(entry, arguments, written, packed=packed)


def _check_tensor(value: Any, _rank: int, dtype: Any = None, *_: Any) -> None:
    if isinstance(value, Parameter) and isinstance(dtype, np.dtype):
        value.dtype = dtype


def _match_shape(value: Any, heap: ShapeHeap, rank: int, *rest: Any) -> None:
    axes = list(zip(rest[: 2 * rank : 2], rest[1 : 2 * rank : 2], strict=True))
    if isinstance(value, Parameter):
        stated = [length if how == EQUALS else None for how, length in axes]
        if value.shape is None and None not in stated:
            value.shape = tuple(length for _, length in axes)
        given = value.view().shape or ()
        if len(given) != rank or any(length not in (None, size) for length, size in zip(stated, given, strict=True)):
            wanted = ["any" if length is None else length for length in stated]
            raise InputError(f"target.input_shape is {list(given)}, but the graph takes {wanted}. Correct it.")
    shape = value if isinstance(value, tuple) else resolved(value).shape
    for (how, slot), length in zip(axes, shape, strict=True):
        if how == STORE:
            heap[slot] = length


def _make_shape(heap: ShapeHeap, _rank: int, *rest: int) -> tuple[int, ...]:
    return tuple(heap[value] if stored else value for stored, value in zip(rest[::2], rest[1::2], strict=True))


def _tensor_to_shape(value: Any) -> tuple[int, ...]:
    data = resolved(value).buffer.data
    if data is None:
        raise UnsupportedError("A shape in the graph depends on a tensor's values. Use a build with fixed shapes.")
    return tuple(int(length) for length in data[: limits.TENSOR_RANK.check(len(data))])
