"""The typed experiment config. The string beneath a key is its entry in `fedsyn keys`."""

from fedsyn.config.schema.base import (
    Count,
    File,
    Name,
    Names,
    NonNegative,
    Positive,
    Settings,
    Share,
    Whole,
)
from fedsyn.config.schema.data import METHODS_DATA_KEYS, NO_ROWS, DataConfig, PartitionConfig
from fedsyn.config.schema.generator import GeneratorConfig, PromptConfig
from fedsyn.config.schema.privacy import (
    MAX_NOISE,
    MAX_STEPS,
    MIN_DELTA,
    MIN_NOISE,
    AuditConfig,
    PrivacyConfig,
)
from fedsyn.config.schema.run import (
    LOGISTICS,
    METRICS,
    Config,
    EvaluationConfig,
    FederationConfig,
    GpusConfig,
    StrategyConfig,
    TrackingConfig,
)
from fedsyn.config.schema.training import (
    MAX_CLIENTS,
    TUNINGS,
    ClientModel,
    ClientsConfig,
    ServerConfig,
    TrainingConfig,
    Tuning,
)
