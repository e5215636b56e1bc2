"""FedAvg (McMahan et al., 2017)."""

from typing import Any

from fedsyn import Config, InputError, Spec, Strategy
from fedsyn.config.schema import ServerConfig, TrainingConfig
from fedsyn.config.validate import validate
from fedsyn.utils.errors import listing


class FedAvg(Strategy):
    """Clients train the global model on their rows; it becomes their mean, weighted by size."""

    spec = Spec(sends_weights=True, replies="summed-with-shared-noise")

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        names = list(dict.fromkeys(model.name for model in config.clients.models))
        if len(names) > 1:
            raise InputError(
                f"{config.strategy.name} averages weights, but the clients have unlike models "
                f"({listing(names)}). Give them one, or choose fedstg, fedmd or feddf."
            )
        return with_global_model(config, names[0])

    def run_round(self, number: int) -> dict[str, float]:
        model = self.server.model
        model.load_trained(self.server.clients.sample(number).average_from(model.trained()))
        return {}


def with_global_model(config: Config, name: str) -> Config:
    """The global model is that client model, tuned as the clients tune it."""
    shared = {key: getattr(config.clients, key) for key in TrainingConfig.SHAPING}
    server = validate(ServerConfig, config.server.table_for(config.clients.tuning), "server.")
    server = server.model_copy(update={"model": name, **shared})
    return config.model_copy(update={"server": server})
