"""The definitions that a quantised model.py starts with. They are copied as text, and never imported."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

INF = float("inf")


def stored(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A place for values that come from model.safetensors."""
    return torch.empty(shape, dtype=dtype)


def straight_through(exact: Tensor, smooth: Tensor) -> Tensor:
    """The value of `exact`, with the gradient of `smooth`."""
    return (smooth - smooth.detach()).add_(exact.detach()) if smooth.requires_grad else exact


def keep(module: nn.Module, **values: Any) -> None:
    for name, value in values.items():
        (module.register_buffer if isinstance(value, Tensor) else module.__setattr__)(name, value)


class IntegerWeights(nn.Module):
    """The exact sum of (x - zero_point) * weight, plus bias. The weight is int8, and the bias int32."""

    weight: Any
    bias: Any

    def __init__(
        self, *sizes: Any, zero_point: int = 0, weight_zero_point: int = 0, real_input: bool = False, **options: Any
    ) -> None:
        super().__init__(*sizes, **options)
        self.zero_point, self.weight_zero_point, self.real_input = zero_point, weight_zero_point, real_input
        shape, has_bias = self.weight.shape, self.bias is not None
        del self.weight, self.bias
        bias = stored(shape[0], dtype=torch.int32) if has_bias else None
        keep(self, weight=stored(*shape, dtype=torch.int8), bias=bias)

    def reach(self, x: Tensor, weight: Tensor) -> Tensor:
        """A bound on every partial sum, in whichever order the terms are added."""
        low, high, rows = x.amin().clamp(max=0), x.amax().clamp(min=0), weight.flatten(1)
        size = ((high - low) * rows.norm(1, dim=1) + ((high + low) * rows.sum(1)).abs()) / 2
        return (size if self.bias is None else size + self.bias.abs()).max()

    def forward(self, x: Tensor) -> Tensor:
        x, weight = x - self.zero_point, self.weight.float() - self.weight_zero_point
        if not self.real_input and self.reach(x.detach(), weight) >= 2**24:  # float32 holds no larger whole numbers
            x, weight = x.double(), weight.double()
        product = getattr(self, "_conv_forward", F.linear)
        sums = product(x, weight, None if self.bias is None else self.bias.to(x.dtype))
        return sums if self.real_input else straight_through(sums.round(), sums)


class QuantConv1d(IntegerWeights, nn.Conv1d):
    pass


class QuantConv2d(IntegerWeights, nn.Conv2d):
    pass


class QuantConv3d(IntegerWeights, nn.Conv3d):
    pass


class QuantLinear(IntegerWeights, nn.Linear):
    pass


class Rescale(nn.Module):
    """Scales a sum in fixed point, as the binary does. `gain` is the real number that this stands for."""

    bias: Any
    multiplier: Any
    shift: Any

    def __init__(
        self,
        scheme: str,
        bias: Any = 0,
        multiplier: Any = 1,
        shift: Any = 0,
        zero_point: int = 0,
        low: float = -INF,
        high: float = INF,
    ) -> None:
        super().__init__()
        self.scheme, self.zero_point, self.low, self.high = scheme, zero_point, low, high
        keep(self, bias=bias, multiplier=multiplier, shift=shift)

    @property
    def gain(self) -> Tensor:
        multiplier, shift = (torch.as_tensor(each, dtype=torch.float64) for each in (self.multiplier, self.shift))
        if self.scheme in ("divide", "truncate"):
            return 1 / multiplier
        return multiplier / 2 ** (shift + 31 * self.scheme.startswith("double"))

    def exact(self, a: Tensor) -> Tensor:
        if self.scheme in ("divide", "truncate"):
            return a.sign() * ((a.abs() + self.multiplier // 2 * (self.scheme == "divide")) // self.multiplier)
        a, half = a * self.multiplier, (1 << self.shift >> 1) * (self.scheme != "floor")
        if self.scheme.startswith("double"):
            a = (a + 2**30) >> 31
        if self.scheme == "double":  # ties go away from zero
            return a.sign() * ((a.abs() + half) >> self.shift)
        return (a + half) >> self.shift

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if max(-self.low, self.high) <= 2**24 else torch.float64
        exact = self.exact(x.detach().round().long() + self.bias).to(dtype) + self.zero_point
        smooth = (x.to(dtype) + self.bias) * self.gain.to(dtype) + self.zero_point
        return straight_through(exact.clamp(self.low, self.high), smooth.clamp(self.low, self.high))


class Quantize(nn.Module):
    """Levels: round(x / scale), or round(x * gain), plus zero_point, from low to high."""

    scale: Any
    gain: Any

    def __init__(
        self,
        scale: Any = None,
        gain: Any = 1.0,
        zero_point: int = 0,
        low: float = -INF,
        high: float = INF,
        rounding: str = "even",
        zero_first: bool = False,
    ) -> None:
        super().__init__()
        self.zero_point, self.low, self.high, self.rounding = zero_point, low, high, rounding
        self.zero_first = zero_first  # the binary adds the zero point ahead of the rounding
        keep(self, scale=scale, gain=gain)

    def rounded(self, x: Tensor) -> Tensor:
        if self.rounding == "even":
            return x.round()
        half = 0.5 * (self.rounding in ("away", "up"))
        return (x + half).floor() if self.rounding in ("up", "floor") else x.sign() * (x.abs() + half).floor()

    def forward(self, x: Tensor) -> Tensor:
        x = x.float() * self.gain if self.scale is None else x.float() / torch.as_tensor(self.scale, device=x.device)
        early, late = (self.zero_point, 0) if self.zero_first else (0, self.zero_point)
        exact = self.rounded(x.add_(early).detach()).add_(late).clamp_(self.low, self.high)
        # Black and white lie on the bounds of an input's range, and must keep their gradient.
        return straight_through(exact, F.hardtanh(x, self.low - late - 0.5, self.high - late + 0.5))


class Dequantize(nn.Module):
    """Real numbers: (x - zero_point) * scale + bias."""

    scale: Any
    bias: Any

    def __init__(self, scale: Any, bias: Any = 0.0, zero_point: int = 0) -> None:
        super().__init__()
        self.zero_point = zero_point
        keep(self, scale=scale, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return ((x.float() - self.zero_point if self.zero_point else x.float()) * self.scale).add_(self.bias)


class Lookup(nn.Module):
    """table[x - first]. Its slope is taken over several levels, as neighbouring entries are often equal."""

    table: Tensor

    def __init__(self, table: Tensor, first: int = 0) -> None:
        super().__init__()
        self.first = first
        keep(self, table=table)

    def forward(self, x: Tensor) -> Tensor:
        table, index = self.table.float(), x.detach().round().long() - self.first
        below, at, above = ((index + step).clamp(0, len(table) - 1) for step in (-4, 0, 4))
        return straight_through(table[at], x * (table[above] - table[below]) / (above - below).clamp(min=1))
