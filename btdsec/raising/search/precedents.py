"""Raises a kernel that is called again by putting the new inputs and weights into its earlier operators.

A transformer's blocks share their code. The operators can be kept if each of their constants is traced to one of the
call's constant arguments, which it holds in another order of axes and perhaps scaled and shifted. If anything is left
unaccounted for, the call is raised afresh.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from btdsec.graph.ir import FLOAT, Tensor, constant, in_order
from btdsec.raising.sampling.scope import Region
from btdsec.raising.search.explanation import Explanation

KEPT = 3  # precedents per kernel
DISTINCT = 8  # values that an argument needs, so that no constant matches it by chance
MAX_RANK = 6
HEAD = 64  # elements that are compared first


class KernelArguments(NamedTuple):
    """What one call gives a kernel."""

    readings: Sequence[Sequence[Region]]  # per input that varies, the layouts under which it may be read
    constants: Sequence[np.ndarray]  # in the shapes that the container gives them


class _Derivation(NamedTuple):
    """A constant's elements are those of `scale * constants[argument].transpose(order) + shift`."""

    argument: int
    order: tuple[int, ...]
    scale: float = 1.0
    shift: float = 0.0

    def applied(self, constants: Sequence[np.ndarray], like: Tensor) -> Tensor:
        value = constants[self.argument].squeeze().transpose(self.order).reshape(like.shape)
        return constant(value if (self.scale, self.shift) == (1, 0) else self.scale * value.astype(float) + self.shift)


def _derivations(value: np.ndarray, constants: Sequence[np.ndarray]) -> Iterator[_Derivation]:
    for position, array in enumerate(array.squeeze() for array in constants):
        if (array.size, array.dtype) != (value.size, FLOAT) or array.ndim > MAX_RANK:
            continue
        if len(np.unique(array.flat[: HEAD * HEAD])) < DISTINCT:
            continue
        for order in itertools.permutations(range(array.ndim)):
            moved = array.transpose(order)
            if np.array_equal(moved.flat[:HEAD], value.flat[:HEAD]):
                if np.array_equal(moved.reshape(value.shape), value):
                    yield _Derivation(position, order)
            elif array.ndim == 1 and (line := _line(array.astype(float), value.ravel().astype(float))):
                yield _Derivation(position, order, *line)


def _line(x: np.ndarray, y: np.ndarray) -> tuple[float, float] | None:
    """The scale and shift with which a bias was multiplied out. Over a narrow range any curve would pass for one."""
    if not (np.isfinite(x).all() and np.isfinite(y).all() and np.ptp(x) > np.abs(x).max() / 2):
        return None
    scale, shift = np.polyfit(x, y, 1)
    return (
        (scale, shift) if np.abs(scale * x + shift - y).max() < min(2e-7 * np.abs(y).max(), 1e-5 * np.ptp(y)) else None
    )


@dataclass
class _Precedent:
    found: Explanation
    constants: Sequence[np.ndarray]

    @cached_property
    def _steps(self) -> list[Tensor]:
        return in_order([self.found.tensor], [region.placed.tensor for region in self.found.regions])

    @cached_property
    def _derived(self) -> dict[Tensor, _Derivation] | None:
        """How each constant of more than one element comes from the arguments, if there is exactly one way."""
        derived = {}
        for step in self._steps:
            if step.op == "Constant" and step.value.size > 1:
                ways = list(_derivations(step.value, self.constants))
                if len(ways) != 1:
                    return None
                derived[step] = ways[0]
        return derived

    def followed(self, arguments: KernelArguments) -> Explanation | None:
        regions = [
            next((option for option in options if option.placed.layout == old.placed.layout), None)
            for options, old in zip(arguments.readings, self.found.regions, strict=True)
        ]
        read = tuple(region for region in regions if region is not None)
        pairs = enumerate(zip(self.constants, arguments.constants, strict=True))
        changed = {position for position, (old, new) in pairs if not _equal(old, new)}
        derived = self._derived if changed else {}
        if len(read) < len(regions) or derived is None or changed - {way.argument for way in derived.values()}:
            return None
        new = {old.placed.tensor: own.placed.tensor for old, own in zip(self.found.regions, read, strict=True)}
        for step in self._steps:
            own = derived[step].applied(arguments.constants, step) if step in derived else step
            stored = tuple(place.in_another_call() for place in step.stored)  # the two calls share their frame
            new[step] = replace(own, inputs=tuple(new[source] for source in step.inputs), stored=stored)
        return self.found._replace(tensor=new[self.found.tensor], regions=read)


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.flat[:HEAD], b.flat[:HEAD]) and np.array_equal(a, b)


class Precedents:
    """`kernel` stands for the code and for which of its outputs is meant."""

    def __init__(self) -> None:
        self._known: defaultdict[Hashable, list[_Precedent]] = defaultdict(list)

    def _of(self, kernel: Hashable, arguments: KernelArguments) -> list[_Precedent]:
        inputs = tuple((own[0].address, own[0].placed.layout, own[0].placed.tensor.dtype) for own in arguments.readings)
        return self._known[kernel, inputs, tuple((array.shape, array.dtype) for array in arguments.constants)]

    def explain(self, kernel: Hashable, arguments: KernelArguments) -> Explanation | None:
        return next(filter(None, (known.followed(arguments) for known in self._of(kernel, arguments))), None)

    def add(self, kernel: Hashable, arguments: KernelArguments, found: Explanation) -> None:
        known, sources = self._of(kernel, arguments), {region.placed.tensor for region in found.regions}
        if len(known) < KEPT and len(sources) == len(found.regions):  # or it would not tell its inputs apart
            known.append(_Precedent(found, arguments.constants))
