"""The baseline without federation."""

from typing import Any

from fedsyn import Config, Settings, Spec, Strategy
from strategies.fedavg import with_global_model


class CentralSettings(Settings):
    keep_optimizer: bool = True  # false: a fresh one each round, as a federated client has


class Central(Strategy):
    """One holder has all the rows, and trains as a client would; its model is the result."""

    settings_class = CentralSettings
    spec = Spec(setting="centralized", global_model="none")

    settings: CentralSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        model = config.clients.model_like(config.server.model)
        clients = config.clients.model_copy(update={"count": 1, "models": [model]})
        config = config.model_copy(update={"clients": clients})
        # The server solves for the head, and needs the same model to do so.
        return with_global_model(config, model.name) if clients.head == "ridge" else config

    def run_round(self, number: int) -> dict[str, float]:
        self.server.clients.sample(number).train(self.settings.keep_optimizer)
        return {}
