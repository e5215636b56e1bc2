"""Which runs a saved model has learnt from, and what they spent. Its config.json lists them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from fedsyn.config.schema import Config, DataConfig
from fedsyn.privacy.accounting import TOLERANCE, EarlierRun, Phase, epsilon_of, round_up
from fedsyn.privacy.ledger import Ledger
from fedsyn.runs.budgets import budget_of
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import conditions_of, unit_of
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import write_json

KEY, FORMAT = "fedsyn_provenance", 1
EXTENDED = "extended"  # marks a run that a later one extends, and whose rows that one reads again
SAVED_MODELS = ("model", "clients/*/model", "attributes/*")  # within a run folder
CONFIGS = ("config.json", "base/config.json")  # the second is an adapter's base model


def provenance_of(folder: RunFolder, result: Record | None = None) -> list[Record]:
    """Return the runs that its models started from, followed by the run itself."""
    result = result or folder.read_result()
    data, unit = result["data"], result["privacy_unit"]
    config = folder.read_config() if (folder.path / "config.toml").is_file() else None
    ledgers = _ledgers(folder, result) if unit else []
    if unit and folder.status() == "completed":
        _check_ledgers(folder, result, config, ledgers)
    # Each site of a deployment names its own file and its own column.
    named = None if result.get("deployed") else config
    privacy = named.privacy if named and unit == "person" else None
    own = {
        "run": result["run_id"],
        "task": data["task"] if data.get("train_sha256") else None,  # if its rows are public
        "sources": _sources(named.data) if named else [],
        "unit": unit,
        "unit_column": privacy and privacy.unit_column,
        "reproducible": (result.get("privacy") or {}).get("reproducible", False),
        "conditions": conditions_of(result),
        "ledgers": ledgers,
    }
    return [*result.get("started_from", []), own]


def mark_models(folder: RunFolder, runs: list[Record]) -> None:
    """Record the runs in each model's config, where they survive a copy or an upload."""
    runs = [
        {key: own for key, own in run.items() if key not in ("model", EXTENDED)} for run in runs
    ]
    for pattern in (f"{model}/{config}" for model in SAVED_MODELS for config in CONFIGS):
        for file in folder.path.glob(pattern):
            content = json.loads(file.read_text(encoding="utf-8"))
            write_json(file, content | {KEY: {"format": FORMAT, "runs": runs}})


def earlier_runs(models: Iterable[str]) -> list[Record]:
    """Return the runs behind these loaded models, each once and with one model's name."""
    runs = {run["run"]: run | {"model": name} for name in models for run in _of(name)}
    return list(runs.values())


def run_that_saved(model: str) -> RunFolder | None:
    """Return the run folder that holds this model, if one does."""
    path = Path(model)
    for pattern in SAVED_MODELS if path.is_dir() else ():
        if path.match(pattern):
            folder = RunFolder(path.absolute().parents[pattern.count("/")])
            if _is_run(folder):
                return folder
    return None


def related_runs(config: Config, earlier: Iterable[Record], deployed: bool = False) -> list[Record]:
    """Return those that may have read the same rows."""
    task = None if config.data.is_own else config.data.name
    is_public = config.privacy and config.privacy.public_start
    return [
        run
        for run in earlier
        if run.get(EXTENDED)
        or (_has_same_source(run, config) and not deployed)
        or (run["task"] in (None, task) and not is_public)
    ]


def inheriting_epsilon(config: Config, earlier: Sequence[Record], deployed: bool = False) -> Config:
    """Add the ledgers of the earlier runs that may have read the same rows."""
    privacy = config.dp_guarantee
    if privacy is None:
        return config
    related = related_runs(config, earlier, deployed)
    remedy = "If it has learnt from none of these rows, set privacy.public-start = true."
    if not deployed and any(_has_same_source(run, config) for run in related):
        remedy = "It has learnt from the same training data, which no setting can undo."
    if any(run.get(EXTENDED) for run in related):
        remedy = "An extension always counts the run that it extends."
    for run in related:
        is_void = run["reproducible"] and not privacy.reproducible
        if is_void or run["unit"] != unit_of(config, privacy):
            raise InputError(
                f"The model {run['model']!r} comes from a run without a guarantee per "
                f"{unit_of(config, privacy)}, so no ε would hold for what starts from it. {remedy}"
            )
        if (column := run.get("unit_column")) not in (None, privacy.unit_column):
            raise InputError(
                f"The model {run['model']!r} comes from a run with a guarantee per {column!r}, so "
                f"no ε would hold per {privacy.unit_column!r}. Give both runs the same "
                f"privacy.unit-column. {remedy}"
            )
    spent = epsilon_of((EarlierRun.of(run["ledgers"]) for run in related), privacy.delta)
    if privacy.epsilon and spent > 0.98 * privacy.epsilon:
        raise InputError(
            f"The model {related[0]['model']!r} has already cost ε = {round_up(spent)}, and "
            f"privacy.epsilon = {privacy.epsilon:g} is for both runs together; raise it. {remedy}"
        )
    inherited = {
        "inherited": [run["ledgers"] for run in related],
        "inherited_conditions": sorted({key for run in related for key in run["conditions"]}),
    }
    return config.model_copy(update={"privacy": privacy.model_copy(update=inherited)})


def _of(name: str) -> list[Record]:
    path, marked = Path(name), None
    for file in (path / own for own in CONFIGS) if path.is_dir() else _cached_config(name):
        with suppress(OSError, ValueError):
            marked = marked or json.loads(file.read_text(encoding="utf-8")).get(KEY)
    if marked and marked["format"] > FORMAT:
        raise InputError(f"The model {name!r} was saved by a newer fedsyn; upgrade to open it.")
    # A run that is unfinished, or of format 1, has not marked its models.
    if (folder := run_that_saved(name)) and (not marked or folder.status() != "completed"):
        return provenance_of(folder)
    return marked["runs"] if marked else []


def _is_run(folder: RunFolder) -> bool:
    with suppress(InputError):
        return {"status", "run_id", "data", "privacy_unit"} <= folder.read_result().keys()
    return False


def _sources(data: DataConfig) -> list[str]:
    """Digest the names of the training data, so that an uploaded model shows no path."""
    files = [file.resolve() for file in (data.train, *(data.sites or ())) if file]
    return [hashlib.sha256(ascii(str(own)).encode()).hexdigest() for own in files or [data.name]]


def _has_same_source(run: Record, config: Config) -> bool:
    return not set(run.get("sources", ())).isdisjoint(_sources(config.data))


def _cached_config(name: str) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # the name of a served model or an image network
        if isinstance(file := try_to_load_from_cache(name, CONFIGS[0]), str):
            return [Path(file)]
    return []


def _check_ledgers(
    folder: RunFolder, result: Record, config: Config | None, ledgers: list[list[list[float]]]
) -> None:
    """A ledger that is lost or outdated must not pass for ε that was never spent."""
    stated = result["epsilon"] or 0.0
    if "site" in result:  # a site's folder has only its own ledger
        stated = max((own.get("epsilon") or 0.0 for own in result["clients"]), default=0.0)
    earlier = config.privacy.inherited if config and config.privacy else []
    if config and config.is_one_shot and "extends" in result:
        # Its ε includes that of sums which were kept, and which no ledger of its own lists.
        earlier = [run["ledgers"] for run in result["started_from"]]
    found = epsilon_of(map(EarlierRun.of, [*earlier, ledgers]), result["delta"])
    if found < stated * (1 - TOLERANCE):
        raise InputError(
            f"The run in {folder.path} spent ε = {round_up(stated)}, but its ledgers account for "
            f"only {round_up(found)}, so its cost cannot be carried on. Restore its config.toml "
            "and every ledger.json, those in clients/ too."
        )


def _ledgers(folder: RunFolder, result: Record) -> list[list[list[float]]]:
    """Sites keep their own ledgers, so theirs are replaced by the most they can have spent."""
    files = [*folder.path.glob("ledger.json"), *folder.path.glob("clients/*/ledger.json")]
    ledgers = [Ledger(file).phases() for file in files]
    if result.get("deployed") and not files:
        config = folder.read_config()
        # A run that failed after saving its model lists its sites only in its metrics.
        listed = result["clients"] or [
            c for own in folder.read_metrics()[-1:] for c in own["clients"]
        ]
        sites = (c for c in listed if c["examples"] and "sums_from" not in c)
        for budget in (budget_of(config, site["id"], site["examples"]) for site in sites):
            size = [cost for cost in budget.beside if isinstance(cost, Phase)]
            ledgers.append([*budget.all_phases(), budget.release, *size])
    lists = ([[p.sample_rate, p.noise, p.steps] for p in own] for own in ledgers)
    return EarlierRun.of(lists).as_lists()
