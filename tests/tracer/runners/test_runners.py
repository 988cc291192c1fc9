import threading

import capstone
import numpy as np
import pytest
from loader_samples import LIBRARY, MODEL, X, Y, bare_program, compile_c

from btdsec.tracer import limits
from btdsec.tracer.errors import BtdsecError, InputError, LimitError, RunError, UnconfinableError
from btdsec.tracer.formats import load
from btdsec.tracer.runners import choice, start
from btdsec.tracer.runners.guest import GUESTS, assemble
from btdsec.tracer.target import Target

ONES = [np.ones(4)]


@pytest.fixture(params=["native", "Unicorn", "qemu"])
def program_of(request, tmp_path, monkeypatch):
    """Builds `model(x, y)` from its body, for each of the machines."""
    if request.param == "qemu":
        monkeypatch.setattr(choice, "LARGE", 0)

    def build(body):
        source = f"#include <stdlib.h>\nfloat vendor(void); void model(float *x, float *y) {{ {body} }}"
        return bare_program(
            compile_c(source, tmp_path / "m.so", LIBRARY["x86-64" if request.param == "native" else "aarch64"])
        )

    return build


def test_a_trace_agrees_with_each_kernel_alone(lenet, build):
    program = load(Target(build(lenet[0], (1, 1, 16, 16), level="unfused")))
    x = np.linspace(-1, 1, 256, dtype="f4")
    with start(program) as runner:
        constants, traced = runner.constants(), runner.trace([x])
        assert constants and not constants.keys() & traced.keys()
        known = {program.inputs[0].buffer: x, **constants, **traced}
        for call in program.calls:
            inputs = [known.get(view.buffer, view.buffer.data) for view in call.inputs]
            np.testing.assert_array_equal(runner.call(call, inputs)[0], known[call.outputs[0].buffer])
            runner.call(call, [np.ones_like(array) for array in inputs])
        np.testing.assert_array_equal(runner.run([x])[0], traced[program.outputs[0].buffer])
        with pytest.raises(InputError, match=r"\[256\] elements"):
            runner.run([x[:5]])


@pytest.mark.parametrize("isa", ["aarch64", "arm", "softfp"])
def test_qemu_serves_imports(tmp_path, monkeypatch, isa):
    program = load(Target(compile_c(MODEL, tmp_path / "model", LIBRARY[isa])))
    monkeypatch.setattr(choice, "LARGE", 0)
    with start(program) as runner:
        np.testing.assert_allclose(runner.run([X])[0], Y, rtol=1e-4)
        assert runner.name == choice.QEMU


@pytest.mark.parametrize(("isa", "arch"), [("aarch64", capstone.CS_ARCH_ARM64), ("arm", capstone.CS_ARCH_ARM)])
def test_guest_listings_say_what_their_words_mean(isa, arch):
    for listing in (GUESTS[isa].boot + GUESTS[isa].trap, GUESTS[isa].stub):
        rows = [line.split(maxsplit=1) for line in listing.splitlines() if line.strip()]
        decoded = capstone.Cs(arch, 0).disasm(assemble(listing), 0)
        assert [f"{row.mnemonic} {row.op_str}".strip() for row in decoded] == [text for _, text in rows]


def test_a_crash_is_reported_and_the_next_run_works(program_of):
    with start(program_of("y[0] = x[0] > 0 ? *(volatile float *)8 : 7;")) as runner:
        with pytest.raises(RunError, match="crashed"):
            runner.run(ONES)
        assert runner.run([-ONES[0]])[0][0] == 7


@pytest.mark.parametrize(
    ("body", "message"),
    [("y[0] = vendor();", "calls vendor"), ("volatile char *p = malloc(1ul << 40); *p = 1;", "allocates")],
)
def test_failures_name_their_cause(program_of, body, message):
    with start(program_of(body)) as runner, pytest.raises(BtdsecError, match=message):
        runner.run(ONES)


def test_an_endless_run_meets_the_time_limit(program_of):
    program = program_of("for (;;);")
    engine = choice.Engine(program.image, [])
    machine = engine.start(engine.space(choice.AddressSpace(program.image), []))
    with pytest.raises(LimitError, match="patience"):
        machine.execute([(program.calls[0].frame.entry, ())], limits.Limit("patience", 0.2, "seconds"))
    machine.close()


def test_closing_stops_a_run_in_flight(program_of):
    runner = start(program_of("while (*(volatile float *)x);"))
    runner.run([np.zeros(4)])
    threading.Timer(0.3, runner.close).start()
    with pytest.raises(RunError):
        runner.run(ONES)


def test_the_child_outlives_the_thread_that_first_used_it(program_of):
    with start(program_of("y[0] = x[0] + 1;")) as runner:
        thread = threading.Thread(target=runner.run, args=(ONES,))
        thread.start()
        thread.join()
        assert runner.run(ONES)[0][0] == 2


def test_an_unknown_instruction_is_named(tmp_path):
    path = compile_c("void model(void) { __builtin_trap(); }", tmp_path / "m.so")
    with start(bare_program(path)) as runner, pytest.raises(RunError, match="cannot execute `ud2`"):
        runner.run(ONES)


def test_a_host_that_cannot_confine_emulates_or_stops(tmp_path, monkeypatch, caplog):
    def refuse(_space, **_):
        raise UnconfinableError("No seccomp")

    plain, avx = (load(Target(compile_c(MODEL, tmp_path / isa, LIBRARY[isa]))) for isa in ("x86-64", "avx2"))
    monkeypatch.setattr(choice, "Native", refuse)
    with start(plain) as runner:
        np.testing.assert_allclose(runner.run([X])[0], Y, rtol=1e-4)
        assert runner.name == choice.UNICORN
        assert "No seccomp" in caplog.text
    with start(avx) as runner, pytest.raises(RunError, match=r"No seccomp.*AVX"):
        runner.run([X])
