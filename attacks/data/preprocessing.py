"""The preprocessing lies in the application around a binary, so what the user does not state must be assumed."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.data.first_layers import Expectation
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.notes import Notes
from btdsec.attacks.rates import Rate
from btdsec.tracer.errors import InputError

MeanAndStd = tuple[tuple[float, ...], tuple[float, ...]]
PLAIN: MeanAndStd = ((0.0,), (1.0,))
CENTRED: MeanAndStd = ((0.5,), (0.5,))
IMAGENET: MeanAndStd = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
USUAL = {
    1: [PLAIN, CENTRED, ((0.1307,), (0.3081,))],  # the last is MNIST's
    3: [PLAIN, CENTRED, IMAGENET],
}
TRIAL_IMAGES = 64
USUAL_REASON = "the most common choice for such a network"


def arrangement(input_shape: tuple[int, ...], settings: DataSettings, notes: Notes) -> Encoding:
    encoding = image_layout(input_shape, settings)
    reason = f"the input has shape {list(input_shape)}"
    if len(input_shape) != 4:
        notes.assume("image shape", list(encoding.image_shape), f"{reason}; target.input_shape sets it")
    if settings.layout is None:
        notes.assume("data.layout", encoding.layout, reason)
    return encoding


def image_layout(input_shape: tuple[int, ...], settings: DataSettings) -> Encoding:
    """Which axes of the binary's input are the channels, the rows and the columns."""
    sides = input_shape[1:]
    if len(sides) == 3:
        layout = settings.layout or ("nhwc" if sides[2] <= 4 and sides[2] < sides[0] else "nchw")
        shape = (sides[2], sides[0], sides[1]) if layout == "nhwc" else (sides[0], sides[1], sides[2])
        if shape[0] > 4 >= min(sides[0], sides[2]):
            raise InputError(f"data.layout={layout} gives {shape[0]} channels for {list(input_shape)}. Leave it out.")
    elif len(sides) in (1, 2):
        layout, shape = settings.layout or "nchw", _unflattened(sides)
    else:
        raise InputError(
            f"An input of shape {list(input_shape)} is no picture. Give data.path an array of such inputs."
        )
    settings.check_channels(shape[0])
    return Encoding(input_shape, shape, layout)


def normalisation(
    base: Encoding,
    settings: DataSettings,
    classes: int,
    data: Dataset | None,
    answers: Callable[[Encoding, np.ndarray], np.ndarray],
    notes: Notes,
    expected: Expectation | None = None,
) -> Encoding:
    """What the first layers show, or else the first of the usual conventions, unless the labels favour another."""
    candidates = _candidates(base, settings, classes)
    reason = USUAL_REASON
    if base.dtype in ("uint8", "int8"):
        expected = Expectation(255, f"the input is {base.dtype}", True)
    if expected and not (settings.mean is not None or settings.std is not None):
        plain = (expected.white, (128.0 if base.dtype == "int8" else 0.0,), (1.0,))
        candidates.sort(key=lambda each: (each.scale, each.mean, each.std) != plain)
    elif expected and settings.scale is None and not settings.looks_like_bytes:
        others = [replace(each, scale=255) for each in candidates]
        candidates = sorted(candidates + others, key=lambda each: expected.contradicts(width_of(each)))
    chosen = candidates[0]
    if expected and not expected.contradicts(width_of(chosen)):
        reason = expected.reason
    if data is not None and data.labels is not None and len(candidates) > 1:
        rows = np.linspace(0, len(data.labels) - 1, min(TRIAL_IMAGES, len(data.labels))).astype(int)
        rates = [Rate.of(answers(each, data.images[rows]) == data.labels[rows]) for each in candidates]
        best = max(range(len(rates)), key=lambda index: rates[index].count)
        if rates[best].count > rates[0].high * len(rows):
            chosen = candidates[best]
            reason = f"the best of {len(rates)} usual conventions: {rates[best].count} of {len(rows)} labels right"
    for key in ("scale", "mean", "std", "bgr") if base.image_shape[0] == 3 else ("scale", "mean", "std"):
        if getattr(settings, key) is None:
            value = getattr(chosen, key)
            why = USUAL_REASON if key == "bgr" and expected and reason == expected.reason else reason
            notes.assume(f"data.{key}", list(value) if isinstance(value, tuple) else value, why)
    return chosen


def width_of(encoding: Encoding) -> float:
    """How far white lies from black in the binary's input."""
    return encoding.scale / float(np.mean(encoding.std))


def _candidates(base: Encoding, settings: DataSettings, classes: int) -> list[Encoding]:
    """The conventions that agree with what the user stated, the likeliest first."""
    channels = base.image_shape[0]
    mean, std = settings.per_channel("mean"), settings.per_channel("std")
    orders = [False, True] if settings.bgr is None and channels == 3 else [bool(settings.bgr)]
    if mean or std:
        scale = settings.scale or (255 if settings.looks_like_bytes else 1)
        return [replace(base, bgr=bgr, scale=scale, mean=mean or (0.0,), std=std or (1.0,)) for bgr in orders]
    usual = [IMAGENET, PLAIN, CENTRED] if (channels, classes) == (3, 1000) else USUAL.get(channels, [PLAIN])
    conventions = [(1.0, moments) for moments in usual] + [(255.0, PLAIN), (255.0, ((128.0,), (1.0,)))]
    return [
        replace(base, bgr=bgr, scale=scale, mean=means[:: -1 if bgr else 1], std=deviations[:: -1 if bgr else 1])
        for bgr in orders
        for scale, (means, deviations) in conventions
        if settings.scale in (None, scale)
    ]


def _unflattened(sides: tuple[int, ...]) -> tuple[int, int, int]:
    if len(sides) == 2:
        return 1, sides[0], sides[1]
    for channels in (1, 3):
        side = math.isqrt(sides[0] // channels)
        if channels * side * side == sides[0]:
            return channels, side, side
    return 1, 1, sides[0]
