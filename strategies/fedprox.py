"""FedProx (Li et al., 2020)."""

from fedsyn import NonNegative, Settings
from strategies.fedavg import FedAvg


class FedProxSettings(Settings):
    mu: NonNegative = 0.01
    """The proximal term has this weight, μ."""


class FedProx(FedAvg):
    """FedAvg, with (μ/2)·‖w − global‖² added to each client's loss."""

    settings_class = FedProxSettings
    settings: FedProxSettings

    def run_round(self, number: int) -> dict[str, float]:
        model, cohort = self.server.model, self.server.clients.sample(number)
        model.load_trained(cohort.average_from(model.trained(), proximal=self.settings.mu))
        return {}
