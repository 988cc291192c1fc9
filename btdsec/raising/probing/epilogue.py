"""The element-wise end of a kernel: y = g(a1 * z1 + a2 * z2 + ... + b), with a and b per channel.

Wherever g can be undone, this is linear in a and b. So each activation is tried by a least-squares fit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce

import numpy as np

from btdsec.graph.formula import NUMERIC
from btdsec.graph.ir import Graph, Shape, Tensor, constant, elementwise
from btdsec.graph.rewrites.curves import rounded
from btdsec.graph.runtime import evaluate
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.operators.views import expanded
from btdsec.raising.probing.probe import CHECKED, Probe, agree
from btdsec.raising.sampling.sampled_tensor import Mismatch, require

POINTS = 96  # per channel, in all samples together
GLIMPSE = 32  # channels on which an activation is tried first
MAX_CONSTANTS = 1 << 20
FAINTEST = 1e-3  # of the median value: no point is taken to be more exact than one of this size
NO_BIAS = 1e-6  # of the median value: a smaller bias is float32's rounding
TINY = 1e-30  # keeps a divisor from zero
SMOOTH = ("Silu", "HardSwish", "Gelu", "GeluTanh", "Mish", "Softplus")  # each is x, for large x
Inverse = Callable[[np.ndarray], np.ndarray]  # NaN where the argument cannot be told
Finish = Callable[[Tensor, np.ndarray, np.ndarray], Tensor]  # given the argument, its samples and their results


@cache
def _table(name: str) -> tuple[np.ndarray, np.ndarray]:
    grid = np.linspace(0, 24, 24_001)
    return NUMERIC[name](grid), grid


def _undo_smooth(name: str, y: np.ndarray) -> np.ndarray:
    values, grid = _table(name)
    return np.where(y > values[-1], y, np.interp(y, values[100:], grid[100:], left=np.nan))


def _between(low: float, high: float, y: np.ndarray) -> np.ndarray:
    return np.where((y > low) & (y < high), y, np.nan)


def _named(name: str, x: Tensor, *_: np.ndarray) -> Tensor:
    return elementwise("Gelu", x, approximate="tanh") if name == "GeluTanh" else elementwise(name, x)


def _clipped(low: float, high: float, x: Tensor, *_: np.ndarray) -> Tensor:
    x = elementwise("Max", x, constant(low)) if low > -np.inf else x
    return elementwise("Min", x, constant(high)) if high < np.inf else x


def _slope(left: np.ndarray, y: np.ndarray) -> np.ndarray:
    left = np.where(np.isfinite(y), left, 0)
    return (left * np.nan_to_num(y)).sum(0) / ((left * left).sum(0) + TINY)


def _leaky(x: Tensor, z: np.ndarray, y: np.ndarray) -> Tensor:
    slopes = _constant(_slope(np.minimum(z, 0), y), x.shape[1:])
    left = elementwise("Mul", elementwise("Min", x, constant(0)), slopes)
    return elementwise("Add", elementwise("Max", x, constant(0)), left)


def _elu(x: Tensor, z: np.ndarray, y: np.ndarray) -> Tensor:
    return elementwise("Elu", x, alpha=rounded(float(_slope(np.expm1(np.minimum(z, 0)).ravel(), y.ravel()))))


def _activations(y: np.ndarray) -> Iterator[tuple[Inverse, Finish]]:
    """A bound of a clamp is a value that comes out again and again."""
    yield (lambda y: y), lambda x, *_: x
    low, high = (
        float(end(y)) if (y == end(y)).sum() > 1 else far for end, far in ((np.nanmin, -np.inf), (np.nanmax, np.inf))
    )
    yield partial(_between, low, high), partial(_clipped, low, high)
    yield partial(_between, 0, np.inf), _leaky
    yield partial(_between, 0, np.inf), _elu
    yield (lambda y: -np.log(1 / _between(0.01, 0.99, y) - 1)), partial(_named, "Sigmoid")
    yield (lambda y: np.arctanh(_between(-0.98, 0.98, y))), partial(_named, "Tanh")
    for name in SMOOTH:
        yield partial(_undo_smooth, name), partial(_named, name)


def _fit(terms: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Factors as [channel, term], from [point, channel, term]. Large values are rounded more, and count less."""
    known = np.isfinite(target) & np.isfinite(terms).all(-1)
    require(known.any(), "its results fit no known activation")
    target, terms = np.where(known, target, 0), np.where(known[..., None], terms, 0)
    weight = 1 / (np.abs(target) + np.abs(terms).sum(-1) + TINY)
    weighted = terms * weight[..., None]
    normal = np.einsum("pci,pcj->cij", weighted, weighted)
    normal += np.eye(terms.shape[-1]) * (1e-13 * normal + 1e-60)
    return np.linalg.solve(normal, np.einsum("pci,pc->ci", weighted, target * weight)[..., None])[..., 0]


def _fits(terms: np.ndarray, target: np.ndarray) -> bool:
    if not np.isfinite(target).any():
        return False
    parts = terms * _fit(terms, target)
    size = np.abs(parts).sum(-1)
    return not (np.abs(parts.sum(-1) - target) > 1e-3 * (size + size.mean(1, keepdims=True))).any()


def _constant(values: np.ndarray, shape: Shape) -> Tensor:
    """From one value per channel, or per element."""
    middle = float(np.median(values))
    if np.allclose(values, middle, 1e-5, 0):
        return constant(round(middle, 4) if math.isclose(round(middle, 4), middle, rel_tol=1e-5) else middle)
    return constant(values.reshape(shape if len(values) > shape[0] else (-1, *[1] * (len(shape) - 1))))


def _factors(terms: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The factor of each core, as [channel, core]. Channels that stay clamped show none, and take the others'."""
    factors, sure = _fit(terms, target)[:, :-1], np.isfinite(target).sum(0) > terms.shape[-1]
    for column in factors.T:
        common = _constant(column[sure], (int(sure.sum()),)) if sure.any() else constant(1)
        if not common.shape:
            column[:] = common.value
    return factors


def _bias(scaled: np.ndarray, target: np.ndarray) -> np.ndarray:
    """For each channel, the mean of `target - scaled`, in which the points that were rounded less count more.

    A channel that was clamped at every point shows only that its bias is low. It gets one that keeps it clamped.
    """
    rounding = np.abs(scaled) + np.abs(scaled).mean(1, keepdims=True) + FAINTEST * np.median(np.abs(scaled)) + TINY
    weight = np.where(np.isfinite(target - scaled), rounding**-2, 0)
    mean = np.nansum((target - scaled) * weight, 0) / np.where(weight.any(0), weight.sum(0), 1)
    return np.where(weight.any(0), mean, -1 - np.abs(scaled).max(0))


def _argument(
    cores: Sequence[Tensor], terms: np.ndarray, target: np.ndarray, shape: Shape
) -> tuple[Tensor, np.ndarray]:
    """The sum that the activation is applied to, and its values as [point, channel]."""
    factors = _factors(terms, target)
    parts = [(core, _constant(column, shape)) for core, column in zip(cores, factors.T, strict=True)]
    tensors = [x if not a.shape and a.value == 1 else elementwise("Mul", x, a) for x, a in parts]
    scaled = (terms[..., :-1] * factors).sum(-1)
    bias = _bias(scaled, target)
    if np.abs(bias).max() > NO_BIAS * np.median(np.abs(scaled)) + TINY:
        tensors.insert(1, _constant(bias, shape))
    return reduce(partial(elementwise, "Add"), tensors), scaled + bias


def fitted(probe: Probe, cores: Sequence[Tensor], layout: Layout, *, per_element: bool = False) -> Tensor:
    """The kernel's output as an activation of a weighted sum of the cores, which broadcast to its shape."""
    channels = layout.size if per_element else layout.shape[0]
    require(channels <= MAX_CONSTANTS, "it has too many constants to fit")
    positions = layout.size // channels
    count = max(CHECKED, -(-POINTS // positions))
    picks = np.unique(np.linspace(0, positions - 1, -(-POINTS // count)).astype(int))
    values, outputs = probe.evaluated(cores, count), probe.outputs(layout, count)

    def points(array: np.ndarray) -> np.ndarray:
        whole = np.broadcast_to(array, outputs.shape).reshape(count, channels, positions)
        return whole[:, :, picks].swapaxes(1, 2).reshape(-1, channels).astype(np.float64)

    y = points(outputs)
    terms = np.stack([*map(points, values), np.ones_like(y)], -1)
    inputs = dict(zip(cores, (value[:CHECKED] for value in values), strict=True))
    few = slice(None, None, 1 + channels // GLIMPSE)
    for undo, finish in _activations(outputs[:CHECKED].reshape(CHECKED, -1)[:, :: 1 + layout.size // 50_000]):
        if _fits(terms[:, few], undo(y[:, few])):
            argument, z = _argument(cores, terms, undo(y), layout.shape)
            tensor = expanded(finish(expanded(argument, (1, *layout.shape)), z, y), (1, *layout.shape))
            # A saturating activation hides the size of its argument, but not the rounding of that.
            rounding = 2e-5 * np.abs(z).reshape(count, -1).mean(1)
            if agree(outputs[:CHECKED], evaluate(Graph(tuple(inputs), (tensor,)), [*inputs.values()])[0], rounding):
                return tensor
    raise Mismatch("its results fit no known activation")
