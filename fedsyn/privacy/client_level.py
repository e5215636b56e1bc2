"""A mean of clients' updates that hides whether any one client took part (Andrew et al., 2021)."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from fedsyn.privacy.accounting import Phase
from fedsyn.privacy.randomness import SecretStream

Update = dict[str, Tensor]

ADAPTATION_RATE = 0.2


class PrivateMean:
    """It samples, clips, adds noise and writes the ledger, so these agree.

    With a `quantile`, the clipping norm moves towards that quantile of the updates' norms. The
    count that steers it is noisy too, and the two together cost what `phase.noise` alone would.
    """

    def __init__(
        self,
        phase: Phase,
        population: int,
        charge: Callable[[Phase], None],
        secret: SecretStream,
        clipping_norm: float,
        quantile: float | None,
    ) -> None:
        self.phase, self.population = replace(phase, steps=1), population
        self.charge, self.secret = charge, secret
        self.clipping_norm, self.quantile = clipping_norm, quantile
        self.divisor = phase.sample_rate * population  # however many clients answer
        self.count_noise = max(self.divisor / 20, phase.noise)
        shared = 0.0 if quantile is None else (2 * self.count_noise) ** -2
        self.update_noise = (phase.noise**-2 - shared) ** -0.5

    def state_dict(self) -> dict[str, float]:
        """All that a checkpoint may keep: never the secret."""
        return {"clipping_norm": self.clipping_norm}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.clipping_norm = state["clipping_norm"]

    def __call__(self, like: Update, updates_of: Callable[[list[int]], Iterable[Update]]) -> Update:
        """One round. `updates_of` is given the sampled clients, and must keep them secret."""
        self.charge(self.phase)
        bound = self.clipping_norm
        total = {name: torch.empty(tensor.shape) for name, tensor in like.items()}
        for tensor in total.values():
            self.secret.fill_normal(tensor, self.update_noise * bound)
        unclipped = torch.empty(1)  # each client adds ½ if it is not clipped, and else takes ½
        self.secret.fill_normal(unclipped, self.count_noise)

        sample = self.secret.poisson_sample(self.population, self.phase.sample_rate)
        for update in updates_of(sample.tolist()):
            norm = math.hypot(*(update[name].norm(dtype=torch.float64).item() for name in total))
            unclipped += 0.5 if norm <= bound else -0.5
            if math.isfinite(norm):
                for name, tensor in total.items():
                    tensor.add_(update[name], alpha=bound / max(norm, bound))

        if self.quantile is not None:
            share = 0.5 + unclipped.item() / self.divisor
            # Among few clients the noise dwarfs the count, and would send the norm out of range.
            self.clipping_norm *= math.exp(
                -ADAPTATION_RATE * min(max(share - self.quantile, -1), 1)
            )
        return {name: tensor.div_(self.divisor) for name, tensor in total.items()}
