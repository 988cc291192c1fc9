"""DeepInversion and distillation on real binaries."""

import numpy as np
import pytest
import runs
import torch
from runs import run
from safetensors.torch import load_file
from torch import nn

import btdsec
from btdsec.attacks.encoding import Encoding
from btdsec.attacks.estimators import classifier
from btdsec.attacks.models import on_pixels, predict
from btdsec.attacks.stealing.deepinversion import DeepInversion
from btdsec.attacks.stealing.prior import _RawMoments
from btdsec.attacks.stealing.student import new_student
from btdsec.demos import digits as digit_demo
from btdsec.demos import resnet18

QUICK = ["attack=deepinversion", "attack.coarse_steps=60", "attack.fine_steps=10"]


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return runs.digits(tmp_path_factory)


def test_an_independent_judge_recognises_inverted_digits(digits, tmp_path, monkeypatch):
    images, labels = digit_demo.digits()
    judge = digit_demo.trained(images[1000:], labels[1000:])
    judge.num_classes, judge.pretrained_cfg = 10, {"input_size": (1, 16, 16), "mean": (0.0,), "std": (1.0,)}
    monkeypatch.setattr("btdsec.attacks.pretrained.download", lambda name: judge)
    result = run(tmp_path, "attack", digits[1], *QUICK, "judge=other")
    assert result.attack["prior"] == "dead-leaves"
    assert result.attack["success_on_binary"] == result.success_in_tvm() == 1
    seen = judge(torch.from_numpy(result.examples["inputs"])).argmax(1).numpy()
    assert result.attack["success_on_judge"] == np.mean(seen == result.examples["labels"]) >= 0.6
    assert "not training images" in result.page


def test_kept_batch_norm_is_the_prior_on_a_colour_image_of_odd_size(build, tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(6 * 9 * 13, 3))
    nn.init.uniform_(network[1].weight, 0.5, 2)
    network(torch.rand(8, 3, 11, 15))
    binary = build(network, (1, 3, 11, 15), level="unfused")
    result = run(tmp_path, "attack", binary, *QUICK, "attack.classes=[b,0]", "data.class_names=[a,b,c]")
    assert result.attack["prior"] == "batchnorm" and result.attack["verdict"] == "inconclusive"
    assert result.examples["labels"].tolist() == [1, 0] and result.success_in_tvm() == 1


def test_a_globally_pooled_network_is_inverted_at_half_size_first(build):
    network = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    shape = (3, 128, 128)
    with btdsec.decompile(build(network, (1, *shape), level="channels_last")) as recovered:
        model = on_pixels(recovered.logits, Encoding((1, *shape), shape), torch.device("cpu"))
    attack = DeepInversion(classifier(model, shape, 3), coarse_steps=1, fine_steps=1)
    assert [stage[0] for stage in attack.stages] == [(3, 64, 64), shape]
    assert attack.infer(None, np.array([2])).shape == (1, *shape)


def test_a_student_learns_from_synthesised_images_alone(digits, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(digits[0].folder.parents[1]))
    small = ["attack.rounds=3", "attack.images=96", "attack.synthesis_steps=20", "attack.training_steps=60"]
    result = run(tmp_path, "experiment=distill_digits", *small, "attack.width=8", "data.limit=200")
    rates = result.attack["rates"]
    assert result.attack["success_on_binary"] == result.success_in_tvm() > 0.6
    assert rates["binary"]["share"] > max(rates["noise_student"]["share"], rates["query_student"]["share"])
    student = new_student((1, 16, 16), 10, 8)
    student.load_state_dict(load_file(tmp_path / "student.safetensors"))
    assert np.array_equal(predict(student, result.examples["images"]).argmax(1), result.examples["labels"])


def test_the_gradient_of_the_moments():
    features = torch.randn(2, 3, 4, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(_RawMoments.apply, features)


def test_the_photographs_ship_with_scikit_image():
    crops = resnet18.crops(len(resnet18.PHOTOGRAPHS))
    assert crops.shape[1:] == (224, 224, 3) and len(np.unique(crops, axis=0)) == len(crops)
