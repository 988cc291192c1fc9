"""One kernel at each stage, and the tables that specify the two forms which it passes through."""

import re
from dataclasses import replace

import pytest
from loader_samples import LIBRARY, MODEL, compile_c

import btdsec
from btdsec.cli import main
from btdsec.graph import specification as operators
from btdsec.graph.ir import Graph, Tensor, constant, elementwise
from btdsec.tracer.formats import load
from btdsec.tracer.summary import summarise
from btdsec.tracer.symbolic import specification as nodes
from btdsec.tracer.symbolic.values import Node
from btdsec.tracer.target import Target

STAGES = ["Instructions", "Loops", "Summary", "One element", "Formula", "Operators", "Layers", "Stored in"]


@pytest.mark.parametrize("isa", ["x86-64", "aarch64", "softfp"])
def test_a_stage_of_a_function(isa, tmp_path):
    parts = btdsec.explain(compile_c(MODEL, tmp_path / "m.so", LIBRARY[isa]), 1, lines=None).parts
    assert list(parts) == STAGES
    assert [int(re.search(r"range\((\d+)", line)[1]) for line in parts["Loops"]] == [6, 21]
    assert any("mul" in line or "mla" in line or "madd" in line for line in parts["Instructions"])
    assert "tanh(after(i2, " in parts["Summary"][0] and "[x + 4*i2]" in parts["Summary"][0]
    assert "(18 more terms)" in parts["One element"][0] and parts["Formula"][0].startswith("Tanh(Sum(")
    assert parts["Layers"] == ["t1: float32[1,6] = Linear(x, weight=float32[6,21])", "t2: float32[1,6] = Tanh(t1)"]


def test_the_command_cuts_each_part(lenet, capsys):
    assert main(["explain", str(lenet[1]), "kernel=2", "lines=3"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("Kernel 2, at 0x") and "MaxPool(" in text
    assert text.split("\n\n")[1].splitlines()[4:] == ["  … (lines=null shows the rest)"]


@pytest.mark.parametrize(
    ("words", "message"), [("", "kernel=3"), ("kernel=0", "count from 1"), ("kernel=99", "the binary has")]
)
def test_a_wrong_number_is_named(words, message, lenet, capsys):
    assert main(["explain", str(lenet[1]), *words.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_failure_is_one_sentence_and_is_explained_as_far_as_it_got(tmp_path):
    code = "void model(const float *x, float *y) { for (int i = 0; i < 20; i++) y[i] = (int)x[i] % 7; }"
    unknown = MODEL.replace("tanhf", "atanf")
    for source, got in ((code, "One element"), (unknown, "Instructions")):
        path = compile_c(source, tmp_path / f"{got}.so")
        with pytest.raises(btdsec.BtdsecError, match="btdsec explain FILE kernel=1"):
            btdsec.decompile(path, entry="model")
        explained = btdsec.explain(path, 1, entry="model")
        assert "not recovered" in explained.title and list(explained.parts)[-2:] == [got, "Tried in vain"]


@pytest.mark.parametrize("isa", LIBRARY)
def test_summaries_keep_to_their_table(isa, tmp_path):
    program = load(Target(compile_c(MODEL, tmp_path / "m.so", LIBRARY[isa])))
    stores = summarise(program.image, program.calls[0].frame).writers.stores
    assert nodes.check(value for store in stores for value in (store.address, store.value)) > 20


@pytest.mark.parametrize(
    ("node", "message"),
    [(Node("fadd", 1), "takes a, b"), (Node("zext", 1, "32"), "must be a number"), (Node("fma"), "no operation")],
)
def test_a_malformed_node_is_named(node, message):
    with pytest.raises(ValueError, match=message):
        nodes.check([Node("fneg", node)])


def test_a_malformed_tensor_is_named():
    x = Tensor("Input", (), (1, 4))
    good = elementwise("Add", x, constant(1))
    operators.check(Graph((x,), (good,)))
    faults = {"shape": (1, 5), "inputs": (x,), "attrs": {"axis": 1}, "dtype": operators.BOOL, "op": "Plus"}
    for key, value in faults.items():
        with pytest.raises(ValueError, match=r"\[1, \d\] of"):
            operators.check(Graph((x,), (replace(good, **{key: value}),)))
