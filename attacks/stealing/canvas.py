"""Images as a parameter to optimise, and synthetic images with the statistics of natural ones."""

from __future__ import annotations

import numpy as np
import torch
from torch import nn
from torch.nn import functional

# Columns are brightness and two opponent colours. In photographs the first varies far more than the others.
COLOUR_MIX = torch.tensor([[0.57, 0.21, 0.06], [0.58, 0.0, -0.11], [0.57, -0.21, 0.06]])
GAIN = 0.25
TURN = 0.15  # radians
SHIFT = 0.08  # of half the image's side


class Canvas(nn.Module):
    """`sigmoid(colour_mix(irfft(spectrum / frequency)))`.

    Natural images have a 1/f spectrum, so in this basis a gradient step paints shapes. In the basis of
    pixels it paints noise that only the attacked network recognises.
    """

    falloff: torch.Tensor
    mix: torch.Tensor

    def __init__(self, count: int, shape: tuple[int, int, int], spread: float = 0.01) -> None:
        super().__init__()
        channels, *self.size = shape
        rows, columns = torch.fft.fftfreq(self.size[0]), torch.fft.rfftfreq(self.size[1])
        frequency = torch.hypot(rows[:, None], columns).clamp(min=1 / max(self.size))
        self.register_buffer("falloff", GAIN / frequency)
        self.register_buffer("mix", COLOUR_MIX if channels == 3 else torch.eye(channels))
        self.spectrum = nn.Parameter(spread * torch.randn(count, channels, *frequency.shape, 2))

    def unbounded(self) -> torch.Tensor:
        return torch.fft.irfft2(torch.view_as_complex(self.spectrum) * self.falloff, s=self.size, norm="ortho")

    def forward(self) -> torch.Tensor:
        return torch.einsum("dc,nchw->ndhw", self.mix, self.unbounded()).sigmoid()

    @torch.no_grad()
    def resized(self, shape: tuple[int, int, int]) -> Canvas:
        other = Canvas(len(self.spectrum), shape).to(self.spectrum.device)
        planes = functional.interpolate(self.unbounded(), shape[1:], mode="bicubic")
        other.spectrum.copy_(torch.view_as_real(torch.fft.rfft2(planes, norm="ortho") / other.falloff))
        return other


def jitter(images: torch.Tensor, *, flip: bool, smallest_crop: float) -> torch.Tensor:
    """Shift, turn, zoom and mirror each image at random. Shape and texture survive that; single pixels do not."""
    count = len(images)
    crop = torch.empty(count, 1).uniform_(smallest_crop, 1)
    angle = torch.empty(count).uniform_(-TURN, TURN)
    shift = torch.empty(count, 2).uniform_(-1, 1) * (1 - crop + SHIFT)
    mirror = torch.randint(2, (count, 1)) * 2 - 1 if flip else 1
    across = torch.stack([angle.cos(), -angle.sin()], 1) * crop * mirror
    down = torch.stack([angle.sin(), angle.cos()], 1) * crop
    matrices = torch.cat([torch.stack([across, down], 1), shift[..., None]], 2).to(images.device)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def total_variation(images: torch.Tensor) -> torch.Tensor:
    return sum((images.diff(dim=axis).abs().mean() for axis in (2, 3) if images.shape[axis] > 1), images.new_zeros(()))


def dead_leaves(count: int, shape: tuple[int, int, int]) -> torch.Tensor:
    """Overlapping discs with power-law radii: edges and flat patches at every scale, as in photographs."""
    return torch.from_numpy(np.stack([_leaves(*shape) for _ in range(count)]))


def _leaves(channels: int, height: int, width: int) -> np.ndarray:
    side = max(height, width)
    image = np.full((channels, height, width), np.random.rand(), np.float32)
    for radius in np.maximum(0.02 * side / np.random.uniform(1e-3, 1, 2 * side) ** 0.5, 1):
        row, column = np.random.rand(2) * (height, width)
        top, left = max(0, int(row - radius)), max(0, int(column - radius))
        box = image[:, top : int(row + radius) + 1, left : int(column + radius) + 1]
        rows, columns = np.ogrid[top : top + box.shape[1], left : left + box.shape[2]]
        colour = 0.7 * np.random.rand() + 0.3 * np.random.rand(channels, 1)
        box[:, np.hypot(rows - row, columns - column) < radius] = colour
    return image
