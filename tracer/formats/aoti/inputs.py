"""The types and shapes of a model's inputs, which its interface does not tell."""

from __future__ import annotations

import re
from dataclasses import replace

from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.aoti.model import ComplaintError, Model
from btdsec.tracer.formats.aoti.tensors import Tensor, dtype_of, strides_of
from btdsec.tracer.formats.tensors import FLOAT, checked_shape
from btdsec.tracer.memory import PAGE, align
from btdsec.tracer.reader import printable
from btdsec.tracer.runners.machine import AccessError

RANK = 8
COMPLAINT = re.compile(
    r"input_handles\[(?P<port>\d+)\]: (unmatched )?(?P<what>dtype|dim|stride)"
    r"( value( is too small)? at (?P<axis>[0-7]))?"
    r", expected(:| it to be >=) (?P<wanted>\d+)"
)


def inputs_of(model: Model, shape: tuple[int, ...] | None) -> tuple[list[Tensor], bool]:
    """The inputs, and whether their shapes are unknown, in which case each is as long as the code reads."""
    first = checked_shape(shape, FLOAT) if shape else ()
    stated = _complained_of(model, first)
    if stated:
        return stated, False
    inputs = [Tensor(port.start, (len(port) // 4,), (1,)) for port in model.ports]
    inputs[0] = Tensor(inputs[0].address, first, strides_of(first)) if first else inputs[0]
    count = len(model.run(inputs, shapeless=not first)[0])
    if first and count == 1:
        return inputs[:1], False
    return [replace(inputs[index], sizes=(_length(model, inputs, index),)) for index in range(count)], True


def _complained_of(model: Model, first: tuple[int, ...]) -> list[Tensor]:
    """Recent models can check their inputs. Each complaint gives one size or stride, until there is none."""
    inputs = [Tensor(port.start, (1,) * RANK, (-1,) * RANK) for port in model.ports]
    inputs[0], ranks = replace(inputs[0], sizes=(*first, *[1] * RANK)[:RANK]), dict[int, int]()
    for _ in range(len(inputs) * (2 * RANK + 1)):
        try:
            model.run(inputs, shapeless=False, until_checked=True)
            break
        except ComplaintError as complaint:
            found = COMPLAINT.match(str(complaint))
            if not found or int(found["port"]) >= len(inputs):
                raise UnsupportedError(f"The network rejects its input: {printable(str(complaint), 200)}") from None
        port, axis, wanted = int(found["port"]), int(found["axis"] or 0), int(found["wanted"])
        if found["what"] == "dtype":
            inputs[port] = replace(inputs[port], dtype=dtype_of(wanted))
            continue
        sizes, strides = list(inputs[port].sizes), list(inputs[port].strides)
        (sizes if found["what"] == "dim" else strides)[axis] = wanted
        inputs[port] = replace(inputs[port], sizes=tuple(sizes), strides=tuple(strides))
        ranks[port] = max(ranks.get(port, 0), axis + 1)
    return [_trimmed(inputs[port], ranks.get(port, 0)) for port in range(max(ranks, default=-1) + 1)]


def _trimmed(tensor: Tensor, rank: int) -> Tensor:
    sizes = checked_shape(tensor.sizes[:rank], tensor.dtype)
    strides = (dense if own < 0 else own for own, dense in zip(tensor.strides, strides_of(sizes), strict=False))
    trimmed = replace(tensor, sizes=sizes, strides=tuple(strides))
    if not trimmed.is_contiguous:
        raise InputError("The network was compiled for an input that is not contiguous. Export it with one that is.")
    return trimmed


def _length(model: Model, inputs: list[Tensor], index: int) -> int:
    """Kernels fault at the end of the input's area, so it slides up to that. Views tell libtorch's part."""
    port, space = model.ports[index], model.session.space
    views = (tensor for tensor in model.shim.tensors.values() if tensor.address in port and tensor not in inputs)
    viewed = [
        t.address + t.extent - port.start for t in views if min(t.strides, default=0) >= 0 and len(t.sizes) < RANK
    ]
    high = align(space.touched(port.start, len(port)), PAGE) // 4
    low = 0
    while high - low > 1:
        middle = (low + high) // 2
        try:
            model.run([*inputs[:index], replace(inputs[index], address=port.stop - 4 * middle), *inputs[index + 1 :]],
                      shapeless=True)  # fmt: skip
            high = middle
        except AccessError:
            low = middle
    return max(high, max(viewed, default=4) // 4)
