"""Which neighbouring steps to take for one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from btdsec.raising.probing.holdings import remaining
from btdsec.tracer.process.survey import Step

REMAINDER = 64  # elements that a vectorised loop may leave to the code after it
MAX_JOINED = 4  # further steps that write, such as the passes of a softmax


def _continues(span: Sequence[Step], step: Step) -> bool:
    """A remainder, or an unrolled iteration: it reads the same tensors and writes beside the same result."""
    results = remaining([], span)
    if step.piece.kind == "call" or not any(a.touches(b) for a in results for b in step.writes):
        return False
    if sum(map(len, step.writes)) < REMAINDER and sum(map(len, results)) > sum(map(len, step.writes)):
        return all(w.overlaps(span[0].reads) or not w.overlaps(results) or w.overlaps(step.writes) for w in step.reads)
    sources = [words for words in span[0].reads if not words.overlaps(results)]
    return bool(sources) and all(words.overlaps(step.reads) for words in sources)


def candidates(steps: Sequence[Step], start: int, first: int) -> Iterator[range]:
    """Spans around `first`, a step that writes; the likeliest first. The steps from `start` to it write nothing."""
    later = [k for k in range(first + 1, len(steps)) if steps[k].writes]
    last = first
    while later and steps[first].piece.kind != "call" and _continues(steps[first : last + 1], steps[later[0]]):
        last = later.pop(0)
    spans = [range(first, last + 1), range(first, first + 1)]
    # What seems idle may leave a result in a register, such as the maximum that a softmax subtracts.
    spans += [range(start, stop + 1) for stop in (last, *later[:MAX_JOINED])]
    yield from dict.fromkeys(spans)
