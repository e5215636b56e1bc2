"""The baseline without collaboration."""

from typing import Any

from fedsyn import PROBLEMS, Config, Sizes, Spec, Strategy, with_changes


class Local(Strategy):
    """Each client trains alone on its own rows; there is no global model."""

    spec = Spec(global_model="none", problems=PROBLEMS)

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        return with_changes(config, evaluation={"alone": False})  # this run is that baseline

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float]:
        return 0, 0

    def run_round(self, number: int) -> dict[str, float]:
        self.server.clients.sample(number).train()
        return {}
