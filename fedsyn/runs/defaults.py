"""Defaults that depend on a run's models, data and privacy.

They use public figures only: in a private run, the sizes that the clients have released.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median
from typing import Any, TypeVar

from fedsyn.config.schema import ClientsConfig, Config, Settings, StrategyConfig, TrainingConfig
from fedsyn.models.hub import load_model_config
from fedsyn.runtime.cluster import cluster_address
from fedsyn.runtime.placement import usable_threads

S = TypeVar("S", bound=Settings)

USUAL_SIZE = 2000  # assumed for a private site, whose size is unknown before it joins
SIZE_MARGIN = 1.1  # a true size may exceed the noisy one by this factor
BERT_BASE, BERT_BASE_RATE, HIGHEST_RATE = 768 * math.sqrt(12), 3e-5, 5e-4
# A method's learning rate is a multiple of full fine-tuning's, or is fixed.
RATE_FACTORS = {"full": 1, "lora": 10}
FIXED_RATES = {"last-layer": 3e-2, "ia3": 2e-2, "prefix": 5e-3, "soft-prompt": 1e-2}
PRIVATE_RATE_FACTORS = {"full": 8, "lora": 4}  # these multiply the above; other methods get 2
FROM_HEAD = 0.5  # scales the learning rate of a model that starts from a closed-form head
STEPS, STEPS_PER_LABEL, PRIVATE_STEPS, MOST_EPOCHS = 120, 12, 72, 20
PRIVATE_BATCHES, PRIVATE_BATCH_SIZES = 12, (32, 1024)  # batches per epoch, and size limits


def with_threads(config: Config, trains_clients: bool, deployed: bool) -> Config:
    """Give more threads to clients that only embed, unless they run on other machines."""
    threads, clients = usable_threads(), config.clients
    wanted = 2 if trains_clients else max(2, threads // clients.count)
    threads = 2 if deployed or cluster_address() else min(wanted, threads)
    return config.model_copy(update={"clients": _filled(clients, {"threads": threads})})


def with_training(
    config: Config, sizes: Sequence[int], classes: int, local_models: Sequence[str], private: bool
) -> Config:
    """Fill in a text classifier's training settings. This machine can open `local_models`."""
    clients, server, privacy = config.clients, config.server, config.dp_noise if private else None
    if privacy:
        # Round to a power of two, so that the noise in the sizes seldom changes the settings.
        sizes = [2 ** round(math.log2(fmean(sizes)))] if sizes else [USUAL_SIZE]
        sizes = [privacy.public_size] if privacy.public_size else sizes
    if sizes:
        size = round(median(own for own in sizes if own))
        clients = _with_steps(clients, size, classes, config.rounds, private)
    clients = _with_rates(clients, local_models, private)
    if privacy:  # distillation has no noise, and fails with DP-SGD's large batches
        clients = _filled(clients, {"distil_batch_size": 32})
        # AdamW ignores the gradients' scale, so all may as well be clipped (Li et al., 2022).
        privacy = _filled(privacy, {"max_grad_norm": 0.1 if clients.optimizer == "adamw" else 1.0})
    if server.head == "ridge" and clients.head != "ridge":
        # A private client distils without its own rows, which leaves few steps in an epoch.
        clients = _filled(clients, {"distil_epochs": min((4 if private else 1) + classes // 12, 8)})
    update = {"clients": clients, "privacy": privacy or config.privacy}
    return config.model_copy(update=update)


def with_generator_training(config: Config) -> Config:
    """A classifier's learning rate would leave the generator's adapter where it began."""
    clients, is_private = config.clients, bool(config.dp_noise)
    if clients.tuning == "lora" and clients.optimizer == "adamw":
        clients = _filled(clients, {"learning_rate": 5e-3 if is_private else 1e-3})
    clients = _filled(clients, {"batch_size": 128} if is_private else {})
    return config.model_copy(update={"clients": clients})


def with_delta(config: Config, units: int) -> Config:
    """On the user's own data, δ defaults to a power of ten below 1/N."""
    if not (config.dp_guarantee and config.data.is_own):
        return config
    delta = min(config.dp_guarantee.delta, 10.0 ** -math.ceil(math.log10(SIZE_MARGIN * units)))
    return config.model_copy(update={"privacy": _filled(config.dp_guarantee, {"delta": delta})})


def with_server_rate(config: Config) -> Config:
    server = config.server
    if "learning_rate" not in server.model_fields_set and server.optimizer == "adamw":
        server = _filled(server, {"learning_rate": learning_rate(server.model, server)})
    return config.model_copy(update={"server": server})


def settled(config: Config) -> Config:
    """Give each setting that is still unset its plain default, so that a saved config shows it."""
    return inheriting(config, config)


def inheriting(config: Config, other: Config) -> Config:
    """Fill each unset setting whose default depends on the situation from `other`."""
    tables = {
        name: _filled(own, {key: getattr(theirs, key) for key in own.SITUATIONAL})
        for name in ("data", "clients", "server", "generator", "privacy", "federation")
        if (own := getattr(config, name)) and (theirs := getattr(other, name))
    }
    return config.model_copy(update=tables)


def as_begun(config: Config, begun: Config) -> Config:
    """A resumed run keeps the defaults that it began with."""
    clients = config.clients
    if "learning_rate" not in clients.model_fields_set:
        rates = {model.name: model.learning_rate for model in begun.clients.models}
        models = [_filled(own, {"learning_rate": rates.get(own.name)}) for own in clients.models]
        clients = clients.model_copy(update={"models": models})
    if begun.clients.keep_models:
        clients = _filled(clients, {"keep_models": True})
    evaluation = _filled(config.evaluation, {"clients": begun.evaluation.clients})
    data = _filled(config.data, {"labels": begun.data.labels, "encoding": begun.data.encoding})
    name, tables = config.strategy.name, config.strategy.tables
    own = begun.strategy.tables.get(name, {}) | tables.get(name, {})
    strategy = StrategyConfig(name=name, **tables | {name: own})
    update = {"clients": clients, "data": data, "strategy": strategy, "evaluation": evaluation}
    return inheriting(config.model_copy(update=update), begun)


def learning_rate(name: str | None, settings: TrainingConfig, private: bool = False) -> float:
    """Return AdamW's learning rate, which falls with width and depth. None means BERT-base."""
    shape = name and load_model_config(name).get_text_config()
    scale = shape.hidden_size * math.sqrt(shape.num_hidden_layers) if shape else BERT_BASE
    full = min(BERT_BASE_RATE * (BERT_BASE / scale) ** 1.15, HIGHEST_RATE)
    method = "lora" if "lora" in settings.tuning else settings.tuning
    rate = full * RATE_FACTORS[method] if method in RATE_FACTORS else FIXED_RATES[method]
    rate *= PRIVATE_RATE_FACTORS.get(method, 2) if private else 1
    return float(f"{rate * (FROM_HEAD if settings.head == 'ridge' else 1):.1g}")


def _with_steps(
    clients: ClientsConfig, size: int, classes: int, rounds: int, private: bool
) -> ClientsConfig:
    if private:
        least, most = PRIVATE_BATCH_SIZES
        batch, steps = min(max(size // PRIVATE_BATCHES, least), most), PRIVATE_STEPS
    else:
        new_labels = 0 if clients.head == "ridge" else classes
        batch, steps = 32 if size >= 1000 else 16, max(STEPS, STEPS_PER_LABEL * new_labels)
    clients = _filled(clients, {"batch_size": batch})
    epochs = round(steps * min(clients.batch_size, size) / size / rounds)
    return _filled(clients, {"epochs": min(max(epochs, 1), MOST_EPOCHS)})


def _with_rates(
    clients: ClientsConfig, local_models: Sequence[str], private: bool
) -> ClientsConfig:
    """Set one learning rate for all clients, or one per model if their defaults differ."""
    if clients.optimizer != "adamw":
        return clients
    names = [model.name if model.name in local_models else None for model in clients.models]
    if private:
        rate = min(learning_rate(name, clients) for name in names)
        clients = _filled(clients, {"distil_learning_rate": rate})
    if "learning_rate" in clients.model_fields_set:
        return clients
    rates = [learning_rate(name, clients, private) for name in names]
    models = [
        model if rate == rates[0] else _filled(model, {"learning_rate": rate})
        for model, rate in zip(clients.models, rates, strict=True)
    ]
    return clients.model_copy(update={"models": models, "learning_rate": rates[0]})


def _filled(settings: S, values: dict[str, Any]) -> S:
    """Set those of the values that the user has not written."""
    written = settings.model_fields_set
    return settings.model_copy(update={k: own for k, own in values.items() if k not in written})
