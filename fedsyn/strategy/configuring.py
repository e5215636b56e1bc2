"""Changes that strategies make to a config."""

from typing import Any

from fedsyn.config.schema import ClientsConfig, Config, ServerConfig, TrainingConfig
from fedsyn.config.validate import validate
from fedsyn.utils.errors import InputError

DEFAULT_EMBEDDER = "intfloat/e5-small-v2"


def with_changes(config: Config, **changes: Any) -> Config:
    """A dictionary changes keys of that table, if the config has it; other values replace."""
    for name, change in changes.items():
        if isinstance(change, dict):
            changes[name] = (table := getattr(config, name)) and table.model_copy(update=change)
    return config.model_copy(update=changes)


def with_tuning(config: Config, tuning: Any, **keys: Any) -> Config:
    """Give the clients that fine-tuning method, and drop the keys that it does not read."""
    written = {key.replace("_", "-"): value for key, value in keys.items()}
    clients = validate(ClientsConfig, config.clients.table_for(tuning) | written, "clients.")
    return with_changes(config, clients=clients)


def with_global_model(config: Config, name: str) -> Config:
    """Make that client model the global one, with the clients' fine-tuning method."""
    shared = {key: getattr(config.clients, key) for key in TrainingConfig.SHAPING}
    server = validate(ServerConfig, config.server.table_for(config.clients.tuning), "server.")
    return with_changes(config, server=server.model_copy(update={"model": name, **shared}))


def with_frozen_embedder(config: Config) -> Config:
    """Make the global model a frozen embedder, for a closed-form head."""
    server, written = config.server, config.server.model_fields_set
    if "tuning" in written and server.tuning != "last-layer":
        raise InputError(
            f"Under {config.strategy.name} a model with a closed-form head stays frozen; leave out "
            'server.tuning. To fine-tune from that head, choose fedavg with clients.head = "ridge".'
        )
    model = server.model if "model" in written else DEFAULT_EMBEDDER
    return with_changes(config, server={"model": model, "tuning": "last-layer"})
