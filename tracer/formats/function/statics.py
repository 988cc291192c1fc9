"""A function without arguments, whose input and output are global arrays."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing

import unicorn as uc

from btdsec.tracer import limits
from btdsec.tracer.formats.function.ports import Signature
from btdsec.tracer.memory import merge
from btdsec.tracer.program import Image
from btdsec.tracer.runners.emulator import Emulator
from btdsec.tracer.runners.machine import Invocation

SMALLEST_INPUT = 16  # bytes; anything shorter is a counter or a flag


def static_signature(image: Image, entry: int, cleared: Sequence[range]) -> Signature:
    """The input is read and never written. The output holds the last write, and is not read after it is written."""
    read: set[int] = set()
    written: set[int] = set()
    unread: dict[int, None] = {}  # in the order of writing

    def on_access(_cpu: object, access: int, address: int, size: int, *_: object) -> None:
        for word in range(address & ~3, address + size, 4):
            unread.pop(word, None)
            if access == uc.UC_MEM_WRITE:
                written.add(word)
                unread[word] = None
            else:
                read.add(word)

    with closing(Emulator.of(image)) as emulator:
        for span in cleared:
            emulator.cpu.hook_add(
                uc.UC_HOOK_MEM_READ | uc.UC_HOOK_MEM_WRITE, on_access, None, span.start, span.stop - 1
            )
        emulator.execute([Invocation(entry, (0,) * 4)], limits.EMULATED_PROBE_SECONDS)
    inputs = [span for span in merge((range(at, at + 4) for at in read - written), 4) if len(span) >= SMALLEST_INPUT]
    last = next(reversed(unread), None)
    outputs = [span for span in merge((range(at, at + 4) for at in unread), 4) if last in span]
    return Signature(entry, (), inputs if len(inputs) == 1 else [], outputs, [])
