"""The recovered network, through TVM, as a library for another processor."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from markupsafe import Markup

from btdsec.binary import open_binary, sha256_of
from btdsec.compiling import compile_library, linker_for
from btdsec.graph.to_onnx import export
from btdsec.recovered import Recovered
from btdsec.report import Section, stamped, write_report
from btdsec.run_folder import Location, check_free, staged
from btdsec.tracer.errors import UnsupportedError, VerificationError
from btdsec.verification import check_network
from btdsec.verification.observations import Observer

log = logging.getLogger(__name__)

LIBRARY = "recompiled.so"
_USAGE = f"""import tvm
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module("{LIBRARY}"), tvm.cpu())
y = machine["main"](tvm.runtime.tensor(x))"""


def recompile(
    recovered: Recovered, *, cpu: str = "x86-64", output_dir: Location, overwrite: bool = False
) -> dict[str, Any]:
    """Write recompiled.so beside the model's files, if it agrees with the original binary. Returns the report."""
    linker_for(cpu)
    check_free(output_dir, overwrite)
    original = recovered.binary
    with Observer(original.program, original.runner) as observer, staged(output_dir, overwrite) as stage:
        observer.start()
        log.info("Compiling for %s", cpu)
        _compile(recovered, stage / LIBRARY, cpu)
        with open_binary(stage / LIBRARY) as rebuilt:
            log.info("Checking the new library (%s) against the original", rebuilt.runner_name)
            differences = check_network(recovered.graph, observer.results(recovered.graph), rebuilt.runner.run)
            runner = rebuilt.runner_name
        if wrong := next((difference for difference in differences if not difference.passed), None):
            raise VerificationError(
                f"TVM's library for {cpu} differs from the original binary {wrong}, so nothing was written. "
                "The recovered network is verified: decompile the binary, and give model.onnx to another compiler."
            )
        error = max(difference.absolute for difference in differences if difference.input == "ordinary")
        summary = f"Recompiled for {cpu}: {LIBRARY} agrees with the original binary to {error:.1e} on ordinary inputs."
        facts = {"cpu": cpu, "sha256": sha256_of(stage / LIBRARY), "runner": runner, "max_abs_error": error}
        recovered.write_model(stage)
        report = stamped(recovered.report | {"verdict": summary, "recompile": facts | {"summary": summary}})
        usage = Markup("<p>It runs in TVM's Relax runtime:</p><pre><code>{}</code></pre>").format(_USAGE)
        write_report(stage, report, sections=[Section("The new library", usage)])
    return report


def _compile(recovered: Recovered, path: Path, cpu: str) -> None:
    model = export(recovered.graph, free_batch=False, narrow=False).model()
    try:
        compile_library(model, path, cpu=cpu)
    except (AssertionError, NotImplementedError, RuntimeError, TypeError, ValueError) as cause:
        reason = str(cause).strip().partition("\n")[0][:300]
        raise UnsupportedError(
            f"TVM cannot compile this network ({reason}). Give decompile's model.onnx to another compiler."
        ) from cause
