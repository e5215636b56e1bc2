"""D2P2-SGD (Jiang et al., 2025), with the projection before the clipping, where it is sound."""

from typing import Any, Literal

from fedsyn import Config, InputError
from fedsyn.config.schema import Positive, Share
from strategies.central import Central, CentralSettings


class D2p2Settings(CentralSettings):
    mode: Literal["none", "static", "dynamic", "projection", "both"] = "both"
    kept: Share = 0.3
    decay: Positive = 0.25
    plain_learning_rate: Positive | None = None  # gradients that are not clipped want a lower one


class D2p2(Central):
    """Central DP-SGD with noise that decays by the epoch, a random projection, both or neither."""

    settings_class = D2p2Settings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        config = super().configure(config, settings)
        if settings.mode == "none":
            rate = settings.plain_learning_rate or config.clients.learning_rate
            clients = config.clients.model_copy(update={"learning_rate": rate})
            return config.model_copy(update={"privacy": None, "clients": clients})
        if config.dp_noise is None:
            raise InputError(
                f"The mode {settings.mode!r} needs privacy.epsilon or privacy.noise-multiplier. "
                'Without privacy, set strategy.d2p2.mode = "none".'
            )
        options = {
            "noise_decay": settings.decay if settings.mode in ("dynamic", "both") else 0.0,
            "projection": settings.kept if settings.mode in ("projection", "both") else None,
        }
        return config.model_copy(update={"privacy": config.dp_noise.model_copy(update=options)})
