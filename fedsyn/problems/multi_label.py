"""Classification with any number of labels for each row, each of which has its own sigmoid."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.problems.base import Problem, Scores, calibration_error


@dataclass(frozen=True)
class MultiLabel(Problem):
    # A label is predicted above this probability. The best threshold for calibrated probabilities
    # is half the F1 that they reach (Lipton et al., 2014), so one half is always too high.
    threshold: float = 0.3

    name = "multi-label"
    problem_type = "multi_label_classification"

    def targets(self, labels: Tensor, outputs: int) -> Tensor:
        return labels.float()

    def expected(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        each = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
        return each.sum(-1)

    def divergence(self, logits: Tensor, teacher: Tensor) -> Tensor:
        soft = teacher.sigmoid()
        return self.loss(logits, soft) - self.loss(teacher, soft)

    def decode(self, logits: Tensor) -> Tensor:
        return logits.double().sigmoid() > self.threshold

    def scores(self, logits: Tensor, labels: np.ndarray) -> Scores:
        """Macro averages leave out the labels that no row has and, for F1, none is given."""
        from sklearn.metrics import average_precision_score, f1_score

        logits, true = logits.double(), torch.from_numpy(labels)
        predicted, odds, occurs = self.decode(logits).numpy(), logits.numpy(), labels.any(0)
        by_label = f1_score(labels, predicted, average=None, zero_division=0)
        counted = occurs | predicted.any(0)
        scores = {
            "micro_f1": f1_score(labels, predicted, average="micro", zero_division=0),
            "macro_f1": by_label[counted].sum() / max(counted.sum(), 1),
            "accuracy": (predicted == labels).all(1).mean(),
        }
        if occurs.any():
            areas = [
                average_precision_score(labels[:, y], odds[:, y]) for y in np.flatnonzero(occurs)
            ]
            scores["micro_ap"] = min(average_precision_score(labels.ravel(), odds.ravel()), 1)
            scores["macro_ap"] = min(np.mean(areas), 1)
        return {name: float(value) for name, value in scores.items()} | {
            "test_loss": self.loss(logits, true).item(),
            "calibration_error": calibration_error(logits.sigmoid().flatten(), true.flatten()),
        }

    def describe(self, config: Any) -> None:
        super().describe(config)
        config.threshold = self.threshold
