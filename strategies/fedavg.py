"""FedAvg (McMahan et al., 2017)."""

from typing import Any

from fedsyn import PROBLEMS, Config, InputError, Spec, Strategy, with_global_model


class FedAvg(Strategy):
    """Clients train the global model on their rows; it becomes their mean, weighted by size."""

    spec = Spec(sends_weights=True, replies="summed-with-shared-noise", problems=PROBLEMS)

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        names = list(dict.fromkeys(model.name for model in config.clients.models))
        if len(names) > 1:
            raise InputError(
                f"{config.strategy.name} averages weights, but the clients are heterogeneous "
                f"({', '.join(names)}). Give them one model, or choose fedstg, fedmd or feddf."
            )
        return with_global_model(config, names[0])

    def run_round(self, number: int) -> dict[str, float]:
        model = self.server.model
        model.load_trained(self.server.clients.sample(number).average_from(model.trained()))
        return {}
