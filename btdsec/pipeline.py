"""From a file to a verified network: load, raise, simplify, verify, write."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from btdsec.binary import Binary, make_target
from btdsec.graph import specification
from btdsec.graph.ir import Graph, in_order
from btdsec.graph.rewrites import simplify
from btdsec.raising.result import Raised
from btdsec.recovered import Recovered
from btdsec.recovery import caveats
from btdsec.recovery.collector import rare_collections
from btdsec.recovery.driver import recover
from btdsec.report import stamped, write_report
from btdsec.report.record import describe_kernels, describe_model, describe_stored, describe_verification
from btdsec.run_folder import Location, check_free, staged
from btdsec.storage import Storage
from btdsec.tracer import provenance
from btdsec.tracer.errors import (
    BtdsecError,
    SpecialCaseError,
    StateError,
    UnsupportedError,
    VerificationError,
)
from btdsec.tracer.program import Program
from btdsec.tracer.runners import Runner
from btdsec.verification import Verification, answers_alike, caveats_of_rounding, check_kernels, check_whole
from btdsec.verification.observations import Observation, Observer

log = logging.getLogger(__name__)

# A binary with a kernel that was not recovered may never return, so its other kernels get only this long.
_PATIENCE_SECONDS = 20


def decompile(
    path: Location,
    *,
    entry: str | int | None = None,
    input_shape: Sequence[int] | None = None,
    graph: Location | None = None,
    weights: Location | None = None,
    args: Sequence[str] | None = None,
    setup: str | int | Sequence[str | int] | None = None,
    call: Sequence[str | int | float] | None = None,
    member: str | None = None,
    output_dir: Location | None = None,
    overwrite: bool = False,
    failure_dir: Location | None = None,
) -> Recovered:
    """Recover the network in a binary, and verify it against that binary.

    If a kernel is not recovered or the two disagree, this raises, and `output_dir` gets the report alone.
    `failure_dir` gets that report instead, for a caller that writes the model itself.
    """
    target = make_target(
        path, entry=entry, input_shape=input_shape, graph=graph, weights=weights, args=args, setup=setup, call=call,
        member=member,
    )  # fmt: skip
    if output_dir is not None:
        check_free(output_dir, overwrite)
    binary = Binary(target)
    try:
        recovered = _verified(binary, failure_dir or output_dir, overwrite)
        if output_dir is not None:
            recovered.save(output_dir, overwrite)
    except BaseException:
        binary.close()
        raise
    return recovered


def _verified(binary: Binary, failure_dir: Location | None, overwrite: bool) -> Recovered:
    started = time.perf_counter()
    log.info("Loading the binary")
    with rare_collections():
        program = binary.program
    if program.embedded is not None:
        from btdsec import embedded  # the readers of model files, which a compiled network does without

        network, report = embedded.recover(binary)
        if not report["verification"]["passed"]:
            _keep_report(report, failure_dir, overwrite)
            raise VerificationError(report["verdict"])
        return Recovered(network, binary, report)
    with rare_collections():
        network, verification, report, storage = _recover(binary, started)
    if not verification.passed:
        _fail(verification, report, failure_dir, overwrite)
    return Recovered(network, binary, report, storage)


def _recover(binary: Binary, since: float) -> tuple[Graph, Verification, dict[str, Any], Storage]:
    seconds: dict[str, float] = {}

    @contextmanager
    def stage(name: str, message: str) -> Iterator[None]:
        log.info(message)
        started = time.perf_counter()
        yield
        seconds[name] = round(time.perf_counter() - started, 3)

    program, runner = binary.program, binary.runner
    seconds["load"] = round(time.perf_counter() - since, 3)
    with Observer(program, runner, defers_loud=True) as observer:
        with stage("raise", f"Recovering the operators of {len(program.calls)} kernel call(s)"):
            runner.constants()  # before the background runs, or raising would queue behind those
            observer.start()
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
    whole = check_whole(raised, network, observations)
    if more := observer.in_place_of_large({difference.input for difference in whole}):
        whole = check_whole(raised, network, observations := observations + more)
    size = caveats.of_size(network, raised.stored, is_half=raised.is_half)
    rounding = caveats_of_rounding(whole, raised.graph)
    return Verification(
        raised.kernels,
        check_kernels(raised, observations),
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


def _keep_report(report: dict[str, Any], folder: Location | None, overwrite: bool) -> None:
    if folder is not None:
        with staged(folder, overwrite) as stage:
            write_report(stage, report)


def _fail(verification: Verification, report: dict[str, Any], folder: Location | None, overwrite: bool) -> NoReturn:
    advice = "Give an output_dir to get a report of every kernel."
    _keep_report(report, folder, overwrite)
    if folder is not None:
        advice = f"Every kernel is listed in report.html in {folder}."
    message, refusal = f"{report['verdict']} {advice}", verification.refusal
    if isinstance(refusal, SpecialCaseError):
        raise SpecialCaseError(message, refusal.cases)
    error = UnsupportedError if any(kernel.failure for kernel in verification.kernels) else VerificationError
    raise (StateError if refusal else error)(message)
