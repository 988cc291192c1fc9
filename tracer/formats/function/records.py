"""Finds the pointers inside a function's arguments: structs, tensor structs and tables of buffers.

Each word behind each argument is given a tag, an address of its own at which nothing is mapped. A fault at a tag shows
that word to be a pointer. It then gets memory, which is tagged in turn, until the function runs through.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.errors import BtdsecError, InputError
from btdsec.tracer.formats.function.calling import Arguments, registers_of
from btdsec.tracer.memory import PERIPHERALS, AddressSpace, spans_of
from btdsec.tracer.program import Image, Segment, Unknown
from btdsec.tracer.runners.machine import AccessError, Invocation
from btdsec.tracer.runners.rehearsal import Rehearsal


@dataclass(frozen=True)
class Tags:
    first: int
    spacing: int  # code adds an offset before it faults
    words: int  # that are tagged behind each pointer
    blocks: int  # of memory, for the arguments and all that they lead to
    block_size: int

    def of(self, block: int) -> np.ndarray:
        return self.first + self.spacing // 16 + self.spacing * (block * self.words + np.arange(self.words))

    def owner(self, address: int) -> tuple[int, int]:
        """The block and the word whose tag an address comes from."""
        return divmod((address - self.first) // self.spacing, self.words)


TAGS = {
    8: Tags(1 << 45, 1 << 29, 2048, 32, 256 * limits.MIB),
    4: Tags(PERIPHERALS.start, 1 << 20, 32, 16, 8 * limits.MIB),
}
Pointers = dict[tuple[int, int], int]  # from a block and a word in it, to the block that it leads to


def _pointers(image: Image, entry: int, arguments: Arguments, free: list[int]) -> Pointers:
    """The first blocks are those of the `free` arguments."""
    width, addresses = pointer_size(image.isa), AddressSpace(image)
    tags, found = TAGS[width], Pointers()
    starts = [addresses.allocate(tags.block_size) for _ in range(tags.blocks)]
    values = {**arguments.given, **dict(zip(free, starts, strict=False))}
    step = Invocation.of(entry, tuple(values[i] for i in sorted(values)), arguments.floats)
    with Rehearsal(image, [entry], [range(start, start + tags.block_size) for start in starts]) as rehearsal:
        for count in range(len(free), tags.blocks):
            words = [tags.of(block).astype(f"<u{width}") for block in range(count)]
            for (block, word), target in found.items():
                words[block][word] = starts[target]
            for start, row in zip(starts, words, strict=False):
                rehearsal.space.write(start, row)
            try:
                rehearsal.call(step, limits.EXPORT_SECONDS)
                break
            except AccessError as fault:
                if not 0 <= (place := tags.owner(fault.address))[0] < count or place in found:
                    break
                found[place] = count
            except BtdsecError:  # a tag is no sensible size
                break
    return found


def learnt(image: Image, entry: int, arguments: Arguments) -> Arguments | None:
    """The arguments with a record behind each one that holds pointers, or None if none does."""
    free = [i for i in range(registers_of(image)) if i not in arguments.given]
    if not (pointers := _pointers(image, entry, arguments, free)):
        return None
    width, addresses = pointer_size(image.isa), AddressSpace(image)
    size = TAGS[width].words * width
    records = {block: Segment(addresses.allocate(size), np.zeros(size, np.uint8), True) for block, _ in pointers}
    slots = []
    for (block, word), target in pointers.items():
        if target in records:
            records[block].data.view(f"<u{width}")[word] = records[target].address
        else:
            slots.append(records[block].address + width * word)
    given = {position: records[block].address for block, position in enumerate(free) if block in records}
    known = [records[block].address + width * word + part for block, word in pointers for part in range(0, width, 4)]
    fields = np.concatenate([np.arange(record.address, record.end, 4) for record in records.values()])
    refusal = InputError(
        f"The function at {entry - image.base:#x} takes structs, and uses a field of them that is no pointer, such as "
        "a size. Nothing in the file gives its value. Use a program that calls it, or an entry that takes plain arrays."
    )
    return replace(
        arguments,
        given={**arguments.given, **given},
        records=tuple(records.values()),
        slots=tuple(sorted(slots)),
        unknown=(Unknown(spans_of(np.setdiff1d(fields, known)), refusal),),
    )
