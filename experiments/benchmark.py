"""Time each stage of decompiling, beside the time that TVM takes to compile the same binary."""

from __future__ import annotations

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil

from btdsec.compiling import CPUS, LEVELS, compile_library, export_onnx

MODELS = ("resnet18", "vgg16", "fasttext", "googlenet", "shufflenet_v2_x1_0", "mobilenet_v2", "efficientnet_b0")
STAGES = ("load", "raise", "simplify", "describe", "verify")


def compile_model(name: str, path: Path, level: str, cpu: str, seed: int) -> float:
    """Returns the seconds from ONNX to library. NAME@SIZE sets the side of the image."""
    import torch
    import torchvision
    from torch import nn

    from experiments.networks import Formula

    torch.manual_seed(seed)
    name, _, side = name.partition("@")
    if name == "fasttext":
        module: nn.Module = nn.Sequential(nn.Embedding(25_000, 100), Formula(lambda x: x.mean(1)), nn.Linear(100, 4))
        inputs = torch.randint(25_000, (1, 16))
    else:
        options = {"aux_logits": False, "init_weights": False} if name == "googlenet" else {}
        module, inputs = torchvision.models.get_model(name, **options), torch.randn(2, 3, *[int(side or 224)] * 2)
    with torch.no_grad():  # with statistics from a real pass, the signal survives to the last layer
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = None
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.uniform_(0, 1)
            elif isinstance(layer, nn.Linear) and not layer.weight.any():  # as a new ViT's head is
                layer.reset_parameters()
        module.train()(inputs)
    model = export_onnx(module, inputs[:1], fold_batch_norm=level != "unfused")
    started = time.perf_counter()
    compile_library(model, path, level=level, cpu=cpu, seed=seed)
    return time.perf_counter() - started


def decompile(binary: Path, folder: Path, *, watched: bool = False) -> tuple[float, float]:
    """The command's seconds and, if it is `watched`, the peak GiB of all its processes with shared pages counted once.

    Watching walks their page tables and takes processor time from them, so a watched run is not one to be timed.
    """
    command = [sys.executable, "-m", "btdsec", "decompile", str(binary), f"output_dir={folder}"]
    started, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as messages:
        child = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=messages)
        while watched and child.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_full_info().pss for p in (child, *child.children(recursive=True))))
            time.sleep(0.1)
        child.wait()
        seconds = time.perf_counter() - started
        messages.seek(0)
        if not (folder / "model.onnx").exists():
            raise SystemExit(messages.read())
    return seconds, peak / 2**30


def measure(name: str, options: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        binary, folder = Path(scratch, "model.so"), Path(scratch, "out")
        # Each side starts in a fresh process, so both pay for their own imports.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            compiling = pool.submit(compile_model, name, binary, options.level, options.cpu, options.seed).result()
        total, peak = decompile(binary, folder)[0], decompile(binary, Path(scratch, "watched"), watched=True)[1]
        stages = json.loads((folder / "report.json").read_text())["seconds"]
    rest = total - sum(stages.values())
    return {**stages, "start, write": rest, "total": total, "TVM": compiling, "ratio": total / compiling, "GiB": peak}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="fasttext or a torchvision name, as in resnet18@448")
    parser.add_argument("--level", choices=LEVELS, default="tuned")
    parser.add_argument("--cpu", choices=CPUS, default="avx2")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args(argv)
    columns, ratios = (*STAGES, "start, write", "total", "TVM", "ratio", "GiB"), []
    print(f"| Model | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in options.models:
        row = measure(name, options)
        ratios.append(row["ratio"])
        print(f"| {name} | {' | '.join(f'{row[column]:.1f}' for column in columns)} |", flush=True)
    print(f"\nTimes are in seconds. Decompiling takes a median of {statistics.median(ratios):.2f} times TVM's time.")


if __name__ == "__main__":
    main()
