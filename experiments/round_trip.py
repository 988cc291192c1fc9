"""Compile unseen random networks, change every weight, write it back, and see whether decompiling returns it."""

from __future__ import annotations

import argparse
import filecmp
import itertools
import math
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import load_file

import btdsec
from btdsec.compiling import LEVELS, compile_library, export_onnx
from btdsec.demos.digits_int8 import quantised
from btdsec.graph.pytorch import lower
from btdsec.patching.patcher import Patcher
from experiments.c_networks import COMPILERS, random_network
from experiments.networks import draw

TOLERANCE = 1e-4  # of a tensor's largest element
CORTEX_M7 = (
    "arm-none-eabi-gcc -O2 -mcpu=cortex-m7 -mfloat-abi=hard -mfpu=fpv5-sp-d16 -fno-ipa-cp -fno-inline-functions "
    "-fno-math-errno -nostartfiles --specs=nosys.specs "
    "-Wl,-ereset"
)
MEMORY = """MEMORY { FLASH : ORIGIN = 0x8000000, LENGTH = 2M  RAM : ORIGIN = 0x20000000, LENGTH = 128K }
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH
  .data : ALIGN(8) { data_start = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
  .bss : { *(.bss*) *(COMMON) . = ALIGN(4); bss_end = .; } > RAM
  data_image = LOADADDR(.data);
}
"""
RESET = """float input[INPUTS], output[OUTPUTS];
extern int data_start[], data_end[], bss_end[], data_image[];
void reset(void) {
  for (volatile int *at = data_start; at < bss_end; at++) *at = at < data_end ? data_image[at - data_start] : 0;
  for (;;) { model(input, output); *(volatile int *)0x40001000 = 1; }
}
void hang(void) { for (;;); }
__attribute__((section(".vectors"), used)) void *const vectors[16] = {(void *)0x20020000, reset, [2 ... 6] = hang};
"""
Weights = dict[str, np.ndarray]


def exported(seed: int, *, folded: bool = True) -> onnx.ModelProto:
    network = draw(seed)
    return export_onnx(network.module, network.inputs[:1], fold_batch_norm=folded)


def tvm(level: str, seed: int, folder: Path) -> Path:
    source, cpu = exported(seed, folded=level != "unfused"), ("sse", "avx2")[seed % 2]
    return compile_library(source, folder / "model.so", level=level, cpu=cpu, seed=seed)


def int8(seed: int, folder: Path) -> Path:
    source = quantised(exported(seed), draw(seed).inputs.numpy())
    return compile_library(source, folder / "model.so", cpu=("sse", "avx2")[seed % 2])


def flash(seed: int, folder: Path) -> Path:
    """Intel HEX for a Cortex-M7."""
    network = random_network(np.random.default_rng(seed))
    network.storage = "static" if network.storage == "heap" else network.storage
    start = RESET.replace("INPUTS", str(math.prod(network.shape))).replace("OUTPUTS", str(network.layers[-1].size))
    (folder / "link.ld").write_text(MEMORY)
    command = [*CORTEX_M7.split(), f"-T{folder / 'link.ld'}", "-xc", "-", "-o", str(folder / "elf"), "-lm"]
    subprocess.run(command, input=network.source() + start, text=True, check=True)
    subprocess.run(["arm-none-eabi-objcopy", "-Oihex", folder / "elf", folder / "model.hex"], check=True)
    return folder / "model.hex"


def iree(seed: int, folder: Path) -> Path:
    tools, path = Path(sys.executable).parent, folder / "model.vmfb"
    onnx.save(exported(seed), folder / "source.onnx")
    text = subprocess.check_output([tools / "iree-import-onnx", folder / "source.onnx"])
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    command = [str(tools / "iree-compile"), "-", *flags, "--iree-llvmcpu-target-cpu=haswell", "-o", str(path)]
    subprocess.run(command, input=text, check=True, capture_output=True)
    return path


def in_c(compilers: tuple[str, ...], name: str, seed: int, folder: Path) -> Path:
    rng = np.random.default_rng(seed)
    source, compiler = random_network(rng).source(), str(rng.choice(compilers))
    command = [*compiler.split(), "-shared", "-fPIC", "-s", "-xc", "-", "-o", str(folder / name), "-lm"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder / name


BUILDS: dict[str, Callable[[int, Path], Path]] = {
    **{level: partial(tvm, level) for level in LEVELS},
    "iree": iree,
    "c": partial(in_c, COMPILERS, "model.so"),
    "aarch64": partial(in_c, ("aarch64-linux-gnu-gcc -O2",), "model.so"),
    "dll": partial(in_c, ("x86_64-w64-mingw32-gcc -O2",), "model.dll"),
    "flash": flash,
    "int8": int8,
}


def edited(weights: Weights, rng: np.random.Generator) -> Weights:
    """Every learned element moves by about a tenth.

    Indices and what follows from a layer's geometry stay. So do the ones of a normalisation that has no scale.
    In a quantised network, each 8-bit weight moves by a few levels, under the scales that it has.
    """
    if narrow := [key for key, w in weights.items() if w.dtype == np.int8 and key.endswith(".weight")]:
        moved = {key: weights[key] + rng.integers(-3, 4, weights[key].shape) for key in narrow}
        return weights | {key: value.clip(-127, 127).astype(np.int8) for key, value in moved.items()}
    floats = (key for key, w in weights.items() if w.dtype.kind == "f" and (w != 1).any())
    learned = (key for key in floats if "." in key or key.startswith("constant"))
    return weights | {key: (weights[key] * rng.normal(1, 0.1, weights[key].shape)).astype("f4") for key in learned}


def _real(weights: Weights, key: str) -> np.ndarray:
    """A tensor's values. Where a row of levels has a common divisor, that may come back as a part of its scale."""
    value = weights[key]
    if value.dtype != np.int8 or not key.endswith(".weight"):
        return value.astype(np.float64)
    rows = value.reshape(len(value), -1).astype(np.int64)
    return rows / np.gcd.reduce(rows, 1, keepdims=True).clip(1)


def round_trip(binary: Path, seed: int) -> tuple[str, str]:
    """The outcome, and its reason."""
    try:
        recovered = btdsec.decompile(binary)
    except btdsec.BtdsecError as cause:
        return "not decompiled", str(cause)
    with recovered:
        weights, folder = lower(recovered.graph).weights, binary.parent
        wanted = edited(weights, np.random.default_rng(seed))
        try:
            btdsec.patch(recovered, wanted, output_dir=folder / "changed")
        except btdsec.BtdsecError as cause:
            return "refused" if any(key in str(cause) for key in weights) else "refused without a name", str(cause)
        Patcher(recovered).write(weights, folder / "same")
    if not filecmp.cmp(binary, folder / "same" / binary.name, shallow=False):
        return "wrong", "unchanged weights gave another file"
    found = load_file(folder / "changed" / "model.safetensors")  # from decompiling the patched file
    is_quantised = any(value.dtype == np.int8 for value in wanted.values())
    for key, value in ((k, v) for k, v in wanted.items() if not is_quantised or k.endswith((".weight", ".bias"))):
        if key not in found or found[key].shape != value.shape:
            return "wrong", f"{key} did not come back"
        if np.abs(_real(found, key) - _real(wanted, key)).max() > TOLERANCE * np.abs(_real(wanted, key)).max():
            return "wrong", f"{key} came back with other values"
    return "returned", f"{len(wanted)} tensors"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed, which draws a network and its build")
    parser.add_argument("--count", type=int, default=40)
    parser.add_argument("--builds", nargs="+", choices=list(BUILDS), default=list(BUILDS))
    options, outcomes = parser.parse_args(argv), Counter[str]()
    for seed, build in zip(range(options.first, options.first + options.count), itertools.cycle(options.builds)):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                binary = BUILDS[build](seed, Path(scratch))
            except Exception as cause:  # PyTorch or a compiler turned it down, which says nothing about btdsec
                outcome, reason = "not compiled", f"{cause!r:.200}"
            else:
                outcome, reason = round_trip(binary, seed)
        outcomes[outcome] += 1
        print(f"{seed} {build}: {outcome}: {reason}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return int(bool(outcomes["wrong"] or outcomes["refused without a name"] or not outcomes["returned"]))


if __name__ == "__main__":
    sys.exit(main())
