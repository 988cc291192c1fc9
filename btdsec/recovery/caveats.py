"""Sentences about what a binary does and its recovered network does not."""

from __future__ import annotations

from collections.abc import Sequence

from btdsec.graph.ir import Graph, in_order
from btdsec.graph.ops import is_constant
from btdsec.raising.result import Kernel
from btdsec.tracer.architectures import ARCHITECTURES
from btdsec.tracer.formats.function import returning
from btdsec.tracer.program import Frame, Image
from btdsec.tracer.stored import Extent
from btdsec.tracer.summary.audit.special_cases import listing
from btdsec.tracer.summary.summary import Summary

SPARE_BYTES = 4096  # for constants that instructions hold


def of_nan_tests(addresses: Sequence[str]) -> list[str]:
    sentence = (
        f"The code tests for NaN at {listing(list(addresses))}. The model drops that guard, "
        "so the two may differ where a value is NaN."
    )
    return [sentence] if addresses else []


def of_transcriptions(kernels: Sequence[Kernel]) -> list[str]:
    addresses = [f"{kernel.address:#x}" for kernel in kernels if kernel.method == "transcription"]
    sentence = (
        f"The code at {listing(addresses)} fits no layer's pattern, so it was written down term by term. "
        "The model computes the same, but its layers there may not be those of the source."
    )
    return [sentence] if addresses else []


def of_batch(batch: int) -> list[str]:
    return [f"The binary takes {batch} samples at once and treats them alike. The model is that of one."] * (batch > 1)


def of_supplied(image: Image) -> list[str]:
    sentence = (
        f"The file imports {', '.join(image.supplied)}. btdsec's own code, written from the documented arguments, "
        "stood in both for recovery and for the runs that verify it, so the library itself was never compared."
    )
    return [sentence] if image.supplied else []


def of_size(network: Graph, stored: Sequence[Extent], *, is_half: bool = False) -> list[str]:
    """A right answer from too large a model is not yet the vendor's architecture."""
    held = sum(len(span) for _, span in stored)
    weights = sum(t.value.nbytes for t in in_order(network.outputs) if is_constant(t) and t.dtype.kind == "f")
    weights //= 1 + is_half
    sentence = (
        f"The model's weights take {weights:,} bytes, where {held:,} were read from the files. "
        "Unless the binary computes the others, some layer came back larger than it was written."
    )
    return [sentence] if held and weights > 1.05 * held + SPARE_BYTES else []


def of_returned(image: Image, frame: Frame, summary: Summary) -> list[str]:
    """For a function whose signature nobody stated."""
    abi = ARCHITECTURES[image.isa]
    kinds = [("an integer", abi.integer_result, False), *[("a float", abi.float_result, True)] * (not frame.result)]
    return [
        f"The function appears to return {kind} that depends on its input. That return value is no output of the model."
        for kind, register, floating in kinds
        if summary.returns_data(floating=floating) and returning.may_return(image, frame.entry, register)
    ]
