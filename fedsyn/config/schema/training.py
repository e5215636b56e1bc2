"""[clients] and [server]."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    model_validator,
)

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
    """A client's model. What it leaves unset comes from [clients]."""

    name: Name
    epochs: Count | None = None
    batch_size: Count | None = None
    learning_rate: Positive | None = None


class TrainingConfig(Settings):
    """How a classifier trains, at a client or at the server."""

    # What two models must agree on for their weights to be averaged.
    SHAPING: ClassVar = (
        "head",
        "tuning",
        "lora_rank",
        "lora_alpha",
        "lora_modules",
        "lora_frozen_a",
        "prompt_length",
        "replace_batch_norm",
    )

    batch_size: Count = 16
    """Rows in a step."""
    learning_rate: Positive = 2e-5
    """The optimizer's."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """What takes the steps."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """SGD's."""
    weight_decay: NonNegative = 0.01
    """The optimizer's."""
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Replaces every dropout rate in the model."""
    head: Literal["random", "ridge"] = "random"
    """`ridge` pools the model's output, and [solves for its head](fedridge.md) from the clients'
    sums. `random` is transformers' classifier, whose head is new unless it was saved with one."""
    tuning: Tuning = "full"
    """[Which weights train](tuning.md)."""
    lora_rank: Count = 8
    """r, in LoRA's term (α/r)·BA, whose B starts at zero."""
    lora_alpha: Count = 16
    """α, in that term."""
    lora_modules: Names | None = None
    """Names of the layers to adapt. Unset: the query and the value."""
    lora_frozen_a: bool = False
    """Train B alone; A is then the same for every holder."""
    prompt_length: Count = 20
    """Of a soft prompt or prefix; it takes up as many of the model's positions."""
    replace_batch_norm: bool = False
    """Puts GroupNorm in its place, in [a network for pictures](images.md#networks)."""

    _by_method: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _takes_its_methods_values(cls, table: Any, validate: Callable[[Any], Self]) -> Self:
        """A value may be a table by method, since one rate does not suit them all."""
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
        """These settings as if they had named that method."""
        return self.as_table() | self._by_method | {"tuning": tuning}

    def __eq__(self, other: object) -> bool:
        """A saved config holds the chosen values alone, and is the same config."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(repr(self))


class ClientsConfig(TrainingConfig):
    """The clients, and how each trains."""

    SITUATIONAL = (
        *("batch_size", "learning_rate", "epochs", "threads"),
        *("distil_batch_size", "distil_learning_rate", "distil_epochs"),
    )

    count: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 10
    """K."""
    fraction: Share = 1.0
    """C, the share sampled each round."""
    models: Annotated[list[ClientModel], BeforeValidator(_as_model_tables), Field(min_length=1)] = [
        ClientModel(name="bert-base-uncased")
    ]
    """Sequence classifiers, dealt in equal blocks or one per client. Each may bring [settings of
    its own](configuration.md#models)."""
    epochs: Count = 3
    """Per round."""
    steps: Count | None = None
    """Per round, in place of `epochs`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` lowers the rate of local training to zero over the whole run; `cosine` uses (1 +
    cos(πe/(E + 1)))/2 of it in epoch e of E."""
    distil_batch_size: Count | None = None
    """In distillation, which has no noise and so needs no large batches. Without privacy it is
    `batch-size` by default."""
    distil_learning_rate: Positive | None = None
    """Likewise, for `learning-rate`."""
    distil_epochs: Count | None = None
    """Of a client that learns from a closed-form head under `fedstg-plus`."""
    class_weights: Literal["balanced"] | dict[str, Positive] | None = None
    """What a row's loss is multiplied by: [balanced, or by label](data.md#rare-classes)."""
    augment: Literal["none", "crop-flip", "crop-flip-jitter"] = "none"
    """[Of pictures](images.md#augmentation)."""
    views: Annotated[int, Field(ge=1, le=1024)] = 1
    """How often a step reads each row."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """After each training the model is the moving average of its weights, with a decay of min(this,
    (1 + t)/(10 + t)) at step t; centralized runs carry it over, and also report
    `accuracy_unaveraged`."""
    threads: Count = 2
    """CPU threads per client; fewer let more clients run at once."""
    at_once: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many clients run at the same time. Unset: [what fits](gpus.md)."""
    state_folder: File | None = None
    """Where clients keep their working state. Unset: the run folder."""
    keep_models: bool = True
    """Save each simulated client's model. Each is a whole model, even with LoRA."""
    timeout: Positive = 6 * 3600.0
    """Seconds that a site has for one exchange. In a simulation, seconds without any reply before
    the awaited client fails; the `local` engine cannot interrupt one."""
    min_replies: Count | None = None
    """How many of a round's clients must stay in it, if [others drop
    out](deployment.md#drop-outs-and-secure-aggregation). Unset, or if it has fewer: all."""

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
        """The parts of a training that a schedule by the epoch tells apart."""
        return 1 if self.steps else self.epochs

    def examples_read(self, size: int) -> int:
        """In one training on that many."""
        return self.steps * min(self.batch_size, size) if self.steps else self.epochs * size

    def model_of(self, client: int) -> ClientModel:
        """Models are dealt in equal blocks: of two, the first goes to half the clients."""
        return self.models[client * len(self.models) // self.count]

    def model_like(self, name: str) -> ClientModel:
        """The clients' model of that name, or else their first."""
        return next((model for model in self.models if model.name == name), self.models[0])

    def settings_of(self, client: int) -> "ClientsConfig":
        """These settings, with those of the client's own model laid over them."""
        own = self.model_of(client).model_dump(exclude={"name"}, exclude_none=True)
        return self.model_copy(update=own)

    def for_distilling(self) -> "ClientsConfig":
        own = {"batch_size": self.distil_batch_size, "learning_rate": self.distil_learning_rate}
        return self.model_copy(update={key: value for key, value in own.items() if value})


class ServerConfig(TrainingConfig):
    """The global model, and how it trains."""

    SITUATIONAL = ("model", "tuning", "learning_rate")

    model: Name = "bert-base-uncased"
    """The global model. Under a closed-form head, the default is `intfloat/e5-small-v2`."""
