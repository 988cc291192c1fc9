"""The stages after loading: raise, simplify, verify and describe."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from btdsec.binary import Binary
from btdsec.graph import specification
from btdsec.graph.ir import Graph, in_order
from btdsec.graph.rewrites import simplify
from btdsec.raising.result import Raised
from btdsec.recovery import caveats
from btdsec.recovery.driver import recover
from btdsec.report import stamped
from btdsec.report.record import describe_kernels, describe_model, describe_stored, describe_verification
from btdsec.storage import Storage
from btdsec.tracer import provenance
from btdsec.tracer.errors import BtdsecError, UnsupportedError
from btdsec.tracer.program import Program
from btdsec.tracer.runners import Runner
from btdsec.verification import Verification, answers_alike, caveats_of_rounding, check_kernels, check_whole
from btdsec.verification.observations import Observation, Observer

log = logging.getLogger(__name__)

# A binary with a kernel that was not recovered may never return, so its other kernels get only this long.
_PATIENCE_SECONDS = 20


def decompiled(
    binary: Binary, observer: Observer, loading: float
) -> tuple[Graph, Verification, dict[str, Any], Storage]:
    """The network, its verification, its report and where its weights lie. `loading` took so many seconds."""
    seconds = {"load": round(loading, 3)}

    @contextmanager
    def stage(name: str, message: str) -> Iterator[None]:
        log.info(message)
        started = time.perf_counter()
        yield
        seconds[name] = round(time.perf_counter() - started, 3)

    program, runner = binary.program, binary.runner
    with stage("raise", f"Recovering the operators of {len(program.calls)} kernel call(s)"):
        raised = recover(program, runner)
    with stage("simplify", "Naming the layers"):
        network = _simplified(raised)
    with stage("verify", f"Verifying against the binary ({runner.name})"):
        verification = _verify(raised, network, observer, program, runner)
    if not program.shows_tensors and not all(difference.passed for difference in verification.whole):
        with stage("search", "The two differ. Looking at every element for the cause"):
            raised = recover(program, runner, exhaustive=True)
            network = _simplified(raised)
            verification = _verify(raised, network, observer, program, runner)
    observer.stop()
    with stage("describe", "Describing the kernels"):
        facts = {"target": binary.target, "provenance": [vars(found) for found in provenance.describe(program)]}
        kernels, storage = describe_kernels(raised), Storage(program, runner, raised, network)
    verified = describe_verification(verification)
    report = {
        "verdict": verified["summary"],
        **facts,
        "model": describe_model(network) | {"stored": describe_stored(raised.stored), "weights": storage.record()},
        "verification": verified,
        "kernels": [row | verification.of_kernel(index) for index, row in enumerate(kernels)],
        "seconds": seconds,
    }
    return network, verification, stamped(report), storage


def _verify(raised: Raised, network: Graph, observer: Observer, program: Program, runner: Runner) -> Verification:
    if any(kernel.failure for kernel in raised.kernels):
        checks = check_kernels(raised, _partial_results(observer, raised))
        return Verification(raised.kernels, checks, (), runner.name, not program.shows_tensors)
    observations = observer.results(raised.graph) + observer.on_constants(raised.compared)
    if any(kernel.method == "probes" for kernel in raised.kernels):
        observations += observer.on_edges()
    with ThreadPoolExecutor(1) as pool:
        by_kernel = pool.submit(check_kernels, raised, [*observations])
        whole = check_whole(raised, network, observations)
    if more := observer.in_place_of_large({difference.input for difference in whole}):
        whole = check_whole(raised, network, observations := observations + more)
    size = caveats.of_size(network, raised.stored, is_half=raised.is_half)
    rounding = caveats_of_rounding(whole, raised.graph)
    return Verification(
        raised.kernels,
        by_kernel.result(),
        whole,
        runner.name,
        not program.shows_tensors,
        constant=answers_alike(observations),
        caveats=(*raised.caveats, *size, *rounding, *program.caveats, *caveats.of_supplied(program.image)),
    )


def _simplified(raised: Raised) -> Graph:
    graph = raised.graph
    if any(kernel.failure for kernel in raised.kernels):
        return graph
    if not any(tensor in graph.inputs for tensor in in_order(graph.outputs)):
        raise UnsupportedError("The output does not depend on the input, so this is no network. Check target.entry.")
    specification.check(graph := simplify(graph))
    return graph


def _partial_results(observer: Observer, raised: Raised) -> list[Observation]:
    if all(kernel.failure for kernel in raised.kernels):
        return []
    try:
        return observer.results(raised.graph, timeout=_PATIENCE_SECONDS)
    except (BtdsecError, TimeoutError) as cause:
        log.info("The recovered kernels go unchecked, as the binary did not finish a run. %s", cause)
        return []
