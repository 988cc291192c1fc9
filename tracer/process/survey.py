"""Which words each step of an inference reads and writes, found by replaying it on other contents.

Only words that depend on the input count. Weights, padding and a library's own state stay as they are in every
replay, so nothing needs to know where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from btdsec.tracer.memory import PAGE
from btdsec.tracer.process.inference import Inference, noise
from btdsec.tracer.process.memory import PAGE_WORDS
from btdsec.tracer.process.ptrace import ARGUMENTS
from btdsec.tracer.process.tracee import Stop, StrayedError
from btdsec.tracer.process.walk import Piece
from btdsec.tracer.process.words import Words

LOUD, QUIET = 1024, 1 / 8  # far beyond any bias; and short of saturating anything
LONGEST_GAP = 4  # pages of padding inside one tensor
MAX_SPLITS = 16  # more gaps than that, and the words are one tensor that is interleaved with another
RED_ZONE = 128
# A thread pool's state differs between runs by timing alone. So a few words count only if they, and their
# neighbours, come out the same in this many more rounds.
FEW, REPEATS = 32, 2
Contents = list[tuple[Words, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Step:
    start: Stop
    end: Stop
    piece: Piece
    depth: int = 0  # the calls and loops that were opened to reach it
    reads: tuple[Words, ...] = ()
    writes: tuple[Words, ...] = ()
    clobbers: tuple[Words, ...] = ()  # all that it changes, whether or not that depends on the input


@lru_cache(1)
def _stock(size: int) -> np.ndarray:
    return noise(size)


def _filled(values: Sequence[Words], scale: float) -> Contents:
    """The same words always get the same numbers."""
    stock = _stock(max(1 << 22, 2 << max(map(len, values), default=0).bit_length()))
    return [(words, stock[words.start // 4 % (len(stock) // 2 - 1) :][: len(words)] * scale) for words in values]


def _pages_of(values: Sequence[Words]) -> list[np.ndarray]:
    return [np.arange(words.start // PAGE, -(-words.stop // PAGE)) for words in values]


def _segments(pages: np.ndarray, mask: np.ndarray) -> list[Words]:
    rows = np.flatnonzero(mask.any(1))
    found = []
    for group in np.split(rows, np.flatnonzero(np.diff(pages[rows]) > 1 + LONGEST_GAP) + 1) if len(rows) else ():
        whole = np.zeros((pages[group[-1]] - pages[group[0]] + 1, PAGE_WORDS), bool)
        whole[pages[group] - pages[group[0]]] = mask[group]
        found.append(Words(int(pages[group[0]]) * PAGE, whole.ravel()))
    return found


class Surveyor:
    def __init__(self, inference: Inference) -> None:
        self._inference, self._checkpoints = inference, inference.checkpoints
        self._tracee, self._memory = inference.tracee, inference.tracee.memory

    def walk(
        self, start: Stop, route: Sequence[Stop], depth: int = 0, opening: Piece | None = None, most: float = math.inf
    ) -> list[Step]:
        """The steps from the mark to the end of a route, or none if they are too many.

        The route is one call or loop if that is being opened.
        """
        walker, at, pending, steps = self._inference.walker, start, list(route), list[Step]()
        self._checkpoints.restore()
        if opening is not None:
            at, piece = walker.into(start, opening)
            steps += [Step(start, at, Piece("straight", stores=False), depth)] * (at != start)
        else:
            piece = walker.ahead(start, inside=True)
        while pending and len(steps) < most:
            steps.append(Step(at, at := walker.over(piece), piece, depth))
            pending = pending[at == pending[0] :]
            piece = walker.ahead(at)
        walker.close_loop(start.counter)
        return [] if pending else steps

    def survey(self, steps: Sequence[Step], current: list[Words]) -> list[Step]:
        """From the mark, at which `current` are the words that depend on the input. The mark moves to the end."""
        surveyed, route = list[Step](), list[Step]()
        self._checkpoints.restore()
        for step in steps:
            route.append(step)
            if len(route) == 1 and not step.piece.stores:
                self._inference.follow([step.end])
                surveyed.append(route.pop())
                continue
            if len(route) == 1:
                self._checkpoints.mark()
            try:
                step = self._one(replace(step, start=route[0].start), current)
            except StrayedError:  # its end depends on the data, so it becomes a part of the next step
                if step is steps[-1] or len(route) > MAX_SPLITS:
                    raise
                continue
            dead = self._dead()
            current = [words.without(step.clobbers) for words in current]
            current = [w for w in (*current, *step.writes) if w and self._memory.room(w.start) >= len(w.mask)]
            current = [words for words in current if not any(words.start in span for span in dead)]
            surveyed.append(step)
            route.clear()
        self._checkpoints.mark()
        return surveyed

    def _dead(self) -> list[range]:
        """What lies below the main thread's stack pointer, and all of the other threads' stacks."""
        spans = []
        for number, thread in self._tracee.threads().items():
            top, own = thread.registers.rsp, thread.registers.fs_base
            stop = top - RED_ZONE if number == self._tracee.pid else own + PAGE // 2 if 0 < own - top < 1 << 24 else top
            spans.append(range(getattr(self._memory.holder(top), "start", top), stop))
        return spans

    def _trial(self, step: Step, contents: Contents, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which words of the pages changed, and what they hold afterwards."""
        self._inference.replay(contents, ())
        before = self._memory.pages(pages)
        self._inference.follow([step.end])
        after = self._memory.pages(pages)
        return before != after, after

    def _one(self, step: Step, current: list[Words]) -> Step:
        """It leaves the process at the step's end, with the contents that it really has."""
        self._inference.replay(_filled(current, LOUD), ())
        registers, filled = self._tracee.registers(), self._checkpoints.written()
        given = self._memory.pages(filled)
        self._inference.follow([step.end])
        pages, dead = np.union1d(filled, self._checkpoints.written()), self._dead()
        loud = self._memory.pages(pages)
        self._checkpoints.restore(drop=True)
        before = self._memory.pages(pages)
        self._inference.follow([step.end])
        plain, touched = self._memory.pages(pages), self._checkpoints.written()
        also = self._alive(before != plain, pages, dead)
        before[np.searchsorted(pages, filled)] = given
        changed, sign = self._alive(before != loud, pages, dead), 1
        if not changed.any() and step.piece.kind != "call":  # a few words, which a ReLU left as they were
            sign, (changed, loud) = -1, self._trial(step, _filled(current, -LOUD), pages)
            self._inference.replay([], [step.end])
        kept = changed.any(1) | np.isin(pages, touched)
        pages, loud, plain, changed = (
            pages[kept],
            loud[kept],
            plain[kept],
            self._alive(changed[kept], pages[kept], dead),
        )
        step = replace(step, clobbers=tuple(_segments(pages, changed | also[kept])))
        telling = changed & (plain != loud)
        if telling.any():
            telling &= _could_be_floats(plain, loud) & (self._trial(step, [], pages)[1] == plain)
        if not telling.any():
            return step
        if len(dead) > 1 and (crowded := telling.sum(1) >= FEW).any():
            telling[~crowded] = False
        # The newest values come first, and before them those that an argument points to.
        arguments = [getattr(registers, name) for name in ARGUMENTS]
        reads, last = list[Words](), plain[telling]
        for words in sorted(reversed(current), key=lambda w: not any(w.start <= a < w.stop for a in arguments)):
            self._inference.replay(_filled([*reads, words], sign * LOUD), [step.end])
            result = self._memory.pages(pages)[telling]
            if (result != last).any():
                reads.append(words)
                last = result
            if (result == loud[telling]).all():
                break
        step = self._with_writes(replace(step, reads=tuple(reads)), pages, dead)
        self._checkpoints.restore(drop=True)
        self._inference.follow([step.end])
        return step

    def _with_writes(self, step: Step, pages: np.ndarray, dead: list[range]) -> Step:
        pages = np.unique(np.concatenate([pages, *_pages_of(step.reads)]))
        runs = [self._trial(step, _filled(step.reads, scale), pages) for scale in (LOUD, -LOUD, QUIET, QUIET)]
        (up, down, quiet, again), changed = [after for _, after in runs], runs[0][0] | runs[1][0] | runs[2][0]
        restless = quiet != again
        varying = ((up != down) | (up != quiet)) & ~restless & _could_be_floats(up, down, quiet)
        segments = _segments(pages, self._alive(changed & varying, pages, dead))
        writes = [part for words in segments for part in self._split(_completed(words, step.reads))]
        if len(dead) > 1 and any(len(words) < FEW for words in writes):
            for scale, expected in [(LOUD, up), (-LOUD, down), (QUIET, quiet)] * REPEATS:
                restless |= self._trial(step, _filled(step.reads, scale), pages)[1] != expected
            near = [Words.run(w.start - 4 * FEW, len(w.mask) + 2 * FEW) for w in writes]
            noisy = _segments(pages, restless)
            writes = [w for w, around in zip(writes, near, strict=True) if len(w) >= FEW or not around.overlaps(noisy)]
        return replace(step, writes=tuple(writes), clobbers=(*step.clobbers, *writes))

    @staticmethod
    def _alive(mask: np.ndarray, pages: np.ndarray, dead: list[range]) -> np.ndarray:
        for span in dead:
            mask[(pages >= span.start // PAGE) & (pages < span.stop // PAGE)] = False
            mask[pages == span.stop // PAGE, : span.stop % PAGE // 4] = False
        return mask

    def _split(self, words: Words) -> list[Words]:
        """Padding is one number throughout. Any other gap, such as an allocator's header, parts two tensors."""
        if len(words) == len(words.mask):
            return [words]
        if self._memory.room(words.start) < len(words.mask):
            cut = self._memory.room(words.start)
            return [Words(words.start, words.mask[:cut]), *self._split(Words(words.start + 4 * cut, words.mask[cut:]))]
        span, gap = self._memory.read(words.start, len(words.mask)), ~words.mask
        cuts = np.flatnonzero(gap[1:] & gap[:-1] & (span[1:] != span[:-1]))
        cuts = cuts[np.unique(np.searchsorted(words.offsets, cuts), return_index=True)[1]].tolist()
        bounds = [0, *(cuts if len(cuts) <= MAX_SPLITS else []), len(span)]
        return [Words(words.start + 4 * a, words.mask[a:b]) for a, b in zip(bounds, bounds[1:], strict=False)]


def _could_be_floats(*runs: np.ndarray) -> np.ndarray:
    """Not small integers, and not pointers, whose upper half is one."""
    normal = np.logical_or.reduce([run & 0x7F80_0000 != 0 for run in runs])
    pointer = np.logical_or.reduce([(run[:, 1::2] >= 0x5500) & (run[:, 1::2] < 0x8000) for run in runs])
    normal[:, ::2] &= normal[:, 1::2] | ~pointer
    return normal


def _completed(words: Words, reads: Sequence[Words]) -> Words:
    """A step that works in place has written all of its tensor, even where it added zero."""
    covered = [r for r in reads if 2 * (min(r.stop, words.stop) - max(r.start, words.start)) > r.stop - r.start]
    return Words.union([words, *(read for read in covered if words.overlaps([read]))])
