"""The confined child for a model file. It imports an interpreter, locks itself in, and only then is given the model.

A request is a JSON line followed by raw bytes. It is answered with a REPLY, and with as many bytes as that states.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__:
    from btdsec.tracer.sandbox import child
else:
    sys.path.append(os.path.dirname(__file__))
    import child

REFUSED, LONGEST_REASON = 1003, 400
Evaluate = Callable[[dict[Any, Any], list[Any]], list[Any]]  # from inputs by key, to the tensors with the given keys


def litert() -> Callable[[bytes], Evaluate]:
    """Its reference kernels have the arithmetic of TFLite Micro's, which the default delegate has not."""
    from ai_edge_litert import interpreter as library

    def opened(model: bytes) -> Evaluate:
        options = {"experimental_op_resolver_type": library.OpResolverType.BUILTIN_REF, "num_threads": 1}
        interpreter = library.Interpreter(model_content=model, experimental_preserve_all_tensors=True, **options)

        def evaluate(inputs: dict[Any, Any], wanted: list[Any]) -> list[Any]:
            for index, value in inputs.items():
                interpreter.resize_tensor_input(index, value.shape)
            interpreter.allocate_tensors()
            interpreter.reset_all_variables()
            for index, value in inputs.items():
                interpreter.set_tensor(index, value)
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in wanted]

        return evaluate

    return opened


def onnxruntime() -> Callable[[bytes], Evaluate]:
    """Unoptimised, since its fused 8-bit kernels saturate on some processors."""
    import onnxruntime as library

    def opened(model: bytes) -> Evaluate:
        options = library.SessionOptions()
        options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = 1, 1, 4
        options.add_session_config_entry("session.x64quantprecision", "1")
        session = library.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
        return lambda inputs, wanted: session.run(wanted, inputs)

    return opened


def answer(status: int, data: bytes = b"") -> None:
    child.reply(status, len(data))
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(child.replies, rest) :]


def serve(plan: dict[str, Any]) -> None:
    child.set_pipes_aside()
    sys.path[:] = plan["path"]
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
    import numpy as np

    opened, evaluate = {"LiteRT": litert, "onnxruntime": onnxruntime}[plan["library"]](), None
    child.limit_resources(plan["parent"], plan["memory"])
    child.prctl(child.PR_SET_DUMPABLE, 0)
    child.allow_only(child.COMPUTING | {"getpid": 39, "gettid": 186, "sched_getaffinity": 204, "getrandom": 318})
    answer(child.DONE)
    for line in child.requests:
        request = json.loads(line)
        parts = [child.requests.read(size) for size in request["sizes"]]
        try:
            if evaluate is None:
                evaluate, data = opened(parts[0]), b""
            else:
                ports = zip(plan["inputs"], parts, strict=True)
                inputs = {key: np.frombuffer(part, dtype).reshape(shape) for (key, dtype, shape), part in ports}
                results = evaluate(inputs, request["wanted"])
                shapes = json.dumps([result.shape for result in results]).encode()
                data = shapes if request["shapes"] else b"".join(result.tobytes() for result in results)
        except Exception as cause:
            answer(REFUSED, f"{cause or type(cause).__name__}".encode(errors="replace")[:LONGEST_REASON])
        else:
            answer(child.DONE, data)
    os._exit(0)


if __name__ == "__main__":
    serve(json.loads(sys.stdin.buffer.readline()))
