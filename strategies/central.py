"""The baseline without federation."""

from typing import Any

from fedsyn import PROBLEMS, Config, Settings, Spec, Strategy, with_changes, with_global_model


class CentralSettings(Settings):
    keep_optimizer: bool = True
    """One optimizer lasts through all rounds."""


class Central(Strategy):
    """One data holder has all the rows, and trains as a client would."""

    settings_class = CentralSettings
    spec = Spec(setting="centralized", global_model="none", problems=PROBLEMS)

    settings: CentralSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        model = config.clients.model_like(config.server.model)
        config = with_changes(config, clients={"count": 1, "models": [model]})
        # The server solves for the head, and needs the same model to do so.
        return with_global_model(config, model.name) if config.clients.head == "ridge" else config

    def run_round(self, number: int) -> dict[str, float]:
        self.server.clients.sample(number).train(self.settings.keep_optimizer)
        return {}
