"""FedProto (Tan et al., 2022).

Heterogeneous models have features of different widths. The paper gives each one more layer, of a
common width. Here that layer is a fixed random projection, so every model keeps its architecture.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn import (
    Batch,
    Config,
    Count,
    Holder,
    LocalTraining,
    NonNegative,
    Payload,
    Server,
    Settings,
    Spec,
    Strategy,
    client_step,
    with_changes,
)

NEVER = 1e4  # so far below the others is the logit of a label without a prototype
SUMS_RANGE = 1e6  # a secure sum over rows needs far more room than one of weights


class FedProtoSettings(Settings):
    weight: NonNegative = 1.0
    """The distance to the global prototypes has this weight, λ, in each client's loss."""
    width: Count = 64
    """Each prototype has this many dimensions."""


def projection(features: int, width: int) -> Tensor:
    """It is the same at all clients, and keeps the mean square of the features."""
    random = torch.Generator().manual_seed(0)
    return torch.randn(features, width, generator=random) / features**0.5


class TowardsPrototypes(LocalTraining):
    """The loss is CE(z, y) + λ·mean((f(x) − C_y)²), where a prototype C_y is known."""

    def start(self) -> None:
        model, sent = self.client.classifier, self.request.tensors
        device, features = model.compute.device, model.output_layer.weight.shape[1]
        self.prototypes = sent["prototypes"].to(device)
        self.weights = self.request.values["weight"] * sent["known"].to(device)
        self.projection = projection(features, self.prototypes.shape[1]).to(device)

    def loss(self, batch: Batch) -> Tensor:
        errors = batch.features @ self.projection - self.prototypes[batch.labels]
        return batch.losses + self.weights[batch.labels] * errors.square().mean(1)


class FedProto(Strategy):
    """Clients share their mean features for each label, and predict by the nearest such mean."""

    settings_class = FedProtoSettings
    spec = Spec(global_model="none", replies="summed-with-shared-noise", sends_features=True)
    local_training = TowardsPrototypes

    settings: FedProtoSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        return with_changes(config, federation={"secure_range": SUMS_RANGE})

    @classmethod
    def releases(cls, rounds: int, settings: Any) -> int:
        return rounds

    def __init__(self, server: Server, settings: FedProtoSettings) -> None:
        super().__init__(server, settings)
        self.prototypes = torch.zeros(len(server.labels), settings.width)
        self.known = torch.zeros(len(server.labels))

    def run_round(self, number: int) -> dict[str, float]:
        cohort, width = self.server.clients.sample(number), self.settings.width
        cohort.train_with(self._request())
        shapes = {"sums": (len(self.server.labels), width + 1)}
        total = cohort.add_up(self.label_sums, Payload({"width": width}), shapes)["sums"]
        sums, counts = total.split([width, 1], dim=1)
        # A label that noise or rounding could have made up keeps its earlier prototype.
        seen = counts[:, 0] > max(3 * cohort.noise_deviation(), 0.5)
        self.prototypes[seen], self.known[seen] = sums[seen] / counts[seen], 1.0
        if number == self.server.config.rounds and self.known.sum() > 1:
            self.server.clients.everyone().update_with(self.predict_by_distance, self._request())
        return {}

    def _request(self) -> Payload:
        tensors = {"prototypes": self.prototypes, "known": self.known}
        return Payload({"weight": self.settings.weight}, tensors)

    @client_step
    @staticmethod
    def label_sums(client: Holder, request: Payload) -> Payload:
        """Each label's row is the sum of its features, and then their count."""
        width = client.classifier.output_layer.weight.shape[1]
        matrix = projection(width, request.values["width"])

        def factors(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            counted = F.pad(features @ matrix, (0, 1), value=1.0)
            return F.one_hot(labels, len(client.labels)), counted

        return Payload(tensors={"sums": client.feature_sum(factors)})

    @client_step
    @staticmethod
    def predict_by_distance(client: Holder, request: Payload) -> Payload:
        """The nearest C has the largest f·C − ‖C‖²/2, which the output layer can compute.

        One that is frozen or has no bias, as a decoder's, cannot, and so stays as it was trained.
        """
        layer, prototypes = client.classifier.output_layer, request.tensors["prototypes"]
        offsets = torch.where(request.tensors["known"] > 0, -prototypes.square().sum(1) / 2, -NEVER)
        if layer.bias is not None and layer.weight.requires_grad:
            with torch.no_grad():
                layer.weight.copy_(prototypes @ projection(layer.in_features, len(prototypes.T)).T)
                layer.bias.copy_(offsets)
        return Payload()
