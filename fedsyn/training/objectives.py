"""The losses with which a classifier is trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.models.classifier import Classifier
from fedsyn.models.language import LanguageModel
from fedsyn.problems import SINGLE_LABEL, Problem
from fedsyn.runtime.arithmetic import to_device


def agreement(logits: Tensor) -> Tensor:
    """Return 2·softmax(z) − 1 for each label: from −1 where the logits rule it out, to 1."""
    return 2 * logits.softmax(-1) - 1


def balanced_mean(logits: Tensor, labels: Tensor) -> Tensor:
    """Average over the rows, with equal weight for every label that occurs."""
    return torch.stack([logits[labels == y].mean(0) for y in labels.unique()]).mean(0)


class Objective(Protocol):
    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        """The mean loss of `logits`, which are the model's output for these rows of its texts."""


@dataclass(frozen=True)
class _Loss:
    problem: Problem = field(default=SINGLE_LABEL, kw_only=True)


@dataclass(frozen=True)
class Supervised(_Loss):
    """The problem's loss on labels, which for one label is the cross-entropy CE(z, y)."""

    labels: Tensor

    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return self.problem.loss(logits, to_device(self.labels[rows], logits.device))

    def per_row(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return self.problem.losses(logits, to_device(self.labels[rows], logits.device))


@dataclass(frozen=True)
class Weighted(Supervised):
    """CE(z, y) times the weight of y. A batch's sum of weights would tie its rows together."""

    weights: Tensor

    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return self.per_row(logits, rows).mean()

    def per_row(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        own = to_device(self.weights[self.labels[rows]], logits.device)
        return own * super().per_row(logits, rows)


class OwnLoss:
    """The loss of a language model, whose one output is that loss."""

    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return logits.mean()

    def per_row(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return logits[:, 0]


def objective_of(
    model: Classifier,
    labels: Tensor,
    weights: str | Mapping[str, float] | None = None,
    names: Sequence[str] = (),
) -> Supervised | OwnLoss:
    """Return the loss on a client's own rows. `weights` is `clients.class-weights`."""
    if isinstance(model, LanguageModel):
        return OwnLoss()
    if isinstance(weights, Mapping):
        return Weighted(labels, torch.tensor([weights.get(name, 1.0) for name in names]))
    if weights:  # balanced: each label that it has weighs the same, and a row 1 on average
        counts = labels.bincount(minlength=len(names))
        return Weighted(labels, len(labels) / (counts.count_nonzero() * counts.clamp(min=1)))
    return Supervised(labels, problem=model.problem)


@dataclass(frozen=True)
class Distillation(_Loss):
    """FedSTG's loss: CE(z, y) + τ²·KL(softmax(teacher/τ) ‖ softmax(z/τ))."""

    labels: Tensor
    teacher: Tensor
    temperature: float

    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        divergence = Imitation(self.teacher / self.temperature)(logits / self.temperature, rows)
        return Supervised(self.labels)(logits, rows) + self.temperature**2 * divergence


@dataclass(frozen=True)
class Imitation(_Loss):
    """The problem's distillation loss, which for one label is KL(softmax(teacher) ‖ softmax(z))."""

    teacher: Tensor

    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return self.problem.divergence(logits, to_device(self.teacher[rows], logits.device))


@dataclass(frozen=True)
class AbsoluteError(_Loss):
    """The mean of |z − teacher|."""

    teacher: Tensor

    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return F.l1_loss(logits, to_device(self.teacher[rows], logits.device))


@dataclass(frozen=True)
class SquaredError(_Loss):
    """The mean of (z − teacher)², but for a shift that a softmax would ignore."""

    teacher: Tensor

    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        error = logits - to_device(self.teacher[rows], logits.device)
        return self.problem.canonical(error).square().mean()


# These can be sent to clients.
DistillationLoss = Supervised | Distillation | Imitation | AbsoluteError | SquaredError


def encode_loss(distillation: DistillationLoss) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors = {key: value for key, value in vars(distillation).items() if isinstance(value, Tensor)}
    values = {key: value for key, value in vars(distillation).items() if key not in tensors}
    del values["problem"]  # clients know it
    return {"kind": type(distillation).__name__, **values}, tensors


def decode_loss(
    values: dict[str, Any], tensors: dict[str, Tensor], problem: Problem
) -> DistillationLoss:
    kinds = {kind.__name__: kind for kind in get_args(DistillationLoss)}
    fields = {key: value for key, value in values.items() if key != "kind"}
    return kinds[values["kind"]](**fields, **tensors, problem=problem)
