"""A process with a thread pool comes back to its checkpoint whatever its threads were doing when they were stopped."""

from contextlib import closing

import pytest
from loader_samples import compile_c

from btdsec.tracer.process.checkpoints import Checkpoints
from btdsec.tracer.process.tracee import StrayedError, Tracee
from btdsec.tracer.process.walk import Walker
from btdsec.tracer.program import Launch

POOL = """
#include <pthread.h>
enum { WORKERS = 32 };
static pthread_barrier_t gate;
static const volatile int *volatile shared;
static void *work(void *nothing) {
    for (;; pthread_barrier_wait(&gate)) {
        pthread_barrier_wait(&gate);
        for (volatile int k = 0; k < 6000; k++);  // so that the faults keep coming while the pool is halted
        (void)*shared;
    }
    return nothing;
}
__attribute__((noipa)) void launch(const int *value) {
    shared = value;
    pthread_barrier_wait(&gate);
    pthread_barrier_wait(&gate);
}
__attribute__((noipa)) void start(void) {
    pthread_barrier_init(&gate, 0, WORKERS + 1);
    for (pthread_t k = 0, thread; k < WORKERS; k++) pthread_create(&thread, 0, work, 0);
}
int main(void) {
    int value = 1;
    start();
    launch(&value);
    return 0;
}
"""
TRIALS = 300  # only in some does an interruption overtake a fault


def test_workers_that_crash_together_leave_no_signal_for_the_next_replay(tmp_path):
    program = compile_c(POOL, tmp_path / "pool", "gcc -pthread")
    with closing(Tracee(Launch(program, (), tmp_path, ()))) as tracee:
        walker = Walker(tracee)
        at, calls = walker.to_main(), 0
        while (calls := calls + ((piece := walker.ahead(at)).kind == "call")) < 2:
            at = walker.over(piece)
        checkpoints, registers = Checkpoints(tracee), tracee.registers()
        registers.rdi = 0
        for _ in range(TRIALS):
            tracee.set_registers(registers)
            with pytest.raises(StrayedError, match="crashed"):
                tracee.run_to(piece.exits)
            checkpoints.restore()
            assert tracee.run_to(piece.exits).counter in piece.exits
            checkpoints.restore()
