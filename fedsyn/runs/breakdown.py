"""Where a model errs: a confusion matrix, counts for each label, or each row's predicted value."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedsyn.config.schema import ProblemName
from fedsyn.runs.folder import RunFolder


def write_breakdown(
    folder: RunFolder,
    problem: ProblemName,
    names: Sequence[str],
    predicted: np.ndarray,
    true: np.ndarray,
) -> None:
    if problem == "regression":
        folder.write_values(true.tolist(), predicted.tolist())
    elif problem == "multi-label":
        folder.write_outcomes(names, label_outcomes(predicted, true).tolist())
    else:
        from fedsyn.problems.single_label import confusion_of  # a report needs no torch

        folder.write_confusion(names, confusion_of(predicted, true, len(names)).tolist())


def label_outcomes(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Count each label's true positives, false positives and false negatives, as [labels, 3]."""
    cases = predicted & true, predicted & ~true, ~predicted & true
    return np.column_stack([case.sum(0) for case in cases])


def confusion_outcomes(confusion: ArrayLike) -> np.ndarray:
    """Return the same counts from a confusion matrix."""
    counts = np.asarray(confusion)
    right = counts.diagonal()
    return np.column_stack([right, counts.sum(0) - right, counts.sum(1) - right])


def label_scores(outcomes: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return each label's rows, precision, recall and F1. An undefined score is NaN."""
    right, wrong, missed = np.asarray(outcomes).T
    rows, given = right + missed, right + wrong
    with np.errstate(invalid="ignore"):
        return rows, right / given, right / rows, 2 * right / (rows + given)
