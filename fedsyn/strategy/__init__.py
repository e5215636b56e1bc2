"""What a strategy is, and how one is found by its name."""

from fedsyn.strategy.base import (
    CORRECTION_RELEASES,
    HEAD_RELEASES,
    Sizes,
    Step,
    Strategy,
    client_step,
)
from fedsyn.strategy.configuring import (
    DEFAULT_EMBEDDER,
    with_changes,
    with_frozen_embedder,
    with_global_model,
    with_tuning,
)
from fedsyn.strategy.local_training import LocalTraining
from fedsyn.strategy.registry import (
    builtin_strategies,
    find_strategy,
    strategy_settings,
    with_strategy_settings,
)
from fedsyn.strategy.spec import Spec
