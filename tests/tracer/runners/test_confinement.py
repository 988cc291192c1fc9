"""What a target cannot do. Each attempt uses raw system calls, and is first shown to work outside confinement."""

import os
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from loader_samples import LIBRARY, bare_program, compile_c

from btdsec.tracer.errors import RunError
from btdsec.tracer.formats import load
from btdsec.tracer.process.files import Files
from btdsec.tracer.runners import choice, start
from btdsec.tracer.runners.base import SYSTEM
from btdsec.tracer.runners.replay import Replay
from btdsec.tracer.target import Target

PRELUDE = r"""
#include <fcntl.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
static long call(long number, long a, long b, long c, long d) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = d;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10) : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3) : "memory");
    return x0;
#endif
}
"""
MAIN = "int main(void) { float x[4] = {0}, y[4]; model(x, y); return y[0] < 0; }"
PROGRAM = """
#include <stdio.h>
int main(int count, char **words) {
    float x[4], y[4] = {0};
    if (fread(x, 4, 4, fopen(words[1], "rb")) != 4) return 1;
    x[0] = x[0] == 1;
    model(x, y);
    for (int p = 1; p < 4; p++) y[p] = x[p] * 2;
    y[0] = y[0] >= 0 ? 7 : -7;
    return !fwrite(y, 4, 4, fopen(words[2], "wb"));
}"""


def program_for(path):
    if path.name == "program":
        return load(Target(path, args=("@input", "@output")))
    return bare_program(path, system_loader=path.name == "system.so")


class Attempt:
    """`body` leaves a system call's result in y[0]."""

    def __init__(self, machine, folder):
        self.machine, self.folder = machine, folder

    def build(self, body):
        self.source = f"{PRELUDE} void model(float *x, float *y) {{ {body} }}"
        if self.machine == Replay.name:
            self.path = compile_c(self.source + PROGRAM, self.folder / "program", "gcc")
            return
        isa = "x86-64" if self.machine in (choice.NATIVE, SYSTEM) else "aarch64"
        name = "system.so" if self.machine == SYSTEM else "m.so"
        self.path = compile_c(self.source, self.folder / name, LIBRARY[isa])

    def works_unconfined(self):
        return (
            subprocess.run([compile_c(self.source + MAIN, self.folder / "control", "gcc")], check=False).returncode == 0
        )

    def works_confined(self):
        with start(program_for(self.path)) as runner:
            result = runner.run([np.zeros(4)])[0][0]
            assert runner.name == self.machine
            return result >= 0


@pytest.fixture(params=[choice.NATIVE, SYSTEM, choice.QEMU, Replay.name])
def attempt(request, tmp_path, monkeypatch):
    monkeypatch.setattr(choice, "LARGE", 0)
    monkeypatch.setattr(Files, "check", lambda _: None)  # it would report the attempt before its result is seen
    return Attempt(request.param, tmp_path)


def test_it_cannot_write_a_file(attempt, tmp_path):
    attempt.build(f'y[0] = call(SYS_openat, AT_FDCWD, (long)"{tmp_path}/escaped", O_CREAT | O_WRONLY, 0600);')
    assert not attempt.works_confined()
    assert not (tmp_path / "escaped").exists()
    assert attempt.works_unconfined()


def test_it_cannot_read_a_file_at_home(attempt, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (Path.home() / "notes").write_text("private")
    attempt.build(f'y[0] = call(SYS_openat, AT_FDCWD, (long)"{Path.home()}/notes", O_RDONLY, 0);')
    assert not attempt.works_confined()
    assert attempt.works_unconfined()


@pytest.mark.parametrize("mode", ["O_RDONLY | O_TRUNC", "O_WRONLY", "O_RDWR | O_TRUNC"])
def test_a_whole_program_cannot_change_the_weights_that_it_may_read(mode, tmp_path):
    (tmp_path / "Constant").mkdir()
    (weights := tmp_path / "Constant" / "w.bin").write_text("kept")
    attempt = Attempt(Replay.name, tmp_path)
    attempt.build(f'y[0] = call(SYS_openat, AT_FDCWD, (long)"{weights}", O_RDONLY, 0);')
    assert attempt.works_confined()
    attempt.build(f'y[0] = call(SYS_openat, AT_FDCWD, (long)"{weights}", {mode}, 0);')
    assert not attempt.works_confined()
    assert weights.read_text() == "kept"
    assert attempt.works_unconfined()


@pytest.mark.parametrize("system_loader", [True, False])
@pytest.mark.parametrize(("name", "mode"), [("escaped", "O_CREAT | O_WRONLY"), ("notes", "O_RDONLY")])
def test_a_constructor_is_confined_too(tmp_path, system_loader, name, mode):
    (tmp_path / "notes").write_text("private")
    source = f"""{PRELUDE} static float opened; void model(float *x, float *y) {{ y[0] = opened + x[0]; }}
    __attribute__((constructor)) static void start(void) {{
        opened = call(SYS_openat, AT_FDCWD, (long)"{tmp_path / name}", {mode}, 0600); }}"""
    path = compile_c(source, tmp_path / "m.so")
    program = (
        bare_program(path, system_loader=True) if system_loader else replace(load(Target(path, "model")), linkage=None)
    )
    with start(program) as runner:
        assert runner.run([np.zeros(program.inputs[0].buffer.size)])[0][0] < 0
        assert runner.name == (SYSTEM if system_loader else choice.NATIVE)
    assert not (tmp_path / "escaped").exists()
    assert subprocess.run([compile_c(source + MAIN, tmp_path / "control", "gcc")], check=False).returncode == 0


def test_it_cannot_connect(attempt):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        attempt.build(f"""
            struct sockaddr_in to = {{AF_INET, htons({server.getsockname()[1]}), {{htonl(INADDR_LOOPBACK)}}}};
            y[0] = call(SYS_connect, call(SYS_socket, AF_INET, SOCK_STREAM, 0, 0), (long)&to, sizeof to, 0);""")
        assert not attempt.works_confined()
        with pytest.raises(BlockingIOError):
            server.accept()
        assert attempt.works_unconfined()


def test_it_cannot_start_a_process(attempt):
    attempt.build("if (!(y[0] = call(SYS_clone, SIGCHLD, 0, 0, 0))) call(SYS_exit, 0, 0, 0, 0);")
    assert not attempt.works_confined()
    assert attempt.works_unconfined()


def test_it_cannot_become_another_program(attempt):
    loader = '"/lib64/ld-linux-x86-64.so.2"'  # the one program that a child may have to read
    attempt.build(f'char *a[] = {{{loader}, "--version", 0}}; y[0] = call(SYS_execve, (long)a[0], (long)a, 0, 0);')
    assert not attempt.works_confined()
    assert attempt.works_unconfined()


def test_it_cannot_outlive_a_killed_run(attempt):
    attempt.build("call(SYS_prctl, PR_SET_PDEATHSIG, 0, 0, 0); while (*(volatile float *)x);")
    script = f"""if True:
        import pathlib, numpy, test_confinement
        from btdsec.tracer.runners import choice, start
        choice.LARGE = 0
        runner = start(test_confinement.program_for(pathlib.Path({str(attempt.path)!r})))
        runner.run([numpy.zeros(4)])
        print(flush=True)
        runner.run([numpy.ones(4)])"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as run:
        run.stdout.readline()
        children = psutil.Process(run.pid).children(recursive=True)
        time.sleep(0.3)  # into the endless loop, where a closed pipe goes unnoticed
        run.kill()
    assert children

    def alive():
        return [child for child in psutil.wait_procs(children, 0.1)[1] if child.status() != psutil.STATUS_ZOMBIE]

    survivors = alive() if all(alive() for _ in range(100)) else []
    for survivor in survivors:
        survivor.kill()
    assert not survivors


def test_the_emulator_stops_at_a_system_call(tmp_path):
    attempt = Attempt(choice.UNICORN, tmp_path)
    attempt.build(f'y[0] = call(SYS_openat, AT_FDCWD, (long)"{tmp_path}/escaped", O_CREAT | O_WRONLY, 0600);')
    with pytest.raises(RunError, match="system call"):
        attempt.works_confined()
    assert not (tmp_path / "escaped").exists()
