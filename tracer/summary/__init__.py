"""Summarises a kernel's loops without running them. The cost follows the size of the code."""

from __future__ import annotations

from btdsec.tracer.errors import UnsupportedError
from btdsec.tracer.program import Frame, Image
from btdsec.tracer.summary.summary import Summary
from btdsec.tracer.symbolic import numeric

FIRST_PATIENCE = 8


def summarise(image: Image, frame: Frame, tensors: tuple[range, ...] = ()) -> Summary:
    """`tensors` are the parts of the image, if any, whose contents vary from run to run."""
    steps = FIRST_PATIENCE
    while True:
        token = numeric.patience.set(allowed := numeric.Patience(steps))
        try:
            return Summary(image, frame, tensors)
        except UnsupportedError:
            if not allowed.ran_out or steps >= numeric.MAX_STEPS:
                raise
        finally:
            numeric.patience.reset(token)
        steps *= 16
