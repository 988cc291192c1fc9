"""Finds the pointers inside a function's arguments: structs, tensor structs and tables of buffers.

Each word behind each argument is given a tag, an address of its own at which nothing is mapped. A fault at a tag shows
that word to be a pointer. It then gets memory, which is tagged in turn, until the function runs through.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.architectures import pointer_size
from btdsec.tracer.errors import BtdsecError, InputError
from btdsec.tracer.formats.function.callers import Witness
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


class _Blocks:
    """The memory behind the `free` arguments, then behind each pointer that is found.

    With a witness, each block stands for one that the program passed, and only that one's pointers are tagged.
    """

    def __init__(self, image: Image, free: list[int], witness: Witness | None) -> None:
        self.width, self.witness, self.count = pointer_size(image.isa), witness, len(free)
        self.tags, self.pointers = TAGS[self.width], Pointers()
        self.seen = [witness.words(witness.registers[i], self.tags.words) for i in free] if witness else []

    def numbers(self, block: int) -> dict[int, int]:
        """The words that are known to be no pointers."""
        if self.witness is None:
            return {}
        return {word: value for word, value in enumerate(self.seen[block]) if not self.witness.is_pointer(value)}

    def contents(self, block: int, blank: np.ndarray, addresses: Mapping[int, int]) -> np.ndarray:
        """`blank` has the words that are not known, and `addresses` are those of the blocks."""
        words = blank.astype(f"<u{self.width}")
        for word, value in self.numbers(block).items():
            words[word] = value
        for (owner, word), target in self.pointers.items():
            words[word] = addresses.get(target, 0) if owner == block else words[word]
        return words

    def follow(self, fault: int) -> bool:
        """Whether a fault was at a tag. Its word then leads to a new block."""
        block, word = self.tags.owner(fault)
        if not 0 <= block < self.count < self.tags.blocks or (block, word) in self.pointers:
            return False
        self.pointers[block, word], self.count = self.count, self.count + 1
        self.seen += [self.witness.words(self.seen[block][word], self.tags.words)] if self.witness else []
        return True

    def explore(self, image: Image, entry: int, arguments: Arguments, free: list[int]) -> None:
        addresses, size = AddressSpace(image), self.tags.block_size
        starts = {block: addresses.allocate(size) for block in range(self.tags.blocks)}
        values = {**arguments.given, **dict(zip(free, starts.values(), strict=False))}
        step = Invocation.of(entry, tuple(values[i] for i in sorted(values)), arguments.floats)
        with Rehearsal(image, [entry], [range(start, start + size) for start in starts.values()]) as rehearsal:
            while True:
                for block in range(self.count):
                    rehearsal.space.write(starts[block], self.contents(block, self.tags.of(block), starts))
                try:
                    rehearsal.call(step, limits.EXPORT_SECONDS)
                except AccessError as fault:
                    if self.follow(fault.address):
                        continue
                except BtdsecError:
                    pass  # a tag is no sensible size, but the pointers may all have been found
                return


def learnt(image: Image, entry: int, arguments: Arguments, witness: Witness | None = None) -> Arguments | None:
    """The arguments with a record behind each one that holds pointers, or None if none does."""
    free = [i for i in range(registers_of(image)) if i not in arguments.given]
    blocks = _Blocks(image, free, witness)
    blocks.explore(image, entry, arguments, free)
    if not blocks.pointers:
        return None
    width, count, addresses = blocks.width, blocks.tags.words, AddressSpace(image)
    homes = {owner: addresses.allocate(width * count) for owner in dict.fromkeys(owner for owner, _ in blocks.pointers)}
    contents = {block: blocks.contents(block, np.zeros(count), homes).view(np.uint8) for block in homes}
    pointers = {homes[block] + width * word: target for (block, word), target in blocks.pointers.items()}
    known = [*pointers, *(home + width * word for block, home in homes.items() for word in blocks.numbers(block))]
    fields = np.concatenate([np.arange(home, home + width * count, 4) for home in homes.values()])
    unknown = np.setdiff1d(fields, np.add.outer(known, range(0, width, 4)))
    refusal = InputError(
        f"The function at {entry - image.base:#x} takes structs, and uses a field of them that is no pointer, such as "
        "a size. Nothing in the file gives its value. Use a program that calls it, or an entry that takes plain arrays."
    )
    return replace(
        arguments,
        given={**arguments.given, **{i: homes[block] for block, i in enumerate(free) if block in homes}},
        records=tuple(Segment(home, contents[block], writable=True) for block, home in homes.items()),
        slots=tuple(sorted(slot for slot, target in pointers.items() if target not in homes)),
        unknown=(Unknown(spans_of(unknown), refusal),),
    )
