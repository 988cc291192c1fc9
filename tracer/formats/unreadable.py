"""Says what a file is when no network can be read from it. The marks inform the message, and never a result."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.formats import containers
from btdsec.tracer.limits import MIB
from btdsec.tracer.reader import printable

SEARCHED = 256 * MIB  # bytes in all
BLOCK, RANDOM_BITS = 1 << 16, 7.99  # of entropy in a byte. Weights have less, and only ciphers and compressors more
CONVERT = "Convert the model to ONNX, which btdsec reads"
ON_GPU = "Kernels for a GPU are not decompiled: use a build for a CPU"
# By a file's first bytes: what it is, and what to do.
HEADS = {
    rb"7767517\s": ("an ncnn graph", CONVERT),
    rb"\xdd\x85\x76\x00": ("an ncnn graph", CONVERT),
    rb"\x08[\x01-\x09]\x12.{1,3}\x0a": ("a Core ML model", CONVERT),
    rb"program\(1\.\d\)\s*\[buildInfo": ("a compiled Core ML model", CONVERT),
    rb"....ET\d\d": ("an ExecuTorch program", CONVERT),
    rb"GGUF": ("a GGUF model", CONVERT),
    rb"\x89HDF": ("an HDF5 file, as Keras writes", CONVERT),
    rb"RKNN": ("a model for Rockchip's NPU", "Use the model that it was converted from"),
    rb"ftrt|ptrt": ("a TensorRT engine", ON_GPU),
    rb"\x50\xed\x55\xba": ("a CUDA fat binary", ON_GPU),
    rb"\x03\x02\x23\x07": ("a SPIR-V shader", ON_GPU),
    rb"MTLB": ("a Metal library", ON_GPU),
    rb"\xb7\x9c\x04\x05\x4f\x8d\xe5\xf7": ("a TVM parameter file", "Name the library that goes with it"),
    rb"\x00asm": ("a WebAssembly module", "Use a build for x86-64 or ARM"),
    rb"BC\xc0\xde": ("LLVM bitcode", "Compile it to an object file"),
    rb"\x64\x86.\0": ("an unlinked Windows object", "Link it into a DLL"),
    rb"7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|hsqs": ("a 7z, RAR, Zstandard or SquashFS archive", "Unpack it first"),
}
# By what lies anywhere in it.
MARKS = {
    (b".nv_fatbin", b"__cudaRegisterFatBinary", b".visible .entry "): ("CUDA kernels", ON_GPU),
    (b"__kernel void ",): ("OpenCL kernels", ON_GPU),
    (b"#include <metal_stdlib>",): ("Metal kernels", ON_GPU),
    (b"vulkan-spirv-fb", b"SPV_KHR_storage_buffer"): ("Vulkan kernels", ON_GPU),
    (b"N4ncnn5LayerE", b"ncnn::Net"): ("ncnn's interpreter, whose model is data", CONVERT),
    (b"N3MNN", b"MNN::Interpreter"): ("MNN's interpreter, whose model is data", CONVERT),
    (b"_OBJC_CLASS_$_MLModel",): ("calls of Core ML, whose model is data", CONVERT),
}
BY_SUFFIX = {".mnn": ("an MNN model, by its name", CONVERT)}  # it has no magic number
ENCRYPTED = ("as random as encrypted or compressed data", "If the product decrypts it, take a copy from its memory")


def explanation(path: Path) -> str:
    """Sentences on what the file and its members are, each with a next step. Empty if nothing is recognised."""
    notes: dict[tuple[str, str], str] = {}
    with suppress(BtdsecError):  # damage has been reported already
        left = SEARCHED
        for file, data in containers.contents(path):
            subject = "It" if file == path else printable(str(file.relative_to(path)))
            for verb, note in _recognised(file, data[:left].tobytes()):
                notes.setdefault(note, f"{subject} {verb} {note[0]}. {note[1]}.")
            if (left := left - len(data)) <= 0:
                break
    return " ".join(islice(notes.values(), 4))


def _recognised(file: Path, data: bytes) -> Iterator[tuple[str, tuple[str, str]]]:
    known = [note for pattern, note in HEADS.items() if re.match(pattern, data, re.DOTALL)]
    known += [note for suffix, note in BY_SUFFIX.items() if file.name.endswith(suffix)]
    yield from (("is", note) for note in known)
    yield from (("holds", note) for marks, note in MARKS.items() if any(mark in data for mark in marks))
    if not known and not _is_media(data) and _is_random(np.frombuffer(data, np.uint8)):
        yield "is", ENCRYPTED


def _is_media(data: bytes) -> bool:
    return re.match(rb"\x89PNG|\xff\xd8\xff|RIFF|OggS|ID3|GIF8|wOF|....ftyp", data, re.DOTALL) is not None


def _is_random(data: np.ndarray) -> bool:
    """Whether nearly all of a sample of its blocks are."""
    starts = range(0, len(data) - BLOCK + 1, max(BLOCK, len(data) // 64))
    shares = [np.bincount(data[start : start + BLOCK], minlength=256) / BLOCK for start in starts]
    entropies = [-(share * np.log2(share + 1e-12)).sum() for share in shares]
    return bool(entropies and np.mean(np.array(entropies) > RANDOM_BITS) > 0.8)
