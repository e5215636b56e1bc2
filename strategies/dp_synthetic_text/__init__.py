"""DP synthetic text (Yue et al., 2023), with the label histogram noised and inside the budget."""

from typing import Any

from fedsyn import Config, Spec, with_changes
from strategies.dp_synthetic_text.stages import Synthesis


class DpSyntheticText(Synthesis):
    """A language model is fine-tuned on the pooled rows, and its texts train a classifier."""

    spec = Spec(setting="centralized", client_model="generator")

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        return super().configure(with_changes(config, clients={"count": 1}), settings)

    def tune(self, number: int) -> None:
        self.server.clients.everyone().train(keep_optimizer=True)

    def save_generator(self) -> None:
        self.server.clients.export()
