"""An edited model.safetensors, checked against the network that it was made from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from btdsec.graph.ir import Graph, Tensor, constant, in_order
from btdsec.tracer.errors import InputError, UnsupportedError
from btdsec.tracer.reader import printable

Weights = Mapping[str, np.ndarray]
Changes = dict[Tensor, np.ndarray]  # the new value of each constant that has one
COUNTER = ".num_batches_tracked"  # PyTorch's own, which no output depends on
NAMED = 6  # tensors in one message


def listing(keys: list[str]) -> str:
    more = f" and {len(keys) - NAMED} more" if len(keys) > NAMED else ""
    return ", ".join(map(printable, keys[:NAMED])) + more


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise InputError(f"patch.weights: {path} is not a file. Give an edited copy of the run's model.safetensors.")
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, AttributeError, TypeError, ValueError) as cause:
        raise InputError(
            f"{path} cannot be read as safetensors ({printable(str(cause))}). "
            "Write it with safetensors.torch.save_file, in the types that model.safetensors has."
        ) from cause


def checked(edited: Weights, original: Weights) -> Weights:
    """The edited tensors in the original's types. Raises for the first kind of fault, and names the tensors."""
    wanted = [key for key in original if not key.endswith(COUNTER)]
    if missing := [key for key in wanted if key not in edited]:
        raise InputError(f"The edited weights lack {listing(missing)}. Save every tensor of model.safetensors.")
    if extra := [key for key in edited if key not in original]:
        raise InputError(f"The network has no {listing(extra)}. A patch cannot add a tensor, so leave those out.")
    return {key: _converted(key, np.asarray(edited[key]), original[key]) for key in wanted}


def _converted(key: str, new: np.ndarray, old: np.ndarray) -> np.ndarray:
    if new.shape != old.shape:
        raise InputError(f"{key} has shape {list(new.shape)}, and the binary's has {list(old.shape)}. Keep its shape.")
    if new.dtype.kind == "c" or not (np.isfinite(new) | (new == old)).all():
        raise InputError(f"{key} holds NaN, an infinity or a complex number. Did its training diverge?")
    if key.endswith(".running_var") and (new < 0).any():
        raise InputError(f"{key} holds a negative variance. Clamp it at zero.")
    with np.errstate(all="ignore"):
        value = new.astype(old.dtype, copy=False)
    if not (np.isfinite(value) == np.isfinite(new) if old.dtype.kind == "f" else value == new).all():
        raise InputError(f"{key} holds values that {old.dtype.name} cannot. Round and clamp them to that type.")
    return value


def changes_of(edited: Weights, original: Weights, constants: Mapping[str, Tensor]) -> Changes:
    changed = [key for key in edited if not np.array_equal(edited[key], original[key])]
    if derived := [key for key in changed if key not in constants]:
        raise UnsupportedError(
            f"{listing(derived)} cannot be written: it follows from a layer's geometry. Keep it as it is."
        )
    changes = {constants[key]: edited[key].reshape(constants[key].shape) for key in changed}
    for tensor, value in changes.items():
        keys = [key for key in edited if constants.get(key) is tensor]
        if not all(np.array_equal(edited[key].reshape(value.shape), value) for key in keys):
            raise UnsupportedError(f"{listing(keys)} are one shared constant. Give them the same values.")
    return changes


def with_changes(graph: Graph, changes: Changes) -> Graph:
    new = {tensor: constant(value, tensor.dtype) for tensor, value in changes.items()}
    for tensor in in_order(graph.outputs, new):
        new[tensor] = replace(tensor, inputs=tuple(new[x] for x in tensor.inputs)) if tensor.inputs else tensor
    return Graph(graph.inputs, tuple(new[output] for output in graph.outputs))


def renamed(weights: Weights, earlier: Weights, current: Weights) -> Weights:
    """Weights under the names that decompiling gives today. An earlier version may have named them otherwise."""

    def same(key: str, other: str) -> bool:
        old, new = earlier[other], current[key]
        return old.size == new.size and np.allclose(old.ravel(), new.ravel(), 1e-5, 1e-9)

    result = dict(current)
    for other, value in weights.items():
        if not np.array_equal(value, earlier[other]):
            keys = [other] if other in current and same(other, other) else [k for k in current if same(k, other)]
            if len(keys) != 1:
                raise InputError(
                    f"This btdsec recovers {other} in another form than the run has. "
                    "Decompile the binary again, and edit the new model.safetensors."
                )
            own = current[keys[0]]
            result[keys[0]] = np.where(value == earlier[other], own.reshape(value.shape), value).reshape(own.shape)
    return result
