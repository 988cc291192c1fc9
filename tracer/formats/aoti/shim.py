"""libtorch's C interface (`aoti_torch_*`), from the arguments that its headers document.

Nothing is computed here. A call is answered at once as far as handles and sizes go, and yields the machine code that
gives the same answer and also does the call's arithmetic.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.aoti.tensors import CHANNELS_LAST, CODES, Tensor, dtype_of, strides_of
from btdsec.tracer.formats.supplied import nests
from btdsec.tracer.formats.supplied.assembly import Routine
from btdsec.tracer.formats.supplied.nests import Array, Window
from btdsec.tracer.formats.supplied.session import Stopped
from btdsec.tracer.formats.tensors import FLOAT, checked_shape
from btdsec.tracer.memory import align
from btdsec.tracer.runners.space import Space

PREFIX = "aoti_torch_"
RECORD = 2 * 8 * 16  # behind a handle: its sizes, then its strides
CONSTANTS = {
    **{f"dtype_{dtype.name}": code for dtype, code in CODES.items()},
    **{"dtype_bfloat16": 15, "device_type_cuda": 1, "device_type_xpu": 12, "device_type_mps": 13, "layout__mkldnn": 3},
    **dict.fromkeys(("device_type_cpu", "layout_strided", "delete_tensor_object"), 0),
    **dict.fromkeys(("grad_mode_is_enabled", "grad_mode_set_enabled"), 0),
}
# name: (the size of the answer, and its value for a tensor and its handle)
QUERIES: dict[str, tuple[int, Callable[[Tensor, int], int]]] = {
    "get_data_ptr": (8, lambda tensor, _: tensor.address),
    "get_dim": (8, lambda tensor, _: len(tensor.sizes)),
    "get_numel": (8, lambda tensor, _: math.prod(tensor.sizes)),
    "get_sizes": (8, lambda _, handle: handle),
    "get_strides": (8, lambda _, handle: handle + RECORD // 2),
    "get_storage_offset": (8, lambda *_: 0),
    "get_storage_size": (8, lambda tensor, _: tensor.extent),
    "get_dtype": (4, lambda tensor, _: CODES[tensor.dtype]),
    "get_device_type": (4, lambda *_: 0),
    "get_device_index": (4, lambda *_: -1),
    "is_defined": (1, lambda *_: 1),
}


class Call:
    """A stopped call, and the routine that repeats it."""

    def __init__(self, stopped: Stopped, name: str) -> None:
        self.stopped, self.name, self.routine = stopped, name, Routine()

    def __getitem__(self, position: int) -> int:
        return self.stopped[position]

    def integers(self, position: int, count: int) -> tuple[int, ...]:
        limits.TENSOR_RANK.check(count)
        return tuple(self.stopped.space.view(self[position], 8 * count).view("<i8").tolist()) if count else ()

    def pair(self, position: int) -> tuple[int, ...]:
        """An array whose length follows it, for rows and columns."""
        return (self.integers(position, self[position + 1]) * 2)[:2]

    def give(self, position: int, value: int, size: int = 8) -> None:
        self.stopped.space.write(self[position], (value % (1 << 8 * size)).to_bytes(size, "little"))
        self.routine.store(self.routine.argument(position), value, size)

    def refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"The network calls {self.name} {what}, which btdsec cannot supply.")


class Shim:
    """Handles are taken from `records`, and the elements of new tensors from `arena`. Neither is ever reused."""

    def __init__(self, space: Space, records: range, arena: range) -> None:
        self.space, self.records, self.arena, self.top = space, records, arena, arena.start
        self.tensors: dict[int, Tensor] = {}
        self.shapeless: set[int] = set()  # the handles of inputs whose sizes nothing has told
        self.moved: Callable[[int], int] = lambda address: address  # where a constant was copied from

    def handle(self, tensor: Tensor) -> int:
        handle = self.records.start + RECORD * len(self.tensors)
        self.space.write(handle, struct.pack(f"<{len(tensor.sizes)}q", *tensor.sizes))
        self.space.write(handle + RECORD // 2, struct.pack(f"<{len(tensor.strides)}q", *tensor.strides))
        self.tensors[handle] = tensor
        return handle

    def new(self, sizes: Sequence[int], strides: Sequence[int], dtype: np.dtype = FLOAT) -> Tensor:
        tensor = Tensor(self.top, checked_shape(sizes, dtype), tuple(strides), dtype)
        self.top += align(max(tensor.extent, 0) + 64, 256)
        if self.top > self.arena.stop:
            raise limits.HEAP_SIZE.passed(self.top - self.arena.start)
        return tensor

    def tensor(self, handle: int, *, with_sizes: bool = True) -> Tensor:
        if handle not in self.tensors:
            raise UnsupportedError("The network passes libtorch a tensor that it was never given.")
        if with_sizes and handle in self.shapeless:
            raise InputError("The network asks for its input's shape, and does not state it. Give target.input_shape.")
        return self.tensors[handle]

    def query(self, call: Call, name: str) -> None:
        size, value = QUERIES[name]
        call.give(1, value(self.tensor(call[0], with_sizes=name != "get_data_ptr"), call[0]), size)

    def from_blob(self, call: Call) -> None:
        sizes, strides, dtype = call.integers(2, call[1]), call.integers(3, call[1]), dtype_of(call[5])
        if call[6] & 0xFF:
            raise UnsupportedError("The network was compiled for a GPU. Use a build for the CPU.")
        call.give(8, self.handle(Tensor(self.moved(call[0]) + call[4] * dtype.itemsize, sizes, strides, dtype)))

    def empty_strided(self, call: Call) -> None:
        sizes = call.integers(1, call[0])
        strides = call.integers(2, call[0]) if call[2] else strides_of(sizes)
        call.give(6, self.handle(self.new(sizes, strides, dtype_of(call[3]))))

    def reinterpret(self, call: Call) -> None:
        old = self.tensor(call[0], with_sizes=False)
        sizes, strides = checked_shape(call.integers(2, call[1]), old.dtype), call.integers(3, call[1])
        call.give(5, self.handle(Tensor(old.address + call[4] * old.dtype.itemsize, sizes, strides, old.dtype)))

    def new_handle(self, call: Call) -> None:
        call.give(1, handle := self.handle(self.tensor(call[0], with_sizes=False)))
        self.shapeless |= {handle} if call[0] in self.shapeless else set()

    def clone(self, call: Call) -> None:
        source = self.tensor(call[0])
        order = sorted(range(len(source.sizes)), key=lambda axis: -source.strides[axis])
        result = self.new(source.sizes, strides_of(source.sizes, order))
        nests.copy(call.routine, result.array(), source.array())
        call.give(1, self.handle(result))

    def copy(self, call: Call) -> None:
        target = self.tensor(call[0])
        nests.copy(call.routine, target.array(), self.tensor(call[1]).array(target.sizes))

    def multiply(self, call: Call, *, adds: bool) -> None:
        y, *others = (self.tensor(call[i]) for i in range(3 + adds))
        a, b = (factor.array() for factor in others[-2:])
        if not 2 <= len(y.sizes) == len(a.sizes) == len(b.sizes) <= 3:
            raise call.refusal("on tensors that are no matrices")
        beta, alpha = (int(np.float32(call.stopped.double(i) if adds else 1).view(np.uint32)) for i in range(2))
        nests.multiply(call.routine, y.array(), a, b, alpha, others[0].array(y.sizes) if adds and beta else None, beta)

    def convolution(self, call: Call) -> None:
        x, weight, rank = self.tensor(call[0]), self.tensor(call[1]), len(self.tensor(call[0]).sizes)
        bias = call[2] and self.space.integer(call[2], 8)
        if call[9] & 0xFF or not 3 <= rank == len(weight.sizes) <= 4:
            raise call.refusal("for a transposed or three-dimensional convolution")
        order = CHANNELS_LAST if x.is_channels_last or weight.is_channels_last else None
        source, kernel, window = x.array(), weight.array(), Window(call.pair(3), call.pair(5), call.pair(7))
        if rank == 3:
            source, kernel = _one_row(source), _one_row(kernel)
            window = Window(*((neutral, pair[0]) for neutral, pair in zip((1, 0, 1), window, strict=True)))
        rows: Any = zip(source.sizes[2:], kernel.sizes[2:], *window, strict=True)
        extent = [(n + 2 * pad - dilation * (k - 1) - 1) // max(stride, 1) + 1 for n, k, stride, pad, dilation in rows]
        sizes = (x.sizes[0], weight.sizes[0], *extent[4 - rank :])
        result = self.new(sizes, strides_of(sizes, order))
        y = _one_row(result.array()) if rank == 3 else result.array()
        nests.convolve(
            call.routine, y, source, kernel, window, call[12] or 1, self.tensor(bias).array() if bias else None
        )
        call.give(13, self.handle(result))


def _one_row(array: Array) -> Array:
    return Array(array.address, (*array.sizes[:2], 1, array.sizes[2]), (*array.strides[:2], 0, array.strides[2]))


Method = Callable[[Shim, Call], int | None]
_PRODUCTS: dict[str, Method] = {
    "convolution": Shim.convolution,
    **dict.fromkeys(("mm_out", "bmm_out"), partial(Shim.multiply, adds=False)),
    **dict.fromkeys(("addmm_out", "baddbmm_out"), partial(Shim.multiply, adds=True)),
}
ARITHMETIC: dict[str, Method] = {
    "clone": Shim.clone,
    "copy_": Shim.copy,
    **{device + name: method for device in ("", "cpu_") for name, method in _PRODUCTS.items()},
}
METHODS: dict[str, Method] = {
    **{name: partial(lambda *_, value: value, value=value) for name, value in CONSTANTS.items()},
    **{name: partial(Shim.query, name=name) for name in QUERIES},
    **dict.fromkeys(("create_tensor_from_blob", "create_tensor_from_blob_v2"), Shim.from_blob),
    "empty_strided": Shim.empty_strided,
    "_reinterpret_tensor": Shim.reinterpret,
    "new_tensor_handle": Shim.new_handle,
    **ARITHMETIC,
}
