"""Predicting one real value for each row."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsyn.problems.base import Problem, Scores


@dataclass(frozen=True)
class Regression(Problem):
    """Models learn (label − centre) / scale, so that prices train as well as ratings do."""

    centre: float = 0.0
    scale: float = 1.0

    name = "regression"
    problem_type = "regression"

    def targets(self, labels: Tensor, outputs: int) -> Tensor:
        return ((labels - self.centre) / self.scale).float()[:, None]

    def expected(self, logits: Tensor) -> Tensor:
        return logits

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return (logits - self.targets(labels, 1)).square()[:, 0]

    def divergence(self, logits: Tensor, teacher: Tensor) -> Tensor:
        return (logits - teacher).square().mean()

    def outputs(self, logits: Tensor) -> Tensor:
        return self.centre + self.scale * logits.double()

    def decode(self, logits: Tensor) -> Tensor:
        return self.outputs(logits)[:, 0]

    def scores(self, logits: Tensor, labels: np.ndarray) -> Scores:
        """Correlations are left out where the labels or the predictions are all equal."""
        from scipy.stats import pearsonr, spearmanr
        from sklearn.metrics import r2_score

        predicted = self.decode(logits).numpy()
        errors = torch.from_numpy(predicted - labels)
        scores = {
            "r2": float(r2_score(labels, predicted)) if len(labels) > 1 else 0.0,
            "rmse": errors.square().mean().sqrt().item(),
            "mae": errors.abs().mean().item(),
        }
        if np.ptp(labels) and np.ptp(predicted):
            scores["pearson"] = float(pearsonr(labels, predicted).statistic)
            scores["spearman"] = float(spearmanr(labels, predicted).statistic)
        return scores | {"test_loss": scores["rmse"] ** 2}
