"""The head's arithmetic against scikit-learn, and against definitions worked out naively."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge, RidgeCV

from fedsyn.head import ridge
from fedsyn.head.calibration import (
    COARSE_FACTORS,
    FINE_FACTORS,
    calibrating_factor,
    left_out,
    overconfidence,
)
from fedsyn.head.ridge import PENALTIES, Sums
from fedsyn.problems import SINGLE_LABEL


def problem(rows=600, width=40, classes=3, noise=1.0):
    torch.manual_seed(0)
    features = F.normalize(torch.randn(rows, width) + 1)
    scores = features @ torch.randn(width, classes)
    labels = (scores - scores.mean(0) + noise * torch.randn(rows, classes)).argmax(1)
    return features, labels, F.one_hot(labels, classes).float()


def test_packed_sums_of_parts_give_scikit_learns_ridge(monkeypatch):
    monkeypatch.setattr(ridge, "BLOCK", 16)
    features, _, targets = problem()
    parts = [
        Sums.of([own]).packed() for own in zip(features.split(250), targets.split(250), strict=True)
    ]
    assert {name: list(own.shape) for name, own in parts[0].items()} == Sums.shapes(40, 3)
    total = Sums.unpacked({name: sum(part[name].float() for part in parts) for name in parts[0]})
    found, expected = total.solve(0.5), Ridge(0.5).fit(features.double(), targets.double())
    np.testing.assert_allclose(found.weight, expected.coef_, atol=1e-4)
    np.testing.assert_allclose(found.bias, expected.intercept_, atol=1e-4)


@pytest.mark.parametrize("noise", [0.1, 3.0, 30.0])
def test_the_penalty_is_as_good_as_the_best_by_leave_one_out(noise):
    features, _, targets = problem(noise=noise)
    search = RidgeCV(PENALTIES, store_cv_results=True).fit(features.double(), targets.double())
    errors, found = search.cv_results_.sum(1).mean(0), Sums.of([(features, targets)]).best()
    assert errors[PENALTIES.index(found.penalty)] == pytest.approx(errors.min(), rel=2e-3)
    assert found.error == pytest.approx(errors.min(), rel=0.02)


def test_repeated_rows_do_not_lower_the_penalty():
    features, _, targets = problem(rows=60, classes=2, noise=30.0)
    assert Sums.of([(features, targets)] * 1000).best().penalty >= 1


def test_left_out_logits_are_near_those_of_a_head_solved_without_the_row():
    features, labels, targets = problem(rows=120)
    fit = Sums.of([(features, targets)]).solve(0.1)
    fitted = (features.double() @ fit.weight.T + fit.bias).float()
    naive = torch.empty_like(fitted)
    for row in range(len(features)):
        others = torch.arange(len(features)) != row
        own = Sums.of([(features[others], targets[others])]).solve(0.1)
        naive[row] = own.weight @ features[row].double() + own.bias
    found = left_out(7 * fitted, 7 * F.one_hot(labels), fit.leverage) / 7
    assert (found - naive).norm() < (fitted - naive).norm() / 3


@pytest.mark.parametrize("factors", [FINE_FACTORS, COARSE_FACTORS], ids=["fine", "coarse"])
@pytest.mark.parametrize("true_factor", [0.3, 1.5, 5.0])
def test_calibration_finds_the_factor_that_the_labels_were_drawn_with(factors, true_factor):
    torch.manual_seed(0)
    logits = 2 * torch.randn(40_000, 4) / true_factor
    labels = torch.multinomial((true_factor * logits).softmax(1), 1)[:, 0]
    found = calibrating_factor(overconfidence(logits, labels, factors).sum(0), factors)
    assert found == pytest.approx(true_factor, rel=0.08)


@given(st.lists(st.floats(-1e4, 1e4), min_size=7, max_size=7))
def test_any_noise_leaves_the_factor_among_those_tried(total):
    found = calibrating_factor(torch.tensor(total), COARSE_FACTORS)
    assert COARSE_FACTORS[0] <= found <= COARSE_FACTORS[-1]


def test_the_calibration_error_is_the_binned_gap():
    sure, unsure = torch.tensor([0.9, 0.1]).log(), torch.tensor([0.45, 0.55]).log()
    logits, labels = torch.stack([sure] * 4 + [unsure] * 2), torch.tensor([0, 0, 0, 1, 1, 1])
    expected = 4 / 6 * (0.9 - 0.75) + 2 / 6 * (1 - 0.55)
    assert SINGLE_LABEL.scores(logits, labels.numpy())["calibration_error"] == pytest.approx(
        expected, abs=1e-6
    )
