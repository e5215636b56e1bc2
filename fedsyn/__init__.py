"""Federated learning on text. The names here are the public API; other modules may change."""

import ast
import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsyn.api import Result, open_run, run
    from fedsyn.client.holder import Holder
    from fedsyn.config.load import load_config
    from fedsyn.config.schema import (
        MAX_NOISE,
        MIN_NOISE,
        PROBLEMS,
        ClientModel,
        Config,
        Count,
        Name,
        NonNegative,
        NonNegativeInt,
        Positive,
        PrivacyConfig,
        Settings,
        Share,
    )
    from fedsyn.data.codes import Codes
    from fedsyn.data.examples import Examples, Text
    from fedsyn.generation.backend import Chat
    from fedsyn.generation.generator import QUOTES, Sample, labels_of
    from fedsyn.models.classifier import Classifier
    from fedsyn.models.sentence_classifier import Head
    from fedsyn.problems import Problem
    from fedsyn.protocol.messages import Payload
    from fedsyn.runs.folder import RunFolder
    from fedsyn.runs.synthetic import continuing
    from fedsyn.runs.tuned_generator import TunedGenerator
    from fedsyn.runtime.arithmetic import fast_arithmetic, to_device
    from fedsyn.server.cohort import ClientReply, Cohort
    from fedsyn.server.server import Server
    from fedsyn.strategy import (
        CORRECTION_RELEASES,
        HEAD_RELEASES,
        LocalTraining,
        Sizes,
        Spec,
        Step,
        Strategy,
        client_step,
        with_changes,
        with_frozen_embedder,
        with_global_model,
        with_tuning,
    )
    from fedsyn.training.averaging import Weights
    from fedsyn.training.custom_loss import Batch
    from fedsyn.training.objectives import (
        AbsoluteError,
        Distillation,
        Imitation,
        SquaredError,
        Supervised,
        balanced_mean,
    )
    from fedsyn.training.trainer import Trainer
    from fedsyn.utils.errors import BudgetUsedUp, InputError, RunError
    from fedsyn.utils.files import read_versioned, write_json
    from fedsyn.utils.seeds import derive_seed, random_stream
    from fedsyn.utils.words import is_unspaced, join_words, split_words

# Large CPU tensors come and go at every step, and touching fresh small pages can take a fifth of
# the time. This asks PyTorch for huge pages; it must be set before its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@cache
def _homes() -> dict[str, str]:
    """Map each name that is imported above for type checkers to its module."""
    tree = ast.parse(Path(__file__).read_bytes())
    imports = next(node.body for node in tree.body if isinstance(node, ast.If))
    return {name.name: line.module for line in imports for name in line.names}  # type: ignore[attr-defined]


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that `fedsyn --help` does not wait for PyTorch."""
    if name == "__all__":
        return sorted(_homes())
    if name not in _homes():
        raise AttributeError(f"module 'fedsyn' has no attribute {name!r}")
    return getattr(import_module(_homes()[name]), name)
