"""From a program to a graph: a partitioner finds the kernels, and each kernel's recognisers are tried in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from btdsec.graph.ir import FLOAT, Tensor
from btdsec.raising.layouts import candidates
from btdsec.raising.layouts.layout import Layout
from btdsec.raising.layouts.placed import NARROW, Placed
from btdsec.raising.result import Kernel, Raised, refusal_of
from btdsec.raising.sampling.sampled_tensor import Mismatch
from btdsec.recovery.calls import Calls
from btdsec.recovery.inlined import Stages
from btdsec.recovery.sites import KernelSite, Partitioner
from btdsec.tracer.errors import LimitError, RunError, UnsupportedError
from btdsec.tracer.program import Program
from btdsec.tracer.runners import Runner
from btdsec.tracer.summary.audit.accounting import ZeroSkipError

MAX_RESTARTS = 3  # with another layout for the input


def recover(
    program: Program,
    runner: Runner,
    *,
    exhaustive: bool = False,
    watch: Callable[[KernelSite, Kernel], None] = lambda *_: None,
) -> Raised:
    """The graph of primitive operators. `exhaustive` audits every element of an inlined function's small tensors."""

    def watched(site: KernelSite) -> Kernel:
        watch(site, kernel := identify(site))
        return kernel

    source = program.inputs[0]
    result: Raised | Layout = Layout.plain(candidates.shape_of(source))
    restarts = MAX_RESTARTS if source.shape is None else 0
    with _partitioner(program, runner, exhaustive) as partitioner:
        while isinstance(result, Layout):
            result, restarts = partitioner.attempt(watched, result, final=not restarts), restarts - 1
    return result


def identify(site: KernelSite) -> Kernel:
    """The first recogniser's kernel that succeeds, or else one that says why each of them failed."""
    attempts, reason, refusal = [], "", None
    for method, run in site.recognisers:
        try:
            found = run()
        except (Mismatch, UnsupportedError, LimitError, RunError) as error:
            for own in filter(None, (error, error.__cause__)):  # a special case is looked for after a rule has failed
                attempts += [f"{method}: {text}" for text in (str(own), *getattr(own, "details", ()))]
            reason, refusal = reason or str(error).rstrip("."), refusal or refusal_of(error)
            if refusal and not isinstance(refusal, ZeroSkipError):  # probing would pass over it
                break
        else:
            facts = {"special_cases": found.special_cases, "attempts": tuple(attempts), "stored": tuple(site.stored())}
            return Kernel(site.address, found.inputs, found.outputs, found.method, **facts)  # type: ignore[arg-type]
    sources, outputs = tuple(placed.tensor for placed in site.inputs), []
    for view in site.outputs:
        shape = candidates.shape_of(view)
        dtype = FLOAT if view.buffer.dtype in NARROW else view.buffer.dtype
        outputs.append(Placed(view.buffer, Tensor("Unknown", sources, (1, *shape), {}, dtype), Layout.plain(shape)))
    method = site.recognisers[0].method
    return Kernel(site.address, site.inputs, tuple(outputs), method, reason, refusal, attempts=tuple(attempts))


@contextmanager
def _partitioner(program: Program, runner: Runner, exhaustive: bool) -> Iterator[Partitioner]:
    if program.partition == "steps":
        from btdsec.recovery.executable import steps_of  # ptrace and SciPy, which most files do without

        with steps_of(program, runner) as steps:
            yield steps
    else:
        yield Stages(program, exhaustive) if program.partition == "stages" else Calls(program, runner)
