"""Solving for the global model's head, calibrating it, and correcting it by another teacher."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedsyn.head import platt, steps
from fedsyn.head.calibration import COARSE_FACTORS, FINE_FACTORS, calibrating_factor
from fedsyn.head.ridge import Solution, Sums, random_projection
from fedsyn.models.sentence_classifier import Head, SentenceClassifier
from fedsyn.problems import MultiLabel, Regression, SingleLabel
from fedsyn.protocol.messages import Payload
from fedsyn.server import private_ridge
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
    # A target y was brought to the logit target·y + offset. With several labels, each has its own.
    target: Any = 1.0
    offset: Any = 0.0
    cardinality: float = 1.0  # the mean number of labels in a row

    def fit(self, cohort: Cohort, labels: Sequence[str]) -> None:
        row_sums, config, problem = HeadSums(cohort), cohort.clients.config, self.model.problem
        if config.dp_guarantee:
            self._fit_privately(row_sums, labels)
            return
        head, solution = self._solved(row_sums, derive_seed(config.seed, "random features"))
        if isinstance(problem, MultiLabel):
            prevalence = solution.mean.clamp(0.5 / row_sums.size, 1 - 0.5 / row_sums.size)
            head = self._with_pilot(head, prevalence.float(), solution.deviation.float())
        self._calibrate(row_sums, head, HEAD_RELEASES)

    def correct(self, cohort: Cohort, embeddings: Tensor, teacher: Tensor) -> float:
        """Move the head towards a teacher of those texts, as far as that helps on clients' rows.

        Return the teacher's weight.
        """
        row_sums, head, problem = HeadSums(cohort), self.model.head, self.model.problem
        features = head.features(embeddings)
        own, theirs = problem.canonical(head.output(features)), problem.canonical(teacher)
        if isinstance(problem, MultiLabel):  # the head knows better how common each label is
            own, theirs = own - own.mean(0), theirs - theirs.mean(0)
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

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "model"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @property
    def _figures(self) -> dict[str, Any]:
        figures = {"leverage": self.leverage, "target": self.target}
        return figures | ({"offset": self.offset} if self.offset else {})

    def _fit_privately(self, row_sums: HeadSums, labels: Sequence[str]) -> None:
        embed, problem = self.model.embedder, self.model.problem
        ordinary, left = embed([(t,) for t in ORDINARY_TEXTS]), HEAD_RELEASES
        if isinstance(problem, SingleLabel):
            names = embed([(label.replace("_", " "),) for label in labels])
            head, taken = noisy_head(row_sums, ordinary, names)
            self._calibrate(row_sums, head, left - taken)
            return
        is_real, left = isinstance(problem, Regression), left - private_ridge.RELEASES
        ridge = private_ridge.noisy_ridge(row_sums, ordinary, len(labels), is_real)
        if is_real:
            self.model.set_head(private_ridge.rescaled(row_sums, ridge, left))
        else:
            head = self._with_pilot(ridge.head, ridge.mean, ridge.output_deviation)
            self._calibrate(row_sums, head, left)

    def _solved(self, row_sums: HeadSums, seed: int) -> tuple[Head, Solution]:
        width, (outputs, count) = self.model.network.width, self.model.head.output.weight.shape
        is_real = isinstance(self.model.problem, Regression)

        def sums_of(features: int, tensors: dict[str, Tensor]) -> Sums:
            request, shapes = Payload(tensors=tensors), Sums.shapes(features, outputs, is_real)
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
        return Head.of(layers).with_output(solution.weight, solution.bias), solution

    def _with_pilot(self, head: Head, prevalence: Tensor, deviation: Tensor) -> Head:
        self.target, self.offset, self.cardinality = 1.0, 0.0, prevalence.sum().item()
        return self._scaled(head, *platt.pilot(prevalence, deviation))

    def _scaled(self, head: Head, slope: Tensor, offset: Tensor) -> Head:
        self.target = (slope * torch.tensor(self.target)).tolist()
        self.offset = (slope * torch.tensor(self.offset) + offset).tolist()
        return head.with_output(
            slope[:, None] * head.output.weight, slope * head.output.bias + offset
        )

    def _calibrate(self, row_sums: HeadSums, head: Head, releases: int) -> None:
        """Turn the head's scores into calibrated logits. A ridge regression needs nothing."""
        if isinstance(self.model.problem, SingleLabel):
            head = self._with_temperature(row_sums, head, releases)
        elif isinstance(self.model.problem, MultiLabel):
            head = self._with_platt_scaling(row_sums, head, releases)
        self.model.set_head(head)

    def _with_temperature(self, row_sums: HeadSums, head: Head, releases: int) -> Head:
        factors = COARSE_FACTORS if row_sums.cohort.noise_deviation(releases) else FINE_FACTORS
        shape, figures = [len(factors), 1], self._figures | {"factors": factors}
        step, tensors = steps.overconfidence_sum, head.state_dict()
        total = row_sums.product(step, tensors, shape, releases, **figures)[:, 0]
        factor = calibrating_factor(total * math.sqrt(len(factors)), factors)
        self.target *= factor
        return head.with_output(factor * head.output.weight, factor * head.output.bias)

    def _with_platt_scaling(self, row_sums: HeadSums, head: Head, releases: int) -> Head:
        noise, labels = row_sums.cohort.noise_deviation(releases), len(head.output.bias)
        bins = platt.COARSE_BINS if noise else platt.FINE_BINS
        norm = math.sqrt(max(1.5 * self.cardinality, 1))  # most rows' counts are shorter
        figures, shape = self._figures | {"bins": bins, "norm": norm}, [labels * len(bins) * 2, 1]
        total = row_sums.product(steps.logit_counts, head.state_dict(), shape, releases, **figures)
        counts = norm * total.float().view(labels, len(bins), 2)
        slope, offset = platt.platt_scaling(counts, bins, norm * noise)
        threshold = platt.best_threshold(counts, bins, slope, offset, norm * noise)
        return self._scaled(head, slope, offset).with_threshold(threshold)
