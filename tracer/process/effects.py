"""Which words one step reads and writes, found by replaying it on other contents.

Only words that depend on the input count. Weights, padding and a library's own state stay as they are in every
replay, so nothing needs to know where they lie.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from btdsec.tracer.noise import noise
from btdsec.tracer.process.inference import Inference
from btdsec.tracer.process.pages import could_be_floats, covering, outside, segments
from btdsec.tracer.process.ptrace import ARGUMENTS
from btdsec.tracer.process.tracee import Stop
from btdsec.tracer.process.walk import Piece
from btdsec.tracer.process.words import Words

LOUD, QUIET = 1024, 1 / 8  # far beyond any bias; and short of saturating anything
MAX_SPLITS = 16  # more gaps than that, and the words are one tensor that is interleaved with another
XMM0, XMM = slice(40, 44), slice(40, 104)  # words of the saved vector state
# A thread pool's state differs between runs by timing alone. So a few words count only if they, and their
# neighbours, come out the same in this many more rounds.
FEW, REPEATS = 32, 2


@dataclass(frozen=True, eq=False)
class Step:
    start: Stop
    end: Stop
    piece: Piece
    depth: int = 0  # the calls and loops that were opened to reach it
    reads: tuple[Words, ...] = ()
    writes: tuple[Words, ...] = ()
    clobbers: tuple[Words, ...] = ()  # all that it changes, whether or not that depends on the input
    continues: bool = False  # it uses data that an earlier step left in a register


class Effects:
    """The checkpoints' mark must lie at the step's start."""

    def __init__(self, inference: Inference, step: Step, current: Sequence[Words], carried: np.ndarray | None) -> None:
        """`current` are the words that depend on the input. `carried` is an earlier step's `loud_vectors`."""
        self._inference, self._step, self._current = inference, step, current
        self._tracee, self._memory, checkpoints = inference.tracee, inference.tracee.memory, inference.checkpoints
        self._begin(current, LOUD, carried)
        self._registers, entered, filled = self._tracee.registers(), self._tracee.vectors(), self._memory.written()
        given = self._memory.pages(filled)
        inference.follow([step.end])
        pages, self._dead = np.union1d(filled, self._memory.written()), self._tracee.dead_stacks()
        loud, self.loud_vectors = self._memory.pages(pages), self._tracee.vectors()
        checkpoints.restore(drop=True)
        before = self._memory.pages(pages)
        inference.follow([step.end])
        plain, self._plain_vectors = self._memory.pages(pages), self._tracee.vectors()
        touched, changed = np.isin(pages, self._memory.written()), self._alive(pages, before != plain)
        before[np.searchsorted(pages, filled)] = given
        loudly, self._scale, self._replayed = self._alive(pages, before != loud), LOUD, False
        if not loudly.any() and step.piece.kind != "call":  # a few words, which a ReLU left as they were
            self._scale, (loudly, loud) = -LOUD, self._trial(current, -LOUD, pages, carried)
        kept = loudly.any(1) | touched
        self._pages, self._loud, self._plain, self._changed = (
            pages[kept],
            loud[kept],
            plain[kept],
            (loudly | changed)[kept],
        )
        self._clobbers = tuple(segments(self._pages, self._changed))
        self._loaded = np.zeros(len(entered), bool)
        results = XMM0 if step.piece.kind == "call" else XMM
        self._loaded[results] = ((self.loud_vectors != entered) & (self.loud_vectors != self._plain_vectors))[results]

    def _begin(self, values: Sequence[Words], scale: float, vectors: np.ndarray | None = None) -> None:
        """The same words always get the same numbers."""
        self._inference.replay([(w, noise(len(w), w.start // 4) * np.float32(scale)) for w in values], ())
        self._replayed = True
        if vectors is not None:
            self._tracee.set_vectors(vectors)

    def _trial(
        self, values: Sequence[Words], scale: float, pages: np.ndarray, vectors: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which words of the pages changed, and what they hold afterwards."""
        self._begin(values, scale, vectors)
        before = self._memory.pages(pages)
        self._inference.follow([self._step.end])
        after = self._memory.pages(pages)
        return self._alive(pages, before != after), after

    def _alive(self, pages: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return outside(self._dead, pages, mask)

    def step(self) -> Step:
        """It leaves the process at the step's end, with the contents that it really has."""
        step, pages = replace(self._step, clobbers=self._clobbers), self._pages
        telling = self._changed & (self._plain != self._loud)
        if telling.any():
            telling &= could_be_floats(self._plain, self._loud) & (self._trial([], 0, pages)[1] == self._plain)
        if len(self._dead) > 1 and (crowded := telling.sum(1) >= FEW).any():
            telling[~crowded] = False
        if telling.any():
            reads, complete = self._reads(
                lambda: self._memory.pages(pages)[telling], self._plain[telling], self._loud[telling]
            )
            writes = self._writes(reads, telling & (not complete))
            step = replace(step, reads=reads, writes=writes, clobbers=(*step.clobbers, *writes), continues=not complete)
        elif (loaded := self._loaded).any():
            ends = (self._plain_vectors[loaded], self.loud_vectors[loaded])
            step = replace(step, reads=self._reads(lambda: self._tracee.vectors()[loaded], *ends)[0])
        if self._replayed:
            self._inference.checkpoints.restore(drop=True)
            self._inference.follow([step.end])
        return step

    def _reads(
        self, result: Callable[[], np.ndarray], plain: np.ndarray, loud: np.ndarray
    ) -> tuple[tuple[Words, ...], bool]:
        """And whether they account for the loud result. What an argument points to comes first, then the newest."""
        arguments, reads = [getattr(self._registers, name) for name in ARGUMENTS], list[Words]()
        for words in sorted(reversed(self._current), key=lambda w: not any(w.start <= a < w.stop for a in arguments)):
            self._begin([*reads, words], self._scale)
            self._inference.follow([self._step.end])
            if not np.array_equal(now := result(), plain):
                reads, plain = [*reads, words], now
            if np.array_equal(now, loud):
                return tuple(reads), True
        return tuple(reads), False

    def _writes(self, reads: Sequence[Words], known: np.ndarray) -> tuple[Words, ...]:
        pages = covering(self._pages, reads)
        runs = [self._trial(reads, scale, pages) for scale in (LOUD, -LOUD, QUIET, QUIET)]
        (up, down, quiet, again), changed = [after for _, after in runs], runs[0][0] | runs[1][0] | runs[2][0]
        restless = quiet != again
        written = changed & ((up != down) | (up != quiet)) & ~restless & could_be_floats(up, down, quiet)
        written[np.isin(pages, self._pages)] |= known
        writes = [part for words in segments(pages, written) for part in self._split(_completed(words, reads))]
        if len(self._dead) > 1 and any(len(words) < FEW for words in writes):
            for scale, expected in [(LOUD, up), (-LOUD, down), (QUIET, quiet)] * REPEATS:
                restless |= self._trial(reads, scale, pages)[1] != expected
            noisy = segments(pages, restless)
            around = [Words.run(words.start - 4 * FEW, len(words.mask) + 2 * FEW) for words in writes]
            writes = [w for w, near in zip(writes, around, strict=True) if len(w) >= FEW or not near.overlaps(noisy)]
        return tuple(writes)

    def _split(self, words: Words) -> list[Words]:
        """Padding is one number throughout. Any other gap, such as an allocator's header, parts two tensors."""
        if len(words) == len(words.mask):
            return [words]
        if 0 < (room := self._memory.room(words.start)) < len(words.mask):
            return [
                Words(words.start, words.mask[:room]),
                *self._split(Words(words.start + 4 * room, words.mask[room:])),
            ]
        span, gap = self._memory.read(words.start, len(words.mask)), ~words.mask
        cuts = np.flatnonzero(gap[1:] & gap[:-1] & (span[1:] != span[:-1]))
        cuts = cuts[np.unique(np.searchsorted(words.offsets, cuts), return_index=True)[1]]
        edges = np.flatnonzero(np.diff(words.mask)) + 1
        if len(edges) == 2 and (edges[0] % (edges[1] - edges[0]) or len(span) % (edges[1] - edges[0])):
            cuts = edges[:1]  # one gap, and not a channel whose weights are all zero
        bounds = [0, *(cuts.tolist() if len(cuts) <= MAX_SPLITS else []), len(span)]
        return [Words(words.start + 4 * start, words.mask[start:stop]) for start, stop in pairwise(bounds)]


def _completed(words: Words, reads: Sequence[Words]) -> Words:
    """A step that works in place has written all of its tensor, even where it added zero."""
    covered = [r for r in reads if 2 * (min(r.stop, words.stop) - max(r.start, words.start)) > r.stop - r.start]
    return Words.union([words, *(read for read in covered if words.overlaps([read]))])
