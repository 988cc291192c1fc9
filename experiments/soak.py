"""Compile unseen random networks, decompile each once, and group the failures by cause."""

from __future__ import annotations

import argparse
import itertools
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from btdsec.compiling import CPUS, LEVELS, compile_library, export_onnx
from experiments.networks import BLOCKS, Network, draw

TOLERANCE = 2e-3  # of the spread that the input causes in the output
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Failure(Exception):
    pass


def count_products(model: onnx.ModelProto) -> int:
    """A convolution with one weight per output channel is a multiplication, and may come back as one."""
    factors = {tensor.name for tensor in model.graph.initializer if np.prod(tensor.dims[1:]) == 1}
    return sum(node.op_type in _PRODUCTS and node.input[1] not in factors for node in model.graph.node)


def joined(outputs: Any) -> np.ndarray:
    parts = outputs if isinstance(outputs, tuple | list) else [outputs]
    return np.concatenate([np.asarray(part).reshape(len(part), -1) for part in parts], axis=1)


@torch.no_grad()
def judge(network: Network, source: onnx.ModelProto, folder: Path) -> None:
    """Against the source network, which btdsec never saw."""
    expected = np.concatenate([joined(network.module(x[None])) for x in network.inputs])
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    (port,) = session.get_inputs()
    x = network.inputs.reshape(-1, *port.shape[1:])
    module = runpy.run_path(str(folder / "model.py"))["load"]()
    for name, actual in (("model.onnx", session.run(None, {port.name: x.numpy()})), ("model.py", module(x))):
        error = np.abs(joined(actual) - expected).max()
        if not error <= TOLERANCE * expected.std(axis=0).mean() + 1e-5 * np.abs(expected).max():
            raise Failure(f"{name} differs from the source by {error:.2g}")
    found, wanted = count_products(onnx.load(folder / "model.onnx")), count_products(source)
    if found != wanted:
        raise Failure(f"{found} convolutions and matrix products, where the source has {wanted}")


def decompile(binary: Path, folder: Path, limit: float) -> None:
    command = [sys.executable, "-m", "btdsec", "decompile", binary, f"output_dir={folder}"]
    try:
        run = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=limit, check=False)
    except subprocess.TimeoutExpired:
        raise Failure(f"not done after {limit:.0f} s") from None
    if run.returncode:
        raise Failure((run.stderr.strip().splitlines() or [f"exit status {run.returncode}"])[-1])


def cause_of(message: str) -> str:
    """The message without what varies between cases of one kind."""
    message = re.sub(r"Kernel \d+ of \d+, at \w+,", "A kernel", message)
    message = re.sub(r" (\d+ of \d+ kernels were recovered|Every kernel is listed).*", "", message)
    return re.sub(r"\b(0x[0-9a-f]+|\d[\d.,]*(e[-+]?\d+)?)", "N", message)[:200]


def build(network: Network, path: Path, level: str, cpu: str, seed: int) -> onnx.ModelProto | None:
    """None if PyTorch or TVM turns the network down, which says nothing about btdsec."""
    try:
        source = export_onnx(network.module, network.inputs[:1], fold_batch_norm=level != "unfused")
        compile_library(source, path, level=level, cpu=cpu, seed=seed)
    except Exception as cause:
        print(f"Could not compile: {cause!r:.200}")
        return None
    return source


def soak(options: argparse.Namespace, root: Path) -> int:
    causes: dict[str, list[str]] = defaultdict(list)
    tried = 0
    builds = itertools.cycle(itertools.product(options.cpus, options.levels))
    for seed, (cpu, level) in zip(range(options.first, options.first + options.count), builds, strict=False):
        name, network = f"{seed}-{level}-{cpu}", draw(seed, tuple(options.blocks))
        folder = root / name
        shutil.rmtree(folder / "out", ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
        source = build(network, folder / "model.so", level, cpu, seed)
        started, outcome = time.perf_counter(), "ok" if source else "not compiled"
        if source:
            tried += 1
            try:
                decompile(folder / "model.so", folder / "out", options.limit)
                judge(network, source, folder / "out")
            except Failure as failure:
                outcome = f"FAIL {failure}"
                causes[cause_of(str(failure))].append(name)
        print(f"{name} ({', '.join(network.blocks)}), {time.perf_counter() - started:.1f} s: {outcome}", flush=True)
    for cause, names in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"\n{len(names)} x {cause}\n    {' '.join(names)}")
    passed = tried - sum(map(len, causes.values()))
    print(f"\n{passed} of {tried} right on the first try; {options.count - tried} more did not compile")
    return int(passed < tried or not tried)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed, which draws a network and its schedules")
    parser.add_argument("--count", type=int, default=24)
    parser.add_argument("--levels", nargs="+", choices=LEVELS, default=["unfused", "fused", "tuned"])
    parser.add_argument("--cpus", nargs="+", choices=CPUS, default=["sse", "avx2"])
    parser.add_argument("--blocks", nargs="+", choices=BLOCKS, default=[], help="draw from these alone")
    parser.add_argument("--limit", type=float, default=120, help="seconds for each network")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave each binary and its result")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        return soak(options, options.keep or Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
