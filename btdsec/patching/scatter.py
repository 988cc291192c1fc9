"""Writing a constant through its places. Packing is a scatter, and undoing a fold is a division."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from btdsec.graph.ir import Tensor
from btdsec.patching.copies import Copies
from btdsec.storage.places import Cells, Place, elements, numbers
from btdsec.tracer.errors import InputError
from btdsec.tracer.reader import map_file


def writable(tensor: Tensor, places: Sequence[Place]) -> np.ndarray:
    """Which elements of a constant some stored number moves."""
    mask = np.zeros(tensor.value.size, bool)
    for cells in (cells for place in places for cells in place.cells()):
        mask[cells.indices[_is_usable(cells)]] = True
    return mask.reshape(tensor.shape)


def scatter(key: str, tensor: Tensor, value: np.ndarray, places: Sequence[Place], copies: Copies) -> np.ndarray:
    """Write the elements of `value` that are new. Returns it as the stored type has rounded it."""
    rounded = np.array(value, order="C")
    for place in places:
        before, after = numbers(map_file(place.file), place.dtype), numbers(copies.contents(place.file), place.dtype)
        for cells in place.cells():
            old, new = elements(tensor.value, cells.indices), elements(value, cells.indices)
            chosen = (old != new) & _is_usable(cells)
            indices, offsets, factors, old, new = (column[chosen] for column in (*cells, old, new))
            held = before[offsets].astype(np.float64)
            rest = old - factors * held  # a zero point, or another constant that was folded in
            after[offsets] = stored = _as_stored(key, (new - rest) / factors, place.dtype)
            result = factors * stored + rest
            rounded.reshape(-1)[indices] = result if rounded.dtype.kind == "f" else result.round()
    return rounded


def holds(tensor: Tensor, value: np.ndarray, places: Sequence[Place], copies: Copies) -> bool:
    """Whether every place gives `value` now. One that shares its bytes with another constant may not."""
    for place in places:
        before, after = numbers(map_file(place.file), place.dtype), numbers(copies.contents(place.file), place.dtype)
        for cells in place.cells():
            moved = np.nan_to_num(cells.factors) * (after[cells.offsets].astype(np.float64) - before[cells.offsets])
            wanted = elements(value, cells.indices)
            if not np.allclose(elements(tensor.value, cells.indices) + moved, wanted, 1e-6, 1e-7 * abs(wanted).max()):
                return False
    return True


def _is_usable(cells: Cells) -> np.ndarray:
    return np.isfinite(cells.factors) & (cells.factors != 0)


def _as_stored(key: str, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    values = values if dtype.kind == "f" else values.round()
    if len(outside := values[(values < float(limits.min)) | (values > float(limits.max))]):
        raise InputError(
            f"{key} is stored as {dtype.name}, from {limits.min:g} to {limits.max:g}, and {len(outside):,} of its new "
            f"values would be stored outside that, such as {outside[0]:g}. A patch keeps each scale, so clamp them."
        )
    return values.astype(dtype)
