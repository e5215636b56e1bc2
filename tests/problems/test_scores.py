"""The metrics and the constant answers, against scikit-learn and brute force."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import rankdata
from sklearn import metrics

from fedsyn import InputError
from fedsyn.problems import MultiLabel, Regression
from fedsyn.runs.breakdown import label_outcomes, label_scores
from fedsyn.runs.scores import ranking_metric, score_text
from fedsyn.runs.yardstick import constant_answer, shortfalls


@pytest.mark.parametrize("seed", range(3))
def test_multi_label_scores_equal_scikit_learns(seed):
    stream = np.random.default_rng(seed)
    true = stream.random((80, 4)) < [0.6, 0.3, 0.2, 0.1]
    logits = torch.from_numpy(stream.normal(size=true.shape) + 2 * true - 2).float()
    shares = logits.double().sigmoid().numpy()
    found, predicted = MultiLabel(0.4).scores(logits, true), shares > 0.4
    assert found["accuracy"] == metrics.accuracy_score(true, predicted)
    for average in ("micro", "macro"):
        f1 = metrics.f1_score(true, predicted, average=average)
        area = metrics.average_precision_score(true, shares, average=average)
        assert (found[f"{average}_f1"], found[f"{average}_ap"]) == pytest.approx((f1, area))
    *expected, rows = metrics.precision_recall_fscore_support(true, predicted, zero_division=np.nan)
    np.testing.assert_allclose(label_scores(label_outcomes(predicted, true)), [rows, *expected])


def test_regression_scores_are_in_the_labels_own_units():
    stream = np.random.default_rng(0)
    true, logits = stream.normal(5000, 900, 50), torch.from_numpy(stream.normal(size=(50, 1)))
    predicted = 4000 + 2000 * logits[:, 0].numpy()
    error = metrics.mean_squared_error(true, predicted)
    assert Regression(4000, 2000).scores(logits, true) == pytest.approx(
        {
            "r2": metrics.r2_score(true, predicted),
            "rmse": error**0.5,
            "mae": metrics.mean_absolute_error(true, predicted),
            "pearson": np.corrcoef(true, predicted)[0, 1],
            "spearman": np.corrcoef(rankdata(true), rankdata(predicted))[0, 1],
            "test_loss": error,
        }
    )


@pytest.mark.parametrize("shares", [[0.1, 0.7, 0.6], [0.05, 0.1, 0.5], [0.2, 0.2, 0.2]])
def test_no_constant_set_of_labels_beats_the_yardstick(shares):
    true = np.random.default_rng(0).random((40, 3)) < shares
    f1 = {
        own: metrics.f1_score(true, np.tile(own, (40, 1)), average="micro")
        for own in product([False, True], repeat=3)
    }
    found = constant_answer("multi-label", "abc", true)["commonest_labels"]
    assert found["micro_f1"] == pytest.approx(max(f1.values()))
    assert f1[tuple(name in found["labels"] for name in "abc")] == max(f1.values())


def test_a_regression_that_is_worse_than_the_mean_or_than_training_alone_is_told_so():
    result = constant_answer("regression", ["price"], np.array([1000.0, 2000.0, 6000.0]))
    result |= {"data": {"problem": "regression"}, "global_model": "bert", "r2": -0.25}
    result["clients"] = [{"id": 0, "r2": None, "r2_alone": -0.1}]
    assert shortfalls(result) == [
        "The global model (-0.250) does not beat always answering the mean, 3,000 (0.000).",
        "The global model (-0.250) does not beat client(s) 0 training alone (up to -0.100).",
    ]
    assert not shortfalls(result | {"r2": 0.01})


def test_an_error_keeps_its_digits_at_any_scale():
    assert [score_text("rmse", x) for x in (123456.7, 12.345678, 2e-5)] == [
        "123,457",
        "12.35",
        "2e-05",
    ]


def test_runs_are_ranked_only_by_a_metric_that_they_all_have():
    assert ranking_metric(["multi-label"] * 2, None, "--metric") == "micro_f1"
    assert ranking_metric(["multi-label", "single-label"], "macro_f1", "--metric") == "macro_f1"
    with pytest.raises(InputError, match="no accuracy; set --metric to one of r2"):
        ranking_metric(["regression"], "accuracy", "--metric")
    with pytest.raises(InputError, match="each kind by itself"):
        ranking_metric(["regression", "single-label"], None, "--metric")
