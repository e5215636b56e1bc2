"""TAN (Sander, Stock and Sablayrolles, 2023)."""

from typing import Annotated, Any

from pydantic import Field

from fedsyn import MAX_NOISE, MIN_NOISE, Config, Count, InputError, PrivacyConfig, with_changes
from strategies.central import Central, CentralSettings


class TanSettings(CentralSettings):
    batch_size: Count = 4096
    """The private reference run has this batch size."""
    noise_multiplier: Annotated[float, Field(ge=MIN_NOISE, le=MAX_NOISE)] = 3.0
    """It has this noise multiplier."""
    steps: Count = 2500
    """It takes this many steps in all."""


class Tan(Central):
    """Central DP-SGD at a reference batch size, or a low-batch proxy run without privacy."""

    settings_class = TanSettings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        config = super().configure(config, settings)
        batch = config.clients.settings_of(0).batch_size
        steps, uneven = divmod(settings.steps, config.rounds)
        if uneven:
            raise InputError(
                f"{config.rounds} rounds do not divide strategy.tan.steps = {settings.steps}; "
                "change one. The model is scored after each round."
            )
        if batch > settings.batch_size:
            raise InputError(
                f"clients.batch-size is above the reference's {settings.batch_size}; lower it, or "
                "raise strategy.tan.batch-size."
            )
        if config.privacy and config.privacy.noise_multiplier not in (
            None,
            settings.noise_multiplier,
        ):
            raise InputError(
                "tan takes its noise from strategy.tan.noise-multiplier. Leave out "
                "privacy.noise-multiplier, or give both one value."
            )
        asked = config.privacy or PrivacyConfig()
        is_meant = asked.reference_batch_size or asked.is_switched_off
        if batch < settings.batch_size and not is_meant:
            raise InputError(
                f"At a batch size under the reference's {settings.batch_size}, tan only imitates "
                f"the private run, and protects nothing. Set clients.batch-size = "
                f"{settings.batch_size} for privacy, or privacy.reference-batch-size = "
                f"{settings.batch_size} for the imitation."
            )
        noise = {
            "noise_multiplier": settings.noise_multiplier,
            "reference_batch_size": settings.batch_size if batch < settings.batch_size else None,
        }
        return with_changes(
            config, clients={"steps": steps}, privacy=asked.model_copy(update=noise)
        )
