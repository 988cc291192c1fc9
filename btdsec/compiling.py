"""Compile a network with TVM into a stripped library: for `recompile`, demo targets and tests."""

from __future__ import annotations

import io
import platform
import random
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import onnx
from onnx.helper import make_node

from btdsec.tracer.errors import InputError

if TYPE_CHECKING:
    import torch

# Rewrites the kernels of a TVM IRModule in place, for a TVM Target.
Scheduler = Callable[[Any, Any], None]

LEVELS = ("unfused", "fused", "tuned", "channels_last")
_X86 = "x86_64-linux-gnu"
CPUS: dict[str, dict[str, Any]] = {
    "x86-64": {"mtriple": _X86, "mcpu": "x86-64"},
    "sse": {"mtriple": _X86, "mcpu": "x86-64-v2"},
    "avx2": {"mtriple": _X86, "mcpu": "haswell"},
    "aarch64": {"mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]},
}


def native_cpu() -> str:
    """The most capable entry of CPUS that this machine runs."""
    if platform.machine() == "aarch64":
        return "aarch64"
    return "avx2" if {"avx2", "fma"} <= set(Path("/proc/cpuinfo").read_text().split()) else "sse"


def linker_for(cpu: str) -> str:
    """The C compiler that links for `cpu`. Raises if anything that compiling needs is missing."""
    if cpu not in CPUS:
        raise InputError(f"Cannot compile for {cpu!r}. Choose one of {', '.join(CPUS)}.")
    triple = CPUS[cpu]["mtriple"]
    if shutil.which(f"{triple}-gcc") is None:
        package = f"gcc-{triple.replace('_', '-')}"
        raise InputError(f"Linking for {cpu} needs {triple}-gcc. Install it (on Debian, the package {package}).")
    try:
        import tvm  # noqa: F401
    except ModuleNotFoundError as cause:
        raise InputError('Compiling needs TVM. Install btdsec with its extra: pip install ".[compile]".') from cause
    return f"{triple}-gcc"


def export_onnx(module: torch.nn.Module, example: torch.Tensor, *, fold_batch_norm: bool = True) -> onnx.ModelProto:
    """`module` as ONNX with every shape static, which TVM's importer needs."""
    import onnxscript.optimizer
    import torch

    stream: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            (example,),
            stream,
            input_names=["input"],
            opset_version=17,
            dynamo=False,
            do_constant_folding=fold_batch_norm,
        )
    model = onnx.load_from_string(stream.getvalue())
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_fold_fills)
    onnxscript.optimizer.remove_unused_nodes(model)
    return model


def _fold_fills(node: Any) -> bool | None:
    """PyTorch builds the amounts of a Pad on a ConstantOfShape, which is not folded by default."""
    return True if node.op_type == "ConstantOfShape" else None


def compile_library(
    model: onnx.ModelProto,
    path: Path,
    *,
    level: str = "fused",
    cpu: str = "native",
    seed: int = 0,
    schedule: Scheduler | None = None,
) -> Path:
    """Write `model` to `path` as a library for TVM's Relax runtime, with no symbols and no kernel names.

    At the levels "tuned" and "channels_last", `seed` draws each kernel's loops from the auto-tuner's search space.
    """
    cpu = native_cpu() if cpu == "native" else cpu
    linker = linker_for(cpu)
    if level not in LEVELS:
        raise InputError(f"There is no level {level!r}. Choose one of {', '.join(LEVELS)}.")
    import tvm
    from tvm import relax

    target = tvm.target.Target({"kind": "llvm", "num-cores": 2, **CPUS[cpu]})
    module = _lower(model, target, level)
    if schedule is not None:
        schedule(module, target)
    elif level in ("tuned", "channels_last"):
        _draw_schedules(module, target, random.Random(seed))
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        built = relax.build(_numbered(module), target=target)
        # The object files hold the weights, so they lie where a killed run is cleaned up, and not in /tmp.
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as objects:
            built.export_library(str(path), cc=linker, options=["-s"], workspace_dir=objects)
    return path


def _lower(model: onnx.ModelProto, target: Any, level: str) -> Any:
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    passes = [relax.transform.DecomposeOpsForInference()]
    if level == "channels_last":
        passes.append(relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]}))
    passes.append(relax.transform.LegalizeOps() if level == "unfused" else relax.get_pipeline("zero"))
    with target, warnings.catch_warnings(action="ignore"):
        module = from_onnx(_without_conv_integer(model), keep_params_in_input=False)
        for step in passes:
            module = step(module)
    return module


def _without_conv_integer(model: onnx.ModelProto) -> onnx.ModelProto:
    """TVM's importer has no ConvInteger, but unlike ONNX it takes a Conv of int32, which is as exact."""
    if not any(node.op_type == "ConvInteger" for node in model.graph.node):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.node[:]
    for node in model.graph.node:
        if node.op_type != "ConvInteger":
            copy.graph.node.append(node)
            continue
        wide = [f"{node.output[0]}.{role}" for role in ("x", "w", "x_zero", "w_zero")][: len(node.input)]
        steps = [make_node("Cast", [x], [y], to=onnx.TensorProto.INT32) for x, y in zip(node.input, wide, strict=True)]
        for index, zero in enumerate(wide[2:]):
            steps.append(make_node("Sub", [wide[index], zero], [f"{zero}.taken"]))
            wide[index] = f"{zero}.taken"
        steps.append(make_node("Conv", wide[:2], node.output))
        steps[-1].attribute.extend(node.attribute)
        copy.graph.node.extend(steps)
    return copy


def _kernels(module: Any) -> list[str]:
    from tvm import relax

    return [name.name_hint for name, body in module.functions_items() if not isinstance(body, relax.Function)]


def _numbered(module: Any) -> Any:
    """The module with numbers for its kernels' names. Stripping keeps those names, and they tell the operators."""
    from tvm import relax

    fresh = relax.BlockBuilder()
    numbers = {name: fresh.add_func(module[name], f"f{index}") for index, name in enumerate(_kernels(module))}

    @relax.expr_functor.mutator
    class Renumber(relax.PyExprMutator):
        def visit_global_var_(self, callee: Any) -> Any:
            return numbers[callee.name_hint]

    fresh.add_func(Renumber().visit_expr(module["main"]), "main")
    return fresh.get()


def _draw_schedules(module: Any, target: Any, rng: random.Random) -> None:
    # MetaSchedule imports every accelerator's intrinsics, which takes a minute. Empty modules stand in for them.
    for accelerator in ("cuda", "hexagon", "riscv_cpu", "rocm"):
        name = f"tvm.s_tir.tensor_intrin.{accelerator}"
        sys.modules.setdefault(name, ModuleType(name))
    for name in _kernels(module):
        tuned = _draw_schedule(module[name], target, rng)
        if tuned is not None:
            module[name] = tuned


def _draw_schedule(kernel: Any, target: Any, rng: random.Random) -> Any:
    """One random point of the kernel's search space, or None if the tuner itself would reject that point."""
    import tvm
    from tvm.s_tir.meta_schedule import TuneContext

    alone = tvm.IRModule({"main": kernel.with_attr("global_symbol", "main")})
    state = rng.randrange(1, 2**31 - 1)
    tuner = TuneContext(alone, target=target, space_generator="post-order-apply", rand_state=state, num_threads=1)
    candidate = rng.choice(list(tuner.generate_design_space()))
    candidate.enter_postproc()
    for postprocessor in tuner.space_generator.postprocs:
        if not postprocessor.apply(candidate):
            return None
    return candidate.mod["main"].without_attr("global_symbol").with_attr("tirx.is_scheduled", True)
