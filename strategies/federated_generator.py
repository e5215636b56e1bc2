"""A federated generator: DP synthetic text (Yue et al., 2023) by FFA-LoRA (Sun et al., 2024).

1. In each round, the sampled clients train the generator's adapter on their own texts by DP-SGD.
   The server takes the mean of their B matrices. A is shared and frozen, so that is exactly the
   mean of their updates B·A, and no client's noise is multiplied by another's.
2. Each client releases its label counts, with noise and within its ε. The server adds them up.
3. The server writes texts in those proportions. They are post-processing, and so a DP data set.
4. The global model learns from that data set.

The server needs only sums. Steps 2 to 4 are those of dp-synthetic-text, in its stages.py.
"""

from typing import Any

from fedsyn import Config, InputError, Server, Spec, Weights, with_tuning
from strategies.dp_synthetic_text.stages import Synthesis


class FederatedGenerator(Synthesis):
    """Clients fine-tune the generator's adapter together, and its texts train the global model."""

    spec = Spec(client_model="generator", sends_weights=True, replies="summed")

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        if (tuning := config.clients.tuning) not in ("full", "lora"):
            raise InputError(f"A generator cannot be tuned by {tuning}; set clients.tuning=lora.")
        return super().configure(with_tuning(config, "lora", lora_frozen_a=True), settings)

    def __init__(self, server: Server, settings: Any) -> None:
        super().__init__(server, settings)
        self.adapter: Weights = {}

    def tune(self, number: int) -> None:
        start = self.adapter or self.server.new_language_model().trained()
        self.adapter = self.server.clients.sample(number).average_from(start)

    def save_generator(self) -> None:
        model = self.server.new_language_model()
        model.load_trained(self.adapter)
        model.save(self.server.folder.adapter)
