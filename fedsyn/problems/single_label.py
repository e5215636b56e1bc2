"""Classification with exactly one label for each row."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.problems.base import Problem, Scores, calibration_error


@dataclass(frozen=True)
class SingleLabel(Problem):
    name = "single-label"
    problem_type = "single_label_classification"

    def targets(self, labels: Tensor, outputs: int) -> Tensor:
        return F.one_hot(labels, outputs).float()

    def expected(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none")

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)

    def divergence(self, logits: Tensor, teacher: Tensor) -> Tensor:
        student, teacher = logits.log_softmax(-1), teacher.log_softmax(-1)
        return F.kl_div(student, teacher, reduction="batchmean", log_target=True)

    def canonical(self, logits: Tensor) -> Tensor:
        return logits - logits.mean(-1, keepdim=True)

    def decode(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def scores(self, logits: Tensor, labels: np.ndarray) -> Scores:
        logits, true = logits.double(), torch.from_numpy(labels)
        confidence, predicted = logits.softmax(1).max(1)
        return {
            **score(logits.argmax(1).numpy(), labels, logits.shape[1]),
            **ranking_scores(log_odds(logits).numpy(), labels),
            "test_loss": self.loss(logits, true).item(),
            "calibration_error": calibration_error(confidence, predicted == true),
        }


SINGLE_LABEL = SingleLabel()


def confusion_of(predicted: np.ndarray, true: np.ndarray, classes: int) -> np.ndarray:
    """The confusion matrix, indexed by [true label, predicted label]."""
    return np.bincount(true * classes + predicted, minlength=classes**2).reshape(classes, classes)


def score(predicted: np.ndarray, true: np.ndarray, classes: int) -> Scores:
    """F1 is the second label's with two classes, as in GLUE, and the macro average with more."""
    from sklearn.metrics import f1_score

    macro = float(f1_score(true, predicted, average="macro"))
    f1 = float(f1_score(true, predicted, zero_division=0)) if classes == 2 else macro
    return {"accuracy": float((predicted == true).mean()), "f1": f1, "macro_f1": macro}


def ranking_scores(odds: np.ndarray, true: np.ndarray) -> Scores:
    """AUROC and AUPRC: of the second label with two classes, else the one-vs-rest mean.

    `odds` [rows, labels] may be anything that rises with the probability. Labels without a row are
    left out, and a test set of one class has neither metric.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    if len(present := np.unique(true)) < 2:
        return {}
    labels = [1] if odds.shape[1] == 2 else present
    return {
        name: float(np.mean([area(true == y, odds[:, y]) for y in labels]).clip(0, 1))
        for name, area in (("auroc", roc_auc_score), ("auprc", average_precision_score))
    }


def log_odds(logits: Tensor) -> Tensor:
    """Each label's log-odds, which keep their order where probabilities would round to 1."""
    best = logits.argmax(1, keepdim=True)
    others = logits.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    log_probs = logits.log_softmax(1)
    odds = log_probs - torch.log1p(-log_probs.exp())
    return odds.scatter(1, best, logits.gather(1, best) - others)
