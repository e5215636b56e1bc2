"""An exponential moving average of the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

STEPS = "steps"


class MovingAverage:
    """Between trainings the model is the average, and the optimizer's own weights are stored."""

    def __init__(
        self, parameters: Sequence[Tensor], decay: float, raw_weights: dict[str, Tensor]
    ) -> None:
        self.parameters, self.decay = parameters, decay
        self.means = [parameter.detach().clone() for parameter in parameters]
        self.steps = int(raw_weights.get(STEPS, 0))
        if raw_weights:
            load_raw_weights(parameters, raw_weights)

    @torch.no_grad()
    def update(self) -> None:
        self.steps += 1
        decay = min(self.decay, (1 + self.steps) / (10 + self.steps))
        torch._foreach_lerp_(self.means, list(self.parameters), 1 - decay)

    @torch.no_grad()
    def settle(self) -> dict[str, Tensor]:
        """Make the model the average, and return the raw weights."""
        raw_weights = {str(place): p.detach().clone() for place, p in enumerate(self.parameters)}
        torch._foreach_copy_(list(self.parameters), self.means)
        return raw_weights | {STEPS: torch.tensor(self.steps)}


@torch.no_grad()
def load_raw_weights(parameters: Sequence[Tensor], raw_weights: dict[str, Tensor]) -> None:
    for place, parameter in enumerate(parameters):
        parameter.copy_(raw_weights[str(place)])
