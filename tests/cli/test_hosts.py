"""Other builds of Python, other hosts, the network, and a sweep that is killed."""

import argparse
import os
import platform
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from runs import run
from test_executables import built

import btdsec
from btdsec.cli import launchers, main

ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


def python(code, *arguments, environment=ENVIRONMENT):
    return subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True)


def test_all_three_children_run_on_a_python_built_for_an_old_c_library(lenet, build, tmp_path):
    """conda-forge's lacks these names."""
    code = """if True:
        import fcntl, os, signal, sys
        for module in (fcntl, os, signal):
            for name in dir(module):
                if name.startswith(("memfd_", "MFD_", "pidfd_", "F_SEAL", "F_ADD_SEALS")):
                    delattr(module, name)
        import numpy, btdsec
        from btdsec.tracer.runners import choice
        choice.LARGE = 0
        for path in sys.argv[1:]:
            with btdsec.open_binary(path) as binary:
                binary(numpy.zeros(binary.input_shape, "f4"))
                print(binary.runner_name)"""
    program = built(tmp_path, "gcc -O2", "pooled_network.c", "-lm -pthread")
    result = python(code, lenet[1], build(lenet[0], (1, 1, 16, 16), cpu="aarch64"), program)
    assert (result.returncode, len(set(result.stdout.splitlines()))) == (0, 3), result.stderr


def test_a_sweep_starts_where_argparse_checks_help_texts(lenet, tmp_path, monkeypatch):
    """As it does from Python 3.14."""
    add = argparse.ArgumentParser.add_argument

    def check(parser, action):
        assert isinstance(action.help, str | None)

    monkeypatch.setattr(argparse.ArgumentParser, "_check_help", check, raising=False)
    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", lambda p, *a, **k: p._check_help(add(p, *a, **k)))
    run(tmp_path, "--multirun", "decompile", lenet[1], "seed=1")
    assert (tmp_path / "0" / "model.onnx").is_file()


@pytest.mark.parametrize(("host", "missing"), [("darwin", []), ("win32", ["fcntl", "resource"])])
def test_another_operating_system_is_named(host, missing, lenet):
    code = f"""if True:
        import sys, btdsec, btdsec.cli, numpy, onnx, onnxruntime, sympy, unicorn, capstone
        sys.platform = {host!r}
        sys.modules.update(dict.fromkeys({missing}))
        try:
            btdsec.decompile(sys.argv[1])
        except btdsec.BtdsecError as error:
            print(error)
        sys.exit(btdsec.cli.main(["decompile", sys.argv[1]]))"""
    result = python(code, lenet[1])
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "needs Linux" in result.stdout and "needs Linux" in result.stderr


def test_another_processor_is_named(tmp_path, monkeypatch, capsys):
    program = built(tmp_path, "gcc -O2", "pooled_network.c", "-lm -pthread")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert main(["inspect", str(program)]) == 1
    assert "x86-64 Linux" in capsys.readouterr().err


@pytest.mark.parametrize(
    "entry", ["import btdsec; btdsec.decompile", "import btdsec.graph.runtime", "import experiments.soak"]
)
def test_telemetry_is_off_before_onnxruntime_is_imported(entry):
    """The import is stopped, so that a failure of this test sends nothing."""
    code = f"""if True:
        import os, sys
        class Stop:
            def find_spec(name, *_):
                if name == "onnxruntime":
                    print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                    os._exit(0)
        sys.meta_path.insert(0, Stop)
        {entry}"""
    assert python(code, environment=ENVIRONMENT | {"ORT_DISABLE_TELEMETRY": "0"}).stdout == "1\n"


def test_an_attack_opens_no_connection(lenet, tmp_path):
    code = """if True:
        import os, sys
        def forbid(event, arguments):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
                print(event, arguments, flush=True)
                os._exit(9)
        sys.addaudithook(forbid)
        from btdsec.cli import main
        sys.exit(main(sys.argv[1:]))"""
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((4, 16, 16)))
    result = python(code, "attack", lenet[1], f"data.path={tmp_path / 'x.npy'}", f"output_dir={tmp_path / 'run'}")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_local_ray_is_kept_on_loopback_and_starts_no_api_server(monkeypatch):
    """Against stand-ins for the two parts of Ray that are changed: the tests start no Ray."""
    started = []
    node = SimpleNamespace(Node=type("Node", (), {"start_api_server": lambda self: started.append(self)}))
    constants = SimpleNamespace(ENABLE_RAY_CLUSTER=True)
    monkeypatch.setitem(sys.modules, "ray._private", SimpleNamespace(node=node, ray_constants=constants))
    with launchers._local_ray(dashboard=False):
        node.Node().start_api_server()
        assert not started and not constants.ENABLE_RAY_CLUSTER
        assert (os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], os.environ["RAY_USAGE_STATS_ENABLED"]) == ("0", "0")
    assert constants.ENABLE_RAY_CLUSTER


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_sigkill_of_a_sweep_ends_its_workers_and_the_binary(lenet, tmp_path):
    btdsec.decompile(lenet[1], output_dir=tmp_path / "model").close()
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((64, 16, 16)))
    words = ["-m", "attack", tmp_path / "model", "attack=square", "attack.eps=1/255", "attack.queries=1000000"]
    words += [f"data.path={tmp_path / 'x.npy'}", f"output_dir={tmp_path / 'out'}", "hydra/launcher=joblib"]
    with subprocess.Popen([sys.executable, "-m", "btdsec", *words], env=ENVIRONMENT) as sweep:
        try:
            # One job for two workers, so that one of them is idle. The binary is a worker's child.
            while not any(worker.children() for worker in psutil.Process(sweep.pid).children()):
                assert sweep.poll() is None
                time.sleep(0.05)
            family = psutil.Process(sweep.pid).children(recursive=True)
        finally:
            sweep.kill()
    deadline = time.monotonic() + 15
    while any(map(running, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    survivors = list(filter(running, family))
    for survivor in survivors:
        survivor.kill()
    assert len(family) >= 3 and not survivors
