"""FFA-LoRA (Sun et al., 2024)."""

from typing import Any

from fedsyn import Config, InputError, with_tuning
from strategies.fedavg import FedAvg


class FfaLora(FedAvg):
    """FedAvg on LoRA with A random, shared and frozen, so that the mean of B is exact."""

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        tuning = "lora" if config.clients.tuning == "full" else config.clients.tuning
        if "lora" not in tuning:
            raise InputError(f"ffa-lora cannot fine-tune by {tuning}; set clients.tuning=lora.")
        return super().configure(with_tuning(config, tuning, lora_frozen_a=True), settings)
