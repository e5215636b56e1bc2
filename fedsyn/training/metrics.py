"""A classifier's metrics on a task's test sets. scikit-learn is imported lazily, as it is slow."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F

from fedsyn.data.examples import Examples
from fedsyn.models.classifier import Classifier
from fedsyn.models.tokens import Inputs

Scores = dict[str, float]

CALIBRATION_BINS = 15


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


def log_odds(logits: torch.Tensor) -> torch.Tensor:
    """Each label's log-odds, which keep their order where probabilities would round to 1."""
    best = logits.argmax(1, keepdim=True)
    others = logits.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    log_probs = logits.log_softmax(1)
    odds = log_probs - torch.log1p(-log_probs.exp())
    return odds.scatter(1, best, logits.gather(1, best) - others)


def calibration_error(logits: torch.Tensor, true: torch.Tensor) -> float:
    """The expected calibration error of the highest probability, in bins of equal width."""
    confidence, predicted = logits.softmax(1).max(1)
    bins = ((confidence * CALIBRATION_BINS).ceil().long() - 1).clamp(0, CALIBRATION_BINS - 1)
    return bins.bincount(confidence - (predicted == true).double()).abs().sum().item() / len(true)


def scores_of(logits: torch.Tensor, labels: np.ndarray) -> Scores:
    logits, true = logits.double(), torch.from_numpy(labels)
    scores = score(logits.argmax(1).numpy(), labels, logits.shape[1])
    scores |= ranking_scores(log_odds(logits).numpy(), labels)
    scores["test_loss"] = F.cross_entropy(logits, true).item()
    return scores | {"calibration_error": calibration_error(logits, true)}


class Evaluator:
    """A task's test sets, tokenized once for all the models that share a tokenizer."""

    def __init__(self, tests: Mapping[str, Examples], classifier: Classifier) -> None:
        self._sets: dict[str, tuple[Inputs, np.ndarray]] = {
            suffix: (classifier.tokenize(test.inputs), test.labels)
            for suffix, test in tests.items()
        }

    def __call__(self, classifier: Classifier) -> Scores:
        scores: Scores = {}
        for suffix, (tokens, labels) in self._sets.items():
            own = scores_of(classifier.logits(tokens), labels)
            scores |= {metric + suffix: value for metric, value in own.items()}
        return scores

    @property
    def main(self) -> tuple[Inputs, np.ndarray]:
        """The main test set's tokens and labels."""
        return self._sets[""]

    def confusion(self, classifier: Classifier) -> np.ndarray:
        tokens, labels = self.main
        return confusion_of(classifier.logits(tokens).argmax(1).numpy(), labels, classifier.classes)
