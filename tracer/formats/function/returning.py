"""Whether a function returns a value. Machine code does not say, and a void function leaves junk in the registers.

Junk has been used: the last instruction to touch the register reads it. A result is written there and left.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from btdsec.tracer.architectures import ARCHITECTURES, thumb_bit
from btdsec.tracer.disassembly import LEAVES, Disassembled, ExploredFunction, explore, target_of
from btdsec.tracer.memory import is_code
from btdsec.tracer.program import Image

_ONLY_READS = re.compile(
    r"v?st|v?push|(cmp|cmn|bt|call|jmp|b[lrx]*)(\.w)?$|v?p?test|v?u?comis|[fv]?c?cmpe?\b|tst|[ct]bn?z"
)
_ONE_FLOAT = re.compile(r"v?(\w+ss|movaps|movd) xmm0,|\S+ s0,")


class _Paths:
    def __init__(self, image: Image, function: ExploredFunction, register: str) -> None:
        self.rows, self.flow = function.instructions, ARCHITECTURES[image.isa].flow
        self.register = re.compile(rf"\b({register})\b")
        self.after: dict[int, list[int]] = {}
        self.before: defaultdict[int, list[int]] = defaultdict(list)
        for row in self.rows.values():
            target = target_of(row) if self.flow.branch.match(_text(row)) else None
            ways = [] if target is None else [target | thumb_bit(image.isa, function.entry)]
            ways += [] if self.flow.end.match(_text(row)) else [row.address + row.size]
            self.after[row.address] = [way for way in ways if way in self.rows]
            for way in self.after[row.address]:
                self.before[way].append(row.address)

    def nearest(self, starts: Iterable[int], edges: Mapping[int, list[int]]) -> Iterator[Disassembled]:
        """On each path from the starts, the first instruction that touches the register or is a call."""
        seen, pending = set(), [way for start in starts for way in edges[start]]
        while pending:
            if (at := pending.pop()) not in seen:
                seen.add(at)
                if self.register.search((row := self.rows[at]).operands) or self.flow.call.match(_text(row)):
                    yield row
                else:
                    pending += edges[at]

    def last(self) -> list[Disassembled]:
        return list(self.nearest([at for at, row in self.rows.items() if LEAVES.match(_text(row))], self.before))

    def writes(self, row: Disassembled) -> bool:
        return bool(self.register.match(row.operands)) and not _ONLY_READS.match(row.mnemonic)


def _text(row: Disassembled) -> str:
    return f"{row.mnemonic} {row.operands}"


def may_return(image: Image, entry: int, register: str, depth: int = 3) -> bool:
    """Whether the register is written last on some path. It may come from a function that is called last."""
    function = explore(image, entry)
    paths = _Paths(image, function, register)
    last = paths.last()
    callees = [function.calls[row.address] for row in last if row.address in function.calls and depth]
    return any(map(paths.writes, last)) or any(
        may_return(image, callee, register, depth - 1) for callee in callees if is_code(image, callee)
    )


def returns_float(image: Image, entry: int) -> bool:
    """Whether every path ends by writing one float that nothing reads. Compilers emit no such code otherwise."""
    paths = _Paths(image, explore(image, entry), ARCHITECTURES[image.isa].float_result)
    last = paths.last()
    left = all(paths.writes(row) and _ONE_FLOAT.match(_text(row)) for row in last)
    return bool(last) and left and not any(paths.nearest([row.address for row in last], paths.after))
