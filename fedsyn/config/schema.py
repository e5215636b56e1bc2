"""The typed experiment config. docs/configuration.md describes every key."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PrivateAttr,
    field_validator,
    model_validator,
)

from fedsyn.plugins import is_plugin
from fedsyn.privacy.accounting import MAX_NOISE, MIN_DELTA, MIN_NOISE

MAX_CLIENTS = 100_000
NO_ROWS = "set data.name to a built-in task, or data.train to your own file"
_KEY_ADVICE = "since the config is saved with the run; keys come from the environment"


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_names(value: Any) -> Any:
    return [str(item) if type(item) is int else item for item in _as_list(value)]


def _as_model_tables(value: Any) -> Any:
    return [{"name": item} if isinstance(item, str) else item for item in _as_list(value)]


Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_as_names), Field(min_length=1)]
File = Annotated[Path, Field(strict=False)]
Tuning = Literal[
    "full", "last-layer", "soft-prompt", "prefix", "lora", "soft-prompt+lora", "prefix+lora", "ia3"
]
TUNINGS: tuple[str, ...] = get_args(Tuning)
Gpus = Annotated[list[Whole], BeforeValidator(_as_list), Field(min_length=1)]


class Settings(BaseModel):
    """A frozen table of settings: kebab-case keys, no unknown ones, and no silent conversions."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
    )

    def as_table(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class StrategyConfig(Settings):
    """The strategy's name, beside one table per strategy that the strategy itself validates."""

    model_config = ConfigDict(extra="allow")

    name: Name = "fedstg"

    @property
    def tables(self) -> dict[str, Any]:
        return self.model_extra or {}


class DataConfig(Settings):
    name: Name | None = None
    train: File | None = None
    sites: Annotated[list[File], Field(min_length=1)] | None = None  # a file for each client
    test: File | None = None
    validation: File | None = None
    public: File | None = None
    text: Annotated[Names, Field(max_length=2)] | None = None
    label: Name | None = None
    labels: Annotated[Names, Field(min_length=2)] | None = None
    attributes: dict[Name, Annotated[Names, Field(min_length=2)]] = {}
    max_length: Annotated[int, Field(ge=8)] = 128
    image_size: Annotated[int, Field(ge=8, le=2048)] | None = None
    channels: Literal[1, 3] | None = None
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    limit: Count | None = None
    test_limit: Count | None = None
    public_test: bool = False
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    score_on: Literal["test", "validation"] = "test"

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if not (self.name or self.train or self.sites or self.labels):
            raise ValueError(NO_ROWS)
        if self.sites and (self.train or self.limit or self.score_on == "validation"):
            raise ValueError("sites are used whole, so leave out train, limit and score-on")
        if self.sites and not (self.labels and self.test):
            raise ValueError("with sites, give data.labels and a common data.test")
        if self.validation and self.validation in (self.train, self.test):
            raise ValueError("validation must be a file of its own; leave it out to cut one")
        return self

    @property
    def is_own(self) -> bool:
        """Whether the training rows are the user's, and not a public task's."""
        return bool(self.train or self.sites) or is_plugin(self.name or "")

    @property
    def labelled_files(self) -> list[Path]:
        """Those that a run reads."""
        validation = self.validation if self.score_on == "validation" else None
        return list(filter(None, (self.train, *(self.sites or ()), self.test, validation)))


class PartitionConfig(Settings):
    kind: Literal["dirichlet", "iid"] = "dirichlet"
    alpha: Positive = 1.0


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
        "tuning",
        "lora_rank",
        "lora_alpha",
        "lora_modules",
        "lora_frozen_a",
        "prompt_length",
        "replace_batch_norm",
    )

    batch_size: Count = 16
    learning_rate: Positive = 2e-5
    optimizer: Literal["adamw", "sgd"] = "adamw"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0  # SGD's
    weight_decay: NonNegative = 0.01
    dropout: Annotated[float, Field(ge=0, lt=1)] | None = None  # unset: the model's own
    tuning: Tuning = "full"
    lora_rank: Count = 8
    lora_alpha: Count = 16
    lora_modules: Names | None = None
    lora_frozen_a: bool = False
    prompt_length: Count = 20
    replace_batch_norm: bool = False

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
            if isinstance(value, dict) and value.keys() <= {*TUNINGS, "others"}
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
    count: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 10
    fraction: Share = 1.0
    models: Annotated[list[ClientModel], BeforeValidator(_as_model_tables), Field(min_length=1)] = [
        ClientModel(name="bert-base-uncased")
    ]
    epochs: Count = 3
    steps: Count | None = None  # of a training, in place of its epochs
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    augment: Literal["none", "crop-flip", "crop-flip-jitter"] = "none"
    views: Annotated[int, Field(ge=1, le=1024)] = 1
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    threads: Count = 2
    at_once: Annotated[int, Field(ge=1, le=1024)] | None = None
    state_folder: File | None = None
    keep_models: bool = True
    timeout: Positive = 6 * 3600.0
    min_replies: Count | None = None  # unset: every client that is asked

    @model_validator(mode="after")
    def _every_model_is_dealt(self) -> Self:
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


class ServerConfig(TrainingConfig):
    model: Name = "bert-base-uncased"


class GeneratorConfig(Settings):
    backend: Literal["transformers", "vllm", "openai"] = "transformers"
    model: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts_per_round: Count = 512
    max_replaced: NonNegative = 0.5
    batch_size: Count = 256
    cache: File | None = None
    from_run: File | None = None
    tuning_length: Annotated[int, Field(ge=8)] | None = None  # unset: data.max-length

    max_new_tokens: Count = 100
    temperature: Positive = 0.8
    top_k: Whole = 50
    top_p: Share = 0.9
    no_repeat_ngram_size: Whole = 3

    learning_rate: Positive = 3e-6
    train_batch_size: Count = 16
    max_grad_norm: Positive = 10.0
    clip_range: Positive = 0.2
    lora_rank: Count = 16
    lora_alpha: Count = 32
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    lora_modules: Names | None = None
    micro_batch_tokens: Count = 512
    gradient_checkpointing: bool | None = None  # unset: on a GPU

    url: Name | None = None
    served_name: Name | None = None
    api_key_variable: Name | None = None
    timeout: Positive = 600.0
    outage: Positive = 30.0
    adapter_folder: File | None = None
    adapter_folder_on_server: Annotated[str, Field(pattern="^/")] | None = None
    executable: Name | None = None
    serve_arguments: list[str] = []
    start_timeout: Positive = 1800.0
    request_fields: dict[str, JsonValue] = {}

    @field_validator("url")
    @classmethod
    def _is_a_plain_address(cls, url: str) -> str:
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(f"it may hold no password or query, {_KEY_ADVICE}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give an address such as http://127.0.0.1:8000")
        return url

    @field_validator("serve_arguments")
    @classmethod
    def _holds_no_key(cls, arguments: list[str]) -> list[str]:
        if any(a.replace("_", "-").startswith(("--api-key", "--hf-token")) for a in arguments):
            raise ValueError(f"it may hold no key or token, {_KEY_ADVICE}")
        return arguments

    @field_validator("api_key_variable")
    @classmethod
    def _names_a_variable(cls, name: str) -> str:
        if not re.fullmatch("[A-Z_][A-Z0-9_]*", name):
            raise ValueError("give the name of an environment variable, in capitals, not the key")
        return name

    @model_validator(mode="after")
    def _has_one_server(self) -> Self:
        if self.backend == "transformers" and (self.url or self.executable):
            raise ValueError('a url or an executable needs generator.backend = "vllm" or "openai"')
        if self.backend == "openai" and not self.url:
            raise ValueError('the "openai" back end needs generator.url')
        if self.url and self.executable:
            raise ValueError("set either url, for a running server, or executable, to start one")
        if self.request_fields and self.backend != "openai":
            raise ValueError('request-fields is only for the "openai" back end')
        return self


class GpusConfig(Settings):
    """GPUs by their numbers in PyTorch."""

    generator: Gpus | None = None
    server: Whole | None = None
    clients: Gpus | None = None
    generator_memory: Share | None = None

    @field_validator("generator", "clients")
    @classmethod
    def _lists_each_once(cls, gpus: list[int]) -> list[int]:
        if len(set(gpus)) < len(gpus):
            raise ValueError("list each GPU once; clients.at-once lets clients share them")
        return gpus

    @property
    def is_set(self) -> bool:
        return bool(self.as_table())


class PromptConfig(Settings):
    """What is left unset comes from the task's own prompt."""

    system: str | None = None
    user: Name | None = None
    labels: dict[str, Name] | None = None
    attributes: dict[str, Names] | None = None
    openings: list[str] | None = None
    parts: Names | None = None


class PrivacyConfig(Settings):
    epsilon: Annotated[float, Field(gt=0, allow_inf_nan=True)] | None = None
    delta: Annotated[float, Field(ge=MIN_DELTA, lt=1)] = 1e-5
    noise_multiplier: Annotated[float, Field(ge=MIN_NOISE, le=MAX_NOISE)] | None = None
    max_grad_norm: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    clipping: Literal["clip", "normalize"] = "clip"
    noise_decay: Annotated[float, Field(ge=0, le=1)] = 0.0
    projection: Share | None = None
    release_share: Share = 1.0
    reference_batch_size: Count | None = None
    physical_batch_size: Count = 128
    gradients: Literal["norms", "per-example", "one-at-a-time"] = "norms"
    unit_column: Name | None = None
    public_size: Count | None = None
    reproducible: bool = False

    @model_validator(mode="before")
    @classmethod
    def _infinite_is_unset(cls, table: Any) -> Any:
        if not (isinstance(table, dict) and table.get("epsilon") == math.inf):
            return table
        if table.keys() & {"noise-multiplier", "noise_multiplier"}:
            raise ValueError("epsilon = inf means no privacy, but noise-multiplier asks for it")
        return {key: value for key, value in table.items() if key != "epsilon"}

    @property
    def unit(self) -> str:
        return "person" if self.unit_column else "example"


class FederationConfig(Settings):
    secure_aggregation: bool = False
    secure_range: Annotated[float, Field(gt=0, le=1e6)] = 64.0
    join_timeout: Positive = 600.0
    score_sites: bool = True


class AuditConfig(Settings):
    canaries: Annotated[int, Field(ge=2, le=10**6)] = 1000
    guesses: Count = 50  # each way
    client: Whole | None = None  # unset: the largest
    delta: Annotated[float, Field(ge=0, lt=1)] = 1e-5  # for a run without one of its own

    @model_validator(mode="after")
    def _guesses_each_canary_once(self) -> Self:
        if 2 * self.guesses > self.canaries:
            raise ValueError("guesses are made each way, so make them half of canaries at most")
        return self


class EvaluationConfig(Settings):
    every: Count = 1
    batch_size: Count = 256  # of images


class TrackingConfig(Settings):
    report: bool = True
    tensorboard: bool = False
    wandb: bool = False
    wandb_project: Name = "fedsyn"


class Config(Settings):
    seed: Whole = 0
    rounds: Count = 3
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    strategy: StrategyConfig = StrategyConfig()
    data: DataConfig
    partition: PartitionConfig = PartitionConfig()
    clients: ClientsConfig = ClientsConfig()
    server: ServerConfig = ServerConfig()
    generator: GeneratorConfig = GeneratorConfig()
    gpus: GpusConfig = GpusConfig()
    prompt: PromptConfig = PromptConfig()
    privacy: PrivacyConfig | None = None
    federation: FederationConfig = FederationConfig()
    audit: AuditConfig | None = None
    evaluation: EvaluationConfig = EvaluationConfig()
    tracking: TrackingConfig = TrackingConfig()

    @property
    def guarantee(self) -> PrivacyConfig | None:
        """[privacy], if it asks for any. A simulation's noise is too little to protect anyone."""
        return self.noise if self.noise and not self.noise.reference_batch_size else None

    @property
    def noise(self) -> PrivacyConfig | None:
        """[privacy], if training is clipped and noised."""
        privacy = self.privacy
        return privacy if privacy and (privacy.epsilon or privacy.noise_multiplier) else None


# Where a run takes place, and how it saves memory, may change between attempts.
LOGISTICS: dict[str, Any] = {
    "gpus": True,
    "tracking": True,
    "data": {"workers"},
    "evaluation": {"batch_size"},
    "clients": {"at_once", "state_folder", "keep_models", "timeout", "min_replies"},
    "federation": {"join_timeout", "secure_range"},
    "generator": {
        *("url", "executable", "api_key_variable", "timeout", "outage", "start_timeout"),
        *("adapter_folder", "adapter_folder_on_server", "cache"),
        *("batch_size", "micro_batch_tokens", "gradient_checkpointing"),
    },
}
# These belong to a method. Runs that differ in another key of [data] were set different problems.
METHODS_DATA_KEYS = ("data.max-length", "data.public", "data.image-size", "data.channels")
