"""The one table of the graph's operators, a check of a graph against it, and a graph as text.

Operators and attributes mean what they do in ONNX's opset 20, and `runtime.evaluate` is the evaluator of them all.

Quantised code works on *levels*: whole numbers in a float tensor. Its operators are not ONNX's:

    QuantConv, QuantLinear  The exact sum of (x - zero_point) * (weight - weight_zero_point), plus bias. The weight is
                int8, and the bias int32. x holds levels from `lowest` to `lowest` + 255, or without that any floats.
    Rescale     With a = x + bias, all in int64, and then plus zero_point, within min and max:
                  double     t = (a * multiplier + 2^30) >> 31, then t / 2^shift with ties away from zero
                  double_up  the same with ties upwards
                  single     a * multiplier / 2^shift with ties upwards
                  floor      (a * multiplier) >> shift
                  divide     a / multiplier with ties away from zero
                  truncate   a / multiplier towards zero
                x is rounded first, as a pool's sum is spelt mean * count. Sums of Rescales that form x are exact.
    Quantize    round(x * scale) + zero_point, within min and max. With `divide` it is x / scale, and with `zero_first`
                the zero point is added ahead of the rounding. Either changes the last bit, and so which way a tie goes.
    Dequantize  (x - zero_point) * scale + bias
    Lookup      table[x - first]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from btdsec.graph.ir import Graph, Shape, Tensor, in_order
from btdsec.graph.ops import REDUCTIONS, ROUNDINGS, SCHEMES, is_constant, scalar

BOOL = np.dtype(bool)
ShapeRule = Callable[[Tensor], bool]  # whether a tensor's shape follows from its inputs and its attributes


@dataclass(frozen=True)
class OperatorSpecification:
    inputs: tuple[str, ...]  # by name. "b?" may be left out, and "x*" comes any number of times
    attributes: frozenset[str]  # the same
    type: str  # of its elements: "bool", "any", or the name of the input whose type it has
    has_shape: ShapeRule


def _broadcasts(t: Tensor) -> bool:
    return t.shape == np.broadcast_shapes(*(x.shape for x in t.inputs))


def _keeps(t: Tensor) -> bool:
    return t.shape == t.inputs[0].shape


def _keeps_rank(t: Tensor) -> bool:
    return len(t.shape) == len(t.inputs[0].shape)


def _pools(t: Tensor) -> bool:
    return _keeps_rank(t) and t.shape[:2] == t.inputs[0].shape[:2]


def _convolves(t: Tensor) -> bool:
    (x, w, *_), groups = t.inputs, t.attrs.get("group", 1)
    whole, split = (t, x) if t.op != "ConvTranspose" else (x, t)
    return _keeps_rank(t) and w.shape[:2] == (whole.shape[1], split.shape[1] // groups)


def _multiplies(t: Tensor) -> bool:
    left, right = (x.shape for x in t.inputs)
    return t.shape == (*np.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]) and left[-1] == right[-2]


def _reduces(t: Tensor) -> bool:
    shape, kept = t.inputs[0].shape, t.attrs.get("keepdims", 1)
    axes = {axis % len(shape) for axis in t.attrs["axes"]}
    return t.shape == tuple(1 if axis in axes else n for axis, n in enumerate(shape) if kept or axis not in axes)


def _joins(t: Tensor) -> bool:
    return t.shape[t.attrs["axis"]] == sum(x.shape[t.attrs["axis"]] for x in t.inputs)


def _pads(t: Tensor) -> bool:
    return np.array_equal(t.shape, np.reshape(t.attrs["pads"], (2, -1)).sum(0) + t.inputs[0].shape)


def _gathers(t: Tensor) -> bool:
    (table, indices), axis = t.inputs, t.attrs.get("axis", 0)
    return t.shape == (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])


def _is_dense(t: Tensor) -> bool:
    return t.inputs[1].shape == (t.shape[-1], t.inputs[0].shape[-1])


def _rows(
    names: str, inputs: str, has_shape: ShapeRule, attributes: str = "", result: str = "x"
) -> dict[str, OperatorSpecification]:
    row = OperatorSpecification(tuple(inputs.split()), frozenset(attributes.split()), result, has_shape)
    return dict.fromkeys(names.split(), row)


_WINDOW = "strides? pads? dilations?"
_LEVELS, _OPERANDS = "zero_point? min? max?", "zero_point? weight_zero_point? lowest?"
OPERATORS = {
    **_rows("Input", "", lambda t: True, result="any"),
    **_rows("Constant", "", lambda t: t.shape == t.value.shape, "value", "any"),
    **_rows("Unknown", "x*", lambda t: True, result="any"),  # the result of a kernel that was not recovered
    **_rows("Neg Abs Exp Log Sqrt Erf Floor Ceil Round Sin Cos Sign Not", "x", _keeps),
    **_rows("Relu Sigmoid Tanh Silu HardSwish Softplus Mish", "x", _keeps),
    **_rows("LeakyRelu Elu HardSigmoid", "x", _keeps, "alpha? beta?"),
    **_rows("Gelu", "x", _keeps, "approximate?"),
    **_rows("Clip", "x", _keeps, "min max"),
    **_rows("Cast", "x", _keeps, result="any"),
    **_rows("PRelu", "x slope", _keeps),
    **_rows("Add Sub Mul Div Max Min Pow And Or", "x y", _broadcasts),
    **_rows("Less LessOrEqual Equal", "x y", _broadcasts, result="bool"),
    **_rows("Where", "test x y", _broadcasts),
    **_rows("Conv ConvTranspose", "x weight bias?", _convolves, f"{_WINDOW} group? output_padding?"),
    **_rows("Linear", "x weight bias?", _is_dense),
    **_rows("MatMul", "x y", _multiplies),
    **_rows("MaxPool AveragePool", "x", _pools, f"kernel_shape {_WINDOW} ceil_mode? count_include_pad?"),
    **_rows("GlobalAveragePool GlobalMaxPool", "x", lambda t: _pools(t) and max(t.shape[2:]) == 1),
    **_rows(" ".join(REDUCTIONS), "x", _reduces, "axes keepdims?"),
    **_rows("Softmax LogSoftmax", "x", _keeps, "axis"),
    **_rows("BatchNormalization", "x scale bias mean variance", _keeps, "epsilon"),
    **_rows("LayerNormalization", "x scale bias", _keeps, "axis epsilon"),
    **_rows("InstanceNormalization", "x scale bias", _keeps, "epsilon"),
    **_rows("LRN", "x", _keeps, "size alpha beta bias"),
    **_rows("Resize", "x", _keeps_rank, "mode coordinate_transformation_mode? nearest_mode?"),
    **_rows("Reshape", "x", lambda t: math.prod(t.shape) == math.prod(t.inputs[0].shape)),
    **_rows("Transpose", "x", lambda t: t.shape == tuple(t.inputs[0].shape[a] for a in t.attrs["perm"]), "perm"),
    **_rows("Expand", "x", lambda t: t.shape == np.broadcast_shapes(t.shape, t.inputs[0].shape)),
    **_rows("Concat", "x*", _joins, "axis"),
    **_rows("Slice", "x", _keeps_rank, "starts ends axes steps"),
    **_rows("Pad", "x", _pads, "pads mode? value?"),
    **_rows("Gather", "x indices", _gathers, "axis?"),
    **_rows("ChannelShuffle", "x", _keeps, "groups"),
    **_rows("QuantConv", "x weight bias?", _convolves, f"{_WINDOW} group? {_OPERANDS}", "any"),
    **_rows("QuantLinear", "x weight bias?", _is_dense, _OPERANDS, "any"),
    **_rows("Rescale", "x bias multiplier shift", _broadcasts, f"scheme {_LEVELS}", "any"),
    **_rows("Quantize", "x scale", _broadcasts, f"rounding divide? zero_first? {_LEVELS}"),
    **_rows("Dequantize", "x scale bias?", _broadcasts, "zero_point?"),
    **_rows("Lookup", "x table", lambda t: _keeps(t) and len(t.inputs[1].shape) == 1, "first"),
}


def check(graph: Graph) -> None:
    """Raises ValueError for the first tensor that is not what its operator gives."""
    for tensor in in_order(graph.outputs, graph.inputs):
        if fault := _fault(tensor):
            raise ValueError(f"{tensor} of {list(tensor.inputs)} {fault}")


def _fault(t: Tensor) -> str | None:
    if (row := OPERATORS.get(t.op)) is None:
        return "is no operator"
    least = sum(name[-1] not in "?*" for name in row.inputs)
    if len(t.inputs) < least or (len(t.inputs) > len(row.inputs) and "x*" not in row.inputs):
        return f"takes the inputs {' '.join(row.inputs)}"
    needed = {name for name in row.attributes if name[-1] != "?"}
    if not needed <= t.attrs.keys() <= {name.rstrip("?") for name in row.attributes}:
        return f"has the attributes {sorted(t.attrs)}, and takes {sorted(row.attributes)}"
    if t.attrs.get("scheme", "floor") not in SCHEMES or t.attrs.get("rounding", "floor") not in ROUNDINGS:
        return "rounds in an unknown way"
    if t.op == "Rescale" and not ((t.inputs[3].value >= 0) & (t.inputs[3].value < 63)).all():
        return "has a shift outside 0 to 62"
    if row.type != "any":
        names = [name.rstrip("?*") for name in row.inputs]
        if t.dtype != (wanted := BOOL if row.type == "bool" else t.inputs[names.index(row.type)].dtype):
            return f"is {t.dtype}, and must be {wanted}"
    return None if row.has_shape(t) else "has a shape that does not follow from them"


def lines(graph: Graph) -> Iterator[str]:
    """One line for each operator, with its inputs by name."""
    names = {tensor: f"x{number}" if number > 1 else "x" for number, tensor in enumerate(graph.inputs, 1)}
    for number, tensor in enumerate((t for t in in_order(graph.outputs, graph.inputs) if not is_constant(t)), 1):
        names[tensor], roles = f"t{number}", OPERATORS[tensor.op].inputs
        words = [
            f"{role.rstrip('?')}=" * (role not in ("x", "y", "x*")) + (names.get(source) or _constant(source))
            for role, source in zip((*roles, *roles[-1:] * len(tensor.inputs)), tensor.inputs, strict=False)
        ]
        words += [f"{key}={np.asarray(value).tolist()}" for key, value in tensor.attrs.items()]
        yield f"{names[tensor]}: {_type(tensor.dtype, tensor.shape)} = {tensor.op}({', '.join(words)})"


def _constant(tensor: Tensor) -> str:
    return _type(tensor.dtype, tensor.shape) if (value := scalar(tensor)) is None else f"{value:.7g}"


def _type(dtype: np.dtype, shape: Shape) -> str:
    return f"{dtype.name}[{','.join(map(str, shape))}]"
