"""Random small networks that between them use every supported operator. A seed fixes the layers and the weights."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 50


class Formula(nn.Module):
    """function(x, *parts), where the parts are layers or parameters."""

    def __init__(self, function: Callable[..., Any], *parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.function = function
        self.parts = nn.ParameterList(parts)

    def forward(self, x: Tensor) -> Any:
        return self.function(x, *self.parts)


@dataclass(frozen=True)
class Network:
    module: nn.Module
    inputs: Tensor  # a batch
    blocks: tuple[str, ...]


def _attention(x: Tensor, project: nn.Module, merge: nn.Module, heads: int) -> Tensor:
    length, width = int(x.shape[2]), int(x.shape[1])
    tokens = x.transpose(1, 2)
    q, k, v = (part.reshape(1, length, heads, -1).transpose(1, 2) for part in project(tokens).split(8, dim=2))
    mixed = torch.softmax(q @ k.transpose(2, 3) * 0.4, dim=3) @ v
    return (tokens + merge(mixed.transpose(1, 2).reshape(1, length, 8))).transpose(1, 2).reshape(1, width, length)


def _response_norm(x: Tensor) -> Tensor:
    squares, channels = F.pad(x * x, (0, 0, 0, 0, 1, 1)), int(x.shape[1])
    return x / (2 + 0.1 * (squares[:, :channels] + squares[:, 1:-1] + squares[:, 2:])) ** 0.75


def _shuffle(x: Tensor) -> Tensor:
    _, channels, *space = map(int, x.shape)
    return x.reshape(1, 2, channels // 2, *space).transpose(1, 2).reshape(1, channels, *space)


class Blocks:
    """Each method makes one block for an input with `channels` (always even) and the spatial size `space`."""

    def __init__(self, rng: random.Random, shape: tuple[int, ...]) -> None:
        self.rng, self.channels, self.space = rng, shape[1], shape[2:]
        self.width = rng.choice([4, 6, 8, 12, 16])

    def layer(self, name: str) -> Any:
        return getattr(nn, f"{name}{len(self.space)}d")

    def per_axis(self, *choices: int) -> tuple[int, ...]:
        same = self.rng.choice(choices)
        return tuple(same if self.rng.random() < 0.8 else self.rng.choice(choices) for _ in self.space)

    def same(self, source: int, target: int, stride: Any = 1, groups: int = 1) -> nn.Module:
        kernel, dilation = self.per_axis(1, 3, 3, 5), self.rng.choice([1, 1, 1, 2])
        padding = tuple(dilation * (k // 2) for k in kernel)
        return self.layer("Conv")(source, target, kernel, stride, padding, dilation, groups, self.rng.random() < 0.8)

    def activation(self) -> nn.Module:
        named: list[Any] = [
            nn.ReLU,
            nn.ReLU,
            nn.ReLU6,
            nn.LeakyReLU,
            nn.Sigmoid,
            nn.SiLU,
            nn.Tanh,
            nn.Hardswish,
            nn.Hardsigmoid,
        ]
        nameless = partial(Formula, lambda x: x / (1 + x.abs()))
        return self.rng.choice([*named, nn.GELU, nn.ELU, nn.Softplus, nn.Mish, nameless])()

    def convolution(self) -> nn.Module:
        stride = self.per_axis(1, 2) if min(self.space) > 7 else 1
        return nn.Sequential(self.same(self.channels, self.width, stride), self.activation())

    def grouped(self) -> nn.Module:
        return nn.Sequential(self.same(self.channels, self.width, groups=2), self.activation())

    def depthwise(self) -> nn.Module:
        return self.same(self.channels, self.channels * self.rng.choice([1, 1, 2]), groups=self.channels)

    def uneven(self) -> nn.Module:
        pads = [self.rng.randint(0, 2) for _ in self.space * 2]
        conv = self.layer("Conv")(self.channels, self.width, self.per_axis(2, 3), self.rng.choice([1, 2]))
        return nn.Sequential(Formula(lambda x: F.pad(x, pads)), conv)

    def reflect(self) -> nn.Module:
        mode = self.rng.choice(["reflect", "replicate"])
        return self.layer("Conv")(self.channels, self.width, 3, padding=1, padding_mode=mode)

    def transposed(self) -> nn.Module:
        kernel, stride, padding, extra = self.rng.choice([(2, 2, 0, 0), (3, 2, 1, 1), (4, 2, 1, 0), (3, 1, 0, 0)])
        return self.layer("ConvTranspose")(self.channels, self.width, kernel, stride, padding, extra)

    def batch_norm(self) -> nn.Module:
        layers = [self.same(self.channels, self.channels), self.layer("BatchNorm")(self.channels), self.activation()]
        return nn.Sequential(*(layers if self.rng.random() < 0.7 else layers[1:]))

    def instance_norm(self) -> nn.Module:
        return self.layer("InstanceNorm")(self.channels, affine=True)

    def layer_norm(self) -> nn.Module:
        return Formula(lambda x, norm: norm(x.transpose(1, -1)).transpose(1, -1), nn.LayerNorm(self.channels))

    def response_norm(self) -> nn.Module:
        return Formula(_response_norm)

    def prelu(self) -> nn.Module:
        return nn.PReLU(self.channels)

    def max_pool(self) -> nn.Module:
        kernel, stride, padding = self.rng.choice([(2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 1)])
        return self.layer("MaxPool")(kernel, stride, padding, ceil_mode=self.rng.random() < 0.3)

    def average_pool(self) -> nn.Module:
        kernel, stride, padding = self.rng.choice([(2, 2, 0), (3, 2, 0), (3, 2, 1), (3, 1, 1)])
        return self.layer("AvgPool")(kernel, stride, padding, self.rng.random() < 0.3, self.rng.random() < 0.5)

    def resize(self) -> nn.Module:
        mode, corners = self.rng.choice([("nearest", None), ("bilinear", False), ("bilinear", True)])
        return nn.Upsample(scale_factor=2, mode=mode, align_corners=corners)

    def residual(self) -> nn.Module:
        body = nn.Sequential(
            self.same(self.channels, self.width), self.activation(), self.same(self.width, self.channels)
        )
        return Formula(lambda x, body: F.relu(x + body(x)), body)

    def concat(self) -> nn.Module:
        return Formula(lambda x, branch: torch.cat([branch(x), x], 1), self.same(self.channels, self.width))

    def split(self) -> nn.Module:
        half = self.channels // 2
        return Formula(lambda x, gate: gate(x[:, :half] * torch.sigmoid(x[:, half:])), self.same(half, self.width))

    def crop(self) -> nn.Module:
        start, step = self.rng.randint(0, 1), self.rng.randint(1, 2)
        return Formula(lambda x: x[..., start:-1:step])

    def shuffle(self) -> nn.Module:
        return nn.Sequential(Formula(_shuffle), self.same(self.channels, self.width, groups=2))

    def transpose(self) -> nn.Module:
        return Formula(lambda x: x.transpose(2, 3))

    def excite(self) -> nn.Module:
        axes, gate = tuple(range(2, 2 + len(self.space))), self.layer("Conv")(self.channels, self.channels, 1)
        return Formula(lambda x, gate: x * torch.sigmoid(gate(x.mean(axes, keepdim=True))), gate)

    def reduction(self) -> nn.Module:
        reduce: Any = self.rng.choice([torch.amax, torch.amin, torch.mean, torch.sum])
        axis = self.rng.randint(1, 1 + len(self.space))
        return Formula(lambda x: x - 0.25 * reduce(x, axis, keepdim=True))

    def broadcast(self) -> nn.Module:
        return Formula(lambda x, a, b: x * a + b, torch.randn(self.space[-1]), torch.randn(self.channels, *self.space))

    def softmax(self) -> nn.Module:
        return self.rng.choice([nn.Softmax, nn.LogSoftmax])(self.rng.choice([1, -1]))

    def attention(self) -> nn.Module:
        attend = partial(_attention, heads=self.rng.choice([1, 2]))
        return Formula(attend, nn.Linear(self.channels, 24), nn.Linear(8, self.channels))


_SHRINKING = ("uneven", "max_pool", "average_pool", "crop")
_GROWING = ("transposed", "resize")
_ONLY_RANK = {"attention": 1, "resize": 2, "response_norm": 2, "transpose": 2}
BLOCKS = (
    *("convolution", "grouped", "depthwise", "reflect", "batch_norm", "instance_norm", "layer_norm", "prelu"),
    *("residual", "concat", "split", "shuffle", "excite", "reduction", "broadcast", "softmax"),
    *("attention", "response_norm", "transpose", *_SHRINKING, *_GROWING),
)


def _suits(block: str, space: tuple[int, ...]) -> bool:
    if _ONLY_RANK.get(block, len(space)) != len(space):
        return False
    return min(space) > 6 if block in _SHRINKING else max(space) < 20 if block in _GROWING else True


def _stem(rng: random.Random, rank: int) -> tuple[str, nn.Module, Tensor]:
    space, width = [rng.randint(10, 26) for _ in range(rank)], rng.choice([4, 6, 8])
    if rank == 1 and rng.random() < 0.4:
        lookup = Formula(lambda x, table: table(x).transpose(1, 2), nn.Embedding(VOCABULARY, width))
        return "embedding", lookup, torch.randint(VOCABULARY, (4, *space))
    inputs = torch.randn(4, rng.choice([1, 2, 3]), *space)
    return "convolution", Blocks(rng, inputs.shape).same(inputs.shape[1], width), inputs


def _head(rng: random.Random, y: Tensor) -> tuple[str, nn.Module]:
    blocks = Blocks(rng, y.shape)
    pooled = nn.Sequential(blocks.layer(rng.choice(["AdaptiveAvgPool", "AdaptiveMaxPool"]))(1), nn.Flatten())
    dense = nn.Sequential(nn.Flatten(), nn.Linear(y.numel(), 7))
    heads = {
        "dense": dense,
        "probabilities": nn.Sequential(dense, rng.choice([nn.Softmax, nn.LogSoftmax])(1)),
        "pooled": nn.Sequential(pooled, nn.Linear(y.shape[1], 7)),
        "two outputs": Formula(lambda x, a, b: (a(x), b(x)), dense, blocks.same(y.shape[1], 2)),
    }
    return rng.choice(list(heads.items()))


@torch.no_grad()
def draw(seed: int, only: tuple[str, ...] = ()) -> Network:
    """`only` limits the blocks between the first layer and the head."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    ranks = {_ONLY_RANK[block] for block in only if block in _ONLY_RANK}
    name, stem, inputs = _stem(rng, min(ranks) if ranks else rng.choice([1, 2, 2]))
    names, module = [name], nn.Sequential(stem)
    for _ in range(rng.randint(3, 5)):
        shape = tuple(module.eval()(inputs[:1]).shape)
        if suitable := [block for block in only or BLOCKS if _suits(block, shape[2:])]:
            names.append(rng.choice(suitable))
            module.append(getattr(Blocks(rng, shape), names[-1])())
    name, head = _head(rng, module.eval()(inputs[:1]))
    module.append(head).eval()
    for key, value in module.state_dict().items():
        # A default of all ones or all zeros would hide a mix-up of channels.
        if value.ndim == 1 and value.is_floating_point() and (value == value[0]).all():
            value.copy_(torch.rand_like(value) + (0.5 if key.endswith(("weight", "var")) else -0.5))
        elif value.ndim > 1 and key.endswith("weight"):
            value.mul_(2)
    return Network(module, inputs, (*names, name))
