"""The formula of one element of a kernel's output, for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import chain, count

import numpy as np
import sympy

from btdsec.graph.formula import apply, named, number
from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.graph.ops import ELEMENTWISE, REDUCTIONS, is_constant, scalar, variables
from btdsec.graph.rewrites.indexing import kept
from btdsec.graph.windows import Window

Index = tuple[sympy.Expr, ...]
_MAX_OPERATORS = 60
_ZERO = sympy.Integer(0)


class KernelFormulas:
    """Writes each distinct formula once."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def of(self, graph: Graph) -> str:
        order = in_order(graph.outputs, graph.inputs)
        if (operators := sum(not is_constant(tensor) for tensor in order)) > _MAX_OPERATORS:
            return f"too long to show ({operators} operators)"
        places = {tensor: place for place, tensor in enumerate((*graph.inputs, *order))}
        key = repr([[t.shape for t in graph.inputs], *((t, _detail(t), [places[x] for x in t.inputs]) for t in order)])
        if key not in self._known:
            self._known[key] = _Writer(graph, order).text()
        return self._known[key]


def _detail(tensor: Tensor) -> object:
    return scalar(tensor) if is_constant(tensor) else tensor.attrs


def _letters(first: str, stem: str) -> Iterator[str]:
    return chain(first, (f"{stem}{n}" for n in count(2)))


def _free_index(tensor: Tensor) -> Index:
    letters = _letters("oijkl", "i")
    return tuple(sympy.Symbol(next(letters)) if length > 1 else _ZERO for length in tensor.shape)


class _Writer:
    """A value that is used twice gets a name, and a definition after the formula."""

    def __init__(self, graph: Graph, order: list[Tensor]) -> None:
        users = Counter(source for tensor in order for source in variables(tensor))
        self.outputs, self.shared = graph.outputs, [tensor for tensor in order if users[tensor] > 1]
        self.names = dict(zip(graph.inputs, _letters("xyz", "x"), strict=False))
        self.names |= zip(self.shared, _letters("ts", "t"), strict=False)
        self.inputs = set(self.names)
        self.constants, self.counters = _letters("bgde", "b"), _letters("cuvmnpq", "r")

    def text(self) -> str:
        show = partial(sympy.sstr, full_prec=False)
        formula, definitions = "; ".join(show(self.output(y)) for y in self.outputs), []
        for tensor in reversed(self.shared):
            self.inputs.remove(tensor)
            index = _free_index(tensor)
            definitions.append(f"{show(self.indexed(tensor, tensor, index))} = {show(self.element(tensor, index))}")
        return f"{formula}, where {'; '.join(definitions)}" if definitions else formula

    def output(self, tensor: Tensor) -> sympy.Expr:
        while tensor.op == "Reshape" and tensor not in self.inputs:
            tensor = tensor.inputs[0]
        return self.element(tensor, _free_index(tensor))

    def element(self, t: Tensor, index: Index) -> sympy.Expr:
        index = tuple(i if n > 1 else _ZERO for i, n in zip(index[len(index) - len(t.shape) :], t.shape, strict=True))
        if (value := scalar(t)) is not None:
            return sympy.Integer(value) if t.dtype.kind == "i" else number(value, 6)
        if t in self.inputs or is_constant(t):
            return self.indexed(t, t, index)
        if t.op in ELEMENTWISE:
            return apply(t, [self.element(source, index) for source in t.inputs])
        if t.op == "Rescale":
            x, bias, multiplier, shift = (self.element(source, index) for source in t.inputs)
            shifts = () if t.attrs["scheme"] in ("divide", "truncate") else (shift,)
            return named(f"Rescale_{t.attrs['scheme']}", x + bias, multiplier, *shifts)
        if t.op == "Lookup":
            level = self.element(t.inputs[0], index) - t.attrs["first"]
            return self.indexed(t.inputs[1], t.inputs[1], (level,), "table")
        if t.op in REDUCTIONS:
            return self.reduction(t, index)
        if t.op in ("Conv", "MaxPool", "AveragePool"):
            return self.window(t, index)
        if t.op == "MatMul" and min(len(x.shape) for x in t.inputs) > 1:
            return self.product(t, index)
        if t.op in ("Reshape", "Transpose", "Expand"):
            return self.moved(t, index)
        if t.op == "Gather" and is_constant(t.inputs[0]) and not t.attrs.get("axis"):
            rank = len(t.inputs[1].shape)
            return self.indexed(t.inputs[0], t.inputs[0], (self.element(t.inputs[1], index[:rank]), *index[rank:]))
        if t.op == "Slice":
            return self.element(t.inputs[0], tuple(r.start + r.step * i for r, i in zip(kept(t), index, strict=True)))
        return named(t.op, *map(self.output, variables(t)))

    def indexed(self, t: Tensor, shaped: Tensor, index: Index, name: str | None = None) -> sympy.Expr:
        if t not in self.names:
            self.names[t] = name if name and name not in self.names.values() else next(self.constants)
        used = [i for i, length in zip(index, shaped.shape, strict=True) if length > 1]
        return sympy.IndexedBase(self.names[t])[tuple(used)] if used else sympy.Symbol(self.names[t])

    def weight(self, t: Tensor, index: Index) -> sympy.Expr:
        return self.indexed(t, t, index[-len(t.shape) :], "w") if is_constant(t) else self.element(t, index)

    def counter(self, length: int) -> sympy.Expr:
        return sympy.Symbol(next(self.counters)) if length > 1 else _ZERO

    def over(self, op: str, term: sympy.Expr, counters: Index, lengths: tuple[int, ...]) -> sympy.Expr:
        limits = [sympy.Tuple(i, 0, length - 1) for i, length in zip(counters, lengths, strict=True) if length > 1]
        return named(op, term, *limits) if limits else term

    def reduction(self, t: Tensor, index: Index) -> sympy.Expr:
        (x,), axes = t.inputs, tuple(t.attrs["axes"])
        counters = {axis: self.counter(x.shape[axis]) for axis in axes}
        term = self.element(x, tuple(counters.get(axis, i) for axis, i in enumerate(index)))
        return self.over(t.op.removeprefix("Reduce"), term, tuple(counters.values()), tuple(x.shape[a] for a in axes))

    def window(self, t: Tensor, index: Index) -> sympy.Expr:
        w, (_, out, *place) = Window.of(t), index
        depth = t.inputs[1].shape[1] if t.op == "Conv" else 1
        channel, taps = self.counter(depth), tuple(map(self.counter, w.kernel))
        at = [o * s + k * d - p for o, s, k, d, p in zip(place, w.strides, taps, w.dilations, w.before, strict=True)]
        if t.op != "Conv":
            term = self.element(t.inputs[0], (_ZERO, out, *at))
            return self.over("Max" if t.op == "MaxPool" else "Mean", term, taps, w.kernel)
        groups = t.attrs.get("group", 1)
        group = _ZERO if groups == 1 else out if groups == t.shape[1] else named("floor", out / (t.shape[1] // groups))
        x = self.element(t.inputs[0], (_ZERO, group * depth + channel, *at))
        return self.over(
            "Sum", self.weight(t.inputs[1], (out, channel, *taps)) * x, (channel, *taps), (depth, *w.kernel)
        )

    def product(self, t: Tensor, index: Index) -> sympy.Expr:
        (left, right), length = t.inputs, t.inputs[0].shape[-1]
        k = self.counter(length)
        term = self.weight(left, (*index[:-1], k)) * self.weight(right, (*index[:-2], k, index[-1]))
        return self.over("Sum", term, (k,), (length,))

    def moved(self, t: Tensor, index: Index) -> sympy.Expr:
        (x,) = t.inputs
        if t.op == "Expand":
            return self.element(x, index)
        if t.op == "Transpose":
            return self.element(x, tuple(index[axis] for axis in np.argsort(t.attrs["perm"])))
        if x in self.inputs:
            return self.indexed(x, t, index)
        if [n for n in x.shape if n > 1] != [n for n in t.shape if n > 1]:
            return named("Reshape", self.output(x))
        used = (i for i, length in zip(index, t.shape, strict=True) if length > 1)
        return self.element(x, tuple(next(used) if length > 1 else _ZERO for length in x.shape))
