"""From a file to a verified network: load it, decompile it, and write the result or say why there is none."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from btdsec.binary import Binary, make_target
from btdsec.recovery.collector import loading_collections, rare_collections
from btdsec.report import write_report
from btdsec.run_folder import Location, check_free, staged
from btdsec.tracer.errors import SpecialCaseError, StateError, UnsupportedError, VerificationError
from btdsec.verification import Verification
from btdsec.verification.observations import Observer

if TYPE_CHECKING:
    from btdsec.recovered import Recovered

log = logging.getLogger(__name__)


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
    with loading_collections():
        program = binary.program
    if program.embedded is not None:
        return _embedded(binary, failure_dir, overwrite)
    with rare_collections(), Observer(program, binary.runner, defers=True) as observer:
        binary.runner.constants()  # before the background runs, or raising would queue behind those
        observer.start()
        loading = time.perf_counter() - started
        # SymPy and SciPy take half a second to import, which the binary's first runs can share.
        from btdsec.decompilation import decompiled
        from btdsec.recovered import Recovered

        network, verification, report, storage = decompiled(binary, observer, loading)
    if not verification.passed:
        _fail(verification, report, failure_dir, overwrite)
    return Recovered(network, binary, report, storage)


def _embedded(binary: Binary, failure_dir: Location | None, overwrite: bool) -> Recovered:
    from btdsec import embedded  # the readers of model files, which a compiled network does without
    from btdsec.recovered import Recovered

    network, report = embedded.recover(binary)
    if not report["verification"]["passed"]:
        _keep_report(report, failure_dir, overwrite)
        raise VerificationError(report["verdict"])
    return Recovered(network, binary, report)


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
