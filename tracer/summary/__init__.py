"""Summarises a kernel's loops without running them. The cost follows the size of the code."""

from __future__ import annotations

from typing import TYPE_CHECKING

from btdsec.tracer.program import Frame, Image

if TYPE_CHECKING:
    from btdsec.tracer.summary.summary import Summary


def summarise(image: Image, frame: Frame, tensors: tuple[range, ...] = ()) -> Summary:
    """`tensors` are the parts of the image, if any, whose contents vary from run to run."""
    from btdsec.tracer.summary.summary import Summary  # the instruction sets import this package's other modules

    return Summary(image, frame, tensors)
