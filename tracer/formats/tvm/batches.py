"""A build for a fixed batch of maps, seen as the network of its first sample."""

from __future__ import annotations

from dataclasses import replace

from btdsec.tracer.program import Buffer, Call, Program, View

MAP_RANK = 4  # with fewer axes, the first may as well count tokens or channels


def per_sample(program: Program) -> Program:
    """The program on the first row of each tensor, if all that depend on the input have the same number of rows."""
    shape = program.inputs[0].shape if program.inputs else None
    if shape is None or len(shape) < MAP_RANK or (batch := shape[0]) == 1:
        return program
    varying, views = {view.buffer for view in program.inputs}, [*program.inputs]
    for call in program.calls:
        if read := [view for view in call.inputs if view.buffer in varying]:
            varying |= {view.buffer for view in call.outputs}
            views += [*read, *call.outputs]
    if any(not view.shape or view.shape[0] % batch for view in views) or any(
        not view.shape or view.shape[0] != batch for view in (*program.inputs, *program.outputs)
    ):
        return program
    rows = {buffer: Buffer(buffer.size // batch, buffer.dtype) for buffer in varying}

    def first(view: View) -> View:
        if view.buffer not in rows or not view.shape:
            return view
        return View(rows[view.buffer], (view.shape[0] // batch, *view.shape[1:]))

    calls = (
        Call(call.frame, tuple(map(first, call.inputs)), tuple(map(first, call.outputs))) for call in program.calls
    )
    inputs, outputs = (tuple(map(first, ports)) for ports in (program.inputs, program.outputs))
    return replace(program, calls=tuple(calls), inputs=inputs, outputs=outputs, batched=program)
