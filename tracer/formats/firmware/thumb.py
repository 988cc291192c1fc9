"""Finds instructions of a few kinds in megabytes of Thumb code at once, by their encodings in the Armv7-M manual.

Data among the code gives false finds, so each is only a place to start disassembling from.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from btdsec.tracer.program import Segment


class Scan(NamedTuple):
    """Addresses, with the Thumb bit set."""

    calls: np.ndarray  # rows of a BL's or B.W's address, and its target
    products: np.ndarray
    starts: np.ndarray  # ascending; of what seems to be a function


def halves_of(data: np.ndarray) -> np.ndarray:
    return data[: len(data) & -2].view("<u2")


def words_of(data: np.ndarray) -> np.ndarray:
    return data[: len(data) & -4].view("<u4")


def prologues(halves: np.ndarray) -> np.ndarray:
    """Whether registers are pushed at each place."""
    return (halves & 0xFE00 == 0xB400) | (halves == 0xE92D)


def _branches(halves: np.ndarray, start: int, kind: int) -> np.ndarray:
    at = np.flatnonzero((halves[:-1] >> 11 == 0b11110) & (halves[1:] & 0xD000 == kind))
    first, second = halves[at].astype(np.int64), halves[at + 1].astype(np.int64)
    sign = first >> 10 & 1
    high = (~(second >> 13 ^ sign) & 1) << 23 | (~(second >> 11 ^ sign) & 1) << 22
    offset = (high | (first & 0x3FF) << 12 | (second & 0x7FF) << 1) - (sign << 24)
    return np.stack([start + 2 * at + 1, start + 2 * at + 5 + offset], axis=1)


def _products(halves: np.ndarray) -> np.ndarray:
    first, second = halves[:-1], halves[1:]
    floats = (
        (first & 0xFF00 == 0xEE00) & (second & 0x0F10 == 0x0A00) & np.isin(first & 0xB0, (0, 0x10, 0x20, 0x90, 0xA0))
    )
    wide = np.isin(first & 0xFFF0, (0xFBA0, 0xFBC0))  # umull, smlal
    return np.flatnonzero(floats | wide | (first & 0xFF80 == 0xFB00) | (first & 0xFFC0 == 0x4340))


def addresses_named(segment: Segment) -> tuple[np.ndarray, np.ndarray]:
    """Where code may name an address, and which: each aligned word, and each MOVW with the next MOVT."""
    halves, lead = halves_of(segment.data).astype(np.int64), -segment.address % 4
    first, second = halves[:-1], halves[1:]
    immediates = (first & 15) << 12 | (first >> 10 & 1) << 11 | (second >> 12 & 7) << 8 | second & 0xFF
    sites, values = [lead + 4 * np.arange((len(segment.data) - lead) // 4)], [words_of(segment.data[lead:])]
    lows, highs = (np.flatnonzero((first & 0xFBF0 == kind) & (second < 0x8000)) for kind in (0xF240, 0xF2C0))
    for register in range(15):
        low, high = (places[second[places] >> 8 & 15 == register] for places in (lows, highs))
        low = low[low < high.max(initial=0)]
        sites.append(2 * low)
        values.append(immediates[high[np.searchsorted(high, low)]] << 16 | immediates[low])
    return segment.address + np.concatenate(sites) + 1, np.concatenate(values).astype(np.int64)


def scan(segments: tuple[Segment, ...]) -> Scan:
    pointers = np.concatenate([words_of(s.data[-s.address % 4 : len(s.data if s.source is None else s.source)])
                               for s in segments])  # fmt: skip
    pointers = np.unique(pointers[pointers & 1 == 1]).astype(np.int64)
    calls, products, starts = [np.zeros((0, 2), np.int64)], [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for segment in (segment for segment in segments if segment.executable):
        halves, start = halves_of(segment.data), segment.address
        linked, plain = (_branches(halves, start, kind) for kind in (0xD000, 0x9000))
        pushes = start + 2 * np.flatnonzero(prologues(halves)) + 1
        pointed = np.concatenate([pointers, plain[:, 1]])
        # A compiler may put an instruction or two before the push.
        starts += [linked[:, 1], *(pointed[np.isin(pointed + ahead, pushes)] for ahead in (0, 2, 4))]
        calls += [linked, plain]
        products.append(start + 2 * _products(halves) + 1)
    return Scan(np.concatenate(calls), np.concatenate(products), np.unique(np.concatenate(starts)))
