"""A strategy's own loss on a client's rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsyn.models.classifier import Classifier
from fedsyn.training.objectives import Supervised
from fedsyn.utils.errors import RunError


@dataclass(frozen=True)
class Batch:
    """The client's model on some of its rows. Each tensor has one entry for each row."""

    logits: Tensor
    features: Tensor  # the input of the model's output layer
    labels: Tensor
    losses: Tensor  # the usual loss, with any class weights


@dataclass(frozen=True)
class CustomLoss:
    function: Callable[[Batch], Tensor]
    row_by_row: bool  # under DP-SGD, so that no row's loss can depend on another row

    def per_row(
        self,
        model: Classifier,
        inputs: dict[str, Tensor],
        usual: Supervised,
        rows: np.ndarray,
        most_windows: int | None = None,
    ) -> Tensor:
        logits, features = model.forward_with_features(inputs, most_windows)
        whole = logits, features, usual.labels[rows].to(logits.device), usual.per_row(logits, rows)
        parts = zip(*(own.split(1) for own in whole), strict=True) if self.row_by_row else [whole]
        return torch.cat([self._checked(Batch(*part)) for part in parts])

    def reads_parameters(self, model: Classifier) -> bool:
        """Ghost clipping would miss a gradient that does not pass through the batch."""
        with torch.no_grad():
            logits, features = model.forward_with_features(model.probe_batch().batch(np.arange(1)))
        each = 100 * (2 * torch.eye(model.classes, device=logits.device) - 1)
        labels = model.problem.decode(each).split(1)
        batches = (Batch(logits, features, label, logits.new_zeros(1)) for label in labels)
        return any(self._checked(batch).requires_grad for batch in batches)

    def _checked(self, batch: Batch) -> Tensor:
        if (losses := self.function(batch)).shape != batch.losses.shape:
            raise RunError("The strategy's `loss` must return one value for each row, not a mean.")
        return losses
