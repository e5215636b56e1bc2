"""The Gaussian mechanism, through which every noisy release passes.

It writes the ledger, samples the units, bounds what each adds, adds the noise and rounds, so that
these always agree.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.randomness import CHUNK, SecureRng
from fedsyn.runtime import devices
from fedsyn.utils.errors import RunError

STABILITY = 0.01  # added to a norm before normalising, as a fraction of C
GRID_BITS = 10  # a release is rounded to about 2⁻¹⁰ of its noise's standard deviation


@dataclass(frozen=True)
class Clipper:
    """Scales a unit's vector to a norm of at most C, by clipping or by normalising."""

    norm: float
    normalize: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.norm < math.inf:
            raise RunError("The bound of a private sum must be a number above 0.")

    def factors(self, norms: Tensor) -> Tensor:
        if self.normalize:
            return self.norm / (norms + STABILITY * self.norm)
        return self.norm / norms.clamp(min=self.norm)


@dataclass(frozen=True)
class Share:
    """A holder's sum with a share of the noise. It may be sent only by secure aggregation."""

    multiples: Tensor  # the value is these integers times `grid`
    grid: float


@dataclass(frozen=True)
class Gaussian:
    bound: Clipper
    charge: Callable[[Phase], object]  # writes the ledger, or refuses
    rng: SecureRng

    def steps(
        self,
        phase: Phase,
        population: int,
        add_up: Callable[[np.ndarray, Clipper], Sequence[Tensor]],
    ) -> Iterator[Sequence[Tensor]]:
        """For each step, the noisy sum over a Poisson sample. Its tensors count as one vector."""
        self.charge(phase)
        totals: Sequence[Tensor] = []
        for _ in range(phase.steps):
            sample = self.rng.poisson_sample(population, phase.sample_rate)
            if totals and devices.is_accelerator(
                device := totals[0].device
            ):  # Every step has these sizes.
                self.rng.prepare_normal(sum(total.numel() for total in totals), device)
            totals = add_up(sample, self.bound)
            yield [self._noised(total, phase.noise * self.bound.norm) for total in totals]

    def sum(self, phase: Phase, add_up: Callable[[Clipper], Tensor]) -> Tensor:
        """The noisy sum over all units, at the cost of the whole phase."""
        self.charge(phase)
        return self._noised(add_up(self.bound), self._deviation(phase)).float()

    def share(self, phase: Phase, add_up: Callable[[Clipper], Tensor], holders: int) -> Share:
        """Like `sum`, but add only a share of the noise: the shares of `holders` make it whole.

        This is the distributed discrete Gaussian (Kairouz et al., 2021). The sum is not rounded
        before the noise, which would raise its sensitivity; the noise is centred on it instead.
        A total of shares then follows from the total of continuous Gaussians by post-processing
        (Peikert, 2010), so the ledger's phase covers it.
        """
        self.charge(phase)
        total, deviation = add_up(self.bound), self._deviation(phase)
        noise, grid = torch.empty(total.shape), grid_for(deviation)
        self.rng.fill_normal(noise, deviation / grid / math.sqrt(holders))
        return Share(self.rng.discrete_normal(total.double() / grid + noise), grid)

    def _deviation(self, phase: Phase) -> float:
        """k releases at a noise of σ compose to exactly one at σ/√k."""
        return phase.noise * self.bound.norm / math.sqrt(phase.steps)

    def _noised(self, total: Tensor, deviation: float) -> Tensor:
        """Add noise in place, and round, since the lowest bits would leak the exact sum."""
        grid = grid_for(deviation)
        size = max(total.numel(), 1) if devices.is_accelerator(total.device) else CHUNK
        for part in total.view(-1).split(size):
            noise = torch.empty(part.shape, device=part.device)
            self.rng.fill_normal(noise, deviation / grid)
            part.div_(grid).add_(noise).round_().mul_(grid).add_(0.0)  # which turns −0 into 0
        return total


def grid_for(deviation: float) -> float:
    """A power of two, so that scaling by it changes no digit."""
    return 2.0 ** (math.floor(math.log2(deviation)) - GRID_BITS)
