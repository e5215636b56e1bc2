"""A strategy's declaration of what it needs and of what its clients send."""

from dataclasses import dataclass, fields
from typing import Literal, get_args, get_origin

from fedsyn.config.schema import PROBLEMS, ProblemName


@dataclass(frozen=True)
class Spec:
    """fedsyn checks a config against this before any training, and so does every site.

    docs/plugins.md explains each value.
    """

    setting: Literal["federated", "client-level-dp", "centralized", "server-only"] = "federated"
    client_model: Literal["classifier", "generator", "none"] = "classifier"
    global_model: Literal["classifier", "classifier-or-head", "none"] = "classifier"
    generator: Literal["none", "frozen", "public-or-frozen", "continuing", "trained"] = "none"
    replies: Literal["individual", "summed", "summed-with-shared-noise"] = "individual"
    sends_weights: bool = False
    sends_features: bool = False
    problems: tuple[ProblemName, ...] = ("single-label",)

    def __post_init__(self) -> None:
        for field in fields(self):
            options = get_args(field.type) if get_origin(field.type) is Literal else ()
            if options and getattr(self, field.name) not in options:
                raise ValueError(f"A Spec's {field.name} must be one of {options}.")
        if not set(self.problems) <= set(PROBLEMS):
            raise ValueError(f"A Spec's problems must be a tuple of some of {PROBLEMS}.")
        if self.is_client_level_dp and (self.sums_replies or not self.sends_weights):
            raise ValueError(
                "Client-level DP clips each client's weights, so it needs them singly."
            )
        is_averaged = self.setting == "federated" and self.sends_weights
        if self.tunes_generator and not (self.is_centralized or is_averaged):
            raise ValueError("Clients that fine-tune the generator must send its weights.")
        if self.sends_weights and not (self.uses_clients and self.trains_clients):
            raise ValueError("Only clients that train a model have weights to send.")

    @property
    def uses_clients(self) -> bool:
        return self.setting != "server-only"

    @property
    def is_centralized(self) -> bool:
        return self.setting == "centralized"

    @property
    def is_client_level_dp(self) -> bool:
        return self.setting == "client-level-dp"

    @property
    def trains_clients(self) -> bool:
        return self.client_model != "none"

    @property
    def tunes_generator(self) -> bool:
        return self.client_model == "generator"

    @property
    def uses_global_model(self) -> bool:
        return self.global_model != "none"

    @property
    def uses_generator(self) -> bool:
        return self.generator != "none"

    @property
    def sums_replies(self) -> bool:
        return self.replies != "individual"
