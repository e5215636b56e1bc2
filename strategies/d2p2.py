"""D2P2-SGD (Jiang et al., 2025), with the projection before the clipping, where it is sound."""

from typing import Any, Literal

from fedsyn import Config, InputError, Positive, Share, with_changes
from strategies.central import Central, CentralSettings


class D2p2Settings(CentralSettings):
    mode: Literal["none", "static", "dynamic", "projection", "both"] = "both"
    """The noise is `none`, `static` or `dynamic` (decaying). `projection` projects static noise,
    and `both` dynamic."""
    kept: Share = 0.3
    """The projection keeps this fraction of the dimensions."""
    decay: Positive = 0.25
    """The noise falls as the epoch's number to minus this power."""
    plain_learning_rate: Positive | None = None
    """The mode `none` uses this learning rate, since unclipped gradients need a lower one."""


class D2p2(Central):
    """Central DP-SGD with noise that decays by the epoch, a random projection, both or neither."""

    settings_class = D2p2Settings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        config = super().configure(config, settings)
        if settings.mode == "none":
            rate = settings.plain_learning_rate or config.clients.learning_rate
            return with_changes(config, privacy=None, clients={"learning_rate": rate})
        if config.dp_noise is None:
            raise InputError(
                f"The mode {settings.mode!r} needs privacy.epsilon or privacy.noise-multiplier. "
                'Without privacy, set strategy.d2p2.mode = "none".'
            )
        options = {
            "noise_decay": settings.decay if settings.mode in ("dynamic", "both") else 0.0,
            "projection": settings.kept if settings.mode in ("projection", "both") else None,
        }
        return with_changes(config, privacy=options)
