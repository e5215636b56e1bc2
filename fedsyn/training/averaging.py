"""Arithmetic on models' weights, one model at a time, so that memory does not grow with clients."""

from collections.abc import Iterable

import torch
from torch import Tensor

Weights = dict[str, Tensor]


def weighted_sum(terms: Iterable[tuple[float, Weights]]) -> Weights:
    total: Weights = {}
    for share, weights in terms:
        for name, tensor in weights.items():
            if name not in total:
                total[name] = torch.zeros_like(tensor)
            total[name].add_(tensor, alpha=share)
    return total
