"""Refusing a config that does not fit its strategy, its task or its models."""

import math
import os
from typing import TYPE_CHECKING

from fedsyn.config.schema import Config
from fedsyn.data.examples import Task
from fedsyn.data.images.tasks import has_images
from fedsyn.models.coverage import check_readable
from fedsyn.runs.tuned_generator import check_own_server
from fedsyn.strategy import Spec
from fedsyn.utils.errors import InputError, suggest

if TYPE_CHECKING:
    from fedsyn.runs.plan import Plan

MAX_KEPT_SUMS = 256


def check_task(config: Config, task: Task) -> None:
    """Check the settings that must fit the task's labels and columns."""
    if isinstance(weights := config.clients.class_weights, dict):
        for name in weights.keys() - set(task.label_names):
            hint = suggest(name, task.label_names)
            raise InputError(f"clients.class-weights names {name!r}, not a label. {hint}")
    if config.data.keep == "head-and-tail" and (len(task.text_columns) != 1 or task.format):
        raise InputError('data.keep = "head-and-tail" is for single texts; leave it out.')


def check_problem(config: Config, spec: Spec) -> None:
    name, data = config.strategy.name, config.data
    if data.problem not in spec.problems:
        raise InputError(
            f"{name} cannot serve a {data.problem} task. Choose one such as fedridge or fedavg."
        )
    if data.problem == "regression" and spec.uses_generator and not data.public:
        raise InputError(f"Regression has no labels to prompt with, so {name} needs data.public.")
    if data.problem != "single-label" and (config.clients.class_weights or has_images(data)):
        raise InputError("Images and clients.class-weights need a single-label task.")


def check_head(config: Config, spec: Spec) -> None:
    name = config.strategy.name
    of_clients, of_server = config.clients.head == "ridge", config.server.head == "ridge"
    shares_one_model = spec.sends_weights or spec.is_centralized
    can_start = shares_one_model and not (spec.tunes_generator or spec.uses_generator)
    if of_clients and not (can_start and of_server):
        raise InputError(
            f"{name} cannot start its clients from a closed-form head; leave out clients.head, "
            "or choose central or a strategy that averages weights, such as fedavg."
        )
    if of_server and not (of_clients or spec.global_model == "classifier-or-head"):
        raise InputError(
            f"{name} solves for no closed-form head; leave out server.head, or choose fedridge or "
            "fedstg-plus."
        )
    is_noised_elsewhere = spec.is_client_level_dp or config.dp_noise != config.dp_guarantee
    if of_server and is_noised_elsewhere:
        raise InputError(
            "A closed-form head needs each client's own noise on its sums, which this run does "
            "not add; leave out clients.head."
        )


def check_aggregation(config: Config, spec: Spec) -> None:
    if (rule := config.federation.aggregation) == "mean":
        return
    name, clients = config.strategy.name, config.clients
    sends_terms = spec.trains_clients and (spec.sends_weights or spec.uses_generator)
    obstacles = {
        "secure aggregation hides each reply": config.federation.secure_aggregation,
        "client-level DP accounts for a clipped mean alone": spec.is_client_level_dp,
        "a closed-form head needs the exact sum of all rows": config.server.head == "ridge",
        f"{name} averages neither weights nor logits": not (
            spec.setting == "federated" and sends_terms
        ),
        "it takes three clients a round to outvote one": (
            math.ceil(round(clients.count * clients.fraction, 9)) < 3
        ),
    }
    if obstacle := next((words for words, holds in obstacles.items() if holds), None):
        raise InputError(
            f'federation.aggregation = "{rule}" cannot work here, since {obstacle}. Leave it out.'
        )


def check_attack(config: Config, spec: Spec, deployed: bool) -> None:
    if not (attackers := config.attack.attackers):
        return
    if deployed:
        raise InputError("Attackers exist only in a simulation; leave out [attack].")
    if not spec.uses_clients or spec.is_centralized:
        raise InputError(f"{config.strategy.name} has no clients to attack it; leave out [attack].")
    if attackers[-1] >= (count := config.clients.count):
        raise InputError(f"attack.clients has {attackers[-1]}; give ids from 0 to {count - 1}.")


def fewest_clients(config: Config) -> int:
    federation = config.federation
    return 3 if federation.aggregation != "mean" else 2 if federation.secure_aggregation else 1


def check_membership(config: Config, spec: Spec) -> None:
    timetable, count = config.membership, config.clients.count
    if config.is_one_shot and not config.dp_guarantee and count > MAX_KEPT_SUMS:
        raise InputError(
            f"One-shot sums take up to 35 MB for each client, so there can be {MAX_KEPT_SUMS} at "
            "most. Lower clients.count, or leave out strategy.fedridge.one-shot."
        )
    if config.audit and (timetable.earlier_run or config.is_one_shot):
        raise InputError("An audit can neither extend a run nor attack a one-shot head.")
    if not (timetable.joins or timetable.withdrawn):
        return
    if not spec.uses_clients or spec.is_centralized or config.audit:
        raise InputError(
            "No client can join or leave an audit, or a strategy without a federation; leave out "
            "membership.joins and membership.withdrawn."
        )
    for key, rounds in (("joins", timetable.joins), ("withdrawn", timetable.withdrawn)):
        for id, number in rounds.items():
            if int(id) >= count:
                raise InputError(f"membership.{key} has {id}; give ids from 0 to {count - 1}.")
            if number > config.rounds:
                raise InputError(
                    f"membership.{key} has round {number}, and the run has {config.rounds}. To "
                    "change its clients afterwards, extend it with --extend."
                )
    for number in sorted({1, *timetable.withdrawn.values()}):
        due = sum(timetable.is_due(id, number) for id in range(count))
        if due < (fewest := fewest_clients(config)):
            raise InputError(
                f"[membership] leaves round {number} with {due} client(s), and it needs {fewest}."
            )


def check_folders(config: Config) -> None:
    for key, folder in (
        ("clients.state-folder", config.clients.state_folder),
        ("generator.adapter-folder", config.generator.adapter_folder),
    ):
        if folder and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):  # noqa: PTH112
            raise InputError(f"{key} is {folder}, which is no folder to write in; create it.")


def check_models(plan: "Plan") -> list[str]:
    """Refuse a model that does not fit, and return what this machine lacks for the generator."""
    check_aggregation(plan.config, plan.spec)
    check_attack(plan.config, plan.spec, plan.deployed)
    check_membership(plan.config, plan.spec)
    # Imported last: transformers takes seconds, and most mistakes are found without it.
    from fedsyn.models.building import check_language_model, check_model
    from fedsyn.models.embedder import check_embedder

    config, task, has_global = plan.config, plan.task, plan.spec.uses_global_model
    if task.format and (plan.spec.uses_generator or plan.spec.tunes_generator):
        raise InputError(
            f"{config.strategy.name} needs text, and this task has images. Choose a strategy "
            "that averages weights, such as fedavg, or a centralized one."
        )
    if has_global:
        check_model(config.server.model, task, config, config.server, has_global)
    for name in plan.embedders:
        check_embedder(name, config.data.max_length)
    if plan.generates and config.evaluation.embedder:
        check_embedder(config.evaluation.embedder, config.data.max_length)
    if plan.spec.tunes_generator:
        check_own_server(config.generator)
        check_language_model(task, config)
        return plan.generator.missing_requirements()
    if plan.loads_client_models:
        for name in dict.fromkeys(model.name for model in config.clients.models):
            check_model(name, task, config, config.clients, has_global)
    return plan.generator.missing_requirements() if plan.uses_generator else []


def check_frozen_a(plan: "Plan") -> None:
    """It is for new runs only, since a stored one has trained both matrices and must go on so."""
    from fedsyn.models.lora_targets import check_no_embedding  # transformers is slow to import

    clients = plan.config.clients
    if plan.loads_client_models and clients.lora_frozen_a and "lora" in clients.tuning:
        for name in dict.fromkeys(model.name for model in clients.models):
            check_no_embedding(name, clients.lora_modules)


def check_language(plan: "Plan") -> None:
    """Only the data holder sees this error. In a deployment, each site checks its own rows."""
    for examples in (plan.task.train, plan.task.test):
        check_readable(plan.readers, examples.texts)
