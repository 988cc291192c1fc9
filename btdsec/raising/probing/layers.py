"""A kernel as one layer: a convolution, product or pool of each input, or the input itself, and an epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from btdsec.graph.ir import Tensor, constant, elementwise, reshape
from btdsec.raising.layouts import candidates
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import Placed
from btdsec.raising.operators import convolution, pooling
from btdsec.raising.probing import epilogue, geometry, weights
from btdsec.raising.probing.geometry import Geometry, Reaches
from btdsec.raising.probing.probe import Identity, Probe, agree
from btdsec.raising.probing.response import Response
from btdsec.raising.sampling.sampled_tensor import Mismatch, require
from btdsec.tracer.noise import noise

DENSE = 0.75  # the share of outputs that one input must reach in a matrix product on a map
TINY_MAP = 16  # positions, on which a window may cover everything
WIDEST_POOL = 13 * 13


class _Core(NamedTuple):
    tensor: Tensor
    layout: Layout  # of the result
    source: Placed
    reading: Layout  # of the source


def _is_elementwise(probe: Probe, position: int) -> bool:
    if probe.sources[position].buffer.size != probe.size:
        return False
    first, kept = probe.samples(1)[0], noise(probe.size, 7) > 0
    kept[0], kept[-1] = True, False
    for loud in (64, -64):  # and the other half, if a few elements could miss a dependence
        changed = probe.varied(position, np.where(kept, first.inputs[position], loud * noise(probe.size, 8)))
        if (changed != first.output)[kept].any() and probe.size > 1:
            return False
        if probe.size > 256:
            break
        kept = ~kept
    return True


def _over_maps(response: Response) -> Iterator[_Core]:
    source, shape = response.source, response.source.layout.shape
    if len(shape) == 3 and shape[0] == response.probe.size < source.layout.size:
        op = "ReduceMean" if response.is_linear else "ReduceMax"
        tensor = Tensor(op, (source.tensor,), (1, shape[0], 1, 1), {"axes": (2, 3), "keepdims": 1})
        yield _Core(tensor, Layout.plain(tensor.shape[1:]), source, source.layout)


def _sliding(response: Response, found: Geometry) -> Iterator[_Core]:
    x, shape = candidates.reread(response.source, found.source).tensor, found.result.shape
    pools = pooling.candidates(x, shape, found.windows, mean=response.is_linear) if found.is_channelwise else []
    for pool in pools if not all(window.is_identity for window in found.windows) else ():
        yield _Core(pool, found.result, response.source, found.source)
    if response.is_linear:
        kernel = weights.kernel(response, found)
        require(np.count_nonzero(kernel) > len(kernel) or not response.probe.through_copies, "it is element-wise")
        tensor = convolution.forward(x, shape, found.windows, found.groups, constant(kernel))
        yield _Core(tensor, found.result, response.source, found.source)


def _dense(response: Response) -> Iterator[_Core]:
    source, matrix = response.source, weights.matrix(response)
    if not source.layout.is_plain:
        matrix = matrix[source.layout.offsets(np.arange(len(matrix)))]
    tensor = Tensor("MatMul", (reshape(source.tensor, (1, len(matrix))), constant(matrix)), (1, matrix.shape[1]))
    yield _Core(tensor, Layout.plain(tensor.shape[1:]), source, source.layout)


def _cores(probe: Probe, position: int) -> Iterator[_Core]:
    """The likeliest first."""
    response = Response(probe, position)
    layout, reaches = response.source.layout, Reaches(response)
    yield from _over_maps(response)
    reaches.scatter(3)
    reached = np.mean([len(outputs) for outputs in reaches.found.values()])
    require(response.is_linear or reached <= WIDEST_POOL, "it is neither linear nor a pool")
    is_map = len(layout.shape) == 3 and layout.size > layout.shape[0]
    dense = response.is_linear and reached > DENSE * probe.size
    searches = [geometry.under_its_shape, geometry.under_any_shape]
    if dense:
        searches = [geometry.under_its_shape] if is_map and layout.size <= TINY_MAP * layout.shape[0] else []
    for search in searches:
        for found in search(response, reaches):
            yield from _sliding(response, found)
    if dense or (response.is_linear and not is_map and probe.size <= 4 * layout.size):
        yield from _dense(response)


def _aligned(source: Placed, layout: Layout) -> Tensor:
    if source.layout.size == layout.size:
        return candidates.reread(source, layout).tensor
    require(source.layout.size in (1, layout.shape[0]), "its inputs do not broadcast")
    return reshape(source.layout.stored(source.tensor), (1, source.layout.size, *[1] * (len(layout.shape) - 1)))


def _elementwise(probe: Probe, layout: Layout) -> Tensor:
    parts = [_aligned(source, layout) for source in probe.sources]
    options = [parts, *([elementwise(op, *parts)] for op in ("Mul", "Max", "Min") if len(parts) == 2)]
    if len(parts) == 1:  # a PReLU with a negative slope cannot be undone, but it is linear in its two halves
        options.append([elementwise(op, *parts, constant(0)) for op in ("Max", "Min")])
    for cores in options:
        with suppress(Mismatch):
            return epilogue.fitted(probe, cores, layout)
    require(layout.size > layout.shape[0], "it is element-wise, but its curve is not a known one")
    return epilogue.fitted(probe, parts, layout, per_element=True)


def layer(probe: Probe) -> Identity:
    local = [source for k, source in enumerate(probe.sources) if _is_elementwise(probe, k)]
    widest = max((source.layout for source in local), key=lambda layout: len(layout.shape), default=None)
    sizes = () if widest is None or widest.size == widest.shape[0] else (1, widest.shape[0])
    mixing = [k for k, source in enumerate(probe.sources) if source not in local and source.layout.size not in sizes]
    if widest is not None and not mixing:
        reread = tuple((source, widest) for source in local if source.layout != widest)
        return Identity(_elementwise(probe, widest), widest, reread)
    others: dict[Layout, list[_Core]] = {}
    for core in _cores(probe, mixing[0]):
        with suppress(Mismatch):
            if core.layout not in others:
                others[core.layout] = [_matching(probe, k, core.layout) for k in mixing[1:]]
            cores = [core, *others[core.layout]]
            rest = [_aligned(source, core.layout) for k, source in enumerate(probe.sources) if k not in mixing]
            tensor = epilogue.fitted(probe, [*(each.tensor for each in cores), *rest], core.layout)
            return Identity(
                tensor, core.layout, tuple((c.source, c.reading) for c in cores if c.source.layout != c.reading)
            )
    raise Mismatch("it is no convolution, product or pool with a known activation")


def _matching(probe: Probe, position: int, layout: Layout) -> _Core:
    for core in _cores(probe, position):
        if core.layout == layout and core.tensor.op in ("Conv", "MatMul"):
            return core
    raise Mismatch("its inputs lead to different shapes")


def softmax(probe: Probe) -> Identity:
    (source, *others), first = probe.sources, probe.samples(1)[0].output
    require(not others and source.buffer.size == probe.size > 1, "it is no softmax")
    op, total = ("Softmax", first.sum()) if first.min() >= 0 else ("LogSoftmax", np.exp(first).sum())
    whole = candidates.reread(source, Layout.plain((probe.size,)))
    for placed, axis in [(whole, 0), *((source, axis) for axis in range(len(source.layout.shape)))]:
        if np.isclose(total * placed.layout.shape[axis], probe.size, 1e-3):
            tensor = Tensor(op, (placed.tensor,), placed.tensor.shape, {"axis": axis + 1})
            if agree(probe.outputs(placed.layout), probe.evaluated([tensor])[0]):
                return Identity(tensor, placed.layout)
    raise Mismatch("it is no softmax")
