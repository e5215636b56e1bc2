"""FedAdam, as in Reddi et al. (2021): without the bias correction that Flower's has."""

from typing import Annotated

import torch
from pydantic import Field

from fedsyn import Positive, Server, Settings
from strategies.fedavg import FedAvg

Decay = Annotated[float, Field(ge=0, lt=1)]


class FedAdamSettings(Settings):
    eta: Positive = 1e-3
    """The server's Adam has this learning rate."""
    beta1: Decay = 0.9
    """Its first moment decays at this rate."""
    beta2: Decay = 0.99
    """Its second moment decays at this rate."""
    tau: Positive = 1e-3
    """This constant is added to the root of the second moment."""


class FedAdam(FedAvg):
    """The server takes an Adam step along the clients' mean update."""

    settings_class = FedAdamSettings
    settings: FedAdamSettings

    def __init__(self, server: Server, settings: FedAdamSettings) -> None:
        super().__init__(server, settings)
        weights = server.model.trained()
        self.first = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        self.second = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}

    def run_round(self, number: int) -> dict[str, float]:
        settings, weights = self.settings, self.server.model.trained()
        for name, mean in self.server.clients.sample(number).average_from(weights).items():
            update = mean - weights[name]
            first = self.first[name].lerp_(update, 1 - settings.beta1)
            second = self.second[name].lerp_(update.square(), 1 - settings.beta2)
            weights[name] += settings.eta * first / (second.sqrt() + settings.tau)
        self.server.model.load_trained(weights)
        return {}
