"""The config as a whole, and its small tables."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from fedsyn.config.schema.attack import AttackConfig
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
from fedsyn.config.schema.membership import MembershipConfig
from fedsyn.config.schema.privacy import AuditConfig, PrivacyConfig
from fedsyn.config.schema.training import ClientsConfig, ServerConfig

# For each of these metrics, higher is better and 1 is the best.
METRICS = {
    "accuracy": "accuracy",
    "f1": "F1",
    "micro_f1": "micro-F1",
    "macro_f1": "macro-F1",
    "micro_ap": "micro average precision",
    "macro_ap": "macro average precision",
    "r2": "R²",
    "pearson": "Pearson correlation",
    "spearman": "Spearman correlation",
    "auroc": "AUROC",
    "auprc": "AUPRC",
}
Gpus = Annotated[list[NonNegativeInt], BeforeValidator(as_list), Field(min_length=1)]


class StrategyConfig(Settings):
    """Each strategy's own keys go in a table of its name, listed below."""

    model_config = ConfigDict(extra="allow")

    name: Name = "fedstg"
    """This names a [built-in strategy](strategies.md), or your own as `module:Class`."""

    @property
    def tables(self) -> dict[str, Any]:
        return self.model_extra or {}


class GpusConfig(Settings):
    """These keys place work on GPUs, numbered as in PyTorch. Setting any requires CUDA."""

    generator: Gpus | None = None
    """The generator uses these GPUs, or else GPU 0. Only vLLM can use several."""
    server: NonNegativeInt | None = None
    """This GPU holds the global model and, with vLLM, the generator's trained copy. Unset, it is
    the first that vLLM does not use, or else GPU 0."""
    clients: Gpus | None = None
    """Clients use these GPUs, or else all."""
    generator_memory: Share | None = None
    """vLLM takes this fraction of each GPU's memory. Unset, it takes 0.9, or on a shared GPU
    what its weights and cache need."""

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
    """These keys control aggregation and [deployed sites](deployment.md)."""

    SITUATIONAL = ("shared_noise", "score_sites")

    aggregation: Literal["mean", "median", "trimmed-mean", "norm-clipping"] = "mean"
    """Replies are combined by `mean`, `median`, `trimmed-mean` or `norm-clipping`."""
    secure_aggregation: bool = False
    """If true, the server sees only the sum of the clients' replies."""
    shared_noise: bool = True
    """Each client adds only part of a secure sum's noise (distributed DP)."""
    secure_range: Annotated[float, Field(gt=0, le=1e6)] = 64.0
    """Values in a secure sum may be this large, and are rounded to 2⁻²⁹ of it."""
    join_timeout: Positive = 600.0
    """Sites have this many seconds to connect and answer before round 1."""
    score_sites: bool = False
    """If true, sites get the server's test rows to score their models, as simulated clients do."""


class EvaluationConfig(Settings):
    """These keys control scoring on the test rows."""

    every: Count = 1
    """Models are scored once in this many rounds, and after the last."""
    clients: Count = 100
    """A simulation scores at most this many clients, drawn by the seed."""
    alone: bool = True
    """Each client also trains alone as a baseline, which can double its work."""
    held_out: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Each client holds out this fraction of its rows, to see what it gains."""
    batch_size: Count = 256
    """This many images are scored at once."""
    embedder: Name | None = None
    """This model, or else `server.model`, measures how far synthetic texts lie from real ones."""


class TrackingConfig(Settings):
    """These keys switch on reports and trackers."""

    report: bool = True
    """The run writes `report.html`."""
    tensorboard: bool = False
    """If true, the run writes `tensorboard/`."""
    wandb: bool = False
    """If true, metrics go to Weights & Biases, or stay local with `WANDB_MODE=offline`."""
    wandb_project: Name = "fedsyn"
    """This names the Weights & Biases project."""


class Config(Settings):
    seed: NonNegativeInt = 0
    """This seeds every random choice, except the noise and batches of a private run."""
    rounds: Count = 3
    """The strategy runs for this many rounds."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Models run on `cpu` or `cuda`, and `auto` prefers a GPU."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Models compute in `float32` or `bfloat16`. `auto` takes bfloat16 on GPUs that have it, except
    for private clients."""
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
    membership: MembershipConfig = MembershipConfig()
    audit: AuditConfig | None = None
    attack: AttackConfig = AttackConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    tracking: TrackingConfig = TrackingConfig()

    @model_validator(mode="before")
    @classmethod
    def _counts_sites(cls, table: Any) -> Any:
        data, clients = (
            table.get(k, {}) if isinstance(table, dict) else 0 for k in ("data", "clients")
        )
        sites = data.get("sites") if isinstance(data, dict) else None
        if sites and isinstance(sites, list) and isinstance(clients, dict):
            return table | {"clients": {"count": len(sites)} | clients}
        return table

    @model_validator(mode="after")
    def _refuses_private_label_counts(self) -> Self:
        if self.dp_guarantee and self.clients.class_weights == "balanced":
            raise ValueError(
                'clients.class-weights = "balanced" would use label counts outside ε. Give each '
                "label's weight instead, as in { rare = 5.0 }"
            )
        return self

    @property
    def dp_guarantee(self) -> PrivacyConfig | None:
        """[privacy], if the run has a guarantee. A low-batch proxy run has noise but none."""
        return self.dp_noise if self.dp_noise and not self.dp_noise.reference_batch_size else None

    @property
    def dp_noise(self) -> PrivacyConfig | None:
        """[privacy], if training clips gradients and adds noise."""
        privacy = self.privacy
        return privacy if privacy and (privacy.epsilon or privacy.noise_multiplier) else None

    @property
    def is_one_shot(self) -> bool:
        """Whether the head comes from one set of sums for each client, which the server keeps."""
        own = self.strategy.tables.get(self.strategy.name)
        return self.strategy.name == "fedridge" and bool(own and own.get("one-shot"))

    @property
    def protects_own_rows(self) -> bool:
        """A built-in task's rows are public, so a run on them only shows what privacy costs."""
        return bool(self.dp_guarantee and self.data.is_own)

    @property
    def partitions_by_hash(self) -> bool:
        """An audit does not, since it plants rows by position and claims no guarantee."""
        privacy = self.dp_guarantee
        return bool(privacy and self.data.is_own and not (privacy.public_partition or self.audit))

    def as_table(self) -> dict[str, Any]:
        table = super().as_table()
        if self.privacy and self.privacy.is_switched_off:
            table["privacy"]["epsilon"] = math.inf
        return table


# These keys say where a run takes place and how it saves memory, so a resumed run may change them.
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
