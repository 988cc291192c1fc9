"""No attack can bypass the measurement."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from btdsec.attacks.budget import Budget, sizes
from btdsec.attacks.data.dataset import Dataset
from btdsec.attacks.encoding import Encoding, as_pixels
from btdsec.attacks.estimators import LogOdds
from btdsec.attacks.measurement import measure, select
from btdsec.attacks.networks.base import Context
from btdsec.attacks.networks.classifier import Classifier
from btdsec.attacks.networks.ends import Ends
from btdsec.attacks.networks.settings import NetworkSettings
from btdsec.attacks.notes import Notes
from btdsec.attacks.rates import Rate
from btdsec.attacks.victim import Victim

SHAPE = (2, 3, 5, 4)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    arrays(np.uint8, SHAPE),
    arrays(np.float32, SHAPE, elements=st.floats(width=32) | st.floats(0, 1, width=32)),
    st.floats(1 / 255, 0.99),
    st.sampled_from(["inf", "2"]),
    st.none() | st.floats(0.01, 1),
)
def test_whatever_an_attack_returns_is_held_to_the_budget(clean, candidates, eps, norm, area):
    budget = Budget(eps, norm, area)
    held = budget.hold(clean, candidates)
    reached = sizes(clean, held)
    assert reached["linf" if norm == "inf" else "l2"].max() <= eps + 1e-6
    assert reached["area"].max() <= (area or 1)
    assert np.array_equal(budget.hold(clean, as_pixels(held)), held)


@pytest.mark.parametrize(
    ("budget", "key"), [(Budget(4 / 255), "linf"), (Budget(0.05, "2"), "l2"), (Budget(3, "2"), "l2")]
)
def test_noise_spends_the_whole_budget(budget, key):
    clean = np.full((4, 3, 32, 32), 128, np.uint8)
    noisy = budget.hold(clean, budget.noise(clean, clean, np.random.default_rng(0)))
    assert sizes(clean, noisy)[key] == pytest.approx(budget.eps, rel=0.1)


def test_only_images_that_were_right_count_and_cheating_gains_nothing():
    def is_bright(x):
        brightness = x.mean((1, 2, 3))
        return np.stack([0.5 - brightness, brightness - 0.5], 1)

    network = Classifier(NetworkSettings(), "miss", Context(Ends((np.zeros((1, 2)),)), (8, 8)), Notes())
    victim = Victim(is_bright, Encoding((1, 1, 8, 8), (1, 8, 8)), network)
    images = np.array([20, 125, 200], np.uint8)[:, None, None, None].repeat(8, 2).repeat(8, 3)
    trial = select(victim, Dataset(images, np.array([0, 0, 0]), np.array(list("abc"))), Notes())
    result = measure(victim, trial, np.full(trial.clean.shape, 9.0), Budget(4 / 255), seed=0)
    assert result.examples.sources.tolist() == ["a", "b"]
    assert result.examples.successes.tolist() == [False, True]
    assert result.rates["clean_accuracy"].count == 2 and result.rates["noise"].count == 0


def test_the_interval_is_wilsons():
    rate = Rate.of(np.arange(20) < 15)
    assert (rate.low, rate.high) == pytest.approx((0.5313, 0.8881), abs=1e-4)


def test_the_loss_points_as_cross_entropy_does_but_never_vanishes():
    def gradient(loss, gain):
        logits = torch.tensor([[3.0 * gain, 1.0, 0.0]], requires_grad=True)
        return torch.autograd.grad(loss(logits, torch.tensor([[1.0, 0.0, 0.0]])), logits)[0]

    assert torch.cosine_similarity(gradient(LogOdds(), 1), gradient(torch.nn.CrossEntropyLoss(), 1)) > 0.99999
    assert gradient(LogOdds(), 1000).norm() > 1


def test_encoding():
    encoding = Encoding((1, 1, 1, 3), (3, 1, 1), "nhwc", bgr=True, scale=255, mean=(1, 2, 3), std=(2,))
    red_green_blue = np.array([13, 22, 31], np.uint8).reshape(1, 3, 1, 1)
    assert encoding.tensors(red_green_blue) == pytest.approx(np.array([[[[15, 10, 5]]]]), abs=1e-5)
