"""A closed-form head on a frozen sentence embedder, after Fed3R (Fanì et al., 2024)."""

from typing import Any

from fedsyn import (
    PROBLEMS,
    Config,
    Settings,
    Sizes,
    Spec,
    Strategy,
    with_changes,
    with_frozen_embedder,
)


class FedRidgeSettings(Settings):
    one_shot: bool = False
    """If true, the server keeps each client's sums for later runs. The head is less accurate."""


class FedRidge(Strategy):
    """Clients send sums over a frozen sentence embedder, and the server solves for the head."""

    settings_class = FedRidgeSettings
    spec = Spec(
        client_model="none",
        global_model="classifier-or-head",
        replies="summed-with-shared-noise",
        problems=PROBLEMS,
    )

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        changes = {"server": {"head": "ridge"}, "clients": {"head": "random"}}  # they have no model
        return with_frozen_embedder(with_changes(config, rounds=1, **changes))

    @classmethod
    def trainings(cls, rounds: int, settings: Any) -> int:
        return 0

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float]:
        return 0, 0  # besides the head's, which `check` adds for any strategy

    def run_round(self, number: int) -> dict[str, float]:
        self.server.fit_head()
        return {}
