"""The mean of clients' updates under client-level DP (Andrew et al., 2021)."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.mechanism import Clipper, Gaussian
from fedsyn.privacy.randomness import SecureRng

Update = dict[str, Tensor]

ADAPTATION_RATE = 0.2


class PrivateMean:
    """The Gaussian mechanism on a Poisson sample of clients.

    With a `quantile`, the clipping norm moves towards that quantile of the updates' norms. The
    count that steers it is noisy too, and the two together cost what `phase.noise` alone would.
    """

    def __init__(
        self,
        phase: Phase,
        population: int,
        charge: Callable[[Phase], None],
        rng: SecureRng,
        clipping_norm: float,
        quantile: float | None,
    ) -> None:
        self.phase, self.population = replace(phase, steps=1), population
        self.charge, self.rng = charge, rng
        self.clipping_norm, self.quantile = clipping_norm, quantile
        self.expected_clients = phase.sample_rate * population  # however many clients answer
        self.count_noise = max(self.expected_clients / 20, phase.noise)
        shared = 0.0 if quantile is None else (2 * self.count_noise) ** -2
        self.update_noise = (phase.noise**-2 - shared) ** -0.5

    def state_dict(self) -> dict[str, float]:
        """A checkpoint must never hold the state of the random generator."""
        return {"clipping_norm": self.clipping_norm}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.clipping_norm = state["clipping_norm"]

    def __call__(self, like: Update, updates_of: Callable[[list[int]], Iterable[Update]]) -> Update:
        """Run one round. `updates_of` receives the sampled clients, and must keep them secret."""
        # The count is one more entry of the sum, scaled so that the updates' noise suits it too.
        clipping = Clipper(self.clipping_norm)
        scale = (self.quantile is not None) * self.update_noise * clipping.norm / self.count_noise

        def add_up(sample: np.ndarray, _: Clipper) -> list[Tensor]:
            totals = {name: torch.zeros(tensor.shape) for name, tensor in like.items()}
            unclipped = torch.zeros(1)  # each client adds ½ if it is not clipped, and −½ if it is
            for update in updates_of(sample.tolist()):
                norm = torch.stack([update[name].norm(dtype=torch.float64) for name in like]).norm()
                unclipped += scale * (0.5 if norm <= clipping.norm else -0.5)
                for name, total in totals.items() if norm.isfinite() else ():
                    total.add_(update[name], alpha=clipping.factors(norm).item())
            return [unclipped, *totals.values()]

        mechanism = Gaussian(Clipper(math.hypot(clipping.norm, scale / 2)), self.charge, self.rng)
        ((unclipped, *totals),) = mechanism.steps(self.phase, self.population, add_up)
        if self.quantile is not None:
            fraction = 0.5 + unclipped.item() / scale / self.expected_clients
            # Among few clients the noise dwarfs the count, and would send the norm out of range.
            self.clipping_norm *= math.exp(
                -ADAPTATION_RATE * min(max(fraction - self.quantile, -1), 1)
            )
        return {
            name: total.div_(self.expected_clients)
            for name, total in zip(like, totals, strict=True)
        }
