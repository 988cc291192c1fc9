"""Attacks on a fixed-point binary with int8 ports, whose outputs tie and saturate."""

import numpy as np
import pytest
import torch
from graphs import add, graph_of, matmul, mul, op, source
from levels import cast, fixed_point_network, saturate

from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.engagement import Engagement
from btdsec.attacks.models import with_raw_outputs
from btdsec.attacks.networks.base import Context
from btdsec.attacks.networks.classifier import Classifier
from btdsec.attacks.networks.ends import Ends
from btdsec.attacks.networks.segmenter import Segmenter
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.networks.unrounding import units
from btdsec.attacks.notes import Notes
from btdsec.binary import open_binary
from btdsec.graph.ir import Graph, Tensor
from btdsec.graph.rewrites import simplify
from btdsec.graph.rewrites.engine import with_attrs, with_inputs
from btdsec.graph.to_onnx import export
from btdsec.recovered import Recovered
from btdsec.tracer.errors import InputError


@pytest.fixture(scope="module")
def target(build, tmp_path_factory):
    """A network with few levels in its output, so that ties are common; its binary; and pictures for it."""
    graph = simplify(fixed_point_network("double")[0])
    (stored,) = graph.outputs
    last = stored.inputs[0]
    shift = with_attrs(last.inputs[3], value=last.inputs[3].value + 3)
    graph = Graph(graph.inputs, (with_inputs(stored, with_inputs(last, *last.inputs[:3], shift)),))
    data = tmp_path_factory.mktemp("data") / "images.npy"
    np.save(data, np.random.default_rng(0).integers(256, size=(12, 12, 12, 3), dtype=np.uint8))
    with open_binary(build(export(graph, free_batch=False).model())) as binary:
        yield Recovered(graph, binary, {"target": binary.target, "model": {}}), str(data)


@pytest.mark.parametrize(
    ("attack", "keys", "least"),
    [
        ("pgd", {"eps": 24 / 255}, 0.9),
        ("pgd", {"eps": 48 / 255, "target_class": 2}, 0.7),
        ("fgsm", {"eps": 24 / 255}, 0.4),
        ("deepfool", {}, 0.7),
        ("square", {"eps": 100 / 255, "queries": 100}, 0.25),
    ],
)
def test_examples_are_levels_and_win_outright(target, attack, keys, least):
    recovered, data = target
    result = Engagement(recovered, DataSettings(data), NetworkSettings("classifier")).run(attack, **keys)
    examples = result.outcome.examples
    inputs = result.encoding.tensors(examples.images)
    assert inputs.dtype == np.int8
    np.testing.assert_array_equal(inputs, examples.images.transpose(0, 2, 3, 1).astype(int) - 128)
    scores = recovered.binary(inputs).astype(int)
    is_label = np.arange(6) == examples.labels[:, None]
    lead = scores[is_label] - np.where(is_label, -999, scores).max(1)
    np.testing.assert_array_equal(examples.successes, lead > 0 if "target_class" in keys else lead < 0)
    assert examples.successes.mean() >= least


def test_features_for_an_integer_input_stay_whole(target, tmp_path):
    recovered, data = target
    np.save(tmp_path / "levels.npy", levels := np.load(data).astype(int) - 128)
    settings = DataSettings(str(tmp_path / "levels.npy"), kind="features")
    result = Engagement(recovered, settings, NetworkSettings("classifier")).run("pgd", eps=0.05)
    values = result.encoding.features.values(result.outcome.examples.images)
    np.testing.assert_allclose(values, values.round(), atol=1e-9)
    assert np.abs(result.encoding.tensors(result.outcome.examples.images) - levels).max() == 12
    np.save(tmp_path / "levels.npy", levels / 7)
    with pytest.raises(InputError, match="takes int8 levels"):
        Engagement(recovered, settings)


@pytest.mark.parametrize(("goal", "expected"), [("miss", [False, False, True, True]), ("hit", [True] + [False] * 3)])
def test_a_tie_with_the_label_is_no_success(goal, expected):
    scores = np.array([[1, 5, 2], [5, 5, 2], [5, 1, 5], [5, 1, 2]], np.float32)
    network = Classifier(NetworkSettings(), goal, Context(Ends((scores,)), (8, 8)), Notes())
    assert network.succeeded(network.read((scores,)), np.ones(4, int)).tolist() == expected


def test_a_tied_pixel_is_not_mislabelled():
    planes = np.zeros((2, 3, 8, 8), np.float32)
    planes[:, 0], planes[0, 1] = 1, 1
    network = Segmenter(NetworkSettings(), "mislabel", Context(Ends((planes,)), (8, 8)), Notes())
    assert network.succeeded(network.read((planes,)), np.ones((2, 8, 8))).tolist() == [False, True]


def test_a_quantised_softmax_reads_as_probabilities_and_its_loss_never_saturates():
    x = source(5)
    logits = mul(add(saturate(op("Round", mul(product := matmul(x, 4), 30)), 7), -7), 1 / 30)
    softmax = Tensor("Softmax", (logits,), logits.shape, {"axis": 1})
    graph = simplify(graph_of(cast(saturate(op("Round", mul(softmax, 256)), -128), "int8")))
    assert units(graph) == ((1 / 256, -128),)
    inputs = 50 * torch.randn(3, 5, generator=torch.Generator().manual_seed(0))
    outputs, raw = with_raw_outputs(graph)(inputs)
    np.testing.assert_allclose(outputs.sum(1), 1, atol=0.01)
    np.testing.assert_allclose(raw, inputs.numpy() @ product.inputs[1].value, rtol=1e-4, atol=1e-4)
