"""One network gives the same answers out of every container, with no key but the file's name."""

import io
import struct
import subprocess
import tarfile
import zipfile

import bincopy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loader_samples import CORTEX_M7, LAYERS, LIBRARY, TABLE, X, Y, compile_c, output_of

import btdsec
from btdsec.graph.runtime import evaluate
from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.formats import load
from btdsec.tracer.target import Target

CALL = "APART void model(const float *x, float *y) { float h[6]; first(w, x, h); second(w + 126, h, y); }"
NETWORK = f"{LAYERS} static const {TABLE} {CALL}"
BARE = "float tanhf(float);" + "\n".join(line for line in NETWORK.split("\n") if not line.startswith("#include"))
FLASH = 0x0800_0000
# The weights are in `.data`, so they are right only if the start-up copy is replayed.
BOOT = f"""{LAYERS} {TABLE} {CALL}
extern int data_load[], data_start[], data_end[], bss_end[]; float x[21], y[3];
void reset(void) {{
    volatile int *to = data_start; int *from = data_load;
    while (to < data_end) *to++ = *from++;
    while (to < bss_end) *to++ = 0;
    for (;;) {{ for (int i = 0; i < 21; i++) x[i] = *(volatile float *)0x40001000; model(x, y); }}
}}
void trap(void) {{ for (;;); }}
__attribute__((section(".vectors"), used)) void *const vectors[16] = {{
    (void *)0x20010000, reset, trap, trap, trap, trap, trap, [11] = trap, trap, 0, trap, trap}};
"""
LAYOUT = f"""SECTIONS {{
    .text {FLASH} : {{ KEEP(*(.vectors)) *(.text*) *(.rodata*) *(.ARM.exidx*) . = ALIGN(4); data_load = .; }}
    .data 0x20000000 : AT(data_load) {{ data_start = .; *(.data*) . = ALIGN(4); data_end = .; }}
    .bss : {{ *(.bss*) . = ALIGN(4); bss_end = .; }}
}}"""


def assert_recovered(path, **keys):
    with btdsec.decompile(path, **keys) as recovered:
        np.testing.assert_allclose(evaluate(recovered.graph, [X])[0].ravel(), Y, atol=2e-4)


def zipped(members):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def uf2(flash):
    blocks = [flash[at : at + 256].ljust(256, b"\xff") for at in range(0, len(flash), 256)]
    heads = [(0x0A324655, 0x9E5D5157, 0, FLASH + 256 * n, 256, n, len(blocks), 0) for n in range(len(blocks))]
    return b"".join(struct.pack("<8I476sI", *head, data, 0x0AB16F30) for head, data in zip(heads, blocks, strict=True))


def records(flash):
    file = bincopy.BinFile()
    file.add_binary(flash, FLASH)
    return file


ENCODINGS = {
    "bin": lambda flash: flash,
    "hex": lambda flash: records(flash).as_ihex().encode(),
    "hex from Windows": lambda flash: records(flash).as_ihex().replace("\n", "\r\n").encode("utf-8-sig"),
    "srec": lambda flash: records(flash).as_srec().encode(),
    "uf2": uf2,
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("containers")
    (folder / "layout.ld").write_text(LAYOUT)
    compile_c(BOOT, folder / "elf", f"{CORTEX_M7} --specs=nano.specs -nostartfiles -fno-ipa-cp -T {folder}/layout.ld")
    subprocess.run(["arm-none-eabi-objcopy", "-Obinary", folder / "elf", folder / "flash"], check=True)
    found = {name: encode((folder / "flash").read_bytes()) for name, encode in ENCODINGS.items()}
    found["dll"] = compile_c(NETWORK, folder / "model.dll", "x86_64-w64-mingw32-gcc -shared -s").read_bytes()
    for cpu in ("x86_64", "arm64"):
        command = f"clang --target={cpu}-apple-macos11 -shared -nostdlib -fuse-ld=lld -Wl,-undefined,dynamic_lookup"
        found[cpu] = compile_c(BARE, folder / cpu, f"{command} -fno-stack-protector").read_bytes()
    library = compile_c(NETWORK, folder / "model.so", f"{LIBRARY['aarch64']} -s").read_bytes()
    found["apk"] = zipped({"classes.dex": b"dex\n035\0", "lib/arm64-v8a/libnative.so": library})
    found["nested"] = zipped({"../../escaped.apk": found["apk"]})
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        archive.add(folder / "model.dll", "sdk/bin/model.dll")
    return found | {"tar": data.getvalue()}


def saved(folder, data):
    (folder / "file").write_bytes(data)
    return folder / "file"


@pytest.mark.parametrize("name", ["dll", "arm64", "bin", "nested"])
def test_the_network_is_recovered(files, name, tmp_path):
    assert_recovered(saved(tmp_path, files[name]))
    assert not list(tmp_path.parent.parent.glob("**/escaped.apk"))


@pytest.mark.parametrize("name", ["x86_64", "hex", "hex from Windows", "srec", "uf2", "apk", "tar"])
def test_the_network_runs(files, name, tmp_path):
    np.testing.assert_allclose(output_of(saved(tmp_path, files[name])), Y, atol=2e-4)


def test_an_archive_with_two_networks_asks_which(files, tmp_path):
    other = compile_c(NETWORK.replace("y[o] = s", "y[o] = -s"), tmp_path / "other.so").read_bytes()
    path = saved(tmp_path, zipped({"a.dll": files["dll"], "b.so": other}))
    with pytest.raises(BtdsecError, match=r"(?s)(?=.*target\.member)(?=.*a\.dll).*b\.so"):
        load(Target(path))
    np.testing.assert_allclose(output_of(path, member="b.so"), -Y, atol=2e-4)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["dll", "arm64", "hex", "uf2", "apk"]),
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=6),
)
def test_a_damaged_header_gives_a_program_or_a_refusal(files, tmp_path_factory, name, edits):
    data = bytearray(files[name])
    for place, value in edits:
        data[place] = value
    try:
        assert load(Target(saved(tmp_path_factory.mktemp("damaged"), data))).calls
    except BtdsecError as refusal:
        assert str(refusal).endswith(".")
