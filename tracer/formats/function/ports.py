"""How to call a function, and where its tensors then lie."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from btdsec.tracer.formats.tensors import FLOAT
from btdsec.tracer.memory import PAGE
from btdsec.tracer.program import Image
from btdsec.tracer.runners.machine import Invocation
from btdsec.tracer.runners.rehearsal import Rehearsal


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

    @property
    def step(self) -> Invocation:
        return Invocation.of(self.entry, self.arguments, self.floats, self.result)

    def output_dtype(self, index: int) -> np.dtype:
        return self.output_dtypes[index] if index < len(self.output_dtypes) else FLOAT

    def rehearsal(self, image: Image) -> Rehearsal:
        spans = (*self.inputs, *self.outputs, *self.scratch)
        return Rehearsal(image, [self.entry], [range(span.start, span.stop + PAGE) for span in spans])
