"""A fresh network, and how it learns from a teacher's answers."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional

from btdsec.attacks.encoding import Encoding
from btdsec.attacks.models import Encoder
from btdsec.attacks.stealing.canvas import jitter

TEMPERATURE = 3.0
RATE = 4e-3
SMALLEST_MAP = 4


def new_student(shape: tuple[int, int, int], classes: int, width: int) -> nn.Module:
    """A plain CNN on pixels. Only the image size and the number of classes come from the target."""
    channels, rows, columns = shape
    layers: list[nn.Module] = [Encoder(Encoding((1, *shape), shape, mean=(0.5,), std=(0.5,)))]
    stride, features = 1, width
    while True:
        layers += [nn.Conv2d(channels, features, 3, stride, 1, bias=False), nn.BatchNorm2d(features), nn.ReLU()]
        rows, columns, channels = -(-rows // stride), -(-columns // stride), features
        if stride == 2 and max(rows, columns) <= SMALLEST_MAP:
            break
        stride, features = 2, min(2 * features, 8 * width)
    hidden = 8 * width
    head = [nn.Flatten(), nn.Linear(channels * rows * columns, hidden), nn.ReLU(), nn.Linear(hidden, classes)]
    return nn.Sequential(*layers, *head).eval()


class Lessons:
    """One course of training, given in parts so that the pool of images can grow between them."""

    def __init__(self, student: nn.Module, teacher: nn.Module, steps: int, batch_size: int) -> None:
        self.student, self.teacher, self.batch_size = student, teacher, batch_size
        self.optimiser = torch.optim.Adam(student.parameters(), RATE)
        self.decay = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimiser, steps)

    def teach(self, pool: torch.Tensor, steps: int) -> None:
        self.student.train()
        for _ in range(steps):
            images = self._batch(pool)
            with torch.no_grad():
                wanted = (self.teacher(images) / TEMPERATURE).softmax(1)
            self.optimiser.zero_grad()
            functional.cross_entropy(self.student(images) / TEMPERATURE, wanted).backward()
            self.optimiser.step()
            self.decay.step()
        self.student.eval()

    def agreement(self, images: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
        """Minus the Jensen-Shannon divergence. As a loss, it steers synthesis to what the student has yet to learn."""
        both = torch.stack([teacher_logits, self.student(images)]).div(TEMPERATURE).log_softmax(2)
        middle = both.exp().mean(0).clamp(min=1e-12).log()
        return -(both.exp() * (both - middle)).sum(2).mean()

    def _batch(self, pool: torch.Tensor) -> torch.Tensor:
        """Blends of two images lie near the boundaries between classes, which is what there is to learn."""
        first, second = pool[torch.randint(len(pool), (2, self.batch_size))]
        blend = torch.lerp(first, second, torch.rand(self.batch_size, 1, 1, 1, device=pool.device) ** 3)
        return jitter(blend, flip=False, smallest_crop=0.85)
