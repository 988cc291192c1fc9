"""The functions of a firmware that multiply in nested loops, and those that lead to them. No other is disassembled."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np

from btdsec.tracer import limits
from btdsec.tracer.disassembly import FLOAT_PRODUCT, ExploredFunction, explore
from btdsec.tracer.formats.elf import Elf
from btdsec.tracer.formats.firmware.thumb import scan
from btdsec.tracer.formats.function.routines import float_multipliers
from btdsec.tracer.memory import is_code

FLOAT_WORK = re.compile(r"v(?!mov|cvt)\w+\.f32")
INTEGER_PRODUCT = re.compile(r"mla|muls?\b|sm(la|ul)[bt][bt]|sm(la|ua)l?d|smlal")
PRODUCT = re.compile(f"{FLOAT_PRODUCT.pattern}|{INTEGER_PRODUCT.pattern}")
NARROW = re.compile(r"ldrs[bh]|[su]xta?b16|smlad|sm(la|ul)[bt][bt]")
UNSIGNED = re.compile(r"ldrb")
NEAREST = 4  # function starts before an address that are tried as its owner, since some are false
GLANCE = 2000  # instructions. In so many, code has next to no dead end, and weights that are read as code about 70
MAX_DEAD_ENDS = 20


def count(pattern: re.Pattern[str], function: ExploredFunction) -> int:
    return sum(bool(pattern.match(f"{row.mnemonic} {row.operands}")) for row in function.instructions.values())


def is_kernel(function: ExploredFunction, multipliers: set[int]) -> bool:
    """Whether it multiplies floats or narrow integers in nested loops, of which the inner may be unrolled.

    Without an FPU, a product of floats is a call of one of `multipliers`.
    """
    if not function.loops or function.entry in multipliers:
        return False
    if floats := count(FLOAT_PRODUCT, function) + sum(callee in multipliers for callee in function.calls.values()):
        return function.loops + floats // 8 > 1
    products = count(INTEGER_PRODUCT, function)
    depth = function.loops + products // 8
    return bool(products) and (depth > 1 if count(NARROW, function) else depth > 2 and count(UNSIGNED, function) > 1)


def is_formatter(function: ExploredFunction) -> bool:
    """Whether it tests bytes for "%" and "*", as printf does. That multiplies in nested loops too."""
    tested = {row.operands.rpartition("#")[2] for row in function.instructions.values() if row.mnemonic[:3] == "cmp"}
    return {"0x25", "0x2a"} <= tested and count(UNSIGNED, function) > 1 and not count(FLOAT_PRODUCT, function)


class CallGraph:
    def __init__(self, elf: Elf) -> None:
        self.image, self._total = elf.image, 0
        self.function, self.reach = cache(self._explore), cache(self._reach)
        found = scan(elf.image.segments)
        starts = {*found.starts.tolist(), *elf.functions.values(), elf.entry}
        self.starts = sorted(start for start in starts if is_code(self.image, start))
        self._sites: dict[int, list[int]] = defaultdict(list)
        for site, target in found.calls[np.isin(found.calls[:, 1], self.starts)].tolist():
            self._sites[target].append(site)
        owners = {owner for site in found.products.tolist() for owner in self.owners(site)}
        self.multipliers = float_multipliers(self.image, map(self.function, owners))
        owners |= {owner for entry in self.multipliers for site in self._sites[entry] for owner in self.owners(site)}
        self.kernels = {entry for entry in owners | self._arm_functions() if self._is_kernel(entry)}
        self.leading: set[int] = set()  # the kernels, and all that call them
        self.callers: dict[int, set[int]] = defaultdict(set)
        self.climb(self.kernels)

    def _is_kernel(self, entry: int) -> bool:
        return is_kernel(self.function(entry), self.multipliers) and not is_formatter(self.function(entry))

    def indirect_calls(self, entry: int) -> dict[int, str]:
        """The calls through a register on the way from a function to its kernels, each with that register."""
        rows = (row for function in self.reach(entry) for row in self.function(function).instructions.values())
        return {row.address & -2: row.operands for row in rows if row.mnemonic == "blx" and row.operands[0] != "#"}

    def products(self, entry: int) -> set[int]:
        """The addresses at which the kernels below a function multiply."""
        kernels = [self.function(kernel) for kernel in self.reach(entry) & self.kernels]
        rows = (row for kernel in kernels for row in kernel.instructions.values())
        found = {row.address for row in rows if PRODUCT.match(f"{row.mnemonic} {row.operands}")}
        return {address & -2 for address in found | self.multipliers}

    def working_code(self) -> set[int]:
        """The addresses of the kernels' instructions, and of the routines that stand in for an FPU there."""
        called = [set(self.function(kernel).calls.values()) for kernel in self.kernels]
        helpers = {at for each in called if each & self.multipliers for at in each if is_code(self.image, at)}
        return {at & -2 for entry in self.kernels | helpers for at in self.function(entry).instructions}

    def _explore(self, entry: int) -> ExploredFunction:
        """The function at a start, or an empty one if that lies in weights, whose branches lead through them all."""
        function = explore(self.image, entry, GLANCE)
        if len(function.instructions) == GLANCE:
            function = ExploredFunction(entry) if function.dead_ends > MAX_DEAD_ENDS else explore(self.image, entry)
        self._total = limits.CODE_SIZE.check(self._total + len(function.instructions))
        return function

    def _arm_functions(self) -> set[int]:
        """Those that are no Thumb code, which only symbols and calls lead to."""
        found, pending = set(), [start for start in self.starts if not start & 1]
        while pending:
            if (entry := pending.pop()) not in found and is_code(self.image, entry):
                found.add(entry)
                for site, callee in self.function(entry).calls.items():
                    self._sites[callee].append(site)
                    pending.append(callee)
        self.starts = sorted({*self.starts, *found})
        return found

    def before(self, address: int) -> list[int]:
        """The function starts at or below an address, nearest first."""
        place = bisect_right(self.starts, address)
        return self.starts[max(place - NEAREST, 0) : place][::-1]

    def owners(self, site: int) -> Iterator[int]:
        """The function that has an instruction here, if any has. A false start in its middle is passed over."""
        owner = None
        for start in self.before(site):
            holds = site in self.function(start).instructions
            if holds and (owner is None or (owner in self.function(start).instructions and not self._is_called(owner))):
                owner = start
            elif owner is not None:
                break
            if owner is not None and self._is_called(owner):
                break
        return iter(() if owner is None else (owner,))

    def _is_called(self, entry: int) -> bool:
        return any(
            site in self.function(start).calls for site in self._sites[entry][:4] for start in self.before(site)[:1]
        )

    def climb(self, entries: Iterable[int]) -> None:
        """Count these functions, and their callers, as leading to a kernel."""
        pending = list(entries)
        while pending:
            if (entry := pending.pop()) not in self.leading and not is_formatter(self.function(entry)):
                self.leading.add(entry)
                self.kernels |= {entry} if self._is_kernel(entry) else set()  # it may end in a jump to one
                self.callers[entry] |= {
                    own for own in self.direct_callers(entry) if not is_formatter(self.function(own))
                }
                pending += self.callers[entry]
        self.reach.cache_clear()

    def direct_callers(self, entry: int) -> set[int]:
        return {owner for site in self._sites[entry] for owner in self.owners(site)} - {entry}

    def link(self, caller: int, callee: int) -> None:
        """Add a call through a pointer, which only a run shows."""
        self.callers[callee] |= {caller} - {callee}
        self.climb([caller, callee])

    def callees(self, entry: int) -> list[int]:
        """Those that lead to a kernel."""
        return sorted(callee for callee in self.leading if entry in self.callers[callee])

    def _reach(self, entry: int) -> frozenset[int]:
        """It and all below it that lead to a kernel."""
        seen, pending = {entry}, [entry]
        while pending:
            fresh = set(self.callees(pending.pop())) - seen
            seen |= fresh
            pending += fresh
        return frozenset(seen)

    def roots(self) -> list[int]:
        return sorted(entry for entry in self.leading if not self.callers[entry])

    def wraps(self, entry: int) -> int | None:
        """The function to which this one leaves all arithmetic, in one call."""
        function, callees = self.function(entry), self.callees(entry)
        sites = [callee for callee in function.calls.values() if callee in callees]
        others = (callee for callee in set(function.calls.values()) - set(callees) if is_code(self.image, callee))
        sites += [callee for callee in callees if callee in function.instructions]
        if len(callees) != 1 or len(sites) > 1 or (_is_layer(function) and callees[0] not in function.instructions):
            return None
        return None if any(_is_layer(self.function(other)) for other in others) else callees[0]


def _is_layer(function: ExploredFunction) -> bool:
    return bool(function.loops and (count(FLOAT_WORK, function) or count(NARROW, function)))
