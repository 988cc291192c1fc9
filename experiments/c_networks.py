"""Random networks as a vendor would write them in C, one statement per layer, so that oddities can go in between."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

COMPILERS = (
    "gcc -O1", "gcc -O2", "gcc -O3", "gcc -O3 -march=haswell", "gcc -Os",
    "clang -O2", "clang -O3 -mavx2", "clang -O1",
)  # fmt: skip
ACTIVATIONS = (
    "v > 0 ? v : 0", "v > 0 ? v : 0", "v > 0 ? v : 0.1f * v", "v < 0 ? 0 : v > 6 ? 6 : v", "tanhf(v)",
    "1 / (1 + expf(-v))",
)  # fmt: skip
HEADER = """#include <math.h>
#include <stdlib.h>
#include <string.h>
#define EACH(i, n) for (int i = 0; i < (n); i++)
"""
Shape = tuple[int, int, int]


@dataclass
class Layer:
    """`code` fills the array `name`. Where it says HOOK, `v` is about to be stored as element `at`."""

    name: str
    size: int
    code: str
    hook: str = ""
    after: str = ""  # statements that follow it


@dataclass
class Network:
    shape: Shape
    storage: str  # of the arrays between layers: "stack", "static" or "heap"
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    layers: list[Layer] = field(default_factory=list)
    writable: set[str] = field(default_factory=set)  # the weights that are not const
    prelude: str = ""  # declarations and other functions
    first: str = ""  # statements ahead of all layers
    parameters: str = ""  # after the input and the output

    def source(self) -> str:
        arrays = [
            f"static {'const ' * (name not in self.writable)}float {name}[] = {{{','.join(f'{v:.6f}f' for v in w)}}};"
            for name, w in self.weights.items()
        ]
        forms = {"stack": "float {}[{}];", "static": "static float {}[{}];", "heap": "float *{} = malloc(4 * {});"}
        inner = self.layers[:-1]
        body = [
            *(forms[self.storage].format(layer.name, layer.size) for layer in inner),
            self.first,
            *(layer.code.replace("HOOK", layer.hook) + layer.after for layer in self.layers),
            *(f"free({layer.name});" for layer in inner if self.storage == "heap"),
        ]
        entry = f"void model(const float *x, float *y{self.parameters}) {{"
        return "\n".join([HEADER, *arrays, self.prelude, entry, *body, "}\n"])


def random_network(rng: np.random.Generator) -> Network:
    shape = (int(rng.choice([1, 1, 3])), int(rng.integers(6, 13)), int(rng.integers(6, 13)))
    network = Network(shape, str(rng.choice(["stack", "static", "heap"])))
    scaling = rng.choice(["x[at]", "2 * x[at] - 1"])
    _add(network, math.prod(shape), f"EACH(at, {math.prod(shape)}) {{ float v = {scaling}; STORE }}")
    for _ in range(rng.integers(0, 3)):
        if min(shape[1:]) >= 4:
            shape = _convolution(network, shape, rng)
        if min(shape[1:]) >= 4 and rng.random() < 0.4:
            shape = _pool(network, shape, rng)
    if len(network.layers) == 1 or rng.random() < 0.4:
        _dense(network, int(rng.integers(8, 25)), str(rng.choice(ACTIVATIONS)), rng)
    _dense(network, int(rng.integers(3, 11)), "v", rng, last=True)
    return network


def _add(network: Network, size: int, code: str, *, last: bool = False) -> None:
    name = "y" if last else f"t{len(network.layers)}"
    source = network.layers[-1].name if network.layers else "x"
    network.layers.append(Layer(name, size, code.replace("STORE", f"HOOK {name}[at] = v;").replace("SOURCE", source)))


def _parameters(network: Network, rows: int, width: int, rng: np.random.Generator) -> tuple[str, str]:
    names = f"W{len(network.layers)}", f"B{len(network.layers)}"
    network.weights |= zip(
        names, (rng.normal(0, 1.5 / width**0.5, rows * width), rng.normal(0, 0.2, rows)), strict=True
    )
    return names


def _convolution(network: Network, shape: Shape, rng: np.random.Generator) -> Shape:
    (depth, height, width), channels = shape, int(rng.integers(2, 7))
    side, stride, pad = int(rng.choice([2, 3, 3])), int(rng.choice([1, 1, 2])), int(rng.random() < 0.3)
    rows, columns = ((length + 2 * pad - side) // stride + 1 for length in (height, width))
    weights, bias = _parameters(network, channels, depth * side * side, rng)
    inside = f"if (r >= 0 && r < {height} && s >= 0 && s < {width})" * pad
    code = f"""EACH(o, {channels}) EACH(i, {rows}) EACH(j, {columns}) {{
    float v = {bias}[o]; int at = (o * {rows} + i) * {columns} + j;
    EACH(c, {depth}) EACH(a, {side}) EACH(b, {side}) {{
        int r = i * {stride} + a - {pad}, s = j * {stride} + b - {pad};
        {inside}
            v += {weights}[((o * {depth} + c) * {side} + a) * {side} + b] * SOURCE[(c * {height} + r) * {width} + s];
    }}
    v = {rng.choice(ACTIVATIONS)}; STORE }}"""
    _add(network, channels * rows * columns, code)
    return channels, rows, columns


def _pool(network: Network, shape: Shape, rng: np.random.Generator) -> Shape:
    channels, height, width = shape
    start, step = (("-INFINITY", "v = u > v ? u : v"), ("0", "v += u / 4"))[rng.integers(2)]
    code = f"""EACH(c, {channels}) EACH(i, {height // 2}) EACH(j, {width // 2}) {{
    float v = {start}; int at = (c * {height // 2} + i) * {width // 2} + j;
    EACH(a, 2) EACH(b, 2) {{ float u = SOURCE[(c * {height} + 2 * i + a) * {width} + 2 * j + b]; {step}; }}
    STORE }}"""
    _add(network, channels * (height // 2) * (width // 2), code)
    return channels, height // 2, width // 2


def _dense(network: Network, rows: int, activation: str, rng: np.random.Generator, *, last: bool = False) -> None:
    width = network.layers[-1].size
    weights, bias = _parameters(network, rows, width, rng)
    code = f"""EACH(at, {rows}) {{
    float v = {bias}[at]; EACH(k, {width}) v += {weights}[at * {width} + k] * SOURCE[k];
    v = {activation}; STORE }}"""
    _add(network, rows, code, last=last)
