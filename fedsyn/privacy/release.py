"""The Gaussian mechanism for a sum over a holder's units."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fedsyn.errors import RunError
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.randomness import SecretStream

Factors = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # of embeddings and labels, row by row

ROWS_AT_ONCE = 4096
GRID = 2.0**-10  # of the noise's deviation


def bounded_sum(vectors: Iterable[Tensor], size: int, bound: float) -> Tensor:
    """In float64."""
    if not 0 < bound < math.inf:
        raise RunError("The bound of a private sum must be a number above 0.")
    total = torch.zeros(size, dtype=torch.float64)
    for vector in vectors:
        if vector.shape != (size,):
            raise RunError(f"Every vector of this private sum must have {size} entries.")
        norm = (exact := vector.detach().cpu().double()).norm().item()
        if math.isfinite(norm):
            total.add_(exact, alpha=bound / max(norm, bound))
    return total


def bounded_products(factors: Factors, rows: Tensor, labels: Tensor, units: Tensor) -> Tensor:
    """Σ a bᵀ over each row's two factors, in float64, where no unit adds more than a norm of 1.

    The norm of a bᵀ is ‖a‖·‖b‖, so no product is ever built. `units` numbers each row's unit,
    which adds the mean of its rows' clipped products. `factors` sees a copy of one row at a time,
    since even a row's place in a batch changes its last digits.
    """
    shares, total = 1 / units.bincount()[units].double(), products(factors, rows[:0], labels[:0])
    for start in range(0, len(rows), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        with torch.inference_mode():
            each = map(factors, map(torch.clone, rows[part].split(1)), labels[part].split(1))
            left, right = (torch.cat(own).double() for own in zip(*each, strict=True))
        norms = left.norm(dim=1) * right.norm(dim=1)
        kept = norms.isfinite()
        weights = shares[part][kept] / norms[kept].clamp(min=1)
        total += left[kept].T @ (weights[:, None] * right[kept])
    return total


def products(factors: Factors, rows: Tensor, labels: Tensor) -> Tensor:
    """The same sum without any bound, for a run without privacy."""
    batches = map(factors, rows.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE))
    return torch.stack([left.double().T @ right.double() for left, right in batches]).sum(0)


def noisy_sum(
    exact: Callable[[], Tensor],
    bound: float,
    phase: Phase,
    charge: Callable[[Phase], None],
    secret: SecretStream,
) -> Tensor:
    """Release a float64 sum, to which no unit adds more than `bound`, at the cost of `phase`.

    k Gaussian releases at a noise of σ compose to exactly one at σ/√k, which is what this makes.
    """
    charge(phase)
    total, deviation = exact(), phase.noise * bound / math.sqrt(phase.steps)
    secret.fill_normal(noise := torch.empty(total.shape), deviation)
    # Unrounded, the last digits of the result would tell of the sum beneath the noise.
    grid = 2.0 ** math.floor(math.log2(deviation * GRID))
    return ((total + noise).div_(grid).round_().mul_(grid) + 0.0).float()
