"""Robust means, against NumPy, SciPy and their own guarantees."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean

from fedsyn.training import robust
from fedsyn.training.robust import RULES, robust_mean, tolerated, truncated

SIZES = st.lists(st.integers(1, 10**10), min_size=3, max_size=12)


def combined(rule, values, sizes):
    return robust_mean(rule, [{"w": own} for own in values], sizes)["w"]


def draws(count):
    return torch.randn(count, 5, 3, generator=torch.Generator().manual_seed(count))


@pytest.mark.parametrize("count", [1, 2, 5, 10])
def test_equal_sizes_give_the_usual_median_and_trimmed_mean(count, monkeypatch):
    monkeypatch.setattr(robust, "ENTRIES_AT_ONCE", 20)
    values, sizes = draws(count), [7] * count
    for rule, expected in {
        "median": np.median(values.numpy(), axis=0),
        "trimmed-mean": trim_mean(values.numpy(), 0.2),
    }.items():
        np.testing.assert_allclose(combined(rule, values, sizes), expected, atol=1e-6)


def test_a_size_counts_as_so_many_copies_in_the_median():
    values, sizes = draws(5), [3, 1, 3, 2, 1]
    expected = np.median(np.repeat(values.numpy(), sizes, axis=0), axis=0)
    np.testing.assert_allclose(combined("median", values, sizes), expected, atol=1e-6)


def test_clipping_brings_the_farthest_reply_to_the_distance_of_the_next():
    values = torch.tensor([[0.0], [1], [2], [5], [1000]])
    assert combined("norm-clipping", values, [1] * 5).item() == pytest.approx(13 / 5)


@given(SIZES)
def test_the_largest_fifth_never_holds_half_of_the_weight(sizes):
    weights = truncated(sizes).sort(descending=True).values
    assert 2 * weights[: tolerated(len(sizes))].sum() < weights.sum()


@pytest.mark.parametrize("rule", RULES)
@given(sizes=SIZES)
def test_bad_replies_of_any_size_leave_the_result_near_the_honest_ones(rule, sizes):
    values, bad = draws(len(sizes)).clamp(-1, 1), tolerated(len(sizes))
    values[:bad] = 1e5
    # Clipping keeps it within an honest reply's distance of the median.
    reach = 1 + 2 * (rule == "norm-clipping")
    assert combined(rule, values, sizes).abs().max() <= reach + 1e-4
