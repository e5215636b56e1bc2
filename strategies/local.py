"""The baseline without collaboration."""

from typing import Any

from fedsyn import Config, Spec, Strategy
from fedsyn.strategy import Sizes


class Local(Strategy):
    """Each client trains alone on its own rows; there is no global model."""

    spec = Spec(global_model="none")

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        evaluation = config.evaluation.model_copy(update={"alone": False})  # it is that yardstick
        return config.model_copy(update={"evaluation": evaluation})

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float]:
        return 0, 0

    def run_round(self, number: int) -> dict[str, float]:
        self.server.clients.sample(number).train()
        return {}
