"""How to call a function, and where its tensors then lie."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from btdsec.tracer.formats.tensors import FLOAT
from btdsec.tracer.memory import PAGE
from btdsec.tracer.program import Image, Segment, Unknown
from btdsec.tracer.runners.machine import Invocation
from btdsec.tracer.runners.rehearsal import Rehearsal


def with_segments(image: Image, segments: tuple[Segment, ...]) -> Image:
    """The image with those of the segments that it does not have yet."""
    held = {segment.address for segment in image.segments}
    return replace(image, segments=(*image.segments, *(new for new in segments if new.address not in held)))


@dataclass(frozen=True)
class Signature:
    entry: int
    arguments: tuple[int, ...]
    inputs: list[range]
    outputs: list[range]
    scratch: list[range]
    dtypes: tuple[np.dtype, ...] = (FLOAT,)  # of what lies behind each pointer that is read
    stated_inputs: int = 1  # a further pointer that is read may as well be weights, unless the user calls it an input
    shared: bool = False  # inputs and outputs lie behind one pointer, as in a Glow bundle
    floats: tuple[np.floating, ...] = ()
    unused: tuple[int, ...] = ()  # the positions of the pointers that it was given and never followed
    spare: int = 0  # an address that is free for a returned float
    result: int = 0  # that address, if the float is an output
    writes_statics: bool = True
    output_dtypes: tuple[np.dtype, ...] = ()  # those that are left out are float32
    records: tuple[Segment, ...] = ()  # the structs and tables that the arguments point to
    unknown: tuple[Unknown, ...] = ()  # their fields that nothing gives

    @property
    def step(self) -> Invocation:
        return Invocation.of(self.entry, self.arguments, self.floats, self.result)

    def output_dtype(self, index: int) -> np.dtype:
        return self.output_dtypes[index] if index < len(self.output_dtypes) else FLOAT

    def rehearsal(self, image: Image) -> Rehearsal:
        spans = (*self.inputs, *self.outputs, *self.scratch)
        areas = [range(span.start, span.stop + PAGE) for span in spans]
        return Rehearsal(with_segments(image, self.records), [self.entry], areas)
