"""The steps of an inference in order, each with the words that it reads and writes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from btdsec.tracer.process.effects import Effects, Step
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.tracee import Stop, StrayedError
from btdsec.tracer.process.walk import Piece
from btdsec.tracer.process.words import Words

MAX_MERGED = 16  # steps in a row whose ends depend on the data


def walk(inference: Inference, route: Sequence[Stop], opened: Step | None = None, most: float = math.inf) -> list[Step]:
    """The steps from the mark to the end of a route, or none if they are too many."""
    inference.checkpoints.restore()
    walker, start, pending = inference.walker, inference.tracee.position, list(route)
    at, piece = walker.into(start, opened.piece) if opened else (start, walker.ahead(start, inside=True))
    depth = opened.depth + 1 if opened else 0
    steps = [Step(start, at, Piece("straight", idle=True), depth)] * (at != start)
    while pending and len(steps) < most:
        if piece.kind == "straight" and piece.exits:
            piece = replace(piece, exits=piece.exits | {pending[0].counter})
        steps.append(Step(at, at := walker.over(piece), piece, depth))
        pending = pending[at == pending[0] :]
        piece = walker.ahead(at)
    walker.close_loop(start.counter)
    return [] if pending else steps


def survey(inference: Inference, steps: Sequence[Step], current: Sequence[Words]) -> list[Step]:
    """From the mark, at which `current` are the words that depend on the input. The mark moves on."""
    surveyed, merged, carried = list[Step](), list[Step](), None
    inference.checkpoints.restore()
    for step in steps:
        if not merged and step.piece.idle:
            inference.follow([step.end])
            surveyed.append(step)
            continue
        if not merged:
            inference.checkpoints.mark()
        merged.append(step)
        try:
            effects = Effects(inference, replace(step, start=merged[0].start), current, carried)
            surveyed.append(step := effects.step())
        except StrayedError:  # its end depends on the data, so it becomes a part of the next step
            if step is steps[-1] or len(merged) > MAX_MERGED:
                raise
            continue
        merged, carried, dead = [], effects.loud_vectors, inference.tracee.dead_stacks()
        current = [
            words
            for words in (*(words.without(step.clobbers) for words in current), *step.writes)
            if 0 < len(words.mask) <= inference.tracee.memory.room(words.start)
            and not any(words.start in span for span in dead)
        ]
    return surveyed
