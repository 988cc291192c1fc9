"""Integer expressions, evaluated over arrays of loop counters.

Nothing is simplified first: division by a magic constant or a fused loop costs nothing to understand.
"""

from __future__ import annotations

import math
import time
from contextvars import ContextVar
from typing import Any

import numpy as np

from btdsec.tracer.errors import LimitError
from btdsec.tracer.summary.arithmetic import INTEGER
from btdsec.tracer.summary.values import Linear, Node, Value

Environment = dict[Any, Any]  # counter -> array; it also keeps what has been evaluated under it
NEVER = -1  # the last iteration of a loop that was not seen to end
MAX_SEARCH = 1 << 24  # iterations tried, over all contexts, to find where a loop without a closed form ends
MAX_STEPS = 1 << 15  # of a recurrence without a closed form
MAX_SECONDS = 120  # of one summary or query; nested loops without closed forms can take exponential time
deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)  # in this thread's processor time


def evaluate(value: Value, env: Environment) -> Any:
    if isinstance(value, int):
        return value
    if isinstance(value, Linear):
        total = env.get(value.terms)
        if total is None:
            total = env[value.terms] = sum([np.multiply(evaluate(node, env), factor) for node, factor in value.terms])
        return total + value.const if value.const else total
    result = env.get(value)
    if result is None:
        special = _SPECIAL.get(value.op)
        result = special(value, env) if special else INTEGER[value.op](*[evaluate(arg, env) for arg in value.args])
        env[value] = result
    return result


def _contexts(variables: frozenset[Node], env: Environment) -> tuple[Environment, np.ndarray, int]:
    """The distinct values of some variables, which of them each position has, and how many there are."""
    if time.thread_time() > deadline.get():
        raise LimitError(f"its irregular loops take more than the limit of {MAX_SECONDS} s to tabulate")
    if not variables:
        return {}, np.zeros((), int), 1
    columns = np.broadcast_arrays(*[env[variable] for variable in variables])
    stacked = np.stack([column.ravel() for column in columns])
    order = np.lexsort(stacked)
    first = np.append(True, (np.diff(stacked[:, order]) != 0).any(0))[: len(order)]
    inverse = np.empty(len(order), int)
    inverse[order] = np.cumsum(first) - 1
    rows = stacked[:, order[first]]
    return dict(zip(variables, rows, strict=True)), inverse.reshape(columns[0].shape), rows.shape[1]


def _last(node: Node, env: Environment) -> np.ndarray:
    """last(i, c): the first i at which c is false."""
    counter, goes_on = node.args
    outer, inverse, count = _contexts(node.free, env)
    found, open_rows, start, width = np.full(count, NEVER), np.arange(count), 0, 16
    while len(open_rows) and start * len(open_rows) < (MAX_SEARCH >> 4 if outer else MAX_SEARCH):
        grid = {variable: column[open_rows, None] for variable, column in outer.items()}
        stops = np.equal(evaluate(goes_on, {**grid, counter: np.arange(start, start + width)}), 0)
        stops = np.broadcast_to(stops, (len(open_rows), width))
        ended = stops.any(1)
        found[open_rows[ended]] = start + stops.argmax(1)[ended]
        open_rows, start, width = open_rows[~ended], start + width, 2 * width
    return found[inverse]


def _recurrence(node: Node, env: Environment) -> np.ndarray:
    """recurrence(index, system): the system's first variable after `index` steps."""
    index, system = node.args
    table, counter, *rest = system.args
    variables, starts, steps = (rest[i::3] for i in range(3))
    outer, inverse, count = _contexts(system.free, env)
    index = np.clip(evaluate(index, env), 0, MAX_STEPS)
    states = table.states.setdefault(b"".join(column.tobytes() for column in outer.values()), [])
    if not states:
        states.append([np.broadcast_to(evaluate(start, outer), count) for start in starts])
    for step in range(len(states) - 1, int(index.max(initial=0))):
        now = {**outer, **dict(zip(variables, states[-1], strict=True)), counter: step}
        states.append([np.broadcast_to(evaluate(value, now), count) for value in steps])
    return np.array([state[0] for state in states])[index, inverse]


class Steps:
    """What has been tabulated of one recurrence, by context."""

    def __init__(self) -> None:
        self.states: dict[bytes, list[list[np.ndarray]]] = {}


def _table(node: Node, env: Environment) -> np.ndarray:
    address, memory, size = node.args
    return np.asarray(memory.read(np.asarray(evaluate(address, env)), size)[0])


_SPECIAL = {"last": _last, "recurrence": _recurrence, "table": _table}
