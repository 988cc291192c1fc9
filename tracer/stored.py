"""Which bytes of which files hold a network's constants."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from btdsec.tracer.memory import merge
from btdsec.tracer.program import Call, Program
from btdsec.tracer.reader import origin_of

Extent = tuple[Path, range]


def of_calls(calls: Iterable[Call]) -> list[Extent]:
    """The constants that the container passes to these calls."""
    arrays = (view.buffer.data for call in calls for view in call.inputs if view.buffer.data is not None)
    return merged(found for array in arrays if (found := origin_of(array)))


def at_addresses(program: Program, spans: Iterable[range]) -> list[Extent]:
    """The part of these addresses that was mapped from a file. What set-up code has computed is not among them."""
    found = []
    for span in merge(spans, 1):
        for segment in program.image.segments:
            start, stop = max(span.start - segment.address, 0), max(span.stop - segment.address, 0)
            held = (segment.data if segment.source is None else segment.source)[start:stop]
            found += [origin] if len(held) and (origin := origin_of(held)) else []
    return merged(found)


def merged(extents: Iterable[Extent]) -> list[Extent]:
    by_file: dict[Path, list[range]] = {}
    for path, span in extents:
        by_file.setdefault(path, []).append(span)
    return [(path, span) for path, spans in by_file.items() for span in merge(spans, 1)]
