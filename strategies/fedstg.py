"""FedSTG, from "LLM-Driven Synthetic Text Generation for Privacy-Preserving Federated Learning".

docs/strategies.md lists where this departs from the authors' script, and why.
"""

from typing import Any

import torch
from torch import Tensor

from fedsyn import (
    Cohort,
    Config,
    Count,
    Distillation,
    NonNegativeInt,
    Positive,
    Sample,
    Server,
    Settings,
    Sizes,
    Spec,
    Strategy,
    labels_of,
)


class FedSTGSettings(Settings):
    temperature: Positive = 1.0
    """Distillation softens the logits by this temperature, τ."""
    texts_per_exchange: Count = 4096
    """This many texts are generated, scored and distilled together; the paper takes 16."""
    passes: Count = 1
    """The global model distils each exchange for this many epochs."""
    client_passes: NonNegativeInt | None = None
    """Clients distil for this many epochs, or else for `passes`."""
    reward_texts: NonNegativeInt | None = None
    """This many of an exchange's texts train the generator, or else all; 0 freezes it."""


class FedSTG(Strategy):
    """Clients score synthetic texts; their logits teach every model and reward the generator."""

    settings_class = FedSTGSettings
    spec = Spec(generator="trained", replies="summed")

    server: Server
    settings: FedSTGSettings

    @classmethod
    def clients_distil(cls, settings: Any) -> bool:
        return bool(settings.client_passes != 0)

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float]:
        texts = config.rounds * config.generator.texts_per_round
        distillation = 0 if settings.client_passes == 0 else 2 * sizes.logits
        return texts * sizes.logits, texts * (sizes.text + distillation)

    def run_round(self, number: int) -> dict[str, float]:
        server, size = self.server, self.settings.texts_per_exchange
        cohort, total = server.clients.sample(number), server.config.generator.texts_per_round
        first, *later = (min(size, total - done) for done in range(0, total, size))
        rewards = [self._exchange(cohort, cohort.train_during(lambda: server.generate(first)))]
        rewards += [self._exchange(cohort, server.generate(count)) for count in later]
        return {"reward": torch.cat(rewards).mean().item()}

    def _exchange(self, cohort: Cohort, samples: list[Sample]) -> Tensor:
        """Score, reward and distil those texts; return their rewards."""
        server, settings = self.server, self.settings
        if not samples:
            return torch.empty(0)
        texts, labels = [sample.text for sample in samples], labels_of(samples)

        ensemble, agreement = cohort.consensus(texts)
        rewards = agreement[range(len(texts)), labels]
        server.record_texts(samples, reward=rewards)

        server.reinforce(samples[: settings.reward_texts], rewards[: settings.reward_texts])
        objective = Distillation(labels, ensemble, settings.temperature)
        server.fit(texts, objective, settings.passes)
        client_passes = (
            settings.passes if settings.client_passes is None else settings.client_passes
        )
        if client_passes:
            cohort.distil(texts, objective, client_passes)
        return rewards
