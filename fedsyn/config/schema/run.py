"""The config as a whole, and its small tables."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from fedsyn.config.schema.base import (
    Count,
    Name,
    NonNegativeInt,
    Positive,
    Settings,
    Share,
    as_list,
)
from fedsyn.config.schema.data import DataConfig, PartitionConfig
from fedsyn.config.schema.generator import GeneratorConfig, PromptConfig
from fedsyn.config.schema.privacy import AuditConfig, PrivacyConfig
from fedsyn.config.schema.training import ClientsConfig, ServerConfig

# Each is a share, of which more is better.
METRICS = {
    "accuracy": "accuracy",
    "f1": "F1",
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
    "auprc": "AUPRC",
}
Gpus = Annotated[list[NonNegativeInt], BeforeValidator(as_list), Field(min_length=1)]


class StrategyConfig(Settings):
    """Beside the name stands a table for each strategy, which the strategy itself validates."""

    model_config = ConfigDict(extra="allow")

    name: Name = "fedstg"
    """A [built-in strategy](strategies.md), or `module:Class`."""

    @property
    def tables(self) -> dict[str, Any]:
        return self.model_extra or {}


class GpusConfig(Settings):
    """[GPUs](gpus.md), by their numbers in PyTorch."""

    generator: Gpus | None = None
    """Where texts are written; vLLM splits the model over several. Unset: 0."""
    server: NonNegativeInt | None = None
    """The global model and, beside vLLM, the copy of the generator that is trained. Unset: 0."""
    clients: Gpus | None = None
    """Unset: all."""
    generator_memory: Share | None = None
    """The share of each that vLLM takes. Unset: 0.9 alone, else 0.35."""

    @field_validator("generator", "clients")
    @classmethod
    def _lists_each_once(cls, gpus: list[int]) -> list[int]:
        if len(set(gpus)) < len(gpus):
            raise ValueError("list each GPU once; clients.at-once lets clients share them")
        return gpus

    @property
    def is_set(self) -> bool:
        return bool(self.as_table())


class FederationConfig(Settings):
    """[Sites, and secure sums](deployment.md)."""

    SITUATIONAL = ("shared_noise",)

    secure_aggregation: bool = False
    """The server sees sums of replies, and no single one."""
    shared_noise: bool = True
    """Under secure aggregation, each client adds only [its share](privacy.md#shared-noise) of the
    noise in a sum."""
    secure_range: Annotated[float, Field(gt=0, le=1e6)] = 64.0
    """The largest size of a value in such a sum; each is rounded to 2⁻²⁹ of it."""
    join_timeout: Positive = 600.0
    """Seconds for sites to connect, and to answer before round 1."""
    score_sites: bool = True
    """Send sites the server's test rows, to score their models each round."""


class EvaluationConfig(Settings):
    """Scoring on the test rows."""

    every: Count = 1
    """Rounds between scores; the last round is always scored."""
    alone: bool = True
    """Also train each client alone, as [a yardstick](results.md#the-yardstick). That can double
    the clients' work."""
    batch_size: Count = 256
    """Pictures scored at once; texts are batched by their length."""


class TrackingConfig(Settings):
    """[Reports and trackers](sweeps.md#weights--biases-and-tensorboard)."""

    report: bool = True
    """Write `report.html` when the run ends."""
    tensorboard: bool = False
    """Write events to the run's `tensorboard/`."""
    wandb: bool = False
    """Log to Weights & Biases; `WANDB_MODE=offline` keeps it in the run's `wandb/`."""
    wandb_project: Name = "fedsyn"
    """Its project there."""


class Config(Settings):
    seed: NonNegativeInt = 0
    """The source of every random choice, including the test split and `data.limit`."""
    rounds: Count = 3
    """How many the strategy runs."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cuda` is an error where there is none."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on GPUs that have it, else float32. Private clients take float32."""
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

    @model_validator(mode="after")
    def _weighs_by_no_private_count(self) -> Self:
        if self.dp_guarantee and self.clients.class_weights == "balanced":
            raise ValueError(
                'clients.class-weights = "balanced" counts labels, which is outside ε. Give each '
                "label's weight instead, as in { rare = 5.0 }"
            )
        return self

    @property
    def dp_guarantee(self) -> PrivacyConfig | None:
        """[privacy], if it asks for any. A simulation's noise is too little to protect anyone."""
        return self.dp_noise if self.dp_noise and not self.dp_noise.reference_batch_size else None

    @property
    def dp_noise(self) -> PrivacyConfig | None:
        """[privacy], if training is clipped and noised."""
        privacy = self.privacy
        return privacy if privacy and (privacy.epsilon or privacy.noise_multiplier) else None

    @property
    def protects_own_rows(self) -> bool:
        """A built-in task's rows are public, and a run on them only shows what privacy costs."""
        return bool(self.dp_guarantee and self.data.is_own)

    @property
    def partitions_by_hash(self) -> bool:
        """An audit plants rows by their positions, and its figures are outside ε."""
        privacy = self.dp_guarantee
        return bool(privacy and self.data.is_own and not (privacy.public_partition or self.audit))

    def as_table(self) -> dict[str, Any]:
        table = super().as_table()
        if self.privacy and self.privacy.is_switched_off:
            table["privacy"]["epsilon"] = math.inf
        return table


# Where a run takes place, and how it saves memory, may change between attempts.
RUNTIME_ONLY_KEYS: dict[str, Any] = {
    "gpus": True,
    "tracking": True,
    "data": {"workers"},
    "evaluation": {"batch_size", "alone"},
    "clients": {"at_once", "state_folder", "keep_models", "timeout", "min_replies"},
    "federation": {"join_timeout", "secure_range"},
    "generator": {
        *("url", "executable", "api_key_variable", "timeout", "outage", "start_timeout"),
        *("adapter_folder", "adapter_folder_on_server", "cache"),
        *("batch_size", "micro_batch_tokens", "gradient_checkpointing"),
    },
}
