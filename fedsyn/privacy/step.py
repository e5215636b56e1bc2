"""The one DP-SGD step. It samples, clips, adds noise and writes the ledger, so these agree."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedsyn.config.schema import PrivacyConfig
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.clipping import Bound, InOnePass, Losses, OneAtATime, Unit, trainable
from fedsyn.privacy.randomness import SecretStream


@dataclass(frozen=True)
class DpSgd:
    settings: PrivacyConfig
    budget: Budget
    charge: Callable[[Phase], None]  # writes the ledger, or refuses
    one_pass: bool

    def steps(
        self,
        network: nn.Module,
        losses: Losses,
        units: Sequence[Unit],
        lengths: np.ndarray,
        seed: int,
    ) -> Generator[None, None, None]:
        """Before each yield, every trainable parameter's `.grad` is set to a private gradient.

        `lengths` are the rows' sizes in tokens. `seed` is used only if the run is reproducible.
        """
        settings, phase = self.settings, self.budget.phase
        self.charge(phase)
        secret = SecretStream(seed if settings.reproducible else None)
        bound = Bound(settings.max_grad_norm, settings.clipping == "normalize")
        slowly = OneAtATime(bound, settings.physical_batch_size)
        quickly = InOnePass(network, bound, whole=settings.gradients == "per-example")
        totals = {
            p: torch.empty_like(p, memory_format=torch.contiguous_format)
            for p in trainable(network)
        }
        padding = _tokens_per_pass(network)
        try:
            for _ in range(phase.steps):
                # The noise comes first, so that an empty batch gets it like any other.
                for total in totals.values():
                    secret.fill_normal(total, phase.noise * bound.norm)
                sample = [units[u] for u in secret.poisson_sample(len(units), phase.sample_rate)]
                for batch in physical_batches(
                    sample, lengths, settings.physical_batch_size, padding
                ):
                    # With known dropout masks, one more unit would shift every other's gradient.
                    torch.manual_seed(secret.seed())
                    fits = len(batch[0]) <= settings.physical_batch_size
                    (quickly if self.one_pass and fits else slowly).add(totals, losses, batch)
                for parameter, total in totals.items():
                    parameter.grad = total.div_(self.budget.divisor)
                yield
        finally:
            network.zero_grad()
            torch.manual_seed(seed)  # nothing that follows may reveal a secret seed


def physical_batches(
    units: Sequence[Unit], lengths: np.ndarray, most_rows: int, most_padding: int
) -> Iterator[list[Unit]]:
    """Whole units of like shape, in at most `most_rows` rows, unless one alone has more."""
    if not units:
        return
    sizes = np.array([len(unit) for unit in units])
    widths = np.maximum.reduceat(lengths[np.concatenate(units)], sizes.cumsum() - sizes)
    batch: list[Unit] = []
    height = width = padding = 0
    for index in np.lexsort((-widths, -sizes)).tolist():
        size, own_width = int(sizes[index]), int(widths[index])
        padding += height * width - size * own_width
        full = (len(batch) + 1) * height > most_rows
        if not batch or full or padding > most_padding or own_width > width:
            if batch:
                yield batch
            batch, height, width, padding = [], size, own_width, 0
        batch.append(units[index])
    yield batch


def _tokens_per_pass(network: nn.Module) -> int:
    """About as many tokens as one more pass costs, so that no more are spent on padding."""
    if not next(network.parameters()).is_cpu:
        return 8192
    return max(40, 1_400_000_000 // sum(p.numel() for p in network.parameters()))
