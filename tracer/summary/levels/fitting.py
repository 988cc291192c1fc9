"""Finds the rescaling, the clamp or the table that has the same values as some integer code.

The code is evaluated, so how a compiler spelt it does not matter. A candidate must agree on both sides of each of its
own steps, beside each constant in the code, and, the first time that such code is seen, at every sum in between.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import chain
from typing import NamedTuple

import numpy as np

from btdsec.tracer.arrays import distinct
from btdsec.tracer.rescaling import SCHEMES, slope
from btdsec.tracer.summary.levels.accumulators import EXACT, low_signed
from btdsec.tracer.summary.levels.expressions import Expressions

ENUMERATED = 1 << 12  # values of a sum that are always tried in full
THOROUGH = 1 << 19  # the same, around the steps, for the first code of its outline
MAX_BIAS = 1 << 28  # a larger constant is a rounding's, which now and then fits as a bias too
MAX_LEVELS, TABLE, WORD = 512, 256, 1 << 32
_REACH = np.unique(np.round(2 ** np.arange(0, 30, 0.25)).astype(np.int64))
GRID = np.concatenate([-_REACH[::-1], [0], _REACH])
Curve = Callable[[np.ndarray], np.ndarray]
Maxima = tuple[tuple[int, ...], ...]


class Domain(NamedTuple):
    """The values that a sum can take."""

    low: int
    high: int
    step: int = 1

    @property
    def size(self) -> int:
        return (self.high - self.low) // self.step + 1

    def every(self) -> np.ndarray:
        return np.arange(self.low, self.high + 1, self.step)

    def nearest(self, points: np.ndarray) -> np.ndarray:
        return self.snapped(np.clip(points, self.low, self.high))

    def snapped(self, points: np.ndarray) -> np.ndarray:
        return distinct((points - self.low) // self.step * self.step + self.low)


class Fit(NamedTuple):
    """clip(scheme(x + bias, multiplier, shift) + zero, low, high). The scheme "affine" only multiplies."""

    scheme: str
    multiplier: int = 1
    shift: int = 0
    bias: int = 0
    zero: int = 0
    low: int | None = None
    high: int | None = None
    table: tuple[int, ...] = ()  # of the scheme "table", from the domain's lowest value on

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if self.table:
            return np.array(self.table)[x + self.bias]
        y = (
            x * self.multiplier
            if self.scheme == "affine"
            else SCHEMES[self.scheme](x + self.bias, self.multiplier, self.shift)
        )
        return y + self.zero if self.low is self.high is None else np.clip(y + self.zero, self.low, self.high)

    def within(self, domain: Domain) -> Fit:
        """Without a bound that no value of the domain passes. Lanes differ in what they would do to other values."""
        lowest, highest = self._replace(low=None, high=None)(np.array(domain[:2])).tolist()
        return self._replace(
            low=None if self.low is None or lowest >= self.low else self.low,
            high=None if self.high is None or highest <= self.high else self.high,
        )

    def saturating(self, width: Width) -> Fit:
        """With its type's bound in place of a missing one, so that all channels of a layer are alike."""
        if width.bits != 8 or not self.shift or self.low is self.high is None:
            return self
        low = -128 * width.signed
        return self._replace(
            low=low if self.low is None else self.low, high=low + 255 if self.high is None else self.high
        )

    @property
    def slope(self) -> float:
        return self.multiplier if self.scheme == "affine" else slope(self.scheme, self.multiplier, self.shift)


class Addends(NamedTuple):
    """first(a) + second(b) + constant, in so many low bits. The first two are expressions."""

    first: int
    second: int
    constant: int
    bits: int


class Width(NamedTuple):
    """How the low bits of a machine value are read."""

    bits: int
    signed: bool = True

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return low_signed(values, self.bits) if self.signed else values & (1 << self.bits) - 1


WIDTHS = (Width(EXACT), Width(32), Width(16), Width(8), Width(8, False), Width(16, False))


class Fitter:
    def __init__(self, expressions: Expressions) -> None:
        self.expressions = expressions
        self._fits: dict[tuple, Fit | None] = {}
        self._extremes: dict[tuple, tuple[str, int] | None] = {}
        self._addends: dict[tuple, Addends | None] = {}
        self._outlines: set[tuple] = set()
        self.bounds = {-1, 0, 1, -129, -128, -127, 126, 127, 128, 255, 256}  # that a clamp or a rounding may test for
        self._schemes = list(SCHEMES)
        self._preferred = {"affine"}
        self.revisions = 0  # how often it has withdrawn its fits, and so the formulas that were made of them
        self.nearest: tuple[float, str] = (math.inf, "")  # how the best of the failed candidates differed

    def fit(self, number: int, domain: Domain, width: Width) -> Fit | None:
        if (key := (number, domain, width)) not in self._fits:
            with np.errstate(all="ignore"):
                self._fits[key] = self._fit(*key)
        return self._fits[key]

    def table(self, number: int, domain: Domain, width: Width) -> Fit | None:
        if domain.high - domain.low >= TABLE:
            return None
        values = width(self.expressions.evaluate(number, [np.arange(domain.low, domain.high + 1)]))
        return Fit("table", bias=-domain.low, table=tuple(values.tolist()))

    def extreme(self, number: int, domains: tuple[Domain, ...], maxima: Maxima = ()) -> tuple[str, int] | None:
        """fmax or fmin, and in how many bits, if a function of several levels is either.

        With `maxima`, the domains are those of other levels, and each variable is the maximum of some of them.
        """
        if (key := (number, domains, maxima)) not in self._extremes:
            levels = _combinations(domains)
            points = [reduce(np.maximum, [levels[place] for place in own]) for own in maxima] or levels
            values = self.expressions.evaluate(number, points)
            options = ((op, width.bits) for op, function in (("fmax", np.maximum), ("fmin", np.minimum))
                       for width in WIDTHS if (width(values) == reduce(function, points)).all())  # fmt: skip
            self._extremes[key] = next(options, None)
        return self._extremes[key]

    def addends(self, number: int, domains: tuple[Domain, ...]) -> Addends | None:
        """The parts of a function of two sums, if it is a sum in 32 bits or all. Compilers mix the parts' steps."""
        if (key := (number, domains)) not in self._addends:
            a, b = _combinations(domains)
            values = self.expressions.evaluate(number, [a, b])
            rest, constant = values - values[:, :1] - values[:1] + values[0, 0], -int(low_signed(values[0, 0], 32))
            f, g = (self.expressions.fixed(number, *held) for held in ((1, int(b[0, 0])), (0, int(a[0, 0]))))
            is_exact = not rest.any() and (values == low_signed(values, 32)).all()
            found = Addends(f, g, constant, EXACT if is_exact else 32)
            self._addends[key] = None if low_signed(rest, 32).any() else found
        return self._addends[key]

    def _fit(self, number: int, domain: Domain, width: Width) -> Fit | None:
        def curve(x: np.ndarray) -> np.ndarray:
            return width(self.expressions.evaluate(number, [x]))

        constants = sorted({*self.expressions.constants(number)})
        words = distinct(low_signed(np.array([0, *constants], np.int64), 32))
        near = np.add.outer(np.append(words, -words), [-1, 0, 1]).ravel()
        points = domain.every() if domain.size <= ENUMERATED else domain.nearest(np.append(GRID, near))
        values = curve(points)
        # Between the values that occur, code that uses their low bits being zero may give anything.
        lattices = [Domain(0, 0), domain][: 1 + (domain.step > 1)]
        for fit in chain(_lines(points, values), *(self._candidates(curve, own, constants) for own in lattices)):
            if self._holds(fit, points, values) and (
                domain.size <= ENUMERATED or self._steps_hold(fit, number, curve, domain)
            ):
                ends = [end - offset for end in (fit.low, fit.high) if end is not None for offset in (0, fit.zero)]
                self.bounds.update(end + step for end in ends for step in (-1, 0, 1))
                self._prefer(fit.scheme)
                return fit
        return None

    def _prefer(self, scheme: str) -> None:
        """A channel that fits several schemes takes its layer's. Those that were fitted before it showed are redone."""
        if scheme in self._schemes:
            self._schemes.insert(0, self._schemes.pop(self._schemes.index(scheme)))
        if scheme not in self._preferred:
            self._preferred.add(scheme)
            kept = {key: fit for key, fit in self._fits.items() if not fit or fit.scheme not in SCHEMES}
            self._fits, self.revisions = kept, self.revisions + (len(kept) < len(self._fits))

    def _candidates(self, curve: Curve, lattice: Domain, constants: list[int]) -> Iterator[Fit]:
        x, y = _monotonic(grid := lattice.snapped(GRID), curve(grid))
        if len(y) < 4 or y[0] == y[-1]:
            return
        low, high = (int(y[end]) if y[end] == y[inner] else None for end, inner in ((0, 1), (-1, -2)))
        x = lattice.snapped(np.linspace(x[y == y[0]][-1], x[y == y[-1]][0], 96).astype(np.int64))
        y = curve(x)
        inside = (y != low) & (y != high)
        x, y = x[inside], y[inside]
        if len(x) < 2 or not 0 < int(y[-1]) - int(y[0]) < WORD:
            return
        for scheme in list(self._schemes):
            for multiplier, shift, bias in _parameters(scheme, (y[-1] - y[0]) / (x[-1] - x[0]), constants):
                zeros = y - SCHEMES[scheme](x + bias, multiplier, shift)
                if np.ptp(zeros) <= 1:
                    yield Fit(scheme, multiplier, shift, bias, int(np.median(zeros)), low, high)

    def _steps_hold(self, fit: Fit, number: int, curve: Curve, domain: Domain) -> bool:
        if abs(fit.zero) >= WORD:
            return False
        first, last = fit(np.array([domain.low, domain.high])).tolist()
        levels = distinct(np.linspace(first, last + 1, MAX_LEVELS).round())
        steps = (
            np.round(np.subtract.outer(levels - fit.zero, [0, 0.5]).ravel() / (fit.slope or 1)).astype(np.int64)
            - fit.bias
        )
        points = np.add.outer(steps, np.arange(-3, 3)).ravel()
        outline = self.expressions.outline(number), fit.scheme
        if outline not in self._outlines and fit.scheme != "affine":
            reach = min(int(np.ptp(steps)), THOROUGH // 2)
            points = np.append(points, int(steps.mean()) + np.arange(-reach, reach))
        points = np.clip(points, domain.low, domain.high) if domain.step == 1 else domain.nearest(points)
        holds = self._holds(fit, points, curve(points))
        self._outlines.update([outline] * holds)
        return holds

    def _holds(self, fit: Fit, points: np.ndarray, values: np.ndarray) -> bool:
        own = fit(points)
        wrong = np.flatnonzero(own != values)
        if len(wrong) and fit.scheme != "affine" and len(wrong) / len(points) < self.nearest[0]:
            shown = ", ".join(f"{points[i]} gives {values[i]} and not {own[i]}" for i in wrong[:3])
            self.nearest = len(wrong) / len(points), f"the nearest is {fit.scheme!r}, but the accumulator {shown}"
        return not len(wrong)


def _combinations(domains: tuple[Domain, ...]) -> list[np.ndarray]:
    """All pairs of two variables' values. For more, random ones, of which half lie close together and often tie."""
    values = [own.every() if own.size <= TABLE else own.nearest(GRID) for own in domains]
    if len(values) == 2:
        return [values[0][:, None], values[1][None]]
    rng = np.random.default_rng(0)
    centres = rng.choice(values[0], ENUMERATED)
    close = (np.clip(centres + rng.integers(-2, 3, ENUMERATED), own[0], own[-1]) for own in values)
    return [np.append(rng.choice(own, ENUMERATED), near) for own, near in zip(values, close, strict=True)]


def _lines(x: np.ndarray, y: np.ndarray) -> Iterator[Fit]:
    """The line with a whole slope, cut off where the values stay level, that the middle values lie on."""
    if (y == y[0]).all():
        yield Fit("affine", 0, zero=int(y[0]))
        return
    inside = np.flatnonzero((y != y[0]) & (y != y[-1]))
    first, last = (inside[0], inside[-1]) if len(inside) > 1 else (0, len(y) - 1)
    factor, rest = divmod(int(y[last] - y[first]), int(x[last] - x[first]))
    if factor and not rest:
        line = Fit("affine", factor, zero=int(y[first]) - factor * int(x[first]))
        ideal = line(x)
        yield line._replace(
            low=int(y.min()) if ideal.min() < y.min() else None, high=int(y.max()) if ideal.max() > y.max() else None
        )


def _monotonic(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rising stretch around zero. Beyond it something has overflowed, on sums that never occur."""
    falls, middle = np.flatnonzero(np.diff(y) < 0), len(x) // 2
    start, stop = falls[falls < middle].max(initial=-1) + 1, falls[falls >= middle].min(initial=len(x) - 1) + 1
    return x[start:stop], y[start:stop]


def _parameters(scheme: str, measured: float, constants: list[int]) -> Iterator[tuple[int, int, int]]:
    """The multipliers, shifts and biases that give about this slope."""
    if scheme in ("divide", "truncate"):
        divisors = {round(1 / measured), *(n for c in constants for n in (c, 2 * c, 2 * c + 1))}
        likely = [n for n in sorted(divisors) if n > 1 and abs(n * measured - 1) < 0.05]
        yield from ((n, 0, bias) for bias in (0, *(c for c in constants if abs(c) < WORD // 2)) for n in likely)
        return
    factors = [c for c in constants if 1 << 8 < c < 1 << 48 and c & c - 1] + [c for c in constants if c == 1 << 30]
    for multiplier in [*factors, 1] if scheme == "single" else factors:
        total = round(math.log2(multiplier / measured))
        shift = total - 31 * scheme.startswith("double")
        if 0 <= shift < 63 and abs(multiplier / 2.0**total / measured - 1) < 0.05:
            # A bare shift's rounding constant is most often a part of the sum already.
            halves = [0] if multiplier > 1 else [1 << shift >> 1, 0]
            products = (divmod(c - half, multiplier) for c in constants for half in (1 << 30, 1 << total >> 1))
            added = [0, *constants, *(bias for bias, rest in products if not rest and multiplier > 1)]
            biases = dict.fromkeys((bias + WORD // 2) % WORD - WORD // 2 - half for half in halves for bias in added)
            yield from ((multiplier, shift, bias) for bias in biases if abs(bias) < MAX_BIAS)
