"""Going on from a completed run: whether that can be done, and what is carried on."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from fedsyn.config.schema import Config, TrainingConfig
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.provenance import EXTENDED, provenance_of
from fedsyn.runs.scores import problem_in
from fedsyn.runs.unseen import check_unseen
from fedsyn.strategy import with_changes
from fedsyn.utils.errors import InputError, listing

if TYPE_CHECKING:
    from fedsyn.runs.plan import Plan


@dataclass(frozen=True)
class Extension:
    earlier: RunFolder
    runs: list[Record]  # all that the models have learnt from, with the earlier run last
    rounds: int  # of all the runs that it extends
    continues_global: bool
    own_models: list[int]  # the clients that go on from a model of their own
    # The rest is for a one-shot head, by the clients' ids.
    kept: dict[int, Record] = field(default_factory=dict)  # facts of the sums that still stand
    spent: dict[int, float | None] = field(default_factory=dict)  # by all that were ever asked
    reads_rows_again: bool = True  # if not, only clients that are new spend ε

    @property
    def run(self) -> str:
        return self.runs[-1]["run"]

    @classmethod
    def of(cls, plan: "Plan") -> "Extension | None":
        if not (path := plan.config.membership.earlier_run):
            return None
        earlier = RunFolder(path)
        result, stored = earlier.read_result(), earlier.read_config()
        _check_strategy(plan, stored)
        config, own_models = plan.config, _own_models(plan, earlier, result)
        has_network = plan.spec.uses_global_model and not plan.has_head
        continues_global = has_network or config.clients.head == "ridge"
        if continues_global:
            _check_same_model("server", config.server, stored.server)
            _check_same("server.model", config.server.model, stored.server.model)
            _check_saved(earlier.model())
        if own_models:
            _check_same_model("clients", config.clients, stored.clients)
        if continues_global or own_models:
            _check_same("data.problem", plan.task.problem, problem_in(result))
            _check_same("data.labels", plan.task.label_names, result["data"]["labels"])
            _check_unseen(plan, earlier, stored)
        *before, last = provenance_of(earlier, result)
        runs = [*before, last | {"model": str(path), EXTENDED: True}]
        rounds = result["rounds"] + result.get("extends", {}).get("rounds", 0)
        return _with_kept_sums(cls(earlier, runs, rounds, continues_global, own_models), plan)


def after_earlier_run(config: Config) -> Config:
    """Whoever was withdrawn stays so, and the earlier run's own timetable is in the past."""
    if not (path := config.membership.earlier_run):
        return config
    earlier, now = RunFolder(path), config.membership
    if (result := earlier.read_result())["status"] != "completed" or "site" in result:
        raise InputError(
            f"{path} is not the server's folder of a completed run, so it cannot be extended. "
            "Finish an interrupted run with --resume."
        )
    stored, gone = earlier.read_config(), result.get("membership", {}).get("withdrawn", {})
    past = stored.membership
    joins = {id: at for id, at in now.joins.items() if at == 1 or at != past.joins.get(id)}
    count = math.inf if config.partition.column else config.clients.count
    withdrawn = {id: 1 for id in gone if id not in joins and int(id) < count}
    for id, at in now.withdrawn.items():
        withdrawn[id] = 1 if at == past.withdrawn.get(id) else withdrawn.get(id, at)
    joins = {id: at for id, at in joins.items() if withdrawn.get(id) != 1}
    config = with_changes(config, membership={"joins": joins, "withdrawn": withdrawn})
    privacy, before = config.dp_guarantee, stored.dp_guarantee
    if config.is_one_shot and privacy and before and "delta" not in privacy.model_fields_set:
        config = with_changes(config, privacy={"delta": before.delta})
    # Training alone would start afresh, or would put the owners of kept sums to work.
    return with_changes(config, evaluation={"alone": False})


def notes_on_extension(plan: "Plan") -> list[str]:
    if not (extension := plan.extension):
        return []
    notes = [f"The run extends the run {extension.run}."]
    if extension.kept:
        notes.append(f"The sums of client(s) {listing(extension.kept)} are kept from that run.")
    elif plan.has_head:
        cost = ", which costs ε again" * bool(plan.config.dp_guarantee)
        notes.append(f"The head is solved for anew from every client's rows{cost}.")
    if plan.spec.trains_clients:
        notes.append("The models go on. Optimizers and any generator's adapter start afresh.")
    return [" ".join(notes)]


def _check_strategy(plan: "Plan", stored: Config) -> None:
    spec, name = plan.spec, plan.config.strategy.name
    _check_same("strategy.name", name, stored.strategy.name)
    kinds = {model.name for model in plan.config.clients.models}
    if spec.tunes_generator or (spec.uses_generator and not spec.trains_clients):
        obstacle = "what it learns lies in its texts and its generator"
    elif not spec.uses_clients:
        obstacle = "it learns from no client"
    elif spec.sends_weights and len(kinds) > 1:
        obstacle = "it saves only one of the server's models"
    else:
        return
    raise InputError(f"A run of {name} cannot be extended, since {obstacle}. Start a new run.")


def _own_models(plan: "Plan", earlier: RunFolder, result: Record) -> list[int]:
    if plan.spec.is_centralized:
        _check_same("clients.models", plan.model_name(0), result["global_model"])
        _check_saved(earlier.model())
        return [0]
    if not (plan.lists_clients and plan.spec.trains_clients):
        return []
    gone, config = result.get("membership", {}).get("withdrawn", {}), plan.config
    names = {
        id: own["model"]
        for own in result["clients"]
        if own["examples"] and (id := own["id"]) < config.clients.count
        if str(id) not in gone and not config.membership.is_withdrawn(id, 1)
    }
    if plan.deployed and result.get("deployed"):
        return list(names)  # each site checks its own
    at_hand = [id for id in names if not plan.deployed and earlier.model(id).is_dir()]
    # Where weights are averaged, a client starts each round from the global model.
    if len(at_hand) < len(names) and not plan.spec.sends_weights:
        raise InputError(
            f"The clients' models of {earlier.path} are not where this run's clients are. Extend "
            "a deployment on its sites, and a simulation only if it had clients.keep-models."
        )
    for id in at_hand:
        if plan.model_name(id) != names[id]:
            raise InputError(
                f"Client {id} had the model {names[id]!r}, and would now get another. Give "
                "clients.models one entry for each client."
            )
    return at_hand


def _with_kept_sums(extension: Extension, plan: "Plan") -> Extension:
    from fedsyn.runs.kept_sums import FEATURES, KeptSums, stamp_of_rows, terms_of_sums

    config, sums = plan.config, KeptSums(extension.earlier)
    if not (config.is_one_shot and sums.has(FEATURES)) or config.federation.secure_aggregation:
        return extension
    common = sums.facts(FEATURES)
    for key, value in terms_of_sums(config, plan.task).items():
        _check_same(key, value, common["terms"][key])
    due = [id for id in range(config.clients.count) if config.membership.is_due(id, 1)]
    kept: dict[int, Record] = {}
    for id in due:
        if sums.has(id) and str(id) not in config.membership.joins:
            stamp = None if plan.deployed else stamp_of_rows(config, plan.dataset, id)
            kept |= {id: facts} if (facts := sums.facts(id))["rows"] == stamp else {}
    spent, asked = {int(id): own for id, own in common["spent"].items()}, set(due) - kept.keys()
    # Clients are known to be new only if they are sites, and not parts of one file.
    are_sites = common["of sites"] == ("deployed" if plan.deployed else bool(config.data.sites))
    files, before = config.data.sites, extension.earlier.read_config().data.sites or ()
    were_read = any(id in spent or (files and files[id] in before) for id in asked)
    # A simulation cannot see whether a newcomer has persons of a site that has gone.
    by_person = config.dp_guarantee and config.dp_guarantee.unit_column and not plan.deployed
    may_repeat = by_person and spent.keys() - set(due)
    are_new = common["of sites"] and are_sites and not (were_read or may_repeat)
    return replace(extension, kept=kept, spent=spent, reads_rows_again=bool(asked) and not are_new)


def _check_unseen(plan: "Plan", earlier: RunFolder, stored: Config) -> None:
    """The models must not be scored on rows that they have trained on."""
    check_unseen(plan.config, plan.task, earlier, extends=True)
    if plan.config.evaluation.held_out > stored.evaluation.held_out:
        _check_same(
            "evaluation.held-out", plan.config.evaluation.held_out, stored.evaluation.held_out
        )


def _check_same_model(table: str, now: TrainingConfig, before: TrainingConfig) -> None:
    from fedsyn.models.continuing import CONTINUABLE_TUNINGS  # transformers is slow to import

    for key in TrainingConfig.SHAPING:
        _check_same(f"{table}.{key.replace('_', '-')}", getattr(now, key), getattr(before, key))
    if now.tuning not in CONTINUABLE_TUNINGS:
        raise InputError(
            f"A run with {now.tuning} tuning cannot be extended; only one with "
            f"{listing(CONTINUABLE_TUNINGS)} can. Start a new run."
        )


def _check_same(key: str, now: object, before: object) -> None:
    if now != before:
        raise InputError(
            f"The earlier run's {key} was {before!r}, and this one's is {now!r}. An extension "
            "must keep it; change it back, or start a new run."
        )


def _check_saved(model: Path) -> None:
    if not model.is_dir():
        raise InputError(f"There is no model {model} to go on from; restore it.")
