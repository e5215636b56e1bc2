"""Platt scaling from a histogram, against scikit-learn on the rows themselves."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score

from fedsyn.head import platt

SLOPES, OFFSETS = torch.tensor([0.7, 1.0, 1.6]), torch.tensor([-1.0, 0.0, 0.8])


@pytest.fixture(scope="module")
def rows():
    torch.manual_seed(0)
    logits = 1.5 * torch.randn(20_000, 3) - 2.5
    return logits, (SLOPES * logits + OFFSETS).sigmoid().bernoulli()


def test_it_finds_scikit_learns_slopes_and_offsets(rows):
    counts = sum(
        platt.histogram(*part, platt.FINE_BINS)
        for part in zip(*(own.split(7000) for own in rows), strict=True)
    )
    slopes, offsets = platt.platt_scaling(counts, platt.FINE_BINS, noise=0.0)
    for label, (logits, targets) in enumerate(zip(*(own.T for own in rows), strict=True)):
        fit = LogisticRegression(C=1e6).fit(logits[:, None], targets)
        assert slopes[label] == pytest.approx(fit.coef_[0, 0], abs=0.05)
        assert offsets[label] == pytest.approx(fit.intercept_[0], abs=0.08)


@pytest.mark.parametrize(("bins", "noise"), [(platt.FINE_BINS, 0.0), (platt.COARSE_BINS, 15.0)])
def test_its_threshold_is_as_good_as_the_best_on_the_rows(rows, bins, noise):
    logits, targets = rows
    counts = platt.histogram(logits, targets, bins)
    counts += noise * torch.randn(counts.shape, generator=torch.Generator().manual_seed(1))
    slopes, offsets = platt.platt_scaling(counts, bins, noise)
    found = platt.best_threshold(counts, bins, slopes, offsets, noise)

    def f1(probabilities, threshold):
        return f1_score(targets.flatten(), probabilities.flatten() > threshold)

    true = (SLOPES * logits + OFFSETS).sigmoid()
    best = max(f1(true, threshold) for threshold in np.arange(0.15, 0.45, 0.05))
    assert f1((slopes * logits + offsets).sigmoid(), found) > best - 0.01 > f1(true, 0.5)


def test_labels_without_rows_and_separable_ones_get_finite_fits():
    logits = torch.tensor([[-3.0, -5.0], [3.0, -5.0]]).repeat(500, 1)
    counts = platt.histogram(logits, (logits > 0).float(), platt.FINE_BINS)
    slopes, offsets = platt.platt_scaling(counts, platt.FINE_BINS, noise=0.0)
    assert ((slopes * logits + offsets).sigmoid() - (logits > 0).float()).abs().max() < 0.01
