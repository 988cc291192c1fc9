"""Softmax, LayerNorm, InstanceNorm and LRN, known by what they compute and not by how they are spelt.

Each is arithmetic and reductions on one tensor. Such a region suggests candidates, and one replaces it only if the two
agree on faint, ordinary and loud inputs. Random inputs would miss a special case, so a region holds no test, and no
clamp but those that keep an exponential or a root finite.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from btdsec.graph.ir import FLOAT, Graph, Shape, Tensor, constant, reshape, transpose
from btdsec.graph.ops import MOVES, REDUCTIONS, along, is_constant, per_channel, scalar, with_constant
from btdsec.graph.rewrites.arithmetic import scaled
from btdsec.graph.rewrites.engine import Usage
from btdsec.graph.rewrites.reductions import long_axes
from btdsec.graph.runtime import Session, evaluate

_SMOOTH = frozenset({"Add", "Sub", "Mul", "Div", "Pow", "Neg", "Exp", "Log", "Sqrt"})
_ALLOWED = _SMOOTH | REDUCTIONS | MOVES | {"Max", "Min", "Slice", "Pad", "AveragePool", "Expand"}
_EXP_RANGE = 80
_LOUDNESS = (0.002, 1, 8)  # epsilon matters to the first
_TOLERANCE = 1e-4
# An LRN's window shows only on loud inputs, where onnxruntime's running sum over the channels loses digits.
_LRN_LOUDNESS, _LRN_TOLERANCE = (20,), 2e-3


def name_normalisation(t: Tensor, usage: Usage) -> Tensor | None:
    if t.op not in ("Add", "Sub", "Mul", "Div", "Exp") or t.dtype != FLOAT:
        return None
    regions = usage.regions(t, lambda x: x.op in _ALLOWED)
    # The widest first, so that a softmax takes in the subtraction of its maximum.
    for x, inside in reversed([region for region in regions if region[0].dtype == FLOAT]):
        if math.prod(x.shape) == math.prod(t.shape) and (found := _identify(x, inside)):
            return found
    return None


def _identify(x: Tensor, inside: list[Tensor]) -> Tensor | None:
    ops, root = {t.op for t in inside}, inside[-1]
    sums = [t for t in inside if t.op in ("ReduceSum", "ReduceMean")]
    if not ops & {"Div", "Pow", "Sqrt", "Log"} or not (sums or ops & {"Slice", "AveragePool"}):
        return None
    if not all(_is_harmless(t, inside) for t in inside if t.op in ("Max", "Min")):
        return None
    region = Session(Graph((x,), (root,)))
    levels, tolerance = (_LOUDNESS, _TOLERANCE) if sums else (_LRN_LOUDNESS, _LRN_TOLERANCE)
    probes = _probes(x, levels)
    expected = region([probes])[0].reshape(len(probes), -1)
    scale = np.abs(expected) + np.abs(expected).mean(axis=1, keepdims=True)
    found: Iterator[Tensor]
    if sums:
        views = _views(x, sums[-1])
        found = (c for view in views for c in (_softmaxes(*view) if "Exp" in ops else _norms(*view, inside)))
    else:
        found = _response_norms(x, region)
    for candidate in found:
        actual = evaluate(Graph((x,), (candidate,)), [probes])[0].reshape(expected.shape)
        if (np.abs(actual - expected) <= tolerance * scale + 1e-6).all():
            return reshape(candidate, root.shape)
    return None


def _is_harmless(clamp: Tensor, inside: list[Tensor]) -> bool:
    """Whether a Max or Min is a step of a short reduction, or only keeps its user's argument in range."""
    bound, users = scalar(clamp.inputs[1]), [t for t in inside if clamp in t.inputs]
    if bound is None:
        return all(x.op in (clamp.op, "Slice", *MOVES) for x in clamp.inputs)
    if clamp.op == "Max" and bound == 0:  # of a variance, perhaps before epsilon is added
        roots = [t for user in users for t in ([u for u in inside if user in u.inputs] if user.op == "Add" else [user])]
        return bool(roots) and all(t.op == "Sqrt" for t in roots)
    distant = bound <= -_EXP_RANGE if clamp.op == "Max" else bound >= _EXP_RANGE
    return distant and all(user.op in ("Exp", "Max", "Min") for user in users)


def _probes(x: Tensor, levels: tuple[float, ...]) -> np.ndarray:
    noise = np.random.default_rng(0).standard_normal(x.shape[1:], FLOAT) + np.float32(0.25)
    return np.stack([np.float32(loudness) * noise for loudness in levels])


def _views(x: Tensor, total: Tensor) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """x, perhaps in another shape, with the axes that the reduction may run over."""
    summed, axes = total.inputs[0], long_axes(total)
    if not axes or math.prod(summed.shape) != math.prod(x.shape):
        return
    count = math.prod(summed.shape[axis] for axis in axes)
    if summed.shape != x.shape:
        for first in range(1, len(x.shape)):
            if x.shape[first] > 1 and math.prod(x.shape[first:]) == count:
                yield x, tuple(range(first, len(x.shape)))
    yield reshape(x, summed.shape), axes


def _softmaxes(x: Tensor, axes: tuple[int, ...]) -> Iterator[Tensor]:
    if len(axes) > 1:
        x = reshape(x, (*x.shape[: axes[0]], math.prod(x.shape[axes[0] : axes[-1] + 1]), *x.shape[axes[-1] + 1 :]))
    for op in ("Softmax", "LogSoftmax"):
        yield Tensor(op, (x,), x.shape, {"axis": axes[0]})


def _norms(x: Tensor, axes: tuple[int, ...], inside: list[Tensor]) -> Iterator[Tensor]:
    """Gamma and beta are tried here only since they may be tangled in the region. `affine` absorbs them."""
    constants = list(dict.fromkeys(c for t in inside for c in t.inputs if is_constant(c)))
    added = [c for t in inside if t.op == "Add" and (c := scalar(t.inputs[1])) is not None and 0 < c < 0.5]
    vectors = [c.value for c in constants if scalar(c) is None]
    if len(vectors) > 2 or not all(_fits(vector.shape, x.shape) for vector in vectors):
        return
    for epsilon, affine in itertools.product(added or [0.0], itertools.permutations(vectors)):
        yield scaled(_norm(x, axes, epsilon), *(affine or [1]))


def _fits(small: Shape, shape: Shape) -> bool:
    return len(small) <= len(shape) and all(n in (1, m) for n, m in zip(small[::-1], shape[::-1], strict=False))


def _norm(x: Tensor, axes: tuple[int, ...], epsilon: float) -> Tensor:
    spatial = tuple(axis for axis in range(2, len(x.shape)) if x.shape[axis] > 1)
    if len(x.shape) in (4, 5) and axes == spatial and len(axes) > 1:
        return _instance_norm(x, epsilon)
    perm = (*(axis for axis in range(len(x.shape)) if axis not in axes), *axes)
    moved = transpose(x, perm)
    shape = moved.shape[-len(axes) :]
    inputs = (moved, constant(np.ones(shape)), constant(np.zeros(shape)))
    normed = Tensor("LayerNormalization", inputs, moved.shape, {"axis": -len(axes), "epsilon": epsilon})
    return transpose(normed, tuple(np.argsort(perm).tolist()))


def _instance_norm(x: Tensor, epsilon: float) -> Tensor:
    inputs = (x, constant(np.ones(x.shape[1])), constant(np.zeros(x.shape[1])))
    return Tensor("InstanceNormalization", inputs, x.shape, {"epsilon": epsilon})


def retype_norm(t: Tensor, usage: Usage) -> Tensor | None:
    """Before gamma, a norm over the spatial axes could be either kind. The axes along which gamma varies tell."""
    found = with_constant(t, "Mul")
    if not found or found[1].size == 1 or found[0].op not in ("LayerNormalization", "InstanceNormalization"):
        return None
    norm, gamma = found
    x, weight, bias = norm.inputs
    rank, epsilon = len(x.shape), norm.attrs["epsilon"]
    if (weight.value != 1).any() or bias.value.any() or rank < 3:
        return None
    if norm.op == "LayerNormalization" and norm.attrs["axis"] == 2 - rank and per_channel(gamma, x.shape) is not None:
        return scaled(_instance_norm(x, epsilon), gamma)
    if norm.op == "InstanceNormalization" and along(gamma, x.shape, range(2, rank)) is not None:
        inputs = (x, constant(np.ones(x.shape[2:])), constant(np.zeros(x.shape[2:])))
        return scaled(Tensor("LayerNormalization", inputs, x.shape, {"axis": 2 - rank, "epsilon": epsilon}), gamma)
    return None


def _response_norms(x: Tensor, region: Session) -> Iterator[Tensor]:
    """y = x / (bias + alpha / size * s) ** beta, where s sums squares. With one element set, s is its square."""
    if len(x.shape) != 4:
        return
    levels = np.array([1e-12, 1e3, 1e8, 1e12])
    spikes = np.zeros((len(levels), math.prod(x.shape)), FLOAT)
    spikes[:, 0] = levels
    divisors = levels / region([spikes])[0].reshape(spikes.shape)[:, 0]
    beta = float(f"{np.log(divisors[3] / divisors[2]) / np.log(1e8):.5g}")
    if not beta > 0:
        return
    bias, louder = divisors[:2] ** (1 / beta)
    for size in range(3, 16, 2) if 0 < bias < louder < math.inf else ():
        alpha = (louder - bias) / levels[1] ** 2 * size
        attrs = {"size": size, "alpha": float(f"{alpha:.5g}"), "beta": beta, "bias": float(f"{bias:.5g}")}
        yield Tensor("LRN", (x,), x.shape, attrs)


RULES = (name_normalisation, retype_norm)
