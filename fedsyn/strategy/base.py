"""The base class of strategies."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from inspect import isroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from fedsyn.config.schema import Config, Settings
from fedsyn.strategy.local_training import LocalTraining
from fedsyn.strategy.spec import Spec

if TYPE_CHECKING:
    from fedsyn import Holder, Payload, Server

HEAD_RELEASES = 20  # the equal parts into which a closed-form head divides its share of ε
FOR_WEIGHING, FOR_RECALIBRATING = 1, 2  # more such parts, to correct it by an ensemble
CORRECTION_RELEASES = FOR_WEIGHING + FOR_RECALIBRATING


Step = Callable[["Holder", "Payload"], "Payload"]


def client_step(step: Step) -> Any:
    """Mark a function in a strategy's class as one that clients may be asked to run."""
    step.is_client_step = True  # type: ignore[attr-defined]
    return staticmethod(step)


@dataclass(frozen=True)
class Sizes:
    """The bytes in a client's trained weights, in a synthetic text, and in one text's logits."""

    weights: float
    text: float
    logits: float


class Strategy(ABC):
    """An algorithm, as the server runs it. Its docstring's first line is its summary.

    After each round the server evaluates the global model and the clients, and after the last it
    saves them and the generator's adapter.
    """

    settings_class: ClassVar[type[Settings]] = Settings  # the keys of [strategy.<name>]
    spec: ClassVar[Spec] = Spec()
    local_training: ClassVar[type[LocalTraining] | None] = None
    head_releases: ClassVar[int] = HEAD_RELEASES  # for each closed-form head that it solves for

    ends_with_model = True  # false if this run stops before its global model has learnt anything

    def __init__(self, server: "Server", settings: Any) -> None:
        self.server = server
        self.settings = settings

    @classmethod
    def configure(cls, config: Config, settings: Any) -> Config:
        """Return the config as it will run, or raise an InputError. This must be idempotent."""
        return config

    @classmethod
    def embedders(cls, settings: Any) -> list[str]:
        """List the models that its steps may name in a client's `embedded_sum`."""
        return []

    @classmethod
    def releases(cls, rounds: int, settings: Any) -> int:
        """Say how often its steps may call a client's `private_sum` in a run."""
        return 0

    @classmethod
    def head_fits(cls, config: Config) -> int:
        """Say how often a run solves for a closed-form head: once more if it averages from one."""
        is_averaged = config.clients.head == "ridge" and not cls.spec.is_centralized
        return (config.server.head == "ridge") + is_averaged

    @classmethod
    def clients_distil(cls, settings: Any) -> bool:
        """Say whether clients may distil the texts that they have scored, and so keep them."""
        return True

    @classmethod
    def trainings(cls, rounds: int, settings: Any) -> int:
        """Say how often a client may train on its rows in a run. Its ε is spread over these."""
        return rounds

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float] | None:
        """Estimate the bytes that a client in every round sends and receives in a run."""
        if cls.spec.sends_weights:
            return config.rounds * sizes.weights, config.rounds * sizes.weights
        return (0, 0) if cls.spec.is_centralized or not cls.spec.uses_clients else None

    @classmethod
    def synthetic_texts(cls, config: Config, settings: Any) -> tuple[float, float]:
        """Estimate how many texts such a client scores in a run, and how many it distils."""
        texts = config.rounds * config.generator.texts_per_round * cls.spec.uses_generator
        return texts, texts

    @abstractmethod
    def run_round(self, number: int) -> dict[str, float]:
        """Run a round, counted from 1, and return its own figures for metrics.jsonl."""

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, which by default is the attributes that hold data."""
        return {
            name: value
            for name, value in vars(self).items()
            if not (
                value is self.server
                or isinstance(value, Settings | Path | type)
                or isroutine(value)
            )
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a new strategy, before the first round of a resumed run."""
        vars(self).update(state)
