"""PGD's time for an image, against a plain gradient loop on the same module: python -m experiments.descent DIR

DIR is the folder of `btdsec decompile demo=resnet18`.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

import btdsec
from btdsec.attacks.engagement import Engagement
from btdsec.tasks.settings import compose
from btdsec.tasks.targets import with_demo

STEPS = 10


def plain_loop(module: torch.nn.Module, x: torch.Tensor, labels: torch.Tensor, eps: float) -> torch.Tensor:
    change = torch.zeros_like(x)
    for _ in range(STEPS):
        loss = functional.cross_entropy(module(x + change.requires_grad_()), labels)
        change = (change.detach() + eps / 4 * torch.autograd.grad(loss, change)[0].sign()).clamp(-eps, eps)
    return x + change


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--images", type=int, default=16)
    options = parser.parse_args(argv)
    data = with_demo(compose(["demo=resnet18", f"data.limit={options.images}"])).data
    with btdsec.load(options.folder) as recovered:
        engagement = Engagement(recovered, data)
        engagement.run("pgd", limit=1, jpeg=False)  # imports and first calls
        rows = {}
        for name, margin in {"pgd": "auto", "pgd, never stopping": 1e9, "ART's own loop": None}.items():
            result = engagement.run("pgd", eps=4 / 255, max_iter=STEPS, margin=margin, jpeg=False)
            rows[name] = result.summary["attack_seconds"]
        examples = result.outcome.examples
        x = torch.from_numpy(result.encoding.tensors(np.asarray(examples.clean_images)))
        module, started = recovered.logits, time.perf_counter()
        plain_loop(module, x, torch.from_numpy(examples.labels), 4 / 255 / float(np.mean(result.encoding.std)))
        plain = time.perf_counter() - started
    for name, seconds in {"a plain loop": plain, **rows}.items():
        print(f"{name:20} {seconds / len(x):6.3f} s an image, {seconds / plain:.2f} times the plain loop's")


if __name__ == "__main__":
    main()
