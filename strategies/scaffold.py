"""SCAFFOLD (Karimireddy et al., 2020), with clients weighted by their sizes as in FedAvg."""

from typing import Any

import torch

from fedsyn import Config, LocalTraining, Payload, Positive, Server, Settings, Sizes, Weights
from strategies.fedavg import FedAvg

CONTROL = "control."  # a control variate travels under its parameter's name, after this


class ScaffoldSettings(Settings):
    eta: Positive = 1.0
    """The server takes a step of this size along the clients' mean update."""


class CorrectedTraining(LocalTraining):
    """Each step follows g − cᵢ + c, and the next cᵢ is the mean of the gradients g.

    Under SGD that mean is the paper's option II, and unlike that formula it holds for any
    optimizer. Under DP-SGD each g is already clipped and noisy, so cᵢ costs no more ε.
    """

    def start(self) -> None:
        model, sent = self.client.classifier, self.request.tensors
        x, device = model.trained(), model.compute.device
        model.load_trained({name: sent[name] for name in x})
        self.control = {n: self.client.state.get(n, torch.zeros_like(x[n])) for n in x}
        self.correction = {n: (sent[CONTROL + n] - self.control[n]).to(device) for n in x}
        self.total, self.steps = {n: torch.zeros_like(x[n], device=device) for n in x}, 0

    def correct_gradients(self, parameters: dict[str, Any]) -> None:
        self.steps += 1
        for name, parameter in parameters.items():
            self.total[name] += parameter.grad
            parameter.grad += self.correction[name]

    def finish(self) -> Payload:
        means = {name: total.cpu() / self.steps for name, total in self.total.items()}
        new = means if self.steps else self.control  # a client whose ε is used up takes no step
        self.client.state.update(new)
        changes = {CONTROL + name: new[name] - self.control[name] for name in new}
        return Payload(tensors=self.client.classifier.trained() | changes)


class Scaffold(FedAvg):
    """FedAvg, with control variates that correct each client's drift."""

    settings_class = ScaffoldSettings
    local_training = CorrectedTraining

    settings: ScaffoldSettings

    @classmethod
    def traffic(cls, config: Config, settings: Settings, sizes: Sizes) -> tuple[float, float]:
        return 2 * config.rounds * sizes.weights, 2 * config.rounds * sizes.weights

    def __init__(self, server: Server, settings: ScaffoldSettings) -> None:
        super().__init__(server, settings)
        weights = server.model.trained().items()
        self.control: Weights = {CONTROL + name: torch.zeros_like(x) for name, x in weights}

    def run_round(self, number: int) -> dict[str, float]:
        clients, x = self.server.clients, self.server.model.trained()
        cohort, sent = clients.sample(number), x | self.control
        shapes = {name: tensor.shape for name, tensor in sent.items()}
        mean = cohort.average_with(Payload(tensors=sent), shapes, start=x)
        if mean:
            step = self.settings.eta
            self.server.model.load_trained({n: x[n].lerp(mean[n], step) for n in x})
            replied = sum(map(clients.weight_of, cohort.summed))
            fraction = replied / sum(map(clients.weight_of, clients.active))
            self.control = {n: c + fraction * mean[n] for n, c in self.control.items()}
        return {}
