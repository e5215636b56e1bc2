"""What a kind of problem decides: its targets, its loss, its metrics and its decoding."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fedsyn.config.schema import MAIN_METRICS, ProblemName

Scores = dict[str, float]

CALIBRATION_BINS = 15


class Problem(ABC):
    """`logits` are a model's outputs, [rows, outputs], and `labels` are as in `Examples`."""

    name: ClassVar[ProblemName]
    problem_type: ClassVar[str]  # transformers' name for it

    @property
    def metric(self) -> str:
        """The score that leads results and ranks models. Higher is better."""
        return MAIN_METRICS[self.name]

    @abstractmethod
    def targets(self, labels: Tensor, outputs: int) -> Tensor:
        """Return what `expected` would be for a perfect model."""

    @abstractmethod
    def expected(self, logits: Tensor) -> Tensor:
        """Return the model's estimate of the targets."""

    @abstractmethod
    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each row's loss."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.losses(logits, labels).mean()

    @abstractmethod
    def divergence(self, logits: Tensor, teacher: Tensor) -> Tensor:
        """Return the mean distillation loss towards a teacher's logits."""

    def canonical(self, logits: Tensor) -> Tensor:
        """Remove from the logits whatever changes no prediction, so that two models compare."""
        return logits

    def outputs(self, logits: Tensor) -> Tensor:
        """Return what users read: probabilities, or values in the label's own units."""
        return self.expected(logits)

    @abstractmethod
    def decode(self, logits: Tensor) -> Tensor:
        """Return the predicted labels."""

    @abstractmethod
    def scores(self, logits: Tensor, labels: np.ndarray) -> Scores:
        """Score the logits. scikit-learn is imported only here, since that is slow."""

    def describe(self, config: Any) -> None:
        """Write it into a model's config, for `saved_problem` and for users of transformers."""
        config.problem_type = self.problem_type


def calibration_error(confidence: Tensor, right: Tensor) -> float:
    """The expected calibration error, in bins of equal width."""
    bins = ((confidence * CALIBRATION_BINS).ceil().long() - 1).clamp(0, CALIBRATION_BINS - 1)
    return bins.bincount(confidence - right.double()).abs().sum().item() / len(right)
