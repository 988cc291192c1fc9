"""Which neighbouring steps to take for one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from btdsec.raising.probing.live_tensors import results_of
from btdsec.tracer.process.effects import Step
from btdsec.tracer.process.words import Words

REMAINDER = 64  # elements that a vectorised loop may leave to the code after it
MAX_JOINED = 4  # further steps that write, such as the passes of a softmax


def _completes(steps: Sequence[Step], span: range, following: int, outputs: Sequence[Words]) -> bool:
    """A remainder, or an unrolled iteration: it reads the same tensors and writes beside the same result."""
    step, results = steps[following], results_of(steps[span.start : span.stop], steps[span.stop :], outputs)
    own = results_of([step], steps[following + 1 :], outputs)
    if step.piece.kind == "call" or not any(a.touches(b) for a in results for b in own):
        return False
    if any(words.overlaps(results) and not words.overlaps(own) for words in step.reads):
        return False  # it makes something else of the result
    if sum(map(len, own)) < min(REMAINDER, sum(map(len, results))):
        return True
    sources = [words for words in steps[span.start].reads if not words.overlaps(results)]
    return bool(sources) and all(words.overlaps(step.reads) for words in sources)


def candidates(steps: Sequence[Step], start: int, first: int, outputs: Sequence[Words]) -> Iterator[range]:
    """Spans around `first`, a step that writes; the likeliest first. Those from `start` to it write nothing needed."""
    writers = [k for k in range(first, len(steps)) if steps[k].writes]
    borders = [(k, after) for k, after in pairwise(writers) if _is_border(steps, k, after)]
    ends, count = [*(k for k, _ in borders), writers[-1]], 1
    for last, following in borders if steps[first].piece.kind != "call" else ():
        if not _completes(steps, range(first, last + 1), following, outputs):
            break
        count += 1
    likely = [*reversed(ends[:count][-MAX_JOINED:]), ends[0]]
    spans = [] if steps[first].continues else [range(first, last + 1) for last in likely]
    # A step that writes nothing may leave something in a register, such as the maximum that a softmax subtracts.
    loads = [k for k in range(start, first) if steps[k].reads]
    start = start if steps[first].continues else min(loads, default=first)
    spans += [range(start, last + 1) for last in (*likely, *ends[count : count + MAX_JOINED])]
    yield from dict.fromkeys([*spans, range(first, first + 1)])


def _is_border(steps: Sequence[Step], writer: int, following: int) -> bool:
    """Whether the one leaves nothing in a register for the other. A step between them may have put it there."""
    between = steps[writer + 1 : following]
    return not steps[following].continues or steps[writer].piece.kind == "call" or any(step.reads for step in between)
