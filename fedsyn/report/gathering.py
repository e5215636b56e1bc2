"""Groups run folders into a report's rows, by the settings in which they differ."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fedsyn.config.schema import METHODS_DATA_KEYS
from fedsyn.report.rows import ReportedRun, Row, Setting, written
from fedsyn.runs.comparison import RECORD, read_cells
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.scores import problem_in, ranking_metric
from fedsyn.utils.errors import InputError

# Runs that differ in these solve different problems, and are never ranked together.
PROBLEM = ("data.", "partition.", "clients.count", "audit", "attack.")


def own_settings(row: Row, rows: Sequence[Row]) -> Setting:
    """The settings in which `row` differs from most rows of the same problem."""
    tables = [other.runs[0].keys for other in rows if other.runs and other.setting == row.setting]
    own = []
    for key, value in row.runs[0].keys.items() if row.runs else ():
        counts = Counter(table[key] for table in tables if key in table)
        is_usual = counts[value] * 2 > counts.total()
        if not (is_usual or key.startswith("privacy.") or key in dict(row.variant)):
            own.append((key, value))
    # An averaged model is fine-tuned as the clients' are, so its settings repeat theirs.
    echoes = {(key.replace("clients.", "server."), v) for key, v in own if "clients." in key}
    return tuple(setting for setting in own if setting not in echoes)


def gather(folders: Sequence[Path], asked: str | None = None) -> list[Row]:
    found = [run for folder in folders for run in _runs_in(folder.expanduser().resolve())]
    problems = [problem_in(run.result) for run in found if run.folder.has_result()]
    metric = ranking_metric(problems, asked, "--metric") if problems else asked or "accuracy"
    runs = [replace(run, metric=metric) for run in found]
    if lacking := [run for run in runs if run.completed and metric not in run.result]:
        raise InputError(
            f"{lacking[0].folder.path} has no {metric}: it is from an earlier release, or was "
            "scored on one class or value. Choose another --metric."
        )
    varied = dict.fromkeys(key for run in runs for key in run.declared)
    # A strategy's own key makes variants of it, which can be ranked. Any other makes a setting.
    own = [key for key in varied if key.startswith("strategy.")]
    problem = [k for k in _differing(runs) if k.startswith(PROBLEM) and k not in METHODS_DATA_KEYS]
    keys = [key for key in varied | dict.fromkeys(problem) if key not in own]

    groups: dict[tuple[str, Setting, Setting], list[ReportedRun]] = defaultdict(list)
    for run in runs:
        overruled = run.cell.overruled.items() if run.cell else ()
        variant = _setting(run, own) + tuple((key, written(value)) for key, value in overruled)
        for setting in _settings_for(run, keys, runs):
            groups[run.strategy, setting, variant].append(run)
    rows: dict[tuple[str, Setting, Setting], Row] = {}
    for (strategy, setting, variant), group in groups.items():
        differing = _differing(group, whether_set=True)
        for run in group:
            identity = strategy, setting, variant + _setting(run, differing)
            rows.setdefault(identity, Row(*identity)).add(run)
    return list(rows.values())


def _runs_in(path: Path) -> list[ReportedRun]:
    if (path / RECORD).is_file():
        return [
            ReportedRun(RunFolder(path / c.run), c.strategy, c.seed, c) for c in read_cells(path)
        ]
    folders = [RunFolder(path)]
    if not folders[0].has_result():
        folders = [RunFolder(file.parent) for file in sorted(path.glob("*/result.json"))]
        folders = [folder for folder in folders if ".unfinished-" not in folder.path.name]
    if not folders:
        raise InputError(f"{path} is no run folder, folder of runs or comparison; name one.")
    results = [(folder, folder.read_result()) for folder in folders]
    results = [(folder, r) for folder, r in results if r["data"]["test_rows"]]
    if not results:
        raise InputError(f"The run in {path} scored no model, so it has no report.")
    return [ReportedRun(folder, result["strategy"], result["seed"]) for folder, result in results]


def _settings_for(
    run: ReportedRun, keys: Sequence[str], runs: Sequence[ReportedRun]
) -> list[Setting]:
    """A run that ignores a key, as a centralized one ignores α, is listed under each value."""
    own = _setting(run, keys)
    if len(own) == len(keys) or not run.completed:
        return [own]
    others = dict.fromkeys(_setting(other, keys) for other in runs)
    return [s for s in others if len(s) == len(keys) and set(own) <= set(s)] or [own]


def _setting(run: ReportedRun, keys: Iterable[str]) -> Setting:
    return tuple((key, run.keys[key]) for key in keys if key in run.keys)


def _differing(runs: Iterable[ReportedRun], whether_set: bool = False) -> list[str]:
    """The keys whose values differ between runs. With `whether_set`, a missing key differs too."""
    tables = [run.keys for run in runs if run.completed]
    keys = dict.fromkeys(key for table in tables for key in table)
    return [k for k in keys if len({t.get(k) for t in tables if whether_set or k in t}) > 1]
