"""Integer expressions, evaluated over arrays of loop counters.

Nothing is simplified first: division by a magic constant or a fused loop costs nothing to understand.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np

from btdsec.tracer.errors import LimitError
from btdsec.tracer.symbolic.arithmetic import INTEGER
from btdsec.tracer.symbolic.values import Linear, Node, Value

Environment = dict[Any, Any]  # counter -> array; it also keeps what has been evaluated under it
NEVER = -1  # the last iteration of a loop that was not seen to end
MAX_SEARCH = 1 << 24  # iterations tried, over all contexts, to find where a loop without a closed form ends
MAX_STEPS = 1 << 15  # of a recurrence without a closed form
REMEMBERED = 1 << 14  # contexts; the results for more at once are not looked up one by one
GLANCE = 1000  # tables
MAX_SECONDS = 120  # of one summary or query; nested loops without closed forms can take exponential time
deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)  # in this thread's processor time


class Patience:
    """How far the end of a loop is looked for, where that depends on the loops around it.

    Such a loop is also evaluated in iterations of those that never happen, and there it may not end at all. So the
    search is short at first. If a loop that does run outlasts it, the schedule finds no end, and the summary is made
    again with more patience.
    """

    def __init__(self, steps: int) -> None:
        self.steps = steps  # where each takes a step of a recurrence; an array of iterations costs far less
        self.ran_out = False
        self.stepped: dict[Node, bool] = {}
        self.known: dict[Node, dict[bytes, int]] = {}


patience: ContextVar[Patience] = ContextVar("patience")
_allowance: ContextVar[Iterator[int] | None] = ContextVar("allowance", default=None)


class _TooDearError(Exception):
    """A glance has used up its tables."""


@contextmanager
def glance() -> Iterator[None]:
    """Leaves its block once that has made many tables. It is for a value that is most likely junk, and never used."""
    token = _allowance.set(iter(range(GLANCE, 0, -1)))
    try:
        with suppress(_TooDearError):
            yield
    finally:
        _allowance.reset(token)


def evaluate(value: Value, env: Environment) -> Any:
    if isinstance(value, int):
        return value
    if isinstance(value, Linear):
        total = env.get(value.terms)
        if total is None:
            parts = [np.multiply(evaluate(node, env), factor) for node, factor in value.terms]
            total = env[value.terms] = sum(parts[1:], parts[0]) if parts else 0
        return total + value.const if value.const else total
    result = env.get(value)
    if result is None:
        special = TABULATED.get(value.op)
        result = special(value, env) if special else INTEGER[value.op](*[evaluate(arg, env) for arg in value.args])
        env[value] = result
    return result


def _contexts(variables: frozenset[Node], env: Environment) -> tuple[Environment, np.ndarray, int]:
    """The distinct values of some variables, which of them each position has, and how many there are."""
    if time.thread_time() > deadline.get():
        raise LimitError(f"its irregular loops take more than the limit of {MAX_SECONDS} s to tabulate")
    if (allowance := _allowance.get()) and not next(allowance, 0):
        raise _TooDearError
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


def _once(node: Node, env: Environment, known: dict[Node, dict[bytes, int]], compute: Callable[..., Any]) -> np.ndarray:
    """`compute(node, contexts, count)`, for those values of the node's variables that it has not been asked before."""
    outer, inverse, count = _contexts(node.free, env)
    if not outer or not 0 < count <= REMEMBERED:
        return np.broadcast_to(compute(node, outer, count), count)[inverse]
    rows = np.stack(list(outer.values()), 1).astype(np.int64)
    keys, own = rows.view(f"V{rows.strides[0]}").ravel().tolist(), known.setdefault(node, {})
    if missing := [row for row, key in enumerate(keys) if key not in own]:
        results = compute(node, {variable: column[missing] for variable, column in outer.items()}, len(missing))
        own.update(zip([keys[row] for row in missing], np.broadcast_to(results, len(missing)).tolist(), strict=True))
    return np.array([own[key] for key in keys], np.int64)[inverse]


def _last(node: Node, outer: Environment, count: int) -> np.ndarray:
    """last(i, c, patience): the first i at which c is false."""
    counter, goes_on, allowed = node.args
    if node not in allowed.stepped:
        allowed.stepped[node] = _has_recurrence(goes_on, counter, set())
    is_stepped = allowed.stepped[node]
    reach = allowed.steps * (1 if is_stepped else 64) if outer else MAX_SEARCH
    found, open_rows, start, width = np.full(count, NEVER), np.arange(count), 0, 2 if is_stepped else 16
    while len(open_rows) and start < reach and start * len(open_rows) < (MAX_SEARCH >> 4 if outer else MAX_SEARCH):
        grid = {variable: column[open_rows, None] for variable, column in outer.items()}
        stops = np.equal(evaluate(goes_on, {**grid, counter: np.arange(start, start + width)}), 0)
        stops = np.broadcast_to(stops, (len(open_rows), width))
        ended = stops.any(1)
        found[open_rows[ended]] = start + stops.argmax(1)[ended]
        open_rows, start, width = open_rows[~ended], start + width, 2 * width
    allowed.ran_out |= bool(outer) and start >= reach and len(open_rows) > 0
    return found


def _has_recurrence(value: Value, counter: Node, seen: set[Node]) -> bool:
    """Whether the value depends on the counter by way of a recurrence."""
    if isinstance(value, Linear):
        return any(_has_recurrence(node, counter, seen) for node, _ in value.terms)
    if not isinstance(value, Node) or counter not in value.free or value in seen:
        return False
    seen.add(value)
    return value.op == "recurrence" or any(_has_recurrence(arg, counter, seen) for arg in value.args)


def _recurrence(node: Node, env: Environment, _: int) -> np.ndarray:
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
        self.known: dict[Node, dict[bytes, int]] = {}


def _table(node: Node, env: Environment) -> np.ndarray:
    address, memory, size = node.args
    return np.asarray(memory.stored(np.asarray(evaluate(address, env)), size)[0])


TABULATED: dict[str, Callable[[Node, Environment], np.ndarray]] = {
    "last": lambda node, env: _once(node, env, node.args[2].known, _last),
    "recurrence": lambda node, env: _once(node, env, node.args[1].args[0].known, _recurrence),
    "table": _table,
}
