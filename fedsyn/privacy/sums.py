"""Sums over a holder's units, to which each adds no more than a bound."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fedsyn.privacy.mechanism import Clipper
from fedsyn.utils.errors import RunError

Factors = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # of embeddings and labels, row by row

ROWS_AT_ONCE = 4096


def bounded_sum(vectors: Iterable[Tensor], size: int, bound: Clipper) -> Tensor:
    total = torch.zeros(size, dtype=torch.float64)
    for vector in vectors:
        if vector.shape != (size,):
            raise RunError(f"Every vector of this private sum must have {size} entries.")
        exact = vector.detach().cpu().double()
        if exact.is_sparse:  # Entries at one place must be added up before they are squared.
            exact = exact.coalesce()
        norm = (exact.values() if exact.is_sparse else exact).norm()
        if norm.isfinite():
            total.add_(exact, alpha=bound.factors(norm).item())
    return total


def bounded_products(
    factors: Factors, rows: Tensor, labels: Tensor, units: Tensor, bound: Clipper
) -> Tensor:
    """Σ a bᵀ over each row's two factors, in float64, where no unit adds more than the bound.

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
        weights = shares[part][kept] * bound.factors(norms[kept])
        total += left[kept].T @ (weights[:, None] * right[kept])
    return total


def products(factors: Factors, rows: Tensor, labels: Tensor) -> Tensor:
    """The same sum without clipping, for a run without privacy."""
    batches = map(factors, rows.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE))
    return torch.stack([left.double().T @ right.double() for left, right in batches]).sum(0)
