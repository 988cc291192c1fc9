"""Inputs that are not pictures: rows of features, sensor windows and spectrograms."""

from __future__ import annotations

import difflib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.notes import Notes, some
from btdsec.conf.schema import number
from btdsec.tracer.errors import InputError

FeatureShape = tuple[int, ...]
SMALLEST_SIDE = 8  # of anything that is taken for a grey picture unasked
DIMMEST = 64  # fractions whose largest lies between 1 and this are measurements, not a dark picture


@dataclass(frozen=True)
class Features:
    """The features lie along one `axis` of a sample of this `shape`. Along any other, such as time, they repeat."""

    shape: FeatureShape
    axis: int
    names: tuple[str, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    budget: tuple[float | None, ...]  # in the feature's own units; None for attack.eps of its range
    integer: tuple[bool, ...]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return 1, math.prod(self.shape[:-1]), self.shape[-1]

    @property
    def span(self) -> np.ndarray:
        return self.spread([high - low or 1 for low, high in zip(self.low, self.high, strict=True)])

    def spread(self, each: Any) -> np.ndarray:
        """One value for each feature, or one for all, at every place of `image_shape`."""
        along = np.reshape(each, [-1 if axis == self.axis else 1 for axis in range(len(self.shape))])
        return np.broadcast_to(along, self.shape).reshape(self.image_shape).copy()

    def shares(self, values: np.ndarray) -> np.ndarray:
        """Samples in their own units, as shares of each feature's range."""
        return (values.reshape(len(values), *self.image_shape).astype(np.float64) - self.spread(self.low)) / self.span

    def values(self, shares: np.ndarray) -> np.ndarray:
        values = shares * self.span + self.spread(self.low)
        return np.where(np.abs(values) < 1e-13 * self.span, 0, values)  # a zero stays one

    def limits(self, eps: float | None) -> np.ndarray:
        """How far each value may move, as a share of its range."""
        stated = self.spread([np.nan if each is None else each for each in self.budget]) / self.span
        limits = np.where(np.isnan(stated), 1 if eps is None else eps, stated)
        return np.where(self.spread(self.integer), np.floor(limits * self.span + 1e-6) / self.span, limits)


def holds_features(array: np.ndarray, settings: DataSettings, input_size: int) -> bool:
    """Whether the rows of an array are features, and not pictures."""
    if settings.stated_kind:
        return settings.stated_kind == "features"
    sides = [side for side in array.shape[1:] if side > 1]
    if math.prod(sides) != input_size or (array.ndim == 4 and min(array.shape[1], array.shape[3]) <= 4):
        return False
    if len(sides) == 1:
        sides = next(([side] * 2 for c in (1, 3) if c * (side := math.isqrt(sides[0] // c)) ** 2 == sides[0]), sides)
    if len(sides) != 2 or (min(sides) < SMALLEST_SIDE and not (array.dtype == np.uint8 and array.ndim > 2)):
        return True
    low, high = float(array.min()), float(array.max())
    fractions = array.dtype.kind == "f" and bool((array[:64] % 1).any())
    return not (low >= 0 and high <= (65535 if array.dtype == np.uint16 else 255)) or (fractions and 1 < high < DIMMEST)


def describe(
    array: np.ndarray, names: list[str] | None, input_shape: FeatureShape, settings: DataSettings, notes: Notes
) -> Features:
    """From all rows of the data, and the `data` keys."""
    shape, wanted = (tuple(side for side in each[1:] if side > 1) or (1,) for each in (array.shape, input_shape))
    if math.prod(shape) != math.prod(wanted) or (shape != wanted and min(len(shape), len(wanted)) > 1):
        raise InputError(
            f"The binary takes {list(input_shape[1:])} values, and each row of data.path has {list(array.shape[1:])}. "
            "Give the rows in the binary's shape and order."
        )
    if not np.isfinite(array).all():
        row = int(np.argwhere(~np.isfinite(array))[0, 0])
        raise InputError(f"Row {row} of data.path, counted from 0, holds NaN or infinity. Fill it in, or remove it.")
    shape = max(shape, wanted, key=len)
    axis = _feature_axis(shape, settings, notes)
    names = names if names and len(names) == shape[axis] else [str(index) for index in range(shape[axis])]
    by_feature = np.moveaxis(array.reshape(len(array), *shape), axis + 1, 0).reshape(len(names), -1)
    low, high = _ranges(by_feature, names, settings, notes)
    budgets = _for_each(settings.budget, names, "data.budget")
    budget = [None if each is None else number(each, "data.budget") for each in budgets]
    if min(each or 0 for each in budget) < 0:
        raise InputError(f"data.budget={settings.budget} is not possible. Give changes of 0 or more.")
    frozen, integer = (_named(getattr(settings, key), names, f"data.{key}") for key in ("frozen", "integer"))
    budget = [0.0 if index in frozen or low[index] == high[index] else each for index, each in enumerate(budget)]
    if all(each == 0 for each in budget):
        raise InputError("No feature may change: each is frozen, or has one value. Check data.frozen and data.range.")
    if fractional := [names[index] for index in sorted(integer) if (by_feature[index] % 1).any()]:
        raise InputError(f"data.integer names {some(fractional)}, where the data has fractions. Leave that out.")
    settings.check_channels(len(names), "feature")
    whole = tuple(index in integer for index in range(len(names)))
    return Features(shape, axis, tuple(names), tuple(low), tuple(high), tuple(budget), whole)


def _feature_axis(shape: FeatureShape, settings: DataSettings, notes: Notes) -> int:
    if settings.feature_axis is not None:
        if not -len(shape) <= settings.feature_axis < len(shape):
            raise InputError(f"data.feature_axis={settings.feature_axis} is no axis of {list(shape)}. Count from 0.")
        return settings.feature_axis % len(shape)
    axis = min(reversed(range(len(shape))), key=shape.__getitem__)
    if len(shape) > 1:
        notes.assume("data.feature_axis", axis, f"the shortest axis of {list(shape)}; ranges and budgets lie along it")
    return axis


def _ranges(
    by_feature: np.ndarray, names: list[str], settings: DataSettings, notes: Notes
) -> tuple[list[float], list[float]]:
    low, high = by_feature.min(1).astype(float).tolist(), by_feature.max(1).astype(float).tolist()
    one_pair = isinstance(settings.range, list) and not any(isinstance(each, list) for each in settings.range)
    stated = _for_each([settings.range] * len(names) if one_pair else settings.range, names, "data.range")
    for index, pair in enumerate(stated):
        if pair is None:
            continue
        if not isinstance(pair, list) or len(pair) != 2:
            raise InputError(f"data.range has {pair} for feature {names[index]}. Write a range like [0,100].")
        least, most = (number(each, "data.range") for each in pair)
        if np.float32(low[index]) < np.float32(least) or np.float32(high[index]) > np.float32(most):
            seen = f"{low[index]:g} to {high[index]:g}"
            raise InputError(f"Feature {names[index]} runs from {seen}, outside its data.range {pair}. Widen that.")
        low[index], high[index] = least, most
    if None in stated:
        notes.assume("data.range", "from the data", "each feature's least and greatest value in data.path")
    return low, high


def _for_each(stated: Any, names: list[str], key: str) -> list[Any]:
    """From one value for all features, a list with one for each, or a mapping from some of their names."""
    if isinstance(stated, dict):
        found = {_index(name, names, key): value for name, value in stated.items()}
        return [found.get(index) for index in range(len(names))]
    if isinstance(stated, list) and len(stated) != len(names):
        raise InputError(f"{key} has {len(stated)} entries for {len(names)} features. Or name some: {{NAME:VALUE}}.")
    return stated if isinstance(stated, list) else [stated] * len(names)


def _named(stated: list | None, names: list[str], key: str) -> set[int]:
    return {_index(name, names, key) for name in stated or ()}


def _index(name: object, names: list[str], key: str) -> int:
    text = str(name)
    if names.count(text) == 1:
        return names.index(text)
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    close = difflib.get_close_matches(text, [each for each in names if each != text], 1)
    advice = f"Did you mean {close[0]!r}?" if close else f"Give a heading, or a number from 0 to {len(names) - 1}."
    raise InputError(f"{key}: {text!r} names no one feature. {advice}")
