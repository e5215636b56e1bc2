"""The base class of strategies."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from inspect import isroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from fedsyn.config.schema import Config, Settings
from fedsyn.strategy.local_training import LocalTraining
from fedsyn.strategy.spec import Spec
from fedsyn.utils.errors import InputError

if TYPE_CHECKING:
    from fedsyn import Holder, Payload, Server

DEFAULT_EMBEDDER = "intfloat/e5-small-v2"
HEAD_RELEASES = 20  # the equal parts into which a closed-form head divides its share of ε


Step = Callable[["Holder", "Payload"], "Payload"]
S = TypeVar("S", bound=Step)


def client_step(step: S) -> S:
    """Mark a function in a strategy's class as one that `Cohort.run` may have clients run."""
    step.is_client_step = True  # type: ignore[attr-defined]
    return staticmethod(step)  # type: ignore[return-value]


@dataclass(frozen=True)
class Sizes:
    """In bytes: a client's trained weights, a synthetic text, and the logits of one."""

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
        """The config as this strategy will run it, or an InputError. Twice must equal once."""
        return config

    @classmethod
    def embedders(cls, settings: Any) -> list[str]:
        """The models that its steps may name in a client's `embedded_sum`."""
        return []

    @classmethod
    def releases(cls, rounds: int, settings: Any) -> int:
        """How often its steps may call a client's `private_sum` in a run."""
        return 0

    @classmethod
    def head_fits(cls, config: Config) -> int:
        """How often a run solves for a closed-form head: once more if it averages from one."""
        is_averaged = config.clients.head == "ridge" and not cls.spec.is_centralized
        return (config.server.head == "ridge") + is_averaged

    @classmethod
    def trainings(cls, rounds: int, settings: Any) -> int:
        """How often a client may train on its rows in a run. Its ε is spread over these."""
        return rounds

    @classmethod
    def traffic(cls, config: Config, settings: Any, sizes: Sizes) -> tuple[float, float] | None:
        """For `fedsyn check`: what a client that is in every round sends and receives in a run."""
        if cls.spec.sends_weights:
            return config.rounds * sizes.weights, config.rounds * sizes.weights
        return (0, 0) if cls.spec.is_centralized or not cls.spec.uses_clients else None

    @classmethod
    def synthetic_texts(cls, config: Config, settings: Any) -> tuple[float, float]:
        """For `fedsyn check`: how many such a client scores in a run, and how many it distils."""
        texts = config.rounds * config.generator.texts_per_round * cls.spec.uses_generator
        return texts, texts

    @abstractmethod
    def run_round(self, number: int) -> dict[str, float]:
        """Run a round, counted from 1, and return its own figures for metrics.jsonl."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps between rounds: by default, the attributes that hold data."""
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


def with_frozen_embedder(config: Config) -> Config:
    """For a strategy whose global model is an embedder under a closed-form head."""
    server, written = config.server, config.server.model_fields_set
    if "tuning" in written and server.tuning != "last-layer":
        raise InputError(
            f"Under {config.strategy.name} a model with a closed-form head stays frozen; leave out "
            'server.tuning. To fine-tune from that head, choose fedavg with clients.head = "ridge".'
        )
    model = server.model if "model" in written else DEFAULT_EMBEDDER
    frozen = server.model_copy(update={"model": model, "tuning": "last-layer"})
    return config.model_copy(update={"server": frozen})
