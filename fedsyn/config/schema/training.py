"""[clients] and [server]."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from fedsyn.config.schema.base import (
    Count,
    File,
    Name,
    Names,
    NonNegative,
    Positive,
    Settings,
    Share,
    as_list,
)

MAX_CLIENTS = 100_000
Tuning = Literal[
    "full", "last-layer", "soft-prompt", "prefix", "lora", "soft-prompt+lora", "prefix+lora", "ia3"
]
TUNINGS: tuple[str, ...] = get_args(Tuning)


def _as_model_tables(value: Any) -> Any:
    return [{"name": item} if isinstance(item, str) else item for item in as_list(value)]


class ClientModel(Settings):
    """A client's model. Settings that it leaves unset come from [clients]."""

    name: Name
    epochs: Count | None = None
    batch_size: Count | None = None
    learning_rate: Positive | None = None


class TrainingConfig(Settings):
    """These keys set how each side's models train.

    A value may depend on `tuning`, as in `{ full = 3e-4, others = 0.01 }`.
    """

    # Two models must agree on these keys for their weights to be averaged.
    SHAPING: ClassVar = (
        *("head", "tuning", "lora_rank", "lora_alpha", "lora_modules", "lora_frozen_a"),
        *("prompt_length", "replace_batch_norm"),
    )

    batch_size: Count = 16
    """Each training step uses this many rows."""
    learning_rate: Positive = 2e-5
    """This is the optimizer's learning rate."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """The optimizer is `adamw` or `sgd`."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """This is the momentum of `sgd`."""
    weight_decay: NonNegative = 0.01
    """This is the optimizer's weight decay."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """This replaces every dropout probability in the model."""
    head: Literal["random", "ridge"] = "random"
    """The classification head starts at `random` (or as saved), or is solved for by `ridge`
    regression."""
    tuning: Tuning = "full"
    """This is the fine-tuning method."""
    lora_rank: Count = 8
    """This is the rank r of LoRA's update (α/r)·BA."""
    lora_alpha: Count = 16
    """This is the scale α of LoRA's update."""
    lora_modules: Names | None = None
    """LoRA adapts these layers, or else query and value."""
    lora_frozen_a: bool = False
    """If true, LoRA trains B alone, and all clients share A."""
    prompt_length: Count = 20
    """A soft prompt or prefix has this many tokens."""
    replace_batch_norm: bool = False
    """If true, GroupNorm replaces BatchNorm in an image network."""

    _by_method: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _takes_its_methods_values(cls, table: Any, validate: Callable[[Any], Self]) -> Self:
        """Resolve values that are tables by fine-tuning method, such as { lora = 1e-3 }."""
        if not isinstance(table, dict) or (method := table.get("tuning", "full")) not in TUNINGS:
            return validate(table)
        by_method = {
            key: value
            for key, value in table.items()
            if isinstance(value, dict)
            and value.keys() <= {*TUNINGS, "others"}
            and key not in ("class-weights", "class_weights")
        }
        for key, values in by_method.items():
            if method not in values and "others" not in values:
                raise ValueError(f"{key} has no value for {method}; add it, or `others`")
        settings = validate(
            table | {k: v.get(method, v.get("others")) for k, v in by_method.items()}
        )
        settings._by_method = by_method
        return settings

    def table_for(self, tuning: str) -> dict[str, Any]:
        """Return these settings as they would be with another fine-tuning method."""
        return self.as_table() | self._by_method | {"tuning": tuning}

    def __eq__(self, other: object) -> bool:
        """Ignore the tables by method, since a saved config holds only the chosen values."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))


class ClientsConfig(TrainingConfig):
    """These keys describe the clients."""

    SITUATIONAL = (
        *("batch_size", "learning_rate", "epochs", "threads"),
        *("distil_batch_size", "distil_learning_rate", "distil_epochs"),
    )

    count: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 10
    """There are this many clients, or one for each of `data.sites`."""
    fraction: Share = 1.0
    """Each round samples this fraction of the clients."""
    models: Annotated[list[ClientModel], BeforeValidator(_as_model_tables), Field(min_length=1)] = [
        ClientModel(name="bert-base-uncased")
    ]
    """Equal blocks of clients get these models, which may have their own `epochs`, `batch-size`
    and `learning-rate`."""
    epochs: Count = 3
    """A client trains for this many epochs a round."""
    steps: Count | None = None
    """This many steps a round replace `epochs`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Over the whole run, the learning rate is `constant`, `linear` or, by epoch, `cosine`."""
    distil_batch_size: Count | None = None
    """Clients distil with this in place of `batch-size`."""
    distil_learning_rate: Positive | None = None
    """Clients distil with this in place of `learning-rate`."""
    distil_epochs: Count | None = None
    """Under `fedstg-plus`, clients distil from a closed-form head for this many epochs."""
    class_weights: Literal["balanced"] | dict[str, Positive] | None = None
    """Classes are weighted as in `{ fraud = 20.0 }` or, without privacy, `balanced`."""
    augment: Literal["none", "crop-flip", "crop-flip-jitter"] = "none"
    """The images' augmentation is `none`, `crop-flip` or, with colours, `crop-flip-jitter`."""
    views: Annotated[int, Field(ge=1, le=1024)] = 1
    """Each step averages this many augmented copies of a row (augmentation multiplicity)."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The model is its weights' moving average, with this decay after a warm-up.
    Centralized runs also report `accuracy_unaveraged`."""
    threads: Count = 2
    """Each client uses this many threads."""
    at_once: Annotated[int, Field(ge=1, le=1024)] | None = None
    """This many clients run concurrently. Unset, it follows the GPUs or cores."""
    state_folder: File | None = None
    """Clients keep their working state here instead of the run folder."""
    keep_models: bool | None = None
    """If true, each simulated client's model is saved with the run, and if false, none. Unset, all
    are, but where weights are averaged without noise, at most `evaluation.clients` trained ones."""
    timeout: Positive = 6 * 3600.0
    """A site has this many seconds for each reply. A simulated client fails after this long without
    any reply, except on the `local` engine."""
    min_replies: Count | None = None
    """A round survives drop-outs while this many clients remain. Unset, all must reply."""

    @model_validator(mode="after")
    def _has_a_client_for_every_model(self) -> Self:
        if len(self.models) > self.count:
            raise ValueError(
                f"clients.models lists {len(self.models)} models for {self.count} clients; "
                "raise clients.count or list fewer"
            )
        return self

    @property
    def stages(self) -> int:
        """The number of learning rates that a per-epoch schedule has in one local training."""
        return 1 if self.steps else self.epochs

    def examples_read(self, size: int) -> int:
        """Count the examples that one local training reads from a data set of that size."""
        return self.steps * min(self.batch_size, size) if self.steps else self.epochs * size

    def model_of(self, client: int) -> ClientModel:
        """Models are assigned in equal blocks: of two, the first goes to half the clients."""
        return self.models[client * len(self.models) // self.count]

    def model_like(self, name: str) -> ClientModel:
        """Return the clients' model of that name, or else their first model."""
        return next((model for model in self.models if model.name == name), self.models[0])

    def settings_of(self, client: int) -> "ClientsConfig":
        """Return these settings, overridden by those of the client's own model."""
        own = self.model_of(client).model_dump(exclude={"name"}, exclude_none=True)
        return self.model_copy(update=own)

    def for_distilling(self) -> "ClientsConfig":
        own = {"batch_size": self.distil_batch_size, "learning_rate": self.distil_learning_rate}
        return self.model_copy(update={key: value for key, value in own.items() if value})


class ServerConfig(TrainingConfig):
    """This table describes the global model."""

    SITUATIONAL = ("model", "tuning", "learning_rate")

    model: Name = "bert-base-uncased"
    """This names the model. A closed-form head's default is `intfloat/e5-small-v2`."""
