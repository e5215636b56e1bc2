"""Federated learning on text. The names here are the public API; other modules may change."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsyn.api import Result, open_run, run
    from fedsyn.client.holder import Holder
    from fedsyn.config.load import load_config
    from fedsyn.config.schema import Config, Settings
    from fedsyn.protocol.messages import Payload
    from fedsyn.server.server import Server
    from fedsyn.strategy import Spec, Strategy, client_step
    from fedsyn.training.objectives import (
        AbsoluteError,
        Distillation,
        Imitation,
        SquaredError,
        Supervised,
    )
    from fedsyn.utils.errors import InputError, RunError

# Large CPU tensors come and go at every step, and touching fresh small pages can take a fifth of
# the time. This asks PyTorch for huge pages; it must be set before its first allocation.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

__all__ = [
    "AbsoluteError",
    "Config",
    "Distillation",
    "Holder",
    "Imitation",
    "InputError",
    "Payload",
    "Result",
    "RunError",
    "Server",
    "Settings",
    "Spec",
    "SquaredError",
    "Strategy",
    "Supervised",
    "client_step",
    "load_config",
    "open_run",
    "run",
]

# Imported on first use, so that `fedsyn --help` does not wait for PyTorch.
_HOMES = {
    **dict.fromkeys(["Result", "open_run", "run"], "api"),
    "Config": "config.schema",
    "InputError": "utils.errors",
    "RunError": "utils.errors",
    "Server": "server.server",
    "Settings": "config.schema",
    **dict.fromkeys(["Strategy", "Spec"], "strategy"),
    "load_config": "config.load",
    "Holder": "client.holder",
    "client_step": "strategy",
    "Payload": "protocol.messages",
    **dict.fromkeys(
        ["AbsoluteError", "Distillation", "Imitation", "SquaredError", "Supervised"],
        "training.objectives",
    ),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedsyn' has no attribute {name!r}")
    return getattr(import_module(f"fedsyn.{_HOMES[name]}"), name)
