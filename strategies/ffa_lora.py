"""FFA-LoRA (Sun et al., 2024)."""

from typing import Any

from fedsyn import Config, InputError
from fedsyn.config.schema import ClientsConfig
from fedsyn.config.validate import validate
from strategies.fedavg import FedAvg


class FfaLora(FedAvg):
    """FedAvg on LoRA with A random, shared and frozen, so that the mean of B is exact."""

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        tuning = "lora" if config.clients.tuning == "full" else config.clients.tuning
        if "lora" not in tuning:
            raise InputError(f"ffa-lora cannot tune by {tuning}; set clients.tuning=lora.")
        clients = validate(
            ClientsConfig, config.clients.table_for(tuning) | {"lora-frozen-a": True}, "clients."
        )
        return super().configure(config.model_copy(update={"clients": clients}), settings)
