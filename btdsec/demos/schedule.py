"""A fast schedule for channels-last convolutions. Attacks query a demo thousands of times, and tuning takes hours."""

from __future__ import annotations

from typing import Any

CONVOLUTION = "conv2d_nhwc"
LANES = 8


def tile_convolutions(module: Any, target: Any) -> None:
    """Keep a few columns by sixteen channels in vector registers, and share the tiles among the cores."""
    from tvm import relax, s_tir

    for name, kernel in list(module.functions_items()):
        if isinstance(kernel, relax.Function):
            continue
        plan = s_tir.Schedule(kernel)
        blocks = plan.get_child_blocks(plan.get_sblock("root"))
        names = [plan.get(block).name_hint for block in blocks]
        if CONVOLUTION in names:
            convolution, *tail = blocks[names.index(CONVOLUTION) :]
            _tile(plan, convolution, tail)
            module[name] = plan.mod["main"].with_attr("tirx.is_scheduled", True)


def _tile(plan: Any, convolution: Any, tail: list[Any]) -> None:
    for block in tail[:-1]:
        plan.compute_inline(block)
    store = tail[-1] if tail else plan.cache_write(convolution, 0, "global")
    batch, row, column, channel, *window = plan.get_loops(convolution)
    columns, column = plan.split(column, [None, _divisor(plan, column, (4, 7, 2))])
    channels, channel = plan.split(channel, [None, _divisor(plan, channel, (2 * LANES, LANES))])
    plan.reorder(batch, channels, row, columns, *window, column, channel)
    plan.reverse_compute_at(store, columns, preserve_unit_loops=True)
    plan.parallel(plan.fuse(batch, channels, row))
    plan.unroll(column)
    plan.vectorize(channel)
    plan.vectorize(plan.get_loops(store)[-1])
    plan.decompose_reduction(convolution, window[0])


def _divisor(plan: Any, loop: Any, choices: tuple[int, ...]) -> int:
    return next((choice for choice in choices if int(plan.get(loop).extent) % choice == 0), 1)
