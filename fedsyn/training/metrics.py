"""Accuracy, F1 and the loss."""

from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F

from fedsyn.data.examples import Examples
from fedsyn.models.classifier import Classifier
from fedsyn.models.tokens import Inputs

Scores = dict[str, float]


def score(predicted: np.ndarray, true: np.ndarray, classes: int) -> Scores:
    """F1 is the second label's with two classes, as in GLUE, and the macro average with more."""
    hits = np.bincount(true[predicted == true], minlength=classes)
    mentions = np.bincount(true, minlength=classes) + np.bincount(predicted, minlength=classes)
    f1 = 2 * hits / np.maximum(mentions, 1)
    return {
        "accuracy": float(hits.sum() / len(true)),
        "f1": float(f1[1] if classes == 2 else f1[mentions > 0].mean()),
    }


class Evaluator:
    """A task's test sets, tokenized once for all the models that share a tokenizer."""

    def __init__(self, tests: Mapping[str, Examples], classifier: Classifier) -> None:
        self._sets: dict[str, tuple[Inputs, np.ndarray]] = {
            suffix: (classifier.tokenize(test.inputs), test.labels)
            for suffix, test in tests.items()
        }

    def __call__(self, classifier: Classifier) -> Scores:
        scores = {}
        for suffix, (tokens, labels) in self._sets.items():
            logits = classifier.logits(tokens)
            for metric, value in score(logits.argmax(1).numpy(), labels, logits.shape[1]).items():
                scores[metric + suffix] = value
            loss = F.cross_entropy(logits.double(), torch.from_numpy(labels))
            scores[f"test_loss{suffix}"] = loss.item()
        return scores
