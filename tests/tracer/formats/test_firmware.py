"""Networks that an application wraps up in the ways that real firmware does."""

import numpy as np
import pytest
from loader_samples import CORTEX_M7, LAYERS, TABLE, compile_c
from vendor_samples import plain, recovers

import btdsec
from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.formats.elf import load_elf
from btdsec.tracer.formats.firmware.graph import GLANCE, CallGraph

SCRIPT = """MEMORY { FLASH (rx) : ORIGIN = 0x08000000, LENGTH = 1M  RAM (rw) : ORIGIN = 0x20000000, LENGTH = 64K }
ENTRY(reset)
SECTIONS {
  .text : { KEEP(*(.vectors)) *(.text*) *(.rodata*) } > FLASH
  .ARM.exidx : { *(.ARM.exidx*) } > FLASH
  .data : ALIGN(4) { data = .; *(.data*) . = ALIGN(4); data_end = .; } > RAM AT > FLASH
  stored = LOADADDR(.data);
  .bss : ALIGN(4) { *(.bss*) *(COMMON) . = ALIGN(4); end = .; } > RAM
}"""
BOARD = f"""{LAYERS} static const {TABLE}
#include <stdint.h>
#include <stdio.h>
#define EACH(i, n) for (int i = 0; i < (n); i++)
#define PORT (*(volatile int *)0x40001000)
extern int stored[], data[], data_end[], end[];
static APART void application(void);
void reset(void) {{
    *(volatile int *)0xE000ED88 |= 0xF << 20;
    for (int *to = data; to < end; to++) *to = to < data_end ? stored[to - data] : 0;
    application();
}}
static void halt(void) {{ for (;;) {{}} }}
__attribute__((section(".vectors"), used))
static void *const vectors[16] = {{(void *)0x20010000, reset, [2 ... 6] = halt}};
float x[21], h[6], y[3];
volatile int ready;
"""


def firmware(folder, code):
    (folder / "board.ld").write_text(SCRIPT)
    options = f"-s -w -fno-ipa-cp --specs=nano.specs --specs=nosys.specs -nostartfiles -T{folder / 'board.ld'}"
    return compile_c(BOARD + code, folder / "firmware.elf", f"{CORTEX_M7} {options}")


def test_layers_that_main_calls_between_reading_and_printing(tmp_path):
    code = """static void application(void) {
        for (char text[20];;) {
            EACH(i, 21) x[i] = PORT;
            first(w, x, h); second(w + 126, h, y);
            EACH(i, snprintf(text, 20, "%d", (int)y[0])) PORT = text[i];
        }
    }"""
    assert "no function of its own" in recovers(firmware(tmp_path, code), plain(), entry=None)["verdict"]


def test_kernels_in_a_table_that_is_set_up_only_after_a_sensor_answers(tmp_path):
    code = """typedef struct { void (*run)(const float *, const float *, float *); const float *w; float *x, *y; } Node;
    Node *nodes; int count;
    APART void set_up(void) {
        nodes = malloc(2 * sizeof(Node)); count = 2;
        nodes[0] = (Node){first, w, x, h}; nodes[1] = (Node){second, w + 126, h, y};
    }
    APART void invoke(void) { EACH(n, count) nodes[n].run(nodes[n].w, nodes[n].x, nodes[n].y); }
    APART void classify(void) { set_up(); EACH(i, 21) x[i] = PORT; invoke(); EACH(i, 3) PORT = y[i]; free(nodes); }
    static void application(void) { for (;;) if (ready) classify(); }"""
    recovers(firmware(tmp_path, code), plain(), entry=None)


def test_a_layer_that_runs_alone_is_not_taken_for_a_network_that_needs_its_allocator(tmp_path):
    code = """char *pool, *top;
    APART void *take(int device, int id, uint64_t size) { top += size; *(volatile char *)top = 0; return top - size; }
    APART void hidden(const float *x, float *h) {
        float *t = take(1, 0, 24); first(w, x, t); memcpy(h, t, 24); top = pool;
    }
    APART void last(const float *h, float *y) { second(w + 126, h, y); }
    APART void model(const float *x, float *y) { float t[6]; hidden(x, t); last(t, y); }
    static void application(void) {
        static char arena[4096]; pool = top = arena;
        for (;;) { EACH(i, 21) x[i] = PORT; model(x, y); PORT = y[0]; }
    }"""
    recovers(firmware(tmp_path, code), plain(), entry=None)


def test_a_function_that_only_prints_is_no_network(tmp_path):
    code = """APART void show(const char *format, char *text) { snprintf(text, 80, format, 1, 2); }
    static void application(void) { for (char text[80];; PORT = text[0]) show("%d %d", text); }"""
    with pytest.raises(BtdsecError, match="no neural network"):
        btdsec.decompile(firmware(tmp_path, code))


def test_a_relu_on_four_bytes_at_once_is_not_taken_for_clearing_them(tmp_path):
    weight = np.random.default_rng(0).integers(-99, 99, (8, 24))
    code = f"""#include <arm_acle.h>
    #define ROTATED(x, n) ((x) >> (n) | (x) << (32 - (n)))
    static const int8_t q[8][24] = {{{",".join(map(str, weight.ravel()))}}};
    int8_t in[24], out[8];
    APART void relu(uint32_t *at, int bytes) {{
        EACH(i, bytes / 4) at[i] &= ~__qsub8(0, ROTATED(at[i] & 0x80808080, 7));
    }}
    APART void model(const int8_t *x, int8_t *y) {{
        EACH(o, 8) {{ int s = 128; EACH(i, 24) s += q[o][i] * x[i]; y[o] = __ssat(s >> 8, 8); }}
        relu((uint32_t *)y, 8);
    }}
    static void application(void) {{ for (;;) {{ EACH(i, 24) in[i] = PORT; model(in, out); PORT = out[0]; }} }}"""
    x = np.random.default_rng(1).integers(-128, 128, (40, 24), dtype=np.int8)
    recovers(firmware(tmp_path, code), ((x @ weight.T + 128) >> 8).clip(0, 127), x, entry=None)


def test_weights_beside_the_code_are_not_searched_for_functions(tmp_path):
    weights = np.random.default_rng(0).normal(0, 0.003, 240_000).astype("f4")  # many negative ones read as CBNZ
    weights.tofile(tmp_path / "weights")
    code = f"""__asm__(".section .rodata; .align 2; table: .incbin \\"{tmp_path / "weights"}\\"; .text");
    extern const float table[];
    APART void model(const float *x, float *y) {{ first(table, x, h); second(w + 126, h, y); }}
    static void application(void) {{ for (;;) {{ EACH(i, 21) x[i] = PORT; model(x, y); PORT = y[0]; }} }}"""
    path = firmware(tmp_path, code)
    graph = CallGraph(load_elf(path, np.fromfile(path, np.uint8)))
    false_starts = range(0x0801_0001, 0x080E_0001, 0x1_0000)
    assert all(len(graph.function(start).instructions) < GLANCE for start in false_starts)
    assert min(graph.kernels) < false_starts[0]
