"""Which runs a saved model has learnt from, and what they spent. Its config.json lists them."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from fedsyn.config.schema import Config
from fedsyn.privacy.accounting import EarlierRun, Phase, epsilon_of, round_up
from fedsyn.privacy.ledger import Ledger
from fedsyn.runs.budgets import budget_of
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.guarantee import CONDITIONS, unit_of
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import write_json

KEY, FORMAT = "fedsyn_provenance", 1
EXTENDED = "extended"  # marks a run that a later one extends, and whose rows that one reads again
SAVED_MODELS = ("model", "clients/*/model", "attributes/*")  # within a run folder
CONFIGS = ("config.json", "base/config.json")  # the second is an adapter's base model


def provenance_of(folder: RunFolder, result: Record | None = None) -> list[Record]:
    """Return the runs that its models started from, followed by the run itself."""
    result = result or folder.read_result()
    data = result["data"]
    # Format 1 did not record it, and always partitioned by the seed.
    terms = {"partition_disclosed": not data.get("train_sha256")} | (result.get("privacy") or {})
    own = {
        "run": result["run_id"],
        "task": data["task"] if data.get("train_sha256") else None,  # if its rows are public
        "unit": result["privacy_unit"],
        "reproducible": terms.get("reproducible", False),
        "conditions": [key for key in CONDITIONS if terms.get(key)],
        "ledgers": _ledgers(folder, result) if result["privacy_unit"] else [],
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


def inheriting_epsilon(config: Config, earlier: Sequence[Record]) -> Config:
    """Add the ledgers of the earlier runs that may have read the same rows."""
    privacy = config.dp_guarantee
    if privacy is None:
        return config
    task = None if config.data.is_own else config.data.name
    related = [] if privacy.public_start else [r for r in earlier if r["task"] in (None, task)]
    related = [run for run in earlier if run.get(EXTENDED) or run in related]
    remedy = "If it has learnt from none of these rows, set privacy.public-start = true."
    if any(run.get(EXTENDED) for run in related):
        remedy = "An extension always counts the run that it extends."
    for run in related:
        is_void = run["reproducible"] and not privacy.reproducible
        if is_void or run["unit"] != unit_of(config, privacy):
            raise InputError(
                f"The model {run['model']!r} comes from a run without a guarantee per "
                f"{unit_of(config, privacy)}, so no ε would hold for what starts from it. {remedy}"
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
    for pattern in SAVED_MODELS if path.is_dir() else ():
        if path.match(pattern):
            folder = RunFolder(path.absolute().parents[pattern.count("/")])
            with suppress(InputError, KeyError):  # it is not a run folder
                if not marked or folder.status() not in (None, "completed"):
                    return provenance_of(folder)
    return marked["runs"] if marked else []


def _cached_config(name: str) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # the name of a served model or an image network
        if isinstance(file := try_to_load_from_cache(name, CONFIGS[0]), str):
            return [Path(file)]
    return []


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
