"""Every TFLite operator, against LiteRT. Recovery checks each one alone, and the PyTorch module is checked here."""

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from tflite_models import RELU, VALID, Writer, classifier

import btdsec
from btdsec.interchange.tflite import OPERATORS
from btdsec.tracer.errors import StateError, UnsupportedError, VerificationError


def recovered(data, tmp_path):
    (tmp_path / "model").write_bytes(data)
    return btdsec.decompile(tmp_path / "model")


def assert_module_agrees(found, levels=1):
    rng, dtype = np.random.default_rng(1), found.binary.input_dtype
    shape = (3, *found.input_shape[1:])
    x = (rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 256, shape)).astype(dtype)
    actual, expected = found.module(torch.from_numpy(x)), found.binary(x)
    for ours, theirs in zip(*((y if isinstance(y, tuple) else (y,)) for y in (actual, expected)), strict=True):
        np.testing.assert_allclose(ours.detach().numpy().astype(float), theirs, 1e-4, levels or 1e-5)


def layers(w, x):
    one, depthwise = {"strideW": 1, "strideH": 1}, w.layer(x, 1, 3, 2, 8, axis=3)
    yield w.conv(x, 4, 6, stride=2, fusedActivationFunction=RELU)
    yield w.conv(x, 4, 5, padding=VALID, dilationWFactor=2)
    yield w.op("DEPTHWISE_CONV_2D", [x, *depthwise], "DepthwiseConv2D", **one, depthMultiplier=2)
    for padding, size in ((0, (12, 16)), (VALID, (13, 17))):
        weight, bias = w.layer(x, 3, 3, 3, 4)
        operands = [w.numbers(1, *size, 3), weight, x, bias]
        yield w.op("TRANSPOSE_CONV", operands, "TransposeConv", strideW=2, strideH=2, padding=padding)
    yield w.op("FULLY_CONNECTED", [x, *w.layer(x, 7, 192)], "FullyConnected")
    yield w.op("FULLY_CONNECTED", [x, *w.layer(x, 7, 4)], "FullyConnected", keepNumDims=True)
    yield w.pool("MAX_POOL_2D", x, 3, 2)
    yield w.pool("AVERAGE_POOL_2D", x, 3, 2)
    yield w.op("MEAN", [x, w.numbers(1, 2)], "Reducer", keepDims=True)
    yield w.op("MEAN", [x, w.numbers(-1)], "Reducer")
    yield w.op("SUM", [x, w.numbers(1)], "Reducer")
    yield w.op("REDUCE_MAX", [x, w.numbers(2)], "Reducer", like=x)
    yield w.softmax(x)
    for name, options in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")):
        for fields in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
            yield w.op(name, [x, w.numbers(12, 11)], options, like=x, **fields)


def arithmetic(w, x):
    y = w.conv(x, 4, 4)
    for name in ("ADD", "SUB", "MUL"):
        yield w.op(name, [x, y], name.title(), fusedActivationFunction=RELU)
        yield w.op(name, [w.constant(4), y], name.title())
    yield w.op("PRELU", [y, w.constant(1, 1, 4)])
    yield w.op("LEAKY_RELU", [y], "LeakyRelu", alpha=0.2)
    yield from (w.op(name, [y]) for name in ("HARD_SWISH", "RELU", "RELU6", "RELU_N1_TO_1"))
    lowest = np.iinfo(w.kind).min if w.is_quantised else 0
    yield w.op("LOGISTIC", [y], grid=(1 / 256, lowest))
    yield w.op("TANH", [y], grid=(1 / 128, lowest + 128))
    yield w.op("L2_NORMALIZATION", [y], "L2Norm", grid=(1 / 128, lowest + 128))
    if w.is_quantised:
        yield w.op("QUANTIZE", [y], dtype="int8", grid=(0.05, -3))
        yield w.op("QUANTIZE", [w.op("DEQUANTIZE", [y], dtype="float32")])
    else:
        size = w.op("EXP", [w.op("TANH", [y])])
        yield from (w.op(name, [size]) for name in ("LOG", "SQRT", "RSQRT", "NEG", "SIN", "COS"))
        yield from (w.op(name, [y]) for name in ("ABS", "SQUARE", "ELU"))
        yield from (w.op(name, [x, size]) for name in ("MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"))
        yield w.op("DIV", [x, size], "Div")
        yield w.op("GELU", [y], "Gelu", approximate=True)
        yield w.op("LOG_SOFTMAX", [y])
        yield w.op("BATCH_MATMUL", [x, y], "BatchMatMul", adjY=True)


def moves(w, x):
    y = w.conv(x, 4, 4)
    margins, shape = w.numbers((0, 0), (1, 2), (2, 0), (0, 1)), w.op("SHAPE", [y], "Shape", dtype="int32", outType=2)

    def moved(name, *others, options=None, **fields):
        return w.op(name, [y, *others], options, like=y, **fields)

    yield moved("PAD", margins)
    yield moved("MIRROR_PAD", margins, options="MirrorPad", mode=1)
    yield moved("CONCATENATION", y if w.kind == np.int8 else x, options="Concatenation", axis=-1)
    yield moved("CONCATENATION", y, options="Concatenation", axis=0)
    yield moved("PACK", y, options="Pack", axis=2, valuesCount=2)
    yield moved("RESHAPE", w.numbers(-1, 8))
    yield moved("RESHAPE", options="Reshape", newShape=[1, 192])
    yield w.op("RESHAPE", [moved("TRANSPOSE", w.numbers(3, 1, 0, 2)), shape], like=y)
    yield w.op("SQUEEZE", [moved("EXPAND_DIMS", w.numbers(2))], "Squeeze", like=y, squeezeDims=[0])
    yield moved("SLICE", w.numbers(0, 1, 2, 1), w.numbers(1, -1, 3, 2))
    bounds = w.numbers(0, 4, 1, -1), w.numbers(0, 0, 7, 0), w.numbers(1, -1, 2, 1)
    yield moved("STRIDED_SLICE", *bounds, options="StridedSlice", endMask=3, shrinkAxisMask=8)
    yield moved(
        "STRIDED_SLICE",
        w.numbers(0, 0, 1),
        w.numbers(0, 0, 3),
        w.numbers(1, 1, 1),
        options="StridedSlice",
        ellipsisMask=1,
        newAxisMask=2,
    )
    yield moved("GATHER", w.numbers(3, 0, 3), options="Gather", axis=2)
    yield moved("TILE", w.numbers(1, 2, 1, 3))
    yield moved("SPACE_TO_DEPTH", options="SpaceToDepth", blockSize=2)
    yield moved("DEPTH_TO_SPACE", options="DepthToSpace", blockSize=2)
    yield moved("UNPACK", options="Unpack", count=4, num=4, axis=3)[1]
    yield moved("SPLIT_V", w.numbers(1, -1), w.numbers(3), options="SplitV", count=2, numSplits=2)[1]
    yield w.op("SPLIT", [w.numbers(2), y], "Split", like=y, count=2, numSplits=2)[1]


@pytest.mark.parametrize("kind", ["float32", "int8", "uint8"])
@pytest.mark.parametrize("family", [layers, arithmetic, moves])
def test_operators(family, kind, tmp_path):
    w = Writer(kind)
    with recovered(w.finished(*family(w, w.source(6, 8, 4))), tmp_path) as found:
        assert_module_agrees(found, levels=w.is_quantised)


@pytest.mark.parametrize(("weights", "caveats"), [("float16", 1), ("int8", 2)])
def test_narrow_weights_in_a_float_model(weights, caveats, tmp_path):
    with recovered(classifier("float32", weights), tmp_path) as found:
        assert len(found.report["verification"]["caveats"]) == caveats


def test_a_misread_operator_is_named_and_no_model_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "ADD", OPERATORS["SUB"])
    (tmp_path / "model").write_bytes(classifier())
    with pytest.raises(VerificationError, match="Operator 3, ADD, differs"):
        btdsec.decompile(tmp_path / "model", output_dir=tmp_path / "out")
    assert not (tmp_path / "out/model.onnx").exists()


def test_what_cannot_be_read_is_refused_by_name_and_can_still_be_queried(tmp_path):
    w = Writer()
    with pytest.raises(UnsupportedError, match="uses CUMSUM"):
        recovered(w.finished(w.op("CUMSUM", [w.source(4), w.numbers(1)], "Cumsum")), tmp_path)
    with btdsec.open_binary(tmp_path / "model") as binary:
        assert binary(np.ones((1, 4))).tolist() == [[1, 2, 3, 4]]


def test_state_is_refused(tmp_path):
    w = Writer()
    state = w.tensor((1, 4), "float32")
    w.graph.tensors[state].isVariable = True
    with pytest.raises(StateError, match="between calls"):
        recovered(w.finished(w.op("ADD", [w.source(4), state], "Add", shape=(1, 4))), tmp_path)


def test_a_detector_ends_before_its_decoder(tmp_path):
    w = Writer()
    x = w.source(6, 4)
    boxes, scores = (
        w.op("FULLY_CONNECTED", [x, *w.layer(x, n, 4)], "FullyConnected", keepNumDims=True) for n in (4, 3)
    )
    results = w.op("CUSTOM", [boxes, scores, w.tensor((6, 4), "float32", np.ones((6, 4)))], count=4)
    w.model.operatorCodes[-1].customCode = "TFLite_Detection_PostProcess"
    settings = {"max_detections": 2, "max_classes_per_detection": 1, "num_classes": 2}
    settings |= dict.fromkeys(("nms_score_threshold", "nms_iou_threshold", *(f"{k}_scale" for k in "xywh")), 0.5)
    w.graph.operators[-1].customOptions = list(flexbuffers.Dumps(settings))
    with recovered(w.finished(*results), tmp_path) as found:
        assert found.output_shapes == ((1, 6, 4), (1, 6, 3)) and "ends at the boxes" in found.report["verdict"]


def test_sparse_weights(tmp_path):
    """Blocks of 1 x 2, of which rows 0 and 2 hold some."""
    w = Writer("float32")
    weight = w.tensor((3, 4), "float32", [1, 2, 3, 4, 5, 6])
    lists = [schema.Int32VectorT(values) for values in ([0, 2, 2, 3], [0, 1, 1])]
    levels = [(0, 3), (1, 0, 1, lists[0], 1, lists[1]), (0, 2)]
    w.graph.tensors[weight].sparsity = schema.SparsityParametersT(
        [0, 1, 2], [1], [schema.DimensionMetadataT(*level) for level in levels]
    )
    y = w.op("FULLY_CONNECTED", [w.source(4), w.op("DENSIFY", [weight]), -1], "FullyConnected")
    with recovered(w.finished(y), tmp_path) as found:
        assert found.module.fc1.weight.tolist() == [[1, 2, 3, 4], [0, 0, 0, 0], [0, 0, 5, 6]]
