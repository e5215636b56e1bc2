"""What a sweep writes: its trials, its winners as a config, and files for Weights & Biases."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from fedsyn.config.load import PER_STRATEGY, SWEEP, overridden
from fedsyn.config.tables import TomlTable, as_override, spell, without
from fedsyn.runs.summary import plain_table
from fedsyn.studies.space import Point, Range, Search, SweepSettings, nested
from fedsyn.studies.trials import Trial
from fedsyn.utils.files import write_text
from fedsyn.utils.spreadsheets import write_csv

TRIALS, WINNERS = "trials.csv", "winners.toml"
NOT_COVERED = (
    "Hyperparameter search is not covered by the guarantee. A run's ε covers that run alone, not "
    "the trials that chose its settings, and not the validation rows."
)


def describe(point: Point) -> str:
    return " ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in point.items()
    )


def write_outcome(
    table: TomlTable,
    settings: SweepSettings,
    trials: Sequence[Trial],
    notes: Sequence[str],
    out: Path,
) -> str:
    """Write trials.csv and winners.toml, and return what to tell the user."""
    score = f"validation_{settings.metric}"
    write_csv(out / TRIALS, [_row(trial, score) for trial in trials])
    winners: dict[str, Trial] = {}
    for trial in sorted((t for t in trials if t.score is not None), key=lambda t: -(t.score or 0)):
        winners.setdefault(trial.search.name, trial)
    if not winners:
        return ""
    file, best_first = out / WINNERS, list(winners.values())
    comments = "".join(f"# {line}\n" for line in ("Chosen on validation rows.", *notes))
    write_text(file, comments + tomli_w.dumps(_with_winners(table, best_first)))
    rows = [[name, describe(t.point), f"{t.score:.4f}"] for name, t in winners.items()]
    strategies = dict.fromkeys(trial.search.strategy for trial in best_first)
    vary = ["--vary", f"clients.tuning={','.join(settings.tunings)}"] if settings.tunings else []
    command = ["fedsyn", "compare", str(file), "--strategies", ",".join(strategies), *vary]
    return (
        f"\n{plain_table(['search', 'winner', score], rows)}\n\n"
        "The best of many scores is biased upwards. To get figures on the test rows, run:\n"
        f"  {shlex.join(command)} --out DIR"
    )


def export_to_wandb(
    table: TomlTable, settings: SweepSettings, searches: Sequence[Search], out: Path
) -> list[Path]:
    """Write a sweep file for each search. Its agents need the config at the same path."""
    config, files = out / "wandb" / "experiment.toml", []
    write_text(config, tomli_w.dumps(without(table, {SWEEP: None})))
    for search in (search for search in searches if search.space):
        fixed = search.fixed | {"tracking.wandb": True, "tracking.report": False}
        overrides = [as_override(nested(*item)) for item in fixed.items()]
        command = ["fedsyn", "run", str(config), "--engine", "local", *overrides]
        content = {
            "name": search.name,
            "method": settings.method,
            "metric": {"name": settings.metric, "goal": "maximize"},
            **({} if settings.method == "grid" else {"run_cap": settings.trials}),
            "parameters": {
                as_override(nested(key, 0)).removesuffix("=0"): _parameter(values)
                for key, values in search.space.items()
            },
            "command": [*command, "${args_no_hyphens}"],
        }
        files.append(config.with_name(re.sub(r"[^\w+-]+", "-", search.name) + ".yaml"))
        write_text(files[-1], yaml.safe_dump(content, sort_keys=False))
    return files


def _row(trial: Trial, score: str) -> dict[str, Any]:
    values = {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in trial.point.items()}
    runs = " ".join(job.name for job in trial.jobs)
    first = {"search": trial.search.name, score: trial.score}
    return first | values | {"error": trial.error, "runs": runs}


def _with_winners(table: TomlTable, best_first: Sequence[Trial]) -> TomlTable:
    """Write each winner into its strategy's table, by fine-tuning method if several ran."""
    layers = []
    for trial in reversed(best_first):  # so that the best method is the one that stays chosen
        strategy, tuning = trial.search.strategy, trial.search.tuning
        point = {key: {tuning: value} if tuning else value for key, value in trial.point.items()}
        point |= {"clients.tuning": tuning} if tuning else {}
        layers += [{PER_STRATEGY: {strategy: nested(*item)}} for item in point.items()]
    return overridden(without(table, {SWEEP: None}), layers)


def _parameter(values: list[Any] | Range) -> dict[str, Any]:
    if isinstance(values, list):
        # An agent would write other values in Python's syntax, not in TOML's.
        return {"values": [v if type(v) in (int, float) else spell(v) for v in values]}
    kinds = ("uniform", "log_uniform_values"), ("int_uniform", "q_log_uniform_values")
    kind = kinds[values.is_whole][values.log]
    step = {"q": 1} if kind.startswith("q") else {}
    return {"distribution": kind, "min": values.min, "max": values.max, **step}
