"""Formulas whose values are whole numbers, each with the values that it can take, and the arithmetic on them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from btdsec.tracer.summary.formulas.formula import Formula, Formulas
from btdsec.tracer.summary.formulas.identities import simplified
from btdsec.tracer.summary.levels.bounds import whole_bounds
from btdsec.tracer.summary.levels.fitting import ENUMERATED, Domain, Fit

INT16, INT32 = 1 << 15, 1 << 31
LARGE_FLOATS = {0x4B00_0000: 1, 0x5300_0000: 1 << 16}  # their bits, and what the last of those is worth


class Whole(NamedTuple):
    """A formula whose values are whole numbers."""

    formula: Formula
    domain: Domain


class Wholes:
    def __init__(self, make: Formulas) -> None:
        self._make = make
        self.reaches: dict[Whole, Domain] = {}  # of the sums of rescaled levels, before they were widened

    def number(self, number: int) -> Whole:
        return Whole(self._make.whole(number), Domain(number, number))

    def truncated(self, formula: Formula) -> Whole:
        if same := self._requantised(formula):
            return same
        is_whole, low, high = whole_bounds(formula)
        domain = Domain(math.trunc(max(low, -INT32)), math.trunc(min(high, INT32 - 1)))
        return Whole(formula if is_whole else self._make.of("trunc", formula), domain)

    def _requantised(self, formula: Formula) -> Whole | None:
        """The level itself, if the formula makes a real number of it and rounds that back under the same scale."""
        _, lowest, highest = whole_bounds(formula)
        while (clamp := formula.matches("fmin", "fmax")) and len(clamp.args) == 2 and clamp.args[1].bits is not None:
            formula = clamp.args[0]
        if len(formula.addresses) or [(term.op, weight) for term, weight in formula.terms] != [("rint", 1)]:
            return None
        (real,) = formula.terms[0][0].args
        if len(real.terms) == 1 and not len(real.addresses) and real.terms[0][0].op == "shared":
            real = self._make.combined(real.bias, [(real.terms[0][0].args[0], real.terms[0][1])])
        weights, bias = [*real.weights, *[weight for _, weight in real.terms]], round(real.bias) + formula.bias
        if len(weights) != 1 or abs(weights[0] - 1) > 1e-6 or abs(real.bias - round(real.bias)) > 1e-3:
            return None
        level = self._make.sum(
            bias, [(term, 1.0) for term, _ in real.terms], real.addresses, np.sign(real.weights), real.origins
        )
        is_read = any(tensor.start <= level.anchor < tensor.stop for tensor in self._make.levels)
        is_whole, low, high = whole_bounds(level) if real.terms else (is_read, *self.reach(level)[:2])
        is_same = is_whole and max(lowest, -INT16) <= low <= high <= min(highest, INT16)
        return Whole(level, Domain(int(low), int(high))) if is_same else None

    def chosen(self, test: Formula, a: Whole, b: Whole) -> Whole:
        formula = simplified(self._make, "select", test, a.formula, b.formula)
        _, low, high = whole_bounds(formula)
        ends = min(a.domain.low, b.domain.low), max(a.domain.high, b.domain.high)
        return Whole(formula, Domain(int(max(low, ends[0])), int(min(high, ends[1]))))

    def sum(self, *parts: Whole) -> Whole:
        total = self._merged(self._make.combined(0, [(part.formula, 1) for part in parts]))
        if total.terms:
            domains = [self.reaches.get(part, part.domain) for part in parts]
            reach = Domain(*(sum(domain[end] for domain in domains) for end in (0, 1)))
            self.reaches[whole := Whole(total, widened(reach))] = reach
            return whole
        return Whole(total, widened(self.reach(total)))  # or each of many partial sums would widen it again

    def reach(self, total: Formula) -> Domain:
        """The values of a weighted sum of levels."""
        ends = np.full(2, total.bias)
        for tensor in self._make.levels:
            weights = total.weights[(total.addresses >= tensor.start) & (total.addresses < tensor.stop)]
            ends += np.sort(np.outer(weights, [tensor.low, tensor.high])).sum(0)
        return Domain(*map(int, ends))

    def _merged(self, total: Formula) -> Formula:
        """With each level read once, where a weights' zero point was multiplied out into a sum of its own."""
        addresses, starts = np.unique(total.addresses, return_index=True)
        if len(addresses) == len(total.addresses) or np.add.reduceat(total.origins >= 0, starts, dtype=int).max() > 1:
            return total
        weights, origins = np.add.reduceat(total.weights, starts), np.maximum.reduceat(total.origins, starts)
        return self._make.sum(total.bias, total.terms, addresses, weights, origins)

    def product(self, a: Whole, b: Whole) -> Whole:
        corners = [x * y for x in a.domain[:2] for y in b.domain[:2]]
        return Whole(simplified(self._make, "fmul", a.formula, b.formula), widened(Domain(min(corners), max(corners))))

    def fitted(self, fit: Fit, x: Whole) -> Whole:
        make = self._make
        if fit.scheme == "affine" and fit.multiplier == 1 and not fit.zero and fit.low is fit.high is None:
            return x
        ends = fit(np.array(x.domain[:2]))
        if fit.table:
            formula = make.of("lookup", x.formula, make.whole(x.domain.low), *map(make.whole, fit.table))
            return Whole(formula, Domain(min(fit.table), max(fit.table)))
        if not fit.multiplier:
            if abs(fit.zero) not in LARGE_FLOATS and x.formula.bits is None:
                self.silence()
            return self.number(fit.zero)
        if fit.scheme == "affine":
            formula = make.combined(fit.zero, [(x.formula, fit.multiplier)])
        else:
            # Scalar code may have merged a shift to the left into the multiplier, where vector code could not.
            gain = math.gcd(fit.multiplier, 1 << (fit.multiplier >> 31).bit_length()) if fit.scheme == "single" else 1
            total, multiplier = make.combined(gain * fit.bias, [(x.formula, gain)]), fit.multiplier // gain
            term = make.term(f"rescale {fit.scheme}", (total, make.whole(multiplier), make.whole(fit.shift)))
            formula = make.sum(float(fit.zero), [(term, 1.0)])
        for op, bound in (("fmax", fit.low), ("fmin", fit.high)):
            formula = formula if bound is None else simplified(make, op, formula, make.whole(bound))
        step = x.domain.step * abs(fit.multiplier) if fit.scheme == "affine" and fit.low is fit.high is None else 1
        return Whole(formula, Domain(int(ends.min()), int(ends.max()), step or 1))

    def silence(self) -> None:
        self._make.silenced.add(self._make.term("flt", (self._make.number(math.pi),)))  # like no formula's own test


def widened(domain: Domain) -> Domain:
    """A large domain rounded up, so that a channel's elements share it whatever padding they meet."""
    if domain.size <= ENUMERATED // 8:
        return domain
    reach = 1 << max(-domain.low, domain.high).bit_length()
    return Domain(-reach, reach - 1) if reach > 1 << 16 else domain
