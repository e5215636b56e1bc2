"""FedSTG, from "LLM-Driven Synthetic Text Generation for Privacy-Preserving Federated Learning".

docs/strategies.md lists where this departs from the authors' script, and why.
"""

import torch
from torch import Tensor

from fedsyn import Server, Settings, Strategy
from fedsyn.config.schema import Count, Positive, Whole
from fedsyn.federation.cohort import Cohort
from fedsyn.generation.generator import labels_of
from fedsyn.training.objectives import Distillation


class FedSTGSettings(Settings):
    temperature: Positive = 1.0
    texts_per_exchange: Count = 4096  # the paper's is 16
    passes: Count = 1
    client_passes: Whole | None = None  # unset: as many as the global model's
    reward_texts: Whole | None = None  # of each exchange; unset: all of them


class FedSTG(Strategy):
    """Clients score synthetic texts; their logits teach every model and reward the generator."""

    settings_class = FedSTGSettings
    uses_generator = True
    trains_generator = True
    needs_only_sums = True

    server: Server
    settings: FedSTGSettings

    def run_round(self, number: int) -> dict[str, float]:
        cohort = self.server.clients.sample(number)
        cohort.train()
        total, size = self.server.config.generator.texts_per_round, self.settings.texts_per_exchange
        exchanges = [
            self._exchange(cohort, min(size, total - done)) for done in range(0, total, size)
        ]
        return {"reward": torch.cat(exchanges).mean().item()}

    def _exchange(self, cohort: Cohort, count: int) -> Tensor:
        """Generate, score, reward and distil `count` texts; return their rewards."""
        server, settings = self.server, self.settings
        samples = server.generate(count)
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
