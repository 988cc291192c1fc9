"""Learns the signature of a function of pointers from a survey of it."""

from __future__ import annotations

from contextlib import closing

from btdsec.tracer.disassembly import explore
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.formats.function import records
from btdsec.tracer.formats.function.calling import INPUT, OUTPUT, Arguments
from btdsec.tracer.formats.function.elements import typed
from btdsec.tracer.formats.function.ports import Signature
from btdsec.tracer.formats.function.returning import returns_float
from btdsec.tracer.formats.function.survey import Survey, Use
from btdsec.tracer.formats.tensors import FLOAT
from btdsec.tracer.program import Image
from btdsec.tracer.runners.machine import AccessError

NEAR_NULL = 1 << 28


def _placed(use: Use, spans: list[range]) -> list[range]:
    return [range(use.address + span.start, use.address + span.stop) for span in spans]


def _whole(use: Use) -> list[range]:
    return _placed(use, [range(max(span.stop for span in (*use.read, *use.written)))])


def signature_of(image: Image, entry: int, arguments: Arguments) -> Signature:
    """Unless they are stated, arguments that do not work as plain arrays are tried as structs and tables."""
    function = explore(image, entry)
    if function.loops and not function.returns:
        raise UnsupportedError(f"The function at {entry - image.base:#x} is an endless loop. Check target.entry.")
    may_learn = arguments.roles is None and not arguments.records
    try:
        signature = _surveyed(image, entry, arguments)
    except AccessError as fault:
        # A blank struct holds null pointers, to which code adds an offset.
        if may_learn and fault.address < NEAR_NULL and (structs := records.learnt(image, entry, arguments)):
            return _surveyed(image, entry, structs)
        raise
    is_idle = may_learn and signature.inputs and not signature.outputs and not returns_float(image, entry)
    if is_idle and (structs := records.learnt(image, entry, arguments)):  # it may have tested a pointer, and left
        return _surveyed(image, entry, structs)
    return signature


def _surveyed(image: Image, entry: int, arguments: Arguments) -> Signature:
    with closing(Survey(image, entry, arguments)) as survey:
        uses, writes_statics = survey.uses(), survey.wrote_statics()
    if arguments.roles is None:
        # Scratch memory has holes that a vector load may touch, so only the first mixed area can hold the ports.
        mixed = [use for use in uses.values() if use.read and use.written][:1]
        if any(use.read and not use.written for i, use in uses.items() if i):
            mixed = []
        sources = [use for use in uses.values() if use in mixed or not use.written]
        named = [uses[i] for use in uses.values() for i in use.names if uses[i].written]
        sinks = mixed or named or [use for use in uses.values() if use.written]
    else:
        sources, sinks = ([uses[i] for i, own in arguments.roles.items() if own == role] for role in (INPUT, OUTPUT))
        mixed = [] if sinks else [use for use in sources if use.written]
        clobbered, unread = any(use.written for use in sources), sources[1:] and not all(use.read for use in sources)
        if unread or not all(use.written for use in sinks) or (sinks and clobbered):
            fault = f"writes to its {INPUT}" if clobbered else f"writes nothing to an {OUTPUT}"
            fault = f"does not read every {INPUT}" if unread else fault
            raise InputError(f"The function at {entry - image.base:#x} {fault}. Check the arguments in target.call.")
        sinks = sinks or mixed
    idle = [i for i, use in uses.items() if not (use.read or use.written)]
    signature = Signature(
        entry,
        survey.arguments,
        inputs=[span for use in sources for span in _placed(use, use.read)],
        outputs=[span for use in sinks for span in (_placed(use, use.written) if mixed else _whole(use))],
        scratch=[span for use in uses.values() if use.written and use not in sinks for span in _whole(use)],
        dtypes=tuple(use.dtype for use in sources if use.read) or (FLOAT,),
        stated_inputs=1 if arguments.roles is None else len(sources),
        shared=bool(mixed),
        floats=arguments.floats,
        unused=() if arguments.roles else tuple(i for i in idle if i not in arguments.slots),
        records=survey.records,
        unknown=arguments.unknown,
        spare=survey.spare,
        writes_statics=writes_statics,
    )
    if not (signature.inputs and signature.outputs) or all(use.steady for use in sinks):
        return signature
    with signature.rehearsal(image) as rehearsal:
        return typed(rehearsal, signature)
