"""TFLite models, written with LiteRT's schema."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

SAME, VALID, RELU, RELU6 = 0, 1, 1, 3


class Writer:
    """`kind` is the type of the activations. `weights` is float16 or int8 for narrower weights in a float model."""

    def __init__(self, kind="float32", weights=None, seed=0):
        self.kind, self.stored, self.rng = np.dtype(kind), weights, np.random.default_rng(seed)
        self.graph = schema.SubGraphT(tensors=[], inputs=[], operators=[])
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])
        self.is_quantised = self.kind.kind != "f"

    def tensor(self, shape, dtype, data=None, grid=None):
        record = schema.TensorT(list(shape), getattr(schema.TensorType, np.dtype(dtype).name.upper()))
        if data is not None:
            record.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(np.asarray(data, dtype).tobytes(), np.uint8)))
        if grid is not None:
            scale, zero, axis = (*grid, 0)[:3]
            record.quantization = schema.QuantizationParametersT(
                scale=np.ravel(scale).astype("f4"), zeroPoint=np.full(np.size(scale), zero), quantizedDimension=axis
            )
        self.graph.tensors.append(record)
        return len(self.graph.tensors) - 1

    def grid(self, scale=0.04):
        middle = 128 * (self.kind == np.uint8)
        return (scale * self.rng.uniform(0.8, 1.2), middle + self.rng.integers(-20, 20)) if self.is_quantised else None

    def grid_of(self, index):
        found = self.graph.tensors[index].quantization
        return found and (found.scale[0], found.zeroPoint[0])

    def source(self, *shape):
        self.graph.inputs.append(self.tensor((1, *shape), self.kind, grid=self.grid()))
        return self.graph.inputs[-1]

    def numbers(self, *values):
        return self.tensor(np.shape(values), "int32", values)

    def constant(self, *shape):
        if not self.is_quantised:
            return self.tensor(shape, self.kind, self.rng.normal(0, 0.5, shape))
        return self.tensor(shape, self.kind, self.rng.integers(0, 256, shape).astype(self.kind), self.grid(0.006))

    def layer(self, x, *shape, axis=0):
        """The weight and the bias of a layer that reads `x`."""
        count, size = shape[axis], (np.prod(shape) / shape[axis]) ** -0.5
        if not (self.is_quantised or self.stored == "int8"):
            weight = self.tensor(shape, self.stored or "float32", self.rng.normal(0, size, shape))
            return self.op("DEQUANTIZE", [weight], shape=shape) if self.stored else weight, self.constant(count)
        is_old = self.kind == np.uint8
        scale, levels = (
            size / 70 * self.rng.uniform(0.8, 1.2, 1 if is_old else count),
            self.rng.integers(-127, 128, shape),
        )
        weight = self.tensor(shape, "uint8" if is_old else "int8", levels + 128 * is_old, (scale, 125 * is_old, axis))
        if not self.is_quantised:
            return weight, self.constant(count)
        bias = self.rng.integers(-3000, 3000, count)
        return weight, self.tensor([count], "int32", bias, (scale * self.grid_of(x)[0], 0))

    def op(self, name, inputs, options=None, /, *, like=None, grid=None, dtype=None, count=1, shape=(), **fields):
        """The result has the grid of the tensor `like`, or else one of its own. The interpreter finds its shape."""
        dtype = np.dtype(dtype or self.kind)
        grid = None if dtype.kind == "f" else grid or (self.grid() if like is None else self.grid_of(like))
        outputs, code = (
            [self.tensor(shape, dtype, grid=grid) for _ in range(count)],
            getattr(schema.BuiltinOperator, name),
        )
        operator = schema.OperatorT(len(self.model.operatorCodes), list(inputs), outputs)
        self.model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), builtinCode=code))
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self.graph.operators.append(operator)
        return outputs if count > 1 else outputs[0]

    def conv(self, x, inputs, outputs, kernel=3, stride=1, **fields):
        operands = [x, *self.layer(x, outputs, kernel, kernel, inputs)]
        return self.op("CONV_2D", operands, "Conv2D", strideW=stride, strideH=stride, **fields)

    def pool(self, name, x, size, stride, **fields):
        window = {"strideW": stride, "strideH": stride, "filterWidth": size, "filterHeight": size}
        return self.op(name, [x], "Pool2D", like=x, **window, **fields)

    def softmax(self, x):
        grid = (1 / 256, np.iinfo(self.kind).min) if self.is_quantised else None
        return self.op("SOFTMAX", [x], "Softmax", grid=grid, beta=1.0)

    def finished(self, *outputs):
        self.graph.outputs, builder = list(outputs), flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


def classifier(kind="int8", weights=None, seed=0):
    """Five classes from a picture of 12 x 12 x 3."""
    w = Writer(kind, weights, seed)
    x = w.conv(w.source(12, 12, 3), 3, 8, stride=2, fusedActivationFunction=RELU6)
    depthwise = {"strideW": 1, "strideH": 1, "depthMultiplier": 1}
    y = w.op("DEPTHWISE_CONV_2D", [x, *w.layer(x, 1, 3, 3, 8, axis=3)], "DepthwiseConv2D", **depthwise)
    x = w.pool("AVERAGE_POOL_2D", w.op("ADD", [x, y], "Add", fusedActivationFunction=RELU), 2, 2)
    x = w.op("FULLY_CONNECTED", [x, *w.layer(x, 5, 72)], "FullyConnected")
    x = w.softmax(x)
    w.graph.tensors[x].shape = [1, 5]
    return w.finished(x)
