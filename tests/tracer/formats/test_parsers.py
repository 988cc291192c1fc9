"""Whatever happens to a file, loading gives a program or a message, and never another exception."""

import contextlib
import json
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from loader_samples import (
    CORTEX_M7,
    MODEL,
    RELAY,
    W1,
    W2,
    compile_c,
    graph_file,
    iree_module,
    linked_in_blob,
    params_file,
)

from btdsec.tracer.errors import BtdsecError
from btdsec.tracer.formats import load
from btdsec.tracer.formats.objects import load_objects
from btdsec.tracer.formats.tvm.graph import read_graph
from btdsec.tracer.formats.tvm.serial import read_params
from btdsec.tracer.reader import Reader
from btdsec.tracer.target import Target

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)
WORDS = [b"\0", b"\1", b"\x7f", b"\xff", b"\0" * 8, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\0\0\1"]
damage = st.lists(
    st.tuples(st.floats(0, 1), st.sampled_from(WORDS) | st.binary(min_size=1, max_size=4)), min_size=1, max_size=4
)
values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3), lambda inner: st.lists(inner, max_size=3)
)


def damaged(data, edits, start=0, stop=None):
    data = bytearray(data)
    for share, word in edits:
        at = start + int(share * ((stop or len(data)) - start - len(word)))
        data[at : at + len(word)] = word
    return bytes(data)


def raw(data):
    return np.frombuffer(data, np.uint8)


@pytest.fixture(scope="module")
def samples(lenet, tmp_path_factory):
    """name: (a good file, the range of bytes that its parser reads)"""
    folder = tmp_path_factory.mktemp("samples")
    relax = lenet[1].read_bytes()
    relay = compile_c(RELAY + linked_in_blob(), folder / "relay").read_bytes()
    iree = iree_module(folder / "iree").read_bytes()
    compile_c(MODEL, folder / "model.o", f"{CORTEX_M7} -c")
    subprocess.run(["ar", "rcs", "model.a", "model.o"], cwd=folder, check=True)
    module, factory = relax.index(b"relax.VMExecutable"), relay.index(b"GraphExecutorFactory")
    end = module + 26 + int.from_bytes(relax[module + 18 : module + 26], "little")
    return {
        "folder": folder,
        "archive": (folder / "model.a").read_bytes(),
        "ELF headers": (relax, 4, 0x900),
        "Relax tables": (relax, module - 64, module + 1500),
        "Relax bytecode": (relax, end - 2000, end),
        "Relay module": (relay, factory - 24, factory + 1800),
        "IREE module": (iree, 26, iree.index(b"\x7fELF")),
    }


@pytest.mark.parametrize("name", ["ELF headers", "Relax tables", "Relax bytecode", "Relay module", "IREE module"])
@seeded
@given(edits=damage)
def test_damaged_binaries(samples, name, edits):
    path, (good, start, stop) = samples["folder"] / "damaged", samples[name]
    path.unlink(missing_ok=True)
    path.write_bytes(damaged(good, edits, start, stop))
    with contextlib.suppress(BtdsecError):
        program = load(Target(path))
        assert all(len(call.frame.addresses) == len(call.inputs + call.outputs) for call in program.calls)


@seeded
@given(edits=damage)
def test_damaged_archives(samples, edits):
    with contextlib.suppress(BtdsecError):
        elf = load_objects(samples["folder"], raw(damaged(samples["archive"], edits, 8)))
        assert elf.image.segments


@seeded
@given(arrays.arrays(st.sampled_from(["f4", "i8"]), arrays.array_shapes(min_dims=0, max_dims=4)), st.text(max_size=8))
def test_parameters_come_back_as_written(array, name):
    (found,) = read_params(Reader(raw(params_file(**{name: array})), "file")).items()
    assert (found[0], found[1].shape, found[1].tobytes()) == (name, array.shape, array.tobytes())


@seeded
@given(st.floats(0, 1, exclude_max=True))
def test_cut_parameters_are_refused(share):
    good = params_file(p0=W1, p1=W2)
    with pytest.raises(BtdsecError, match="truncated"):
        read_params(Reader(raw(good[: int(share * len(good))]), "file"))


@seeded
@given(st.data(), values)
def test_graphs_with_one_value_replaced(data, value):
    holder = document = json.loads(graph_file())
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not (holder[key] and isinstance(holder[key], list | dict) and data.draw(st.integers(0, 5))):
            break
        holder = holder[key]
    holder[key] = value
    with contextlib.suppress(BtdsecError):
        graph = read_graph(raw(json.dumps(document).encode()), "file")
        assert all(index < node.outputs.start for node in graph.nodes for index in node.inputs)


def test_a_deeply_nested_graph_is_refused():
    with pytest.raises(BtdsecError, match="not a TVM graph"):
        read_graph(raw(b"[" * 100_000), "file")


def test_build_attributes_of_length_zero_end(samples):
    data = bytearray(samples["archive"])
    at = data.index(b"aeabi\0\1") + 7
    data[at : at + 4] = bytes(4)
    assert load_objects(samples["folder"], raw(bytes(data))).exports == ("model",)
