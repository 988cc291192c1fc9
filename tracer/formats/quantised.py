"""Recognises integer-quantised networks, which are refused for now."""

from __future__ import annotations

import re

from btdsec.tracer.disassembly import FLOAT_PRODUCT, sweep
from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.program import Image, Program

# Signed narrow loads, and the products of narrow integers, on any of the ISAs.
NARROW = re.compile(
    r"ldrs[bh]|sxta?b16|sm(la|ua)d|sm(la|ul)[bt][bt]|[su]dot|v(mlal|mull|movl)\.[su](8|16)"
    r"|([su](mlal|mull|shll)2?) v\d+\.\w+, v\d+\.(8b|16b|4h|8h)"
    r"|v?pmadd(wd|ubsw)|vpdp|v?pmullw|v?pmovsxb\w .*\[(?!rip)|movsx .*byte ptr"
)


def _refusal(evidence: str) -> UnsupportedError:
    return UnsupportedError(
        f"The network is integer-quantised ({evidence}), which cannot be recovered yet. Use its float32 build."
    )


def refuse_quantised_code(image: Image, entries: list[int]) -> None:
    texts = [f"{row.mnemonic} {row.operands}" for row in sweep(image, entries, 50_000)]
    narrow, floats = (sum(map(bool, map(pattern.match, texts))) for pattern in (NARROW, FLOAT_PRODUCT))
    if narrow >= 2 and 2 * narrow > floats:
        raise _refusal(f"{narrow} instructions work on 8- or 16-bit integers, and {floats} multiply floats")


def refuse_quantised_tensors(program: Program) -> None:
    for view in (view for call in program.calls for view in call.inputs):
        buffer = view.buffer
        if buffer.data is not None and buffer.dtype.kind in "iu" and buffer.dtype.itemsize <= 2 and buffer.size > 8:
            raise _refusal(f"it has {buffer.dtype} weights")
