"""What the binary does on chosen inputs. The runs go on in a thread while its kernels are being raised."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

import numpy as np

from btdsec.graph.ir import Graph, Tensor, in_order
from btdsec.tracer.program import Buffer, Call, Program
from btdsec.tracer.runners import Runner

Contents = Mapping[Buffer, np.ndarray]
Draw = Callable[[np.random.Generator, int], np.ndarray]

# Beyond these, a binary is run on the first two kinds of input only.
_QUICK_SECONDS, _SMALL_BYTES = 0.3, 64 * 2**20
# Beyond this, it gets only so many of the edges. The audit has accounted for the tests that those would meet.
_SLOW_SECONDS, _SLOW_EDGES = 1.0, {"calls": 0, "stages": 1, "steps": 2}
_GAIN = 256


def _signed(scale: float) -> Draw:
    """Noise over a few offsets, so that averages over an image do not all come out as zero."""
    return lambda rng, size: (
        scale * (rng.standard_normal(size) + np.repeat(rng.normal(0, 0.5, 3), size // 3 + 1)[:size])
    )


def _positive(scale: float) -> Draw:
    return lambda rng, size: scale * rng.uniform(1 / 256, 1, size)


# Of each kind, the first draw on which the binary stays finite is kept. A logarithm wants positive inputs,
# and an exponential may overflow on large ones.
_KINDS: dict[str, tuple[Draw, ...]] = {
    "ordinary": (_signed(1), _positive(1)),
    "large": (_signed(64), _signed(8), _positive(64), _signed(3)),
    "loud": (_signed(6), _positive(6)),
    "pixels": (_positive(255), _positive(1)),
    "small": (_signed(1 / 32), _positive(1 / 32)),
}


def _levels(top: float) -> Draw:
    """8-bit pixels that reach `top`. A quarter of them are exactly black, and a quarter exactly white."""
    return lambda rng, size: rng.normal(128, 190, size).round().clip(0, 255) * (top / 255)


def _blank(level: float) -> Draw:
    return lambda rng, size: np.full(size, level)


def _among(constants: Sequence[float]) -> Draw:
    """Half of the elements are one of the constants, or the next float beside it."""

    def draw(rng: np.random.Generator, size: int) -> np.ndarray:
        exact = rng.choice(np.array(constants, np.float32), size)
        beside = np.nextafter(exact, exact + rng.choice(np.array([-np.inf, 0, 0, np.inf], np.float32), size))
        return np.where(rng.random(size) < 0.5, beside, rng.random(size))

    return draw


def _as_levels(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Noise around the middle level; or pixels, from the lowest level up."""
    levels = 128 + 40 * values if values.min() < 0 else values * (255 if values.max() <= 1 else 1)
    return (levels.round().clip(0, 255) + np.iinfo(dtype).min).astype(dtype)


# On these, only the whole network is checked. A slow or large binary gets the first two.
_EDGES: tuple[tuple[str, Draw], ...] = (
    ("levels", _levels(1)), ("blank", _blank(0)), ("bytes", _levels(255)), ("blank", _blank(1)), ("blank", _blank(255)),
)  # fmt: skip
# Inlined layers cannot be checked one by one, and a ReLU or a pool hides a wrong element from most inputs.
_REPEATS, _REPEAT_SECONDS = 32, 0.15


@dataclass(frozen=True)
class Observation:
    name: str
    inputs: tuple[np.ndarray, ...]
    outputs: tuple[np.ndarray, ...]  # none if the kernels ran one by one
    read: Contents  # what each buffer held when a kernel read it
    written: Contents
    spare: tuple[np.ndarray, ...]  # other ordinary inputs, on which the binary did not run
    alone: tuple[Call, ...] = ()  # the calls, if each ran by itself

    @property
    def is_finite(self) -> bool:
        """Minus infinity is a pool's padding, and plus infinity may be a sigmoid's denominator."""
        inside = not any(np.isnan(value).any() for value in self.written.values() if value.dtype.kind == "f")
        return inside and all(np.isfinite(value).all() for value in self.outputs)


def _table_lengths(graph: Graph) -> dict[Tensor, int]:
    """For each input from which a table's index is computed, the length of the shortest such table."""
    lengths: dict[Tensor, int] = {}
    for lookup in in_order(graph.outputs):
        if lookup.op == "Gather" and lookup.inputs[1].op != "Constant":
            length = lookup.inputs[0].shape[lookup.attrs.get("axis", 0)]
            for source in set(in_order(lookup.inputs[1:])).intersection(graph.inputs):
                lengths[source] = min(lengths.get(source, length), length)
    return lengths


class Observer:
    def __init__(self, program: Program, runner: Runner, *, defers: bool = False) -> None:
        """If it `defers`, a slow binary gets some inputs only from `in_place_of_large` and `on_edges`."""
        self._program, self._runner, self._defers = program, runner, defers
        self._future: Future[list[Observation]] = Future()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._rows: dict[Buffer, int] = {}  # per integer input, the length of the shortest table that it indexes

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._stop.set()
        while self._thread is not None and self._thread.is_alive() and not self._future.done():
            self._runner.close()
            self._thread.join(0.1)

    def start(self) -> None:
        """Integer inputs wait for `results`: they may index a table whose length is not known yet.

        So does an executable that runs whole, whose buffers are not known until it has been raised.
        """
        if self._program.partition != "steps" and all(view.buffer.dtype.kind == "f" for view in self._program.inputs):
            self._launch()

    def results(self, graph: Graph, timeout: float | None = None) -> list[Observation]:
        if self._thread is None:
            lengths = _table_lengths(graph)
            ports = zip(self._program.inputs, graph.inputs, strict=False)
            self._rows = {view.buffer: lengths[tensor] for view, tensor in ports if tensor in lengths}
            self._launch()
        return self._future.result(timeout)

    def _launch(self) -> None:
        self._thread = threading.Thread(target=self._work, name="btdsec-observer", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        try:
            self._future.set_result(list(self._observe_all()))
        except BaseException as cause:
            self._future.set_exception(cause)

    def _observe_all(self) -> Iterator[Observation]:
        rng = np.random.default_rng(0)
        ordinary = self._observe("ordinary", rng)
        yield ordinary
        started = time.perf_counter()
        yield self._observe("large", rng)
        seconds = time.perf_counter() - started
        # An overflow may hide inside one function, and rule the large input out.
        if not self._program.shows_tensors and (seconds < _QUICK_SECONDS or not self._defers):
            yield self._observe("loud", rng)
        size = sum(value.nbytes for value in ordinary.written.values())
        if seconds < _QUICK_SECONDS and size < _SMALL_BYTES:
            yield self._observe("pixels", rng)
            yield self._observe("small", rng)
            if len(self._program.calls) > 1:
                yield self._amplify(ordinary)
        edges = _EDGES if seconds < _QUICK_SECONDS and size < _SMALL_BYTES // 8 else _EDGES[:2]
        if self._defers and seconds > _SLOW_SECONDS:
            edges = edges[: _SLOW_EDGES[self._program.partition]]
        for name, draw in edges:
            yield self._run(name, draw, rng)
        for repeat in range(0 if self._program.shows_tensors else min(_REPEATS, int(_REPEAT_SECONDS / seconds))):
            yield self._run(*(("levels", _levels(1)), ("loud", _signed(3)))[repeat % 2], rng)

    def on_edges(self) -> list[Observation]:
        """The runs on exact pixels that were put off. They matter most where a kernel's code was not audited."""
        rng = np.random.default_rng(3)
        return [self._run(name, draw, rng) for name, draw in _EDGES[:2] if self._is_new(name)]

    def _is_new(self, name: str) -> bool:
        return all(observation.name != name for observation in self._future.result())

    def in_place_of_large(self, compared: Collection[str]) -> list[Observation]:
        """The loud run that was put off, if the large input is not among those that could be compared."""
        is_needed = not self._program.shows_tensors and {"large", "loud"}.isdisjoint(compared)
        return [self._observe("loud", np.random.default_rng(2))] if is_needed and self._is_new("loud") else []

    def on_constants(self, constants: Collection[float]) -> list[Observation]:
        """Runs on inputs that hold the constants which the code compares against. Zero is among the others."""
        usable, rng = sorted(number for number in constants if 0 < abs(number) < 6e4), np.random.default_rng(1)
        return [self._run("constants", _among(usable), rng)] if usable else []

    def _run(self, name: str, draw: Draw, rng: np.random.Generator) -> Observation:
        self._check_wanted()
        inputs = tuple(self._fill(view.buffer, draw, rng) for view in self._program.inputs)
        return Observation(name, inputs, tuple(self._runner.run(inputs)), {}, {}, ())

    def _observe(self, name: str, rng: np.random.Generator) -> Observation:
        buffers = [view.buffer for view in self._program.inputs]
        for draw in _KINDS[name]:
            self._check_wanted()
            inputs, spare = (tuple(self._fill(buffer, draw, rng) for buffer in buffers) for _ in range(2))
            contents = dict(zip(buffers, inputs, strict=True)) | self._runner.trace(inputs)
            outputs = tuple(self._held(view.buffer, contents) for view in self._program.outputs)
            observation = Observation(name, inputs, outputs, contents, contents, spare)
            if observation.is_finite:
                break
        return observation

    def _amplify(self, ordinary: Observation) -> Observation:
        """Each kernel by itself on loud inputs. This reaches a clamp that an earlier, saturating layer shields."""
        read = {
            buffer: value * _GAIN if value.dtype == np.float32 else value for buffer, value in ordinary.read.items()
        }
        calls = tuple(call for call in self._program.calls if any(view.buffer in read for view in call.inputs))
        written: dict[Buffer, np.ndarray] = {}
        for call in calls:
            self._check_wanted()
            results = self._runner.call(call, [self._held(view.buffer, read) for view in call.inputs])
            written.update(zip((view.buffer for view in call.outputs), results, strict=True))
        return Observation("amplified", (), (), read, written, (), calls)

    def _fill(self, buffer: Buffer, draw: Draw, rng: np.random.Generator) -> np.ndarray:
        if buffer.dtype.kind == "f":
            return draw(rng, buffer.size).astype(buffer.dtype)
        if buffer.dtype.kind in "iu" and buffer.dtype.itemsize == 1 and not self._rows:
            return _as_levels(draw(rng, buffer.size), buffer.dtype)
        # Beside tokens, a wide integer that indexes nothing is a mask. (1 - mask) * -3.4e38 overflows on any other.
        usual = 2 if self._rows and buffer.dtype.itemsize > 1 else 256
        rows = 2 if buffer.dtype.kind == "b" else min(self._rows.get(buffer, usual), np.iinfo(buffer.dtype).max + 1)
        values = rng.integers(rows, size=buffer.size)
        if buffer.size > 3:
            values[rng.choice(buffer.size, 2, replace=False)] = 0, rows - 1
        return values.astype(buffer.dtype)

    def _held(self, buffer: Buffer, contents: Contents) -> np.ndarray:
        if buffer in contents:
            return contents[buffer]
        return self._runner.constants()[buffer] if buffer.data is None else buffer.data

    def _check_wanted(self) -> None:
        if self._stop.is_set():
            raise InterruptedError
