"""What a strategy is, and how one is found by its name."""

from fedsyn.strategy.base import (
    DEFAULT_EMBEDDER,
    HEAD_RELEASES,
    Sizes,
    Step,
    Strategy,
    client_step,
    with_frozen_embedder,
)
from fedsyn.strategy.local_training import Batch, LocalTraining
from fedsyn.strategy.registry import (
    builtin_strategies,
    find_strategy,
    strategy_settings,
    with_strategy_settings,
)
from fedsyn.strategy.spec import Spec
