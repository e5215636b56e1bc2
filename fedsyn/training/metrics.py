"""How well a classifier does on a task's test sets."""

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
    """Counts by [true label, predicted label]."""
    return np.bincount(true * classes + predicted, minlength=classes**2).reshape(classes, classes)


def score(predicted: np.ndarray, true: np.ndarray, classes: int) -> Scores:
    """F1 is the second label's with two classes, as in GLUE, and the macro average with more."""
    counts = confusion_of(predicted, true, classes)
    hits, mentions = counts.diagonal(), counts.sum(0) + counts.sum(1)
    f1 = 2 * hits / np.maximum(mentions, 1)
    macro = float(f1[mentions > 0].mean())
    return {
        "accuracy": float(hits.sum() / len(true)),
        "f1": float(f1[1]) if classes == 2 else macro,
        "macro_f1": macro,
    }


def ranking_scores(odds: np.ndarray, true: np.ndarray) -> Scores:
    """Of the second label or, with more, the mean of each against the rest; none for one class.

    `odds` [rows, labels] may be anything that rises with the probability.
    """
    if len(present := np.unique(true)) < 2:
        return {}
    areas = [_areas(odds[:, y], true == y) for y in ([1] if odds.shape[1] == 2 else present)]
    return dict(zip(("auroc", "auprc"), np.mean(areas, axis=0).clip(0, 1).tolist(), strict=True))


def log_odds(logits: torch.Tensor) -> torch.Tensor:
    """Of each label. Probabilities near 1 would round to the same number, and lose their order."""
    best = logits.argmax(1, keepdim=True)
    others = logits.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    shares = logits.log_softmax(1)
    odds = shares - torch.log1p(-shares.exp())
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


def _areas(odds: np.ndarray, is_it: np.ndarray) -> tuple[float, float]:
    """Under the ROC curve, and the average precision. Ties share a threshold."""
    level = np.unique(-odds, return_inverse=True)[1]
    hits, misses = (np.bincount(level, own) for own in (is_it, ~is_it))
    found, recall = hits.cumsum(), hits / hits.sum()
    roc = (misses * (found - hits / 2)).sum() / (hits.sum() * misses.sum())
    return roc, (recall * found / (found + misses.cumsum())).sum()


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
        """On the main test set."""
        tokens, labels = self.main
        return confusion_of(classifier.logits(tokens).argmax(1).numpy(), labels, classifier.classes)
