"""The functions of a library or a program that could be its network, by what their code does."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from btdsec.tracer.disassembly import FLOAT_PRODUCT, explore
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.memory import is_code
from btdsec.tracer.references import addresses_in, word_at

MAX_INSTRUCTIONS = 600_000  # that are looked at in one file
TRIVIAL = 4  # instructions, as in a function that only returns a constant
UNROLLED = 16  # products, from which code without a loop may be a layer
INTEGER_PRODUCT = re.compile(r"imul |v?pm(add|ul)|vpdp|[su]?m(la|ul|add)|sm(ua|la)d|[su]dot|v(ml[as]|mul)l?\.[isu]")


@dataclass(frozen=True)
class Function:
    size: int  # in instructions
    callees: frozenset[int]  # that it calls, directly or through the GOT, or whose addresses it takes
    work: int  # its multiplications, if it has a loop or many of them


class CallGraph:
    def __init__(self, elf: Elf, entries: Iterable[int]) -> None:
        self.elf, self.functions = elf, dict[int, Function]()
        self.reach = cache(self._reach)
        self._known = {*elf.functions.values()}
        pending, left = list(entries)[::-1], MAX_INSTRUCTIONS
        while pending and left > 0:
            if (entry := pending.pop()) not in self.functions and is_code(elf.image, entry):
                function = self.functions[entry] = self._function(entry, left)
                left -= function.size
                pending += function.callees

    def _function(self, entry: int, limit: int) -> Function:
        image, code = self.elf.image, explore(self.elf.image, entry, limit)
        named = set(addresses_in(image, code))
        pointed = {word_at(image, at) for at in named & self.elf.relocated}
        # Tables share a segment with code in many files. In a program, start-up code takes the address of main.
        taken = named if entry == self.elf.entry else named & self._known
        callees = {*code.calls.values(), *code.tail_calls, *pointed, *taken}
        texts = [f"{row.mnemonic} {row.operands}" for row in code.instructions.values()]
        products = sum(bool(FLOAT_PRODUCT.match(text) or INTEGER_PRODUCT.match(text)) for text in texts)
        products += code.loops * sum(callee in image.imports for callee in callees if self._multiplies(callee))
        work = products + code.loops if products >= (1 if code.loops else UNROLLED) else 0
        return Function(len(texts), frozenset(at for at in callees if is_code(image, at)) - {entry}, work)

    def _multiplies(self, callee: int) -> bool:
        return self.elf.image.imports.get(callee, "").endswith(("fmul", "dmul", "fmaf"))

    def _reach(self, entry: int) -> set[int]:
        """The function, and all that it may call."""
        seen, pending = {entry}, [entry]
        while pending:
            fresh = (self.functions[pending.pop()].callees & self.functions.keys()) - seen
            seen |= fresh
            pending += fresh
        return seen

    def work(self, entry: int) -> int:
        return sum(self.functions[each].work for each in self.reach(entry))

    def wraps(self, outer: int, inner: int) -> bool:
        """Whether most of a function's work is that of another."""
        return 2 * self.work(inner) > self.work(outer)

    def ranked(self, entries: Iterable[int]) -> list[int]:
        """Those that multiply in loops, or call what does: the most work first, and a caller before its callee."""
        scores = {entry: (self.work(entry), len(self.reach(entry))) for entry in entries if entry in self.functions}
        return sorted((entry for entry in scores if scores[entry][0]), key=scores.__getitem__, reverse=True)

    def roots(self, entries: Iterable[int]) -> list[int]:
        """Those that do something, and that no other function calls."""
        called = {callee for function in self.functions.values() for callee in function.callees}
        wanted = dict.fromkeys(entry for entry in entries if entry in self.functions and entry not in called)
        return [entry for entry in wanted if self.functions[entry].size > TRIVIAL or len(self.reach(entry)) > 1]
