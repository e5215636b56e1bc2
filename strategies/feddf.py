"""FedDF (Lin et al., 2020)."""

import math
from collections import Counter
from typing import Any

from fedsyn import (
    PROBLEMS,
    Config,
    Count,
    Imitation,
    InputError,
    Server,
    Settings,
    Sizes,
    Spec,
    Strategy,
    with_global_model,
)


class FedDFSettings(Settings):
    passes: Count = 1
    """Each of the server's models distils for this many epochs a round."""


class FedDF(Strategy):
    """Weights are averaged within each kind of model; each mean then imitates all the clients."""

    settings_class = FedDFSettings
    spec = Spec(
        generator="public-or-frozen", sends_weights=True, replies="summed", problems=PROBLEMS
    )

    settings: FedDFSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        kinds = Counter(config.clients.model_of(id).name for id in range(config.clients.count))
        if config.federation.secure_aggregation and min(kinds.values()) < 2:
            raise InputError("Secure aggregation needs two clients of each model; add clients.")
        if config.federation.aggregation != "mean" and min(kinds.values()) < 3:
            raise InputError("Robust aggregation needs three clients of each model; add clients.")
        return with_global_model(config, config.clients.model_like(config.server.model).name)

    @classmethod
    def clients_distil(cls, settings: Any) -> bool:
        return False

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float]:
        texts = config.generator.texts_per_round
        up, down = sizes.weights + texts * sizes.logits, sizes.weights + texts * sizes.text
        return config.rounds * up, config.rounds * down

    def __init__(self, server: Server, settings: FedDFSettings) -> None:
        super().__init__(server, settings)
        self.models = {server.config.server.model: server.model}
        for model in server.config.clients.models:
            if model.name not in self.models:
                self.models[model.name] = server.new_model(model.name)

    def run_round(self, number: int) -> dict[str, float]:
        cohort = self.server.clients.sample(number)
        for name, neighbours in cohort.by_model().items():
            self.models[name].load_trained(neighbours.average_from(self.models[name].trained()))
        if texts := self.server.shared_texts():
            objective = Imitation(cohort.mean_logits(texts), problem=self.server.problem)
            for model in self.models.values():
                self.server.fit_afresh(model, texts, objective, self.settings.passes, _cosine)
        return {}


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2
