"""Which neighbouring steps to take for one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from btdsec.raising.probing.holdings import remaining
from btdsec.tracer.process.effects import Step

REMAINDER = 64  # elements that a vectorised loop may leave to the code after it
MAX_JOINED = 4  # further steps that write, such as the passes of a softmax


def _completes(span: Sequence[Step], step: Step) -> bool:
    """A remainder, or an unrolled iteration: it reads the same tensors and writes beside the same result."""
    results = remaining([], span)
    if step.piece.kind == "call" or not any(a.touches(b) for a in results for b in step.writes):
        return False
    if any(words.overlaps(results) and not words.overlaps(step.writes) for words in step.reads):
        return False  # it makes something else of the result
    if sum(map(len, step.writes)) < min(REMAINDER, sum(map(len, results))):
        return True
    sources = [words for words in span[0].reads if not words.overlaps(results)]
    return bool(sources) and all(words.overlaps(step.reads) for words in sources)


def candidates(steps: Sequence[Step], start: int, first: int) -> Iterator[range]:
    """Spans around `first`, a step that writes; the likeliest first. The steps from `start` to it write nothing."""
    writers = [k for k in range(first, len(steps)) if steps[k].writes]
    # A kernel can end only where nothing is left in a register. A step between two writers may have put it there.
    ends = [k for k, after in pairwise([*writers, None]) if after is None or _is_border(steps, k, after)]
    count = 1
    while steps[first].piece.kind != "call" and count < len(ends):
        after = writers[writers.index(ends[count - 1]) + 1]
        if not _completes(steps[first : ends[count - 1] + 1], steps[after]):
            break
        count += 1
    likely = [*reversed(ends[:count][-MAX_JOINED:]), ends[0]]
    spans = [] if steps[first].continues else [range(first, last + 1) for last in likely]
    loads = [k for k in range(start, first) if steps[k].reads]
    start = start if steps[first].continues else min(loads, default=first)
    spans += [range(start, last + 1) for last in (*likely, *ends[count : count + MAX_JOINED])]
    yield from dict.fromkeys([*spans, range(first, first + 1)])


def _is_border(steps: Sequence[Step], writer: int, following: int) -> bool:
    between = steps[writer + 1 : following]
    return not steps[following].continues or steps[writer].piece.kind == "call" or any(step.reads for step in between)
