"""The strongest attacks on our mechanisms: each canary has a coordinate to itself."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedsyn.config.schema import PrivacyConfig
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.randomness import SecretStream
from fedsyn.privacy.release import bounded_sum, noisy_sum
from fedsyn.privacy.step import DpSgd

FAR_BEYOND_THE_BOUND = 100  # so that a step which failed to clip would show


def gradient_scores(
    privacy: PrivacyConfig, budget: Budget, included: np.ndarray, seed: int
) -> np.ndarray:
    """Each coordinate's sum over all that the real step puts out, on a client's real budget."""
    table, planted = nn.Embedding(len(included), 1), torch.from_numpy(np.flatnonzero(included))

    def losses(rows: np.ndarray) -> Tensor:
        return table(planted[rows, None])[:, 0, 0] * FAR_BEYOND_THE_BOUND * privacy.max_grad_norm

    units, lengths = list(np.arange(len(planted))[:, None]), np.ones(len(planted), dtype=np.int64)
    scores = torch.zeros(len(included), dtype=torch.float64)
    for training in range(1, budget.trainings + 1):
        step = DpSgd(privacy, budget, lambda phase: None, one_pass=True, training=training)
        for _ in step.steps(table, losses, units, lengths, seed + training):
            assert table.weight.grad is not None
            scores += table.weight.grad[:, 0]
    return scores.numpy()


def release_scores(
    privacy: PrivacyConfig, budget: Budget, included: np.ndarray, seed: int
) -> np.ndarray:
    """The same for the noisy sums that a client sends, such as votes."""
    size, secret = len(included), SecretStream(seed if privacy.reproducible else None)

    def release() -> Tensor:
        places = torch.from_numpy(np.flatnonzero(included))
        vectors = ((torch.arange(size) == place) * float(FAR_BEYOND_THE_BOUND) for place in places)
        exact, once = partial(bounded_sum, vectors, size, 1.0), replace(budget.release, steps=1)
        return noisy_sum(exact, 1.0, once, lambda phase: None, secret)

    return torch.stack([release() for _ in range(budget.release.steps)]).sum(0).numpy()
