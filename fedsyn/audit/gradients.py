"""Worst-case attacks on the mechanisms, by Dirac canaries: each has a coordinate to itself."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from fedsyn.config.schema import PrivacyConfig
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.mechanism import Clipper, Gaussian
from fedsyn.privacy.randomness import SecureRng
from fedsyn.privacy.step import DpSgd
from fedsyn.privacy.sums import bounded_sum

CANARY_SCALE = 100  # far above the clipping norm, so that a failure to clip would show


def gradient_scores(
    privacy: PrivacyConfig, budget: Budget, included: np.ndarray, seed: int
) -> np.ndarray:
    """Sum each coordinate over all noisy gradients of DP-SGD, run on a client's real budget."""
    table, planted = nn.Embedding(len(included), 1), torch.from_numpy(np.flatnonzero(included))

    def losses(rows: np.ndarray) -> Tensor:
        return table(planted[rows, None])[:, 0, 0] * CANARY_SCALE * privacy.max_grad_norm

    units, lengths = list(np.arange(len(planted))[:, None]), np.ones(len(planted), dtype=np.int64)
    scores = torch.zeros(len(included), dtype=torch.float64)
    privacy = privacy.model_copy(update={"physical_batch_size": len(included)})
    for training in range(1, budget.trainings + 1):
        step = DpSgd(privacy, budget, lambda phase: None, ghost_clipping=True, training=training)
        for _ in step.steps(table, losses, units, lengths, seed + training):
            assert table.weight.grad is not None
            scores += table.weight.grad[:, 0]
    return scores.numpy()


def release_scores(
    privacy: PrivacyConfig, budget: Budget, included: np.ndarray, seed: int, holders: int = 0
) -> np.ndarray:
    """Sum each coordinate over a client's noisy sums, whose noise `holders` may share."""
    size, rng = len(included), SecureRng(seed if privacy.reproducible else None)
    mechanism = Gaussian(Clipper(1.0), lambda phase: None, rng)
    once = replace(budget.release, steps=1)

    @cache
    def planted(bound: Clipper) -> Tensor:
        places = torch.from_numpy(np.flatnonzero(included))
        vectors = ((torch.arange(size) == place) * float(CANARY_SCALE) for place in places)
        return bounded_sum(vectors, size, bound)

    def release() -> Tensor:
        if not holders:
            return mechanism.sum(once, lambda bound: planted(bound).clone())
        shares = [mechanism.share(once, planted, holders)]
        shares += [
            mechanism.share(once, lambda _: torch.zeros(size), holders) for _ in range(holders - 1)
        ]
        return torch.stack([share.multiples * share.grid for share in shares]).sum(0)

    return torch.stack([release() for _ in range(budget.release.steps)]).sum(0).numpy()
