"""The Gaussian mechanism for a sum over a holder's units."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fedsyn.errors import RunError
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.randomness import SecretStream


def bounded_sum(vectors: Iterable[Tensor], size: int, bound: float) -> Tensor:
    if not 0 < bound < math.inf:
        raise RunError("The bound of a private sum must be a number above 0.")
    total = torch.zeros(size, dtype=torch.float64)
    for vector in vectors:
        if vector.shape != (size,):
            raise RunError(f"Every vector of this private sum must have {size} entries.")
        norm = (exact := vector.detach().cpu().double()).norm().item()
        if math.isfinite(norm):
            total.add_(exact, alpha=bound / max(norm, bound))
    return total.float()


def noisy_sum(
    vectors: Iterable[Tensor],
    size: int,
    bound: float,
    noise: float,
    charge: Callable[[Phase], None],
    secret: SecretStream,
) -> Tensor:
    charge(Phase(sample_rate=1.0, noise=noise, steps=1))
    total = torch.empty(size)
    secret.fill_normal(total, noise * bound)
    return total + bounded_sum(vectors, size, bound)
