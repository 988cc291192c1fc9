"""The layouts that a buffer of a given physical shape may have."""

from __future__ import annotations

from dataclasses import replace

from btdsec.graph.ir import Shape, reshape
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.tracer.program import View


def without_batch(shape: Shape) -> Shape:
    return (shape[1:] if shape[:1] == (1,) else shape) or (1,)


def channels_inside(shape: Shape) -> list[Layout]:
    """NHWC, or NCHWc, where the rank allows it."""
    if len(shape) == 3:
        return [Layout.channels_last((shape[2], *shape[:2]))]
    if len(shape) == 4:
        return [Layout((shape[0] * shape[3], shape[1], shape[2]), shape, (0, 3, 1, 2))]
    return []


def for_output(shape: Shape, inputs: list[Placed]) -> list[Layout]:
    """The likeliest first: a kernel tends to keep its inputs' arrangement."""
    inherited = [placed.layout for placed in inputs if placed.layout.digits == shape]
    plain, others = [Layout.plain(shape)], channels_inside(shape)
    rearranged = any(placed.layout.shape != placed.layout.digits or not placed.layout.is_plain for placed in inputs)
    return list(dict.fromkeys(inherited + (others + plain if rearranged else plain + others)))


def likeliest(shape: Shape, source: Shape) -> Layout:
    """The best guess at a buffer's layout, from its shape and that of the network's input alone."""
    is_image = len(source) == 3
    inside = is_image and (len(shape) == 4 or (len(shape) == 3 and source[-1] <= 4 < source[0]))
    return channels_inside(shape)[0] if inside else Layout.plain(shape)


def reread(placed: Placed, layout: Layout) -> Placed:
    return (
        placed
        if layout == placed.layout
        else replace(placed, tensor=layout.loaded(placed.layout.stored(placed.tensor)), layout=layout)
    )


def shape_of(view: View) -> Shape:
    """A buffer's physical shape without the batch axis. It is flat if the container gives none."""
    return (view.buffer.size,) if view.shape is None else without_batch(view.shape)


def for_input(placed: Placed, shape: Shape | None) -> list[Placed]:
    """The producer's reading of a buffer, and those that the shape under which a kernel takes it suggests."""
    if shape is None:
        return [placed]
    if shape != placed.layout.digits and placed.layout.is_plain:
        placed = Placed(placed.buffer, reshape(placed.tensor, (1, *shape)), Layout.plain(shape))
    layouts = dict.fromkeys([placed.layout, Layout.plain(shape), *channels_inside(shape)])
    return [reread(placed, layout) for layout in layouts]


def for_network_input(current: Placed, reread: list[tuple[Placed, Layout]]) -> Layout | None:
    """The layout under which a layer has had to read the input, or a map of its size. None if there is none."""
    for placed, layout in reread:
        if placed is current:
            return layout
        old = current.layout
        if len(layout.shape) == len(old.shape) == 3 and placed.layout.shape[1:] == old.shape[1:] != layout.shape[1:]:
            channels, rest = divmod(old.size, layout.shape[1] * layout.shape[2])
            if channels and not rest:
                shape = (channels, *layout.shape[1:])
                return Layout.plain(shape) if old.is_plain else Layout.channels_last(shape)
    return None
