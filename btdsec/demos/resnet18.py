"""ImageNet's ResNet18, with crops of the CC0 and public-domain photographs that ship in scikit-image."""

from __future__ import annotations

import numpy as np
import skimage.data
import torch
from PIL import Image
from timm.data import ImageNetInfo

from btdsec.attacks.pretrained import download
from btdsec.compiling import compile_library, export_onnx
from btdsec.demos import Demo
from btdsec.demos.schedule import tile_convolutions

WEIGHTS = "resnet18.a1_in1k"
SIDE = 224
IMAGES = 64
PHOTOGRAPHS = (
    *("astronaut", "brick", "camera", "chelsea", "clock", "coffee", "coins"),
    *("grass", "gravel", "hubble_deep_field", "retina", "rocket"),
)


def build(demo: Demo) -> None:
    model = export_onnx(download(WEIGHTS), torch.zeros(1, 3, SIDE, SIDE))
    compile_library(model, demo.binary, level="channels_last", schedule=tile_convolutions)
    np.savez(demo.data, images=crops(IMAGES))
    names = (name.partition(",")[0] for name in ImageNetInfo().label_descriptions())
    demo.class_names.write_text("\n".join(names), encoding="utf-8")


def crops(count: int) -> np.ndarray:
    rng, images = np.random.default_rng(0), []
    photographs = [Image.fromarray(getattr(skimage.data, name)()).convert("RGB") for name in PHOTOGRAPHS]
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        side = rng.uniform(0.55, 1) * min(photograph.size)
        left, top = rng.uniform(0, np.subtract(photograph.size, side))
        images.append(photograph.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + side, top + side)))
    return np.array(images)
