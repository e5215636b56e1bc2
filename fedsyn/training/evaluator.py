"""Scoring a classifier on a task's test sets."""

from collections.abc import Mapping

import numpy as np

from fedsyn.data.examples import Examples
from fedsyn.models.classifier import Classifier
from fedsyn.models.tokens import Inputs
from fedsyn.problems import Scores


class Evaluator:
    """A task's test sets, tokenized once for all the models that share a tokenizer."""

    def __init__(self, tests: Mapping[str, Examples], classifier: Classifier) -> None:
        self._sets: dict[str, tuple[Inputs, np.ndarray]] = {
            suffix: (classifier.tokenize(test.inputs), test.labels)
            for suffix, test in tests.items()
        }
        self.last_answers: tuple[np.ndarray, np.ndarray] | None = None  # from the last scoring

    def __call__(self, classifier: Classifier) -> Scores:
        scores: Scores = {}
        for suffix, (tokens, labels) in self._sets.items():
            logits = classifier.logits(tokens)
            own = classifier.problem.scores(logits, labels)
            if not suffix:
                self.last_answers = classifier.problem.decode(logits).numpy(), labels
            scores |= {metric + suffix: value for metric, value in own.items()}
        return scores

    @property
    def main(self) -> tuple[Inputs, np.ndarray]:
        """The main test set's tokens and labels."""
        return self._sets[""]

    def answers(self, classifier: Classifier) -> tuple[np.ndarray, np.ndarray]:
        """Return the predicted and the true labels of the main test set."""
        tokens, labels = self.main
        return classifier.problem.decode(classifier.logits(tokens)).numpy(), labels
