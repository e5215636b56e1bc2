"""DP-FedAvg (McMahan et al., 2018), with the adaptive clipping of Andrew et al. (2021)."""

from typing import Any

from fedsyn import PROBLEMS, Config, InputError, Positive, Server, Settings, Share, Spec
from strategies.fedavg import FedAvg


class DpFedAvgSettings(Settings):
    clipping_norm: Positive = 0.1
    """Each client's update is clipped to this norm, at first."""
    adaptive: bool = True
    """The norm follows a quantile of the updates' norms, inside ε."""
    quantile: Share = 0.5
    """The adaptive norm follows this quantile."""


class DpFedAvg(FedAvg):
    """FedAvg whose trusted server clips and adds noise, to hide each whole client."""

    settings_class = DpFedAvgSettings
    spec = Spec(setting="client-level-dp", sends_weights=True, problems=PROBLEMS)

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        if not config.dp_guarantee:
            raise InputError("dp-fedavg needs privacy.epsilon; without privacy, choose fedavg.")
        return super().configure(config, settings)

    def __init__(self, server: Server, settings: DpFedAvgSettings) -> None:
        super().__init__(server, settings)
        quantile = settings.quantile if settings.adaptive else None
        self.private_mean = server.private_mean(settings.clipping_norm, quantile)

    def run_round(self, number: int) -> dict[str, float]:
        weights, norm = self.server.model.trained(), self.private_mean.clipping_norm
        mean = self.server.clients.mean_update(weights, self.private_mean)
        self.server.model.load_trained({name: weights[name] + mean[name] for name in weights})
        return {"clipping_norm": norm}
