"""The kinds of problem: one label for each row, any number of labels, or a real value."""

from typing import Any

from fedsyn.data.examples import Task
from fedsyn.problems.base import Problem, Scores
from fedsyn.problems.multi_label import MultiLabel
from fedsyn.problems.regression import Regression
from fedsyn.problems.single_label import SINGLE_LABEL, SingleLabel

__all__ = [
    *("SINGLE_LABEL", "MultiLabel", "Problem", "Regression", "Scores", "SingleLabel"),
    *("problem_of", "saved_problem"),
]


def problem_of(task: Task) -> Problem:
    if task.bounds:
        low, high = task.bounds
        return Regression(centre=(low + high) / 2, scale=(high - low) / 2)
    return MultiLabel() if task.problem == MultiLabel.name else SINGLE_LABEL


def saved_problem(config: Any) -> Problem:
    """Read a saved model's config. A saved regression model answers in the label's own units."""
    if config.problem_type == MultiLabel.problem_type:
        return MultiLabel(getattr(config, "threshold", MultiLabel.threshold))
    return Regression() if config.problem_type == Regression.problem_type else SINGLE_LABEL
