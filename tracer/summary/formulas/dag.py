"""The computation of some elements, as columns: one row per scalar operation that was executed."""

from __future__ import annotations

from functools import cached_property, reduce

import numpy as np
from scipy.sparse import csr_array

from btdsec.tracer.summary.accesses.reachability import reached_from_last
from btdsec.tracer.symbolic.arithmetic import COMPARISONS, OPERATIONS, compute
from btdsec.tracer.symbolic.memory import Memory

NAMES = ("constant", "read", "unknown", "link", "gather", *OPERATIONS)
CODES = {name: code for code, name in enumerate(NAMES)}
CONSTANT, READ, UNKNOWN, LINK, GATHER = range(5)
MAX_FOLDING_DEPTH = 64
ALIASES = 1 << 48  # reads from here on stand for tensors that have had the same addresses at different times
ALL_ONES = 0xFFFF_FFFF


def codes_of(*names: str) -> np.ndarray:
    """Per code, whether it is one of these."""
    return np.isin(NAMES, names)


_TESTS = codes_of(*COMPARISONS, "select", "and", "or", "xor", "zext", "sext")


class Builder:
    """Row 0 stands for a missing operand."""

    def __init__(self) -> None:
        self.size = 1
        self._chunks: list[tuple[int, int, int, tuple[np.ndarray | int, ...]]] = []
        self._immediates: dict[int, int] = {}
        self._links: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, code: int, count: int, *columns: np.ndarray | int) -> np.ndarray:
        """A constant's columns are its bits, and perhaps one more than its address; a read's its address and size."""
        start, self.size = self.size, self.size + count
        self._chunks.append((code, start, self.size, columns))
        return np.arange(start, self.size)

    def constant(self, bits: int, count: int) -> np.ndarray:
        """The one row of an immediate, so many times."""
        if bits not in self._immediates:
            self._immediates[bits] = int(self.add(CONSTANT, 1, bits)[0])
        return np.full(count, self._immediates[bits])

    def link(self, rows: np.ndarray, targets: np.ndarray) -> None:
        self._links.append((rows, targets))

    def finish(self, roots: np.ndarray, constants: Memory) -> Dag:
        code, args = np.full(self.size, UNKNOWN, np.int8), np.zeros((3, self.size), np.int64)
        for kind, start, stop, columns in self._chunks:
            code[start:stop] = kind
            for position, column in enumerate(columns):
                args[position, start:stop] = column
        for rows, targets in self._links:
            code[rows], args[0, rows] = LINK, targets
        return Dag(code, args, roots, constants)


class Dag:
    def __init__(self, code: np.ndarray, args: np.ndarray, roots: np.ndarray, constants: Memory) -> None:
        self.code, self.args, self.roots, self._constants = code, args, roots, constants
        leaf = code <= UNKNOWN
        self.payload = np.where(leaf, args[0], 0)  # a constant's bits, or a read's address
        self.origin = np.where(code == CONSTANT, args[1], 0) - 1  # where in memory a constant was read
        self.size = np.where(code == READ, args[1], 0).astype(np.int8)  # of a read
        self._is_level = np.zeros(len(code), bool)  # a constant that was made from an integer
        reads = np.flatnonzero(code == READ)
        sizes = args[1, reads]
        for size in np.flatnonzero(np.bincount(sizes)):
            self._read(reads[sizes == size], int(size))
        args[:2] *= ~leaf
        self._skip_links()
        self._has_halves = bool((code == CODES["htof"]).any())
        # Sums of padding's zeros are long chains. They are left to be collapsed, unless an address needs them.
        sums_until = MAX_FOLDING_DEPTH if (code == GATHER).any() else 1
        for depth in range(MAX_FOLDING_DEPTH):
            if not self._fold(with_sums=depth < sums_until):
                break
        # Reading goes row by row, where numpy's scalars are slow.
        self._codes, self._payloads, self._columns = self.code.data, self.payload.data, [c.data for c in self.args]

    def op(self, row: int) -> str:
        return NAMES[self._codes[row]]

    def number(self, row: int) -> int:
        """A constant's bits, or a read's address."""
        return self._payloads[row]

    def operands(self, row: int) -> list[int]:
        a, b, c = self._columns
        return [a[row], b[row], c[row]] if c[row] else [a[row], b[row]] if b[row] else [a[row]] if a[row] else []

    def _read(self, rows: np.ndarray, size: int) -> None:
        bits, known = self._constants.read(self.payload[rows], size)
        known &= self.payload[rows] < ALIASES
        rows = rows[known]
        self.code[rows], self.origin[rows], self.payload[rows] = CONSTANT, self.payload[rows], bits[known]

    def _skip_links(self) -> None:
        links, target = np.flatnonzero(self.code == LINK), np.arange(len(self.code))
        target[links] = self.args[0, links]
        moving = links
        while len(moving := moving[target[target[moving]] != target[moving]]):
            target[moving] = target[target[moving]]
        self.code[links], self.args[:, links] = UNKNOWN, 0
        self.args, self.roots = target.take(self.args), target[self.roots]

    def _fold(self, *, with_sums: bool) -> bool:
        code, args = self.code, self.args
        fixed = code == CONSTANT
        fixed[0] = True
        rows = np.flatnonzero(code >= GATHER if with_sums else (code >= GATHER) & (code != CODES["fadd"]))
        for column in args:
            rows = rows[fixed.take(column.take(rows))]
        kinds = code[rows]
        for kind in np.flatnonzero(np.bincount(kinds)):
            self._compute(int(kind), rows[kinds == kind])
        return (self._drop_masks(fixed) | (self._has_halves and self._drop_halves())) or len(rows) > 0

    def _drop_halves(self) -> bool:
        """Float16 is followed as float32, without its roundings. A read of one stands for its value."""
        rows = np.flatnonzero(self.code == CODES["htof"])
        code, args, inner = self.code, self.args, self.args[0, rows]
        extended = np.isin(code[inner], [CODES["zext"], CODES["sext"]]) & (self.payload[args[1, inner]] >= 16)
        args[0, rows[extended]] = args[0, inner[extended]]
        rounded, read = code[inner] == CODES["ftoh"], (code[inner] == READ) & (self.size[inner] == 2)
        code[rows[rounded | read]] = LINK
        args[0, rows[rounded]] = args[0, inner[rounded]]
        chosen = code[inner] == CODES["select"]
        arms = self._appended(CODES["htof"], args[1:, inner[chosen]].ravel()).reshape(2, -1)
        self.code[rows[chosen]], self.args[:, rows[chosen]] = CODES["select"], [args[0, inner[chosen]], *arms]
        self._skip_links()
        return bool((extended | rounded | read | chosen).any())

    def _appended(self, code: int, operands: np.ndarray) -> np.ndarray:
        """New rows, each with one operand."""
        start, count = len(self.code), len(operands)
        if count:
            self.code, self.origin = (
                np.append(self.code, np.full(count, code, np.int8)),
                np.append(self.origin, [-1] * count),
            )
            self.payload, self.size = np.pad(self.payload, (0, count)), np.pad(self.size, (0, count))
            self._is_level = np.pad(self._is_level, (0, count))
            self.args = np.pad(self.args, ((0, 0), (0, count)))
            self.args[0, start:] = operands
        return np.arange(start, start + count)

    def _compute(self, kind: int, rows: np.ndarray) -> None:
        columns = [column[rows] for column in self.args if column[rows[0]]]
        operands = [self.payload[column] for column in columns]
        origins = [self.origin[column] for column in columns]
        self.origin[rows] = reduce(np.maximum, origins)
        if NAMES[kind] in ("fsub", "fmul"):  # (level - zero point) * scale lies where the level does
            self.origin[rows] = np.select([self._is_level[column] for column in columns], origins, self.origin[rows])
        self._is_level[rows] = (NAMES[kind] == "itof") | reduce(np.logical_or, [self._is_level[c] for c in columns])
        self.args[:, rows] = 0
        if kind == GATHER:
            self.code[rows], self.payload[rows] = READ, operands[0] & self._constants.mask
            self.size[rows] = np.where(operands[1], operands[1], 4) if len(operands) > 1 else 4
            for size in np.unique(self.size[rows]).tolist():
                self._read(rows[self.size[rows] == size], size)
        else:
            self.code[rows], self.payload[rows] = CONSTANT, compute(NAMES[kind], *operands)

    def _drop_masks(self, fixed: np.ndarray) -> bool:
        """A choice or a mask that turns out to be constant picks one operand."""
        code, args = self.code, self.args
        rows = np.flatnonzero(code == CODES["select"])
        rows = rows[fixed[args[0, rows]]]
        picks = [(rows, np.where(self.payload[args[0, rows]] != 0, args[1, rows], args[2, rows]))]
        for name, neutral, absorbing in (("and", ALL_ONES, 0), ("or", 0, ALL_ONES)):
            rows = np.flatnonzero(code == CODES[name])
            for mask, other in (args[:2, rows], args[1::-1, rows]) if len(rows) else ():
                is_word = (self.payload[mask] >= -1) & (self.payload[mask] <= ALL_ONES)  # and no mask of 64 bits
                bits = np.where(fixed[mask] & is_word, self.payload[mask] & ALL_ONES, -1)
                # A test that is masked away stays, for the formula to note that it was.
                absorbed = (bits == absorbing) & ~_TESTS[code[other]]
                picks += [(rows[bits == neutral], other[bits == neutral]), (rows[absorbed], mask[absorbed])]
        if not any(len(rows) for rows, _ in picks):
            return False
        for rows, targets in picks:
            code[rows], args[0, rows] = LINK, targets
        self._skip_links()
        return True

    @cached_property
    def live(self) -> np.ndarray:
        """The rows that the roots need. Prefetching and both arms of each choice leave others behind."""
        size = len(self.code)
        targets, starts = np.empty(3 * size + len(self.roots), np.int32), 3 * np.arange(size + 2, dtype=np.int32)
        for position, column in enumerate(self.args):
            targets[position : 3 * size : 3] = column
        targets[3 * size :], starts[-1] = self.roots, len(targets)
        graph = csr_array((np.broadcast_to(1.0, len(targets)), targets, starts), shape=(size + 1, size + 1))
        return np.flatnonzero(reached_from_last(graph))

    @cached_property
    def uses(self) -> np.ndarray:
        """For each row, how often a live row or a root uses it."""
        return np.bincount(np.concatenate([self.args.take(self.live, 1).ravel(), self.roots]), minlength=len(self.code))
