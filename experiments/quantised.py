"""A pretrained ResNet18, quantised by onnxruntime and compiled by IREE: python -m experiments.quantised DIR

It times the recovery beside the float build's, compares the top class of model.onnx with the binary's, and runs PGD.
What DIR already holds is reused, so the steps can be run one at a time.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

import btdsec
from btdsec.attacks.data.preprocessing import IMAGENET
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.engagement import Engagement
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.pretrained import download
from btdsec.compiling import export_onnx
from btdsec.demos.digits_int8 import quantised
from btdsec.demos.resnet18 import IMAGES, SIDE, WEIGHTS, crops

COMPARED, CALIBRATED = 200, 24
SHAPE = (3, SIDE, SIDE)
IREE = (
    *("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"),
    *("--iree-llvmcpu-target-triple=x86_64-linux-gnu", "--iree-llvmcpu-target-cpu=haswell"),
    "--iree-llvmcpu-debug-symbols=false",
)


def tensors(count: int) -> np.ndarray:
    encoding = Encoding((1, *SHAPE), SHAPE, mean=IMAGENET[0], std=IMAGENET[1])
    return encoding.tensors(crops(count).transpose(0, 3, 1, 2))


def build(folder: Path) -> None:
    tools, model = Path(sys.executable).parent, export_onnx(download(WEIGHTS), torch.zeros(1, *SHAPE))
    for name in ("float", "int8"):
        source, text, binary = (folder / f"{name}.{suffix}" for suffix in ("onnx", "mlir", "vmfb"))
        if not binary.exists():
            # Calibrated on other crops than those that are measured.
            onnx.save(model if name == "float" else quantised(model, tensors(COMPARED + CALIBRATED)[COMPARED:]), source)
            subprocess.run([tools / "iree-import-onnx", source, "-o", text], check=True)
            subprocess.run([tools / "iree-compile", text, *IREE, "-o", binary], check=True)
            text.unlink()


def recover(folder: Path) -> None:
    for name in ("float", "int8"):
        words, started = (
            [str(folder / f"{name}.vmfb"), f"output_dir={folder / name}", "overwrite=true"],
            time.perf_counter(),
        )
        subprocess.run([sys.executable, "-m", "btdsec", "decompile", *words], check=True)
        print(f"The {name} build was recovered in {time.perf_counter() - started:.1f} s")


def compare(folder: Path) -> None:
    x, session = tensors(COMPARED), onnxruntime.InferenceSession(folder / "int8" / "model.onnx")
    model = np.concatenate([session.run(None, {"input": row[None]})[0] for row in x])
    with btdsec.load(folder / "int8") as recovered:
        binary = np.asarray(recovered.binary(x))
    print(f"Top-1 agrees on {(model.argmax(1) == binary.argmax(1)).sum()} of {COMPARED}")
    print(f"Every output agrees on {np.isclose(model, binary, atol=1e-5).all(1).sum()}")
    print(f"The largest difference is {np.abs(model - binary).max() / np.diff(np.unique(binary)).min():.0f} levels")


def attack(folder: Path) -> None:
    np.savez(folder / "images.npz", images=crops(IMAGES))
    data = DataSettings(str(folder / "images.npz"), mean=list(IMAGENET[0]), std=list(IMAGENET[1]), scale=1, bgr=False)
    with btdsec.load(folder / "int8") as recovered:
        result = Engagement(recovered, data, NetworkSettings("classifier")).run("pgd", eps=4 / 255, jpeg=False)
    print(result.summary["headline"])


STEPS = {step.__name__: step for step in (build, recover, compare, attack)}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    options = parser.parse_args(argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    for step in options.steps:
        STEPS[step](options.folder)


if __name__ == "__main__":
    main()
