"""Finds the maximum that a tangle of comparisons comes to. Jump threading makes one of a ReLU and a pool."""

from __future__ import annotations

from functools import lru_cache, reduce
from typing import Any

import numpy as np

from btdsec.tracer.summary.formulas.formula import Formula

FUNCTIONS: dict[str, Any] = {
    "select": np.where,
    "flt": np.less,
    "fle": np.less_equal,
    "fmax": np.maximum,
    "fmin": np.minimum,
}
ALL_ORDERS = 4  # operands that are tried in every order; more are tried in random ones
TRIALS, MAX_STEPS = 1 << 13, 256
Steps = tuple[tuple[str, tuple[int, ...]], ...]  # an operation and its operands' positions; "x" or "0" for a leaf


def _is_tangle(formula: Formula) -> bool:
    if term := formula.matches("select"):
        return any(arm.matches("select", "fmax", "fmin") for arm in term.args[1:])
    return bool((term := formula.matches("fmax", "fmin")) and any(arg.matches("select") for arg in term.args))


@lru_cache(1024)
def _extreme_of(steps: Steps) -> str | None:
    count = sum(op == "x" for op, _ in steps)
    if count <= ALL_ORDERS:
        draws = np.indices([2 * count + 1] * count, np.int8).reshape(count, -1) - count
    else:
        draws = np.random.default_rng(0).integers(-count, count + 1, (count, TRIALS), np.int8)
        draws[:, ::2] -= draws[:, ::2].max(0) - np.arange(TRIALS // 2) % 3 + 1  # the largest near zero
    columns, values = iter(draws), list[np.ndarray]()
    for op, operands in steps:
        args = [values[position] for position in operands]
        if op in ("x", "0"):
            values.append(next(columns) if op == "x" else 0 * draws[0])
        else:
            values.append(np.where(*args) if op == "select" else reduce(FUNCTIONS[op], args))
    leaves = np.array([value for value, (_, operands) in zip(values, steps, strict=True) if not operands])
    return next(
        (op for op, end in (("fmax", leaves.max(0)), ("fmin", leaves.min(0))) if (values[-1] == end).all()), None
    )


def untangled(formula: Formula) -> tuple[str, list[Formula]] | None:
    """fmax or fmin and its operands, if the formula only compares those with each other and with zero to pick it."""
    if not _is_tangle(formula):
        return None
    positions: dict[Formula, int] = {}
    steps: list[tuple[str, tuple[int, ...]]] = []

    def visit(part: Formula) -> int:
        if part not in positions and len(steps) < MAX_STEPS:
            term = part.matches(*FUNCTIONS)
            leaf = "x" if part.bits is None else "other" if part.bias else "0"
            steps.append((term.op, tuple(map(visit, term.args))) if term else (leaf, ()))
            positions[part] = len(steps) - 1
        return positions.get(part, 0)

    visit(formula)
    if len(steps) >= MAX_STEPS or ("other", ()) in steps or not (op := _extreme_of(tuple(steps))):
        return None
    return op, [part for part, position in positions.items() if not steps[position][1]]
