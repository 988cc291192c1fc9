"""A Pad before a convolution or a pool becomes that layer's own padding."""

from __future__ import annotations

import numpy as np

from btdsec.graph.ir import Tensor, reshape, transpose
from btdsec.graph.ops import HUGE
from btdsec.graph.rewrites.engine import Usage, with_attrs, with_inputs
from btdsec.graph.windows import Window


def _amounts(pad: Tensor) -> np.ndarray:
    """A row for before, and a row for after."""
    return np.reshape(pad.attrs["pads"], (2, -1))


def _padded(x: Tensor, amounts: np.ndarray, like: Tensor) -> Tensor:
    shape = tuple((x.shape + amounts.sum(axis=0)).tolist())
    return Tensor("Pad", (x,), shape, like.attrs | {"pads": tuple(amounts.ravel().tolist())}, x.dtype)


def _fill(pad: Tensor) -> float | None:
    constant = pad.op == "Pad" and pad.attrs.get("mode", "constant") == "constant"
    return pad.attrs.get("value", 0) if constant else None


def merge_pads(t: Tensor, usage: Usage) -> Tensor | None:
    if t.op != "Pad":
        return None
    (x,) = t.inputs
    if not _amounts(t).any():
        return x
    if _fill(t) is not None and _fill(t) == _fill(x) and min(*t.attrs["pads"], *x.attrs["pads"]) >= 0:
        return _padded(x.inputs[0], _amounts(t) + _amounts(x), t)
    if x.op == "Pad" and _fill(t) is None and t.attrs["mode"] == x.attrs.get("mode"):
        apart = not (_amounts(t).any(axis=0) & _amounts(x).any(axis=0)).any()
        return _padded(x.inputs[0], _amounts(t) + _amounts(x), t) if apart else None
    return None


def sink_pad(t: Tensor, usage: Usage) -> Tensor | None:
    """Past a transpose, or a reshape that keeps the padded axes, to reach the layer that it serves."""
    if t.op not in ("Transpose", "Reshape") or t.inputs[0].op != "Pad":
        return None
    pad = t.inputs[0]
    (x,), amounts = pad.inputs, _amounts(pad)
    if t.op == "Transpose":
        return _padded(transpose(x, t.attrs["perm"]), amounts[:, list(t.attrs["perm"])], pad)
    moved = np.zeros((2, len(t.shape)), int)
    spans = {(np.prod(t.shape[:axis]), length): axis for axis, length in enumerate(t.shape)}
    for axis in np.flatnonzero(amounts.any(axis=0)):
        place = spans.get((np.prod(pad.shape[:axis]), pad.shape[axis]))
        if not place or (_fill(pad) is None and place < 2):
            return None
        moved[:, place] = amounts[:, axis]
    return _padded(reshape(x, tuple((t.shape - moved.sum(axis=0)).tolist())), moved, pad)


def absorb_pad(t: Tensor, usage: Usage) -> Tensor | None:
    if t.op not in ("Conv", "MaxPool", "AveragePool") or (fill := _fill(t.inputs[0])) is None:
        return None
    pad, window = t.inputs[0], Window.of(t)
    amounts, own = _amounts(pad), np.array([window.before, window.after])
    total = own + amounts[:, 2:]
    if amounts[:, :2].any() or (amounts < 0).any() or not (fill < -HUGE if t.op == "MaxPool" else fill == 0):
        return None
    if t.op != "Conv" and ((total >= window.kernel).any() or (window.overhang > window.after).any()):
        return None
    attrs: dict[str, object] = {"pads": tuple(total.ravel().tolist())}
    if t.op == "AveragePool":
        if own.any() and not t.attrs.get("count_include_pad"):
            return None
        attrs["count_include_pad"] = 1
    return with_attrs(with_inputs(t, pad.inputs[0], *t.inputs[1:]), **attrs)


def even_out(t: Tensor, usage: Usage) -> Tensor | None:
    """With a stride, the code does not show padding that no window reads. Most networks pad both ends alike."""
    if t.op not in ("Conv", "MaxPool", "AveragePool"):
        return None
    window = Window.of(t)
    if window.before == window.after or (t.attrs.get("count_include_pad") and t.attrs.get("ceil_mode")):
        return None
    if window.fits_even_padding(ceil_mode=False):
        return with_attrs(t, pads=window.before * 2, **({} if t.op == "Conv" else {"ceil_mode": 0}))
    if t.op != "Conv" and not t.attrs.get("count_include_pad") and window.fits_even_padding(ceil_mode=True):
        return with_attrs(t, pads=window.before * 2, ceil_mode=1)
    return None


RULES = (merge_pads, sink_pad, absorb_pad, even_out)
