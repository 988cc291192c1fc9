"""Public classifiers that know nothing of the target: a judge of images, or a surrogate to attack."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from btdsec.attacks.encoding import Encoding
from btdsec.attacks.models import on_pixels
from btdsec.tracer.errors import InputError


def download(name: str) -> Any:
    """A timm model with its weights, from the Hugging Face hub or its cache."""
    try:
        import timm
    except ModuleNotFoundError as cause:
        raise InputError(f'{name} needs timm. Install btdsec with its extra: pip install ".[demo]".') from cause
    try:
        return timm.create_model(name, pretrained=True).eval()
    except Exception as cause:  # timm, the hub's client and its HTTP library each have errors of their own
        raise InputError(f"Could not get {name}: {cause}\nCheck the name and the connection to the hub.") from cause


def reference(name: str, key: str, classes: int, device: torch.device) -> nn.Module:
    """A model from pixels of any size to logits."""
    network = download(name)
    if network.num_classes != classes:
        raise InputError(
            f"{key}={name} has {network.num_classes} classes, and the binary has {classes}. "
            f"Choose a model with the binary's classes, or set {key}=null."
        )
    about = network.pretrained_cfg
    shape = tuple(about["input_size"])
    encoding = Encoding((1, *shape), shape, mean=tuple(about["mean"]), std=tuple(about["std"]))
    return nn.Sequential(nn.Upsample(shape[1:], mode="bilinear"), on_pixels(network, encoding, device))
