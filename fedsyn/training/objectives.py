"""What a classifier is trained towards."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch.nn.functional as F
from torch import Tensor


class Objective(Protocol):
    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        """The mean loss of `logits`, which are the model's output for these rows of its texts."""


@dataclass(frozen=True)
class Supervised:
    """CE(z, y)."""

    labels: Tensor

    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return F.cross_entropy(logits, self.labels[rows].to(logits.device))

    def per_row(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        return F.cross_entropy(logits, self.labels[rows].to(logits.device), reduction="none")


@dataclass(frozen=True)
class Distillation:
    """FedSTG's loss: CE(z, y) + τ²·KL(softmax(teacher/τ) ‖ softmax(z/τ))."""

    labels: Tensor
    teacher: Tensor
    temperature: float

    def __call__(self, logits: Tensor, rows: np.ndarray) -> Tensor:
        student = F.log_softmax(logits / self.temperature, dim=-1)
        teacher = F.log_softmax(self.teacher[rows].to(logits.device) / self.temperature, dim=-1)
        divergence = F.kl_div(student, teacher, reduction="batchmean", log_target=True)
        return Supervised(self.labels)(logits, rows) + self.temperature**2 * divergence
