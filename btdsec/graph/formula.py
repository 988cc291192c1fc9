"""Element-wise operators as SymPy expressions, and those as numpy functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import sympy

from btdsec.graph.ir import Tensor

_erf = np.vectorize(math.erf, otypes=[float])

# Each of these stays a function of that name, since SymPy's own Max and Piecewise simplify, slowly, as they are built.
NUMERIC: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "And": np.logical_and,
    "Cast": lambda x: np.asarray(x, float),
    "Ceil": np.ceil,
    "Clip": np.clip,
    "Cos": np.cos,
    "Elu": lambda x, alpha=1.0: np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0)),
    "Equal": np.equal,
    "Erf": _erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "GeluTanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "HardSigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Silu": lambda x: x / (1 + np.exp(-x)),
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "Where": np.where,
}
_ALGEBRAIC: dict[str, Callable[..., Any]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": lambda a, b: a / b,
    "Pow": lambda a, b: a**b,
    "Neg": lambda a: -a,
}
_PARAMETERS = {"Clip": ("min", "max"), "Elu": ("alpha",), "LeakyRelu": ("alpha",)}


def number(value: float, digits: int = 9) -> sympy.Expr:
    return sympy.Integer(int(value)) if abs(value) < 1e9 and value == int(value) else sympy.Float(value, digits)


def named(name: str, *arguments: sympy.Expr) -> sympy.Expr:
    return sympy.Function(name, commutative=True)(*arguments)


def apply(tensor: Tensor, arguments: Sequence[sympy.Expr]) -> sympy.Expr:
    """One element of an element-wise tensor, from one element of each of its inputs."""
    if tensor.op in _ALGEBRAIC:
        return _ALGEBRAIC[tensor.op](*arguments)
    name = "GeluTanh" if tensor.attrs.get("approximate") == "tanh" else tensor.op
    return named(name, *arguments, *(number(tensor.attrs[key]) for key in _PARAMETERS.get(name, ())))


@lru_cache(maxsize=1024)
def numeric(expression: sympy.Expr, symbols: tuple[sympy.Symbol, ...]) -> Callable[..., np.ndarray]:
    return sympy.lambdify(symbols, expression, [NUMERIC | {"inf": math.inf, "nan": math.nan}], docstring_limit=0)
