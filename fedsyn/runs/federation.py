"""What the server can settle about a federation before it has heard from any site."""

from dataclasses import replace

import numpy as np

from fedsyn.config.schema import RUNTIME_ONLY_KEYS, Config, DataConfig
from fedsyn.data.builtin import BUILTINS
from fedsyn.data.examples import NO_EXAMPLES, Task
from fedsyn.data.federated import FederatedDataset
from fedsyn.data.images.tasks import has_images
from fedsyn.data.splits import subsample
from fedsyn.data.tasks import load_task, read_text_task, task_without_rows
from fedsyn.protocol.messages import PROTOCOL
from fedsyn.runs.folder import Record
from fedsyn.strategy import find_strategy, strategy_settings
from fedsyn.utils.errors import InputError

MAX_SECURE_CLIENTS = 256  # each agrees on a key with every other, and is a node of its own
MAX_WEIGHT_RANGE = 1024  # weights are then rounded to 2e-6, a tenth of a usual learning rate
SHARED = {"seed", "rounds", "precision", "strategy", "clients", "server", "privacy", "federation"}


def check_federation(config: Config, deployed: bool) -> None:
    name, clients = config.strategy.name, config.clients
    strategy = find_strategy(name)
    is_federated = strategy.spec.uses_clients and not strategy.spec.is_centralized
    if is_federated and (clients.min_replies or 0) > clients.count:
        raise InputError(f"clients.min-replies is over clients.count, {clients.count}; lower it.")
    if config.federation.secure_aggregation:
        if not strategy.spec.sums_replies:
            raise InputError(
                f"{name} does not work from sums of replies, so it cannot aggregate securely. "
                "Leave out federation.secure-aggregation, or choose one such as fedavg or fedstg."
            )
        if strategy.spec.sends_weights and config.federation.secure_range > MAX_WEIGHT_RANGE:
            raise InputError(
                f"A federation.secure-range over {MAX_WEIGHT_RANGE} rounds weights too coarsely."
            )
        if round(clients.count * clients.fraction, 9) <= 1 or clients.count > MAX_SECURE_CLIENTS:
            raise InputError(
                f"Secure aggregation takes at least two clients a round, of {MAX_SECURE_CLIENTS} "
                "at most. Change clients.count or clients.fraction."
            )
    if deployed and not is_federated:
        raise InputError(f"{name} has no use for sites. Run it without a federation.")
    if deployed and strategy.spec.tunes_generator and config.data.attributes:
        raise InputError("Sites read one label for each text; leave out data.attributes.")
    if deployed and config.audit:
        raise InputError("An audit plants rows, so it runs in a simulation; leave out [audit].")
    if deployed and has_images(config.data):
        raise InputError("A deployment takes tasks of text alone. Simulate a task of images.")
    is_for_tuning = config.data.score_on == "validation" or config.dp_noise != config.dp_guarantee
    if deployed and is_for_tuning:
        raise InputError(
            "data.score-on and privacy.reference-batch-size are for tuning in a simulation. Leave "
            "them out of a deployed run."
        )


def without_rows(config: Config) -> tuple[Config, FederatedDataset]:
    """Return the config without its training data, and a task with test rows at most."""
    data = config.data
    keeps_name = data.test or not data.is_own
    unset = {"train": None, "sites": None, "limit": None, "name": data.name if keeps_name else None}
    data = data.model_copy(update=unset)
    task = _public_task(data, config.seed)
    config = config.model_copy(update={"data": data})
    count = config.clients.count
    return config, FederatedDataset(task, [np.arange(0)] * count, [0] * count)


def terms_for_sites(config: Config, task: Task) -> Record:
    """Return all that a site is told about a run, except the test rows."""
    table = config.model_dump(
        mode="json", by_alias=True, exclude_none=True, include=SHARED, exclude=RUNTIME_ONLY_KEYS
    )
    table["data"] = {"labels": task.label_names, "max-length": config.data.max_length}
    if task.bounds:
        table["data"] |= {"labels": None, "range": [*task.bounds], "label": task.label_names[0]}
    table["data"] |= {"problem": task.problem} if task.problem != "single-label" else {}
    table["data"] |= {"keep": config.data.keep}  # always, since stored terms without it mean "head"
    table |= {"evaluation": {"held-out": share}} if (share := config.evaluation.held_out) else {}
    if find_strategy(config.strategy.name).spec.tunes_generator:
        keys = {"control_code", "tuning_length", "token_bias"}
        tuning = config.generator.model_dump(by_alias=True, include=keys)
        table["generator"] = {key: value for key, value in tuning.items() if value}
        table["prompt"] = {"labels": config.prompt.labels or {}}
    return {"protocol": PROTOCOL, "config": table, "columns": len(task.text_columns)}


def shared_models(config: Config, site: int) -> list[str]:
    """Return the models of which the site and the server must have the same copy."""
    strategy = find_strategy(config.strategy.name)
    names = [*strategy.embedders(strategy_settings(config.strategy))]
    if strategy.spec.uses_global_model or config.server.head == "ridge":
        names.append(config.server.model)
    if strategy.spec.sends_weights:
        names.append(config.clients.model_of(site).name)
    return names


def _public_task(data: DataConfig, seed: int) -> Task:
    builtin = BUILTINS.get(data.name or "")
    if not (data.public_labels or builtin):
        raise InputError(f"The server cannot see the sites' labels. Give {data.labels_key}.")
    if data.test:
        task = read_text_task(data.model_copy(update={"train": data.test}), None)
        tests = {"": subsample(task.test, data.test_limit, seed)}
        return replace(task, train=NO_EXAMPLES, tests=tests)
    if data.name:
        return replace(load_task(data, seed), train=NO_EXAMPLES, notes=[])
    return task_without_rows(data)
