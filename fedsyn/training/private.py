"""Finding out, on a public probe batch, how a classifier's gradients can be clipped."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedsyn.config.schema import PrivacyConfig
from fedsyn.models.classifier import Classifier
from fedsyn.privacy.validate_module import ghost_clipping_problem
from fedsyn.training.objectives import objective_of


def can_ghost_clip(name: str, classifier: Classifier, privacy: PrivacyConfig) -> bool:
    exact = replace(classifier, compute=replace(classifier.compute, dtype=torch.float32))
    tokens, objective = exact.probe_batch(), objective_of(exact, torch.tensor([0, 1, 1]))

    def losses(rows: np.ndarray) -> Tensor:
        return objective.per_row(exact.forward(tokens.batch(rows)), rows)

    whole = privacy.gradients == "per-example" or bool(privacy.projection)
    obstacle = ghost_clipping_problem(exact.network, losses, whole)
    if obstacle:
        print(f"Note: {name} takes one example at a time, which is slow, since {obstacle}.")
    return not obstacle and privacy.gradients != "one-at-a-time"
