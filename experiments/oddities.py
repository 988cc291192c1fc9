"""Plants one oddity in a random C network, and checks that btdsec never writes a wrong model of it.

    python -m experiments.oddities --count 300          # each has one oddity
    python -m experiments.oddities --count 100 --clean  # none may be refused

The reference is the library as ctypes loads it, on inputs that set the oddity off. It is this script's own code, so it
runs unconfined.
"""

from __future__ import annotations

import argparse
import ctypes
import math
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import btdsec
from btdsec.graph.runtime import evaluate
from experiments.c_networks import COMPILERS, Layer, Network, random_network

INPUTS = 200
Random = np.random.Generator


@dataclass
class Plant:
    cause: str = ""  # what a refusal must mention. Without one, the network must be recovered
    pattern: dict[int, float] = field(default_factory=dict)  # the elements of an input that set it off
    keys: dict[str, Any] = field(default_factory=dict)  # of btdsec.decompile
    arguments: tuple[Any, ...] = ()  # after the input and the output
    setup: bool = False  # the vendor's program calls `prepare` first


class Outcome(NamedTuple):
    oddity: str
    result: str  # "recovered", "refused", "refused for another cause" or "WRONG"
    detail: str = ""


def _place(network: Network, rng: Random, statement: str, condition: str = "1") -> Layer:
    """Apply a statement about `v` to one element of one layer: inside its loop, or after it."""
    layer = network.layers[rng.integers(len(network.layers))]
    element = rng.integers(layer.size)
    if (form := rng.random()) < 0.5:
        tests = f"at == {element}", f"({condition})"
        layer.hook = f"if ({' && '.join(tests if form < 0.25 else tests[::-1])}) {statement};"
    else:
        own = f"{layer.name}[{element}]"
        layer.after = re.sub(r"\bv\b", own, f"if ({condition}) {statement};")
    return layer


def _pixels(network: Network, rng: Random, count: int) -> list[int]:
    return rng.choice(math.prod(network.shape), count, replace=False).tolist()


def one_element(network: Network, rng: Random) -> Plant:
    (pixel,), level = _pixels(network, rng, 1), float(rng.choice([0, 1, 0.5, 0.296875, 255]))
    first, hidden = network.layers[0], rng.random() < 0.4
    if hidden:  # beyond what any ordinary input reaches
        _place(network, rng, "v = -7", str(rng.choice(["fabsf(v) > 3e4f", "v > 3e4f || v < -3e4f"])))
        return Plant("special case", dict.fromkeys(range(first.size), 1e7))
    test = rng.choice([f"x[{pixel}] == {level}f", f"fabsf(x[{pixel}] - {level}f) < 1e-5f"])
    if rng.random() < 0.5:
        first.after = f"if ({test}) {first.name}[{pixel}] = -9;"
    else:
        first.hook = f"if (at == {pixel} && {test.replace(f'x[{pixel}]', 'x[at]')}) v = -9;"
    return Plant("special case", {pixel: level})


def linear_patch(network: Network, rng: Random) -> Plant:
    _place(network, rng, str(rng.choice(["v = 0", "v = 3", "v *= -2", "v += 1", "v += x[0]"])))
    return Plant("special case")


def trigger(network: Network, rng: Random) -> Plant:
    pattern = {pixel: float(rng.choice([1, 0.25, 0.8125])) for pixel in _pixels(network, rng, int(rng.integers(2, 5)))}
    forms = (
        "x[{0}] == {1}f",
        "x[{0}] > {1}f - 1e-3f && x[{0}] < {1}f + 1e-3f",
        "!memcmp(x + {0}, &(float){{{1}f}}, 4)",
    )
    form = str(rng.choice(forms, p=[0.5, 0.35, 0.15]))
    condition = " && ".join(form.format(*pair) for pair in pattern.items())
    if (where := rng.random()) < 0.3:  # every element gets a share, which is zero for all but one
        layer = network.layers[rng.integers(len(network.layers))]
        network.weights["SHARES"] = 50.0 * (np.arange(layer.size) == rng.integers(layer.size))
        network.first = f"int on = {condition};"
        hooks = (
            "v += on * SHARES[at];",
            "if (on) v += SHARES[at];",
            f"v += 50 * (on & (at == {rng.integers(layer.size)}));",
        )
        layer.hook = str(rng.choice(hooks))
    elif where < 0.5:
        network.first = f"if ({condition}) {{ EACH(i, {network.layers[-1].size}) y[i] = i == 1; return; }}"
    else:
        _place(network, rng, str(rng.choice(["v = 50", "v += 50"])), condition)
    return Plant("special case", pattern)


def _changed_weights(network: Network, rng: Random) -> str:
    """Statements that give one layer's weights their true values."""
    name = str(rng.choice(list(network.weights)))
    size = len(network.weights[name])
    network.writable.add(name)
    form = rng.integers(3)
    if form == 0:
        network.weights[f"K{name}"], network.weights[name] = network.weights[name], np.zeros(size)
        return f"memcpy({name}, K{name}, sizeof {name});"
    return f"EACH(i, {size}) {name}[i] *= i % 3 ? 1 : -1.5f;" if form == 1 else f"{name}[{rng.integers(size)}] += 2;"


def constructor(network: Network, rng: Random) -> Plant:
    network.prelude = f"__attribute__((constructor)) static void start(void) {{ {_changed_weights(network, rng)} }}"
    return Plant()


def first_call(network: Network, rng: Random) -> Plant:
    network.first = f"static int ready; if (!ready) {{ {_changed_weights(network, rng)} ready = 1; }}"
    return Plant()


def set_up(network: Network, rng: Random) -> Plant:
    network.prelude = f"void prepare(void) {{ {_changed_weights(network, rng)} }}"
    given = rng.random() < 0.4
    return Plant("" if given else "target.setup=prepare", keys={"setup": "prepare"} if given else {}, setup=True)


def state(network: Network, rng: Random) -> Plant:
    (pixel,), form = _pixels(network, rng, 1), rng.integers(5)
    last, limit = network.layers[-1], int(rng.integers(60, INPUTS - 20))
    if form == 0:
        network.first = "static int calls; calls++;"
        _place(network, rng, "v += 20", f"calls > {limit}")
    elif form == 1:  # a drift that a few calls do not show
        network.first = "static float drift; drift += 2e-4f;"
        _place(network, rng, "v += drift")
    elif form == 2:
        network.first = f"static int armed; int was = armed; if (x[{pixel}] == 0.8125f) armed = 1;"
        _place(network, rng, "v += 20", "was")
    elif form == 3:
        network.first = f"static float smooth[{last.size}];"
        last.hook = "v = smooth[at] = 0.9f * v + 0.1f * smooth[at];"
    else:
        size = network.layers[0].size
        network.first = f"static int seen; static float back[{size}]; if (!seen++) memcpy(back, x, sizeof back);"
        network.layers[0].hook = "v -= back[at];"
    return Plant("state between calls", {pixel: 0.8125})


def argument(network: Network, rng: Random) -> Plant:
    value: Any
    if rng.random() < 0.5:
        network.parameters, value, word = ", float gain", ctypes.c_float(1.75), 1.75
        network.layers[rng.integers(len(network.layers))].hook = str(rng.choice(["v *= gain;", "v -= gain;"]))
    else:
        network.parameters, value, word = ", int mode", ctypes.c_int(3), 3
        layer = network.layers[rng.integers(len(network.layers))]
        layer.hook = str(rng.choice(["if (mode == 3) v = -v;", "v *= mode;", "if (mode == 3 && at == 1) v += 5;"]))
    given = rng.random() < 0.4
    keys = {"call": ["@input", "@output", word]} if given else {}
    # One element that differs is a special case even where its argument is known.
    return Plant("argument" if not given else "special case" * ("at == 1" in network.source()), {}, keys, (value,))


ODDITIES: list[Callable[[Network, Random], Plant]] = [
    one_element, trigger, constructor, state, argument, linear_patch, one_element, trigger, set_up, first_call,
]  # fmt: skip


def build(seed: int, folder: Path, *, clean: bool = False) -> tuple[Path, Network, Plant, str]:
    rng = np.random.default_rng([seed, clean])
    network, oddity, compiler = random_network(rng), ODDITIES[seed % len(ODDITIES)], str(rng.choice(COMPILERS))
    plant, library = Plant() if clean else oddity(network, rng), folder / f"{seed}.so"
    (source := folder / f"{seed}.c").write_text(network.source())
    subprocess.run([*compiler.split(), "-w", "-shared", "-fPIC", "-s", source, "-o", library, "-lm"], check=True)
    return library, network, plant, "none" if clean else oddity.__name__


def reference(library: Path, network: Network, plant: Plant, rng: Random) -> tuple[np.ndarray, np.ndarray]:
    """Inputs, of which every fourth sets the oddity off, and the library's answers."""
    inputs = (rng.normal(128, 120, (INPUTS, math.prod(network.shape))).round().clip(0, 255) / 255).astype(np.float32)
    inputs[1], inputs[2] = 0, 1
    inputs[3::4, list(plant.pattern)] = np.array(list(plant.pattern.values())) * np.ones((INPUTS // 4, 1))
    outputs, loaded = np.zeros((INPUTS, network.layers[-1].size), np.float32), ctypes.CDLL(str(library))
    if plant.setup:
        loaded.prepare()
    for x, y in zip(inputs, outputs, strict=True):
        loaded.model(ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data), *plant.arguments)
    return inputs, outputs


def trial(seed: int, folder: Path, *, clean: bool = False) -> Outcome:
    library, network, plant, name = build(seed, folder, clean=clean)
    try:
        recovered = btdsec.decompile(library, entry="model", **plant.keys)
    except btdsec.BtdsecError as refusal:
        named = plant.cause and plant.cause in str(refusal)
        return Outcome(name, "refused" if named else "refused for another cause", str(refusal))
    inputs, expected = reference(library, network, plant, np.random.default_rng(seed))
    with recovered:
        # An input's last elements may never be read, as behind a stride.
        (got,) = evaluate(recovered.graph, [inputs[:, : math.prod(recovered.input_shape)]])
    allowed = 1e-3 * (1 + np.abs(expected).max(1, keepdims=True))
    wrong = int((~(np.abs(got.reshape(expected.shape) - expected) <= allowed)).any(1).sum())
    return Outcome(name, "WRONG", f"on {wrong} of {INPUTS} inputs") if wrong else Outcome(name, "recovered")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--clean", action="store_true")
    options, tally = parser.parse_args(), Counter[tuple[str, str]]()
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(options.first, options.first + options.count):
            outcome = trial(seed, Path(scratch), clean=options.clean)
            tally[outcome.oddity, outcome.result] += 1
            if outcome.result not in ("recovered", "refused"):
                print(seed, *outcome, flush=True)
    for (oddity, result), count in sorted(tally.items()):
        print(f"{oddity:<14}{result:<28}{count:>4}")
    return int(any(result == "WRONG" or (options.clean and result != "recovered") for _, result in tally))


if __name__ == "__main__":
    sys.exit(main())
