"""The typed experiment config. The docstring beneath a key is its entry in `fedsyn keys`."""

from fedsyn.config.schema.attack import AttackConfig
from fedsyn.config.schema.base import (
    Count,
    File,
    Name,
    Names,
    NonNegative,
    NonNegativeInt,
    Positive,
    Settings,
    Share,
)
from fedsyn.config.schema.data import (
    MAIN_METRICS,
    METHODS_DATA_KEYS,
    NO_ROWS,
    PROBLEMS,
    DataConfig,
    PartitionConfig,
    ProblemName,
)
from fedsyn.config.schema.generator import PAPER_CODE, GeneratorConfig, PromptConfig
from fedsyn.config.schema.membership import MembershipConfig
from fedsyn.config.schema.privacy import (
    MAX_NOISE,
    MAX_STEPS,
    MIN_DELTA,
    MIN_NOISE,
    AuditConfig,
    PrivacyConfig,
)
from fedsyn.config.schema.run import (
    METRICS,
    RUNTIME_ONLY_KEYS,
    Config,
    EvaluationConfig,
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
