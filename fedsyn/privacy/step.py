"""The one DP-SGD step: the Gaussian mechanism on a sum of clipped gradients."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedsyn.config.schema import PrivacyConfig
from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.budget import Budget
from fedsyn.privacy.clipping import (
    GhostClipping,
    Losses,
    MicrobatchClipping,
    Projections,
    Totals,
    Unit,
    Windows,
    trainable,
    window_totals,
    windows_in,
)
from fedsyn.privacy.mechanism import Clipper, Gaussian
from fedsyn.privacy.projection import Projection
from fedsyn.privacy.randomness import SecureRng
from fedsyn.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from fedsyn.utils.seeds import derive_seed

# Ghost clipping's cost grows with the square of a unit's tokens, so longer documents do without.
MAX_GHOST_TOKENS = 1024


@dataclass(frozen=True)
class DpSgd:
    settings: PrivacyConfig
    budget: Budget
    charge: Callable[[Phase], object]  # writes the ledger, or refuses
    ghost_clipping: bool
    training: int = 1  # which of the budget's this is, since the noise may decay
    process_group: ProcessGroup = SINGLE_PROCESS

    def steps(
        self,
        network: nn.Module,
        losses: Losses,
        units: Sequence[Unit],
        lengths: np.ndarray,
        seed: int,
        windows: Windows = None,
    ) -> Generator[None, None, None]:
        """Before each yield, every trainable parameter's `.grad` is set to a private gradient.

        `lengths` and `windows` are the rows' sizes in tokens and in windows. Secrets follow from
        `seed` only if the run is reproducible.
        """
        settings, process_group = self.settings, self.process_group
        rng = SecureRng(seed if settings.reproducible else None)
        masks = SecureRng(derive_seed(seed, process_group.rank) if settings.reproducible else None)
        public = torch.Generator().manual_seed(derive_seed(seed, "projection"))
        parameters = trainable(network)
        bound = Clipper(settings.max_grad_norm, settings.clipping == "normalize")
        totals: Totals = {}
        projections: Projections = {}

        def add_up(drawn: np.ndarray | None, bound: Clipper) -> list[Tensor]:
            projections.update(_projections(parameters, settings.projection, public))
            for p in parameters:
                totals[p] = (totals[p] if p in totals else _like(p, projections.get(p))).zero_()
            sample = [units[unit] for unit in process_group.shard(process_group.broadcast(drawn))]
            self._add_clipped(
                totals, bound, projections, network, losses, sample, lengths, windows, masks
            )
            process_group.all_reduce(totals.values())
            return list(totals.values())

        try:
            for phase in self.budget.phases(self.training):
                for sums in (
                    Gaussian(bound, self.charge, rng).steps(phase, len(units), add_up)
                    if process_group.is_main
                    else (add_up(None, bound) for _ in range(phase.steps))
                ):
                    process_group.broadcast_tensors(sums)
                    for parameter, total in zip(parameters, sums, strict=True):
                        mean = total.div_(self.budget.expected_batch_size)
                        parameter.grad = projections[parameter].back(mean) if projections else mean
                    yield
        finally:
            network.zero_grad()
            torch.manual_seed(seed)  # nothing that follows may reveal a secret seed

    def _add_clipped(
        self,
        totals: Totals,
        bound: Clipper,
        projections: Projections,
        network: nn.Module,
        losses: Losses,
        sample: Sequence[Unit],
        lengths: np.ndarray,
        windows: Windows,
        masks: SecureRng,
    ) -> None:
        most, whole = self.settings.physical_batch_size, self.settings.gradients == "per-example"
        slowly = MicrobatchClipping(bound, most, projections, windows)
        quickly = GhostClipping(network, bound, whole, projections, windows)
        short: list[Unit] = []
        long: list[Unit] = []
        for unit in sample:
            is_long = windows is not None and windows[unit].max() > 1
            (long if is_long and lengths[unit].sum() > MAX_GHOST_TOKENS else short).append(unit)
        for units, by_ghost in ((short, self.ghost_clipping), (long, False)):
            for batch in physical_batches(units, lengths, most, _tokens_per_pass(network), windows):
                # With known dropout masks or views, one more unit would shift every gradient.
                torch.manual_seed(masks.seed())
                fits = windows_in(batch[0], windows).sum() <= most
                (quickly if by_ghost and fits else slowly).add(totals, losses, batch)


def _projections(
    parameters: Sequence[Tensor], kept: float | None, random: torch.Generator
) -> Projections:
    """Draw new ones at every step, since a fixed one would confine training to one subspace."""
    return {p: Projection(p, kept, random) for p in parameters} if kept else {}


def _like(parameter: Tensor, projection: Projection | None) -> Tensor:
    return parameter.new_empty(projection.kept.shape if projection else parameter.shape)


def physical_batches(
    units: Sequence[Unit],
    lengths: np.ndarray,
    most_rows: int,
    most_padding: int,
    windows: Windows = None,
) -> Iterator[list[Unit]]:
    """Group whole units of similar shape into `most_rows` windows, unless one alone has more."""
    if not units:
        return
    rows, counts = np.concatenate(units), np.array([len(unit) for unit in units])
    window_lengths = -(-lengths[rows] // windows_in(rows, windows))
    widths = np.maximum.reduceat(window_lengths, counts.cumsum() - counts)
    sizes = window_totals(units, windows)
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
    """Estimate the cost of one more pass in tokens, so that padding never costs more."""
    if not next(network.parameters()).is_cpu:
        return 8192
    return max(40, 1_400_000_000 // sum(p.numel() for p in network.parameters()))
