"""Formulas of one element of an integer input: a token's place in a table, or a mask that a float kernel applies.

Such a formula is evaluated, so how the compiler spelt it does not matter.
"""

from __future__ import annotations

import numpy as np

from btdsec.graph.ir import Graph, Tensor
from btdsec.graph.runtime import evaluate
from btdsec.raising.operators.masks import BOOL, functions_of
from btdsec.raising.operators.views import view_of
from btdsec.raising.sampling.sampled_tensor import Mismatch, Sampled, require
from btdsec.raising.sampling.scope import Scope
from btdsec.tracer.summary.formulas.formula import Formula, Term
from btdsec.tracer.symbolic.arithmetic import OPERATIONS, compute, to_bits, to_float

WORD = 0xFFFF_FFFF
TRIED = np.array([0, 1, 2, 3, -1, -2, 100, -100, 1 << 20, 1 << 32])
_UNKNOWN = "it computes an index in an unknown way"


def is_of_integers(item: Formula | Term, scope: Scope) -> bool:
    """Whether the first thing that it reads is a tensor of integers or booleans."""
    return any(r.address <= item.anchor < r.end and r.placed.tensor.dtype.kind != "f" for r in scope.regions)


def tabulated(item: Formula | Term, scope: Scope, values: np.ndarray) -> tuple[int, np.ndarray]:
    """The flat index of the one element that it reads, and its bits when that element has each of these values."""
    region = scope.region(item.anchor)
    dtype, read, done = region.placed.buffer.dtype, set(), dict[Formula, np.ndarray]()

    def of_read(address: int) -> np.ndarray:
        byte = (address - region.address) % dtype.itemsize
        read.add(address - byte)
        return to_bits(values) if dtype.kind == "f" else values >> 8 * byte & WORD

    def of_term(term: Term) -> np.ndarray:
        require(term.op in OPERATIONS or term.op in ("shared", "gather"), _UNKNOWN)
        operands = [of_formula(arg) for arg in term.args]
        if term.op == "gather":
            bits, known = scope.constants.read(operands[0], 4)
            require(known.all(), _UNKNOWN)
            return bits
        is_plain = len(operands) == 1 and term.op in ("shared", "fmax", "fmin")
        return operands[0] if is_plain else compute(term.op, *operands)

    def of_formula(formula: Formula) -> np.ndarray:
        if formula.bits is not None:
            return np.full(len(values), formula.bits)
        if formula not in done:
            parts = [*map(of_read, formula.addresses.tolist()), *[of_term(term) for term, _ in formula.terms]]
            weights = [*formula.weights, *[weight for _, weight in formula.terms]]
            if weights != [1] or formula.bias:
                parts = [to_bits(formula.bias + sum(w * to_float(p) for w, p in zip(weights, parts, strict=True)))]
            done[formula] = parts[0]
        return done[formula]

    bits = of_term(item) if isinstance(item, Term) else of_formula(item)
    require(len(read) == 1, _UNKNOWN)
    return int(region.indices(np.array([read.pop()]))[0]), bits


def number(sampled: Sampled[Term], scope: Scope) -> Tensor:
    """An integer that is converted to a float, or that chooses between two floats."""
    return _lifted(sampled, scope, is_condition=False)


def condition(sampled: Sampled[Formula], scope: Scope) -> Tensor:
    return _lifted(sampled, scope, is_condition=True)


def _lifted(sampled: Sampled[Term] | Sampled[Formula], scope: Scope, *, is_condition: bool) -> Tensor:
    source = scope.region(sampled.values[0].anchor).placed.tensor
    values = TRIED[:2] if source.dtype == BOOL else TRIED.astype(source.dtype).astype(np.int64)
    bits = tabulated(sampled.values[0], scope, values)[1]

    def element(item: Formula | Term) -> int:
        index, own = tabulated(item, scope, values)
        require(np.array_equal(own, bits), "its elements are not all computed alike")
        return index

    expected = bits != 0 if is_condition else to_float(bits)
    off, on, trial = np.array(expected[0]), np.array(expected[1]), Tensor("Input", (), (1, 1), {}, source.dtype)
    if off != on:
        moved = view_of(source, sampled.map(element))
        for tried, candidate in zip(functions_of(trial, off, on), functions_of(moved, off, on), strict=True):
            if np.allclose(evaluate(Graph((trial,), (tried,)), [values])[0].ravel(), expected, 1e-6, 0):
                return candidate
    raise Mismatch("it does integer arithmetic on its data, as a quantised model does")
