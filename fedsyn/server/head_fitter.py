"""Solving for the global model's head, calibrating it, and correcting it by another teacher."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsyn.head import steps
from fedsyn.head.calibration import COARSE_FACTORS, FINE_FACTORS, calibrating_factor
from fedsyn.head.ridge import Sums, random_projection
from fedsyn.models.sentence_classifier import Head, SentenceClassifier
from fedsyn.protocol.messages import Payload
from fedsyn.server.cohort import Cohort
from fedsyn.server.head_sums import HeadSums
from fedsyn.server.private_head import ORDINARY_TEXTS, noisy_head
from fedsyn.strategy import HEAD_RELEASES
from fedsyn.strategy.base import FOR_RECALIBRATING, FOR_WEIGHING
from fedsyn.utils.seeds import derive_seed

TEACHER_WEIGHTS = [0.1, 0.2, 0.35, 0.5, 0.75]
CORRECTION_PENALTY = 1.0


@dataclass
class HeadFitter:
    """It sets the model's head. Its own figures say how that head treats the rows that it fits."""

    model: SentenceClassifier
    penalty: float = 0.0
    leverage: float = 0.0
    target: float = 1.0  # the logit to which a row's label was brought

    def fit(self, cohort: Cohort, labels: Sequence[str]) -> None:
        row_sums, config, embed = HeadSums(cohort), cohort.clients.config, self.model.embedder
        if config.dp_guarantee:
            names = [(label.replace("_", " "),) for label in labels]
            head, taken = noisy_head(row_sums, embed([(t,) for t in ORDINARY_TEXTS]), embed(names))
        else:
            head, taken = self._solved(row_sums, derive_seed(config.seed, "random features")), 0
        self._calibrate(row_sums, head, HEAD_RELEASES - taken)

    def correct(self, cohort: Cohort, embeddings: Tensor, teacher: Tensor) -> float:
        """Move the head towards a teacher of those texts, as far as that helps on clients' rows.

        Return the teacher's weight.
        """
        row_sums, head = HeadSums(cohort), self.model.head
        features = head.features(embeddings)
        own, theirs = (z - z.mean(1, keepdim=True) for z in (head.output(features), teacher))
        theirs = theirs * own.norm() / theirs.norm().clamp(min=1e-6)
        correction = Sums.of([(features, theirs - own)]).solve(CORRECTION_PENALTY)
        weight, bias = correction.weight.float().contiguous(), correction.bias.float()
        tensors = head.state_dict() | {"correction.weight": weight, "correction.bias": bias}
        shape, figures = [len(TEACHER_WEIGHTS), 1], self._figures | {"weights": TEACHER_WEIGHTS}
        gains = row_sums.product(steps.brier_gains, tensors, shape, FOR_WEIGHING, **figures)
        if gains.max() <= 3 * row_sums.cohort.noise_deviation(FOR_WEIGHING):
            return 0.0
        share, output = TEACHER_WEIGHTS[int(gains.argmax())], head.output
        head = head.with_output(output.weight + share * weight, output.bias + share * bias)
        self._calibrate(row_sums, head, FOR_RECALIBRATING)
        return share

    def score_alone(self, cohort: Cohort, embeddings: Tensor, labels: Tensor) -> None:
        """Have each client solve for a head from its own rows, and score it on those test rows."""
        tensors = self.model.head.state_dict() | {"embeddings": embeddings, "labels": labels}
        cohort.score_alone(steps.score_alone, Payload({"penalty": self.penalty}, tensors))

    def state_dict(self) -> dict[str, float]:
        return self._figures | {"penalty": self.penalty}

    def load_state_dict(self, state: dict[str, float]) -> None:
        vars(self).update(state)

    @property
    def _figures(self) -> dict[str, float]:
        return {"leverage": self.leverage, "target": self.target}

    def _solved(self, row_sums: HeadSums, seed: int) -> Head:
        width, (classes, count) = self.model.network.width, self.model.head.output.weight.shape

        def sums_of(features: int, tensors: dict[str, Tensor]) -> Sums:
            request, shapes = Payload(tensors=tensors), Sums.shapes(features, classes)
            return Sums.unpacked(row_sums.tensors(steps.ridge_sums, request, shapes))

        linear = sums_of(width, {})
        layers = {
            "centre.weight": torch.eye(width),
            "centre.bias": -linear.mean.float(),
            "expand.weight": random_projection(linear, count, seed),
            "expand.bias": torch.zeros(count),
        }
        solution = sums_of(count, layers).best()
        self.penalty, self.leverage, self.target = solution.penalty, solution.leverage, 1.0
        return Head.of(layers).with_output(solution.weight, solution.bias)

    def _calibrate(self, row_sums: HeadSums, head: Head, releases: int) -> None:
        factors = COARSE_FACTORS if row_sums.cohort.noise_deviation(releases) else FINE_FACTORS
        shape, figures = [len(factors), 1], self._figures | {"factors": factors}
        step, tensors = steps.overconfidence_sum, head.state_dict()
        total = row_sums.product(step, tensors, shape, releases, **figures)[:, 0]
        factor = calibrating_factor(total * math.sqrt(len(factors)), factors)
        self.target *= factor
        self.model.set_head(
            head.with_output(factor * head.output.weight, factor * head.output.bias)
        )
