"""Keeping a run from being scored on rows that an earlier run's model has trained on."""

import filecmp
from collections.abc import Iterable
from pathlib import Path

from fedsyn.config.schema import Config, DataConfig
from fedsyn.config.tables import spell
from fedsyn.data.builtin import BUILTINS
from fedsyn.data.examples import Task
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.provenance import run_that_saved
from fedsyn.utils.errors import InputError


def check_initial_models(config: Config, task: Task, models: Iterable[str]) -> None:
    """Check every run behind the models, as far as their run folders are still in place."""
    names = list(models)
    for earlier in filter(None, map(run_that_saved, names)):  # The list grows meanwhile.
        if (earlier.path / "config.toml").is_file() and _has_learnt_from_rows(earlier):
            check_unseen(config, task, earlier)
        starts = {run.get("model") for run in earlier.read_result().get("started_from", [])}
        names += sorted(starts - {None, *names})


def check_unseen(config: Config, task: Task, earlier: RunFolder, extends: bool = False) -> None:
    """Rows that are cut from the same training data must be cut as the earlier run cut them.

    An extension's file is taken for the earlier run's under any name, since it may have grown.
    """
    stored, result, data = earlier.read_config(), earlier.read_result(), config.data
    is_extended = extends and bool(data.train)
    is_shared = is_extended or _share_rows(data, stored.data)
    # The rows of a deployment are at its sites, whatever its config names.
    if result.get("deployed") or not (task.is_cut and is_shared):
        return
    now = _split(config, task.label_names, data.score_on)
    before = _split(stored, result["data"]["labels"], data.score_on)
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    # Only a run without privacy keeps a digest, which also shows that the file has changed.
    is_comparable = is_extended or _sample(config) == _sample(stored)
    has_other_rows = earlier.read_digests()[1] not in (None, task.test.fingerprint())
    if not (changed or (is_comparable and has_other_rows)):
        return
    if changed and set(changed) <= {"data.test-seed", "seed"}:
        remedy = "set " + " and ".join(f"{key} = {spell(before[key])}" for key in changed)
    else:
        cause = f"they differ in {changed[0]}" if changed else "its scored rows were others"
        remedy = f"give both runs the same rows and split, with one data.test-seed ({cause})"
    raise InputError(
        f"The {data.score_on} rows would be cut from the training data anew, and {earlier.path} "
        f"has trained on some of them. Give other rows in data.{data.score_on}, or {remedy}."
    )


def _has_learnt_from_rows(earlier: RunFolder) -> bool:
    config = earlier.read_config()
    return config.strategy.name != "zero-shot" or config.generator.from_run is not None


def _cuts_test(data: DataConfig) -> bool:
    builtin = BUILTINS.get(data.name or "")
    return not data.test and bool(data.train or (builtin and not builtin.tests))


def _share_rows(data: DataConfig, before: DataConfig) -> bool:
    files = list(filter(None, [before.train, *(before.sites or ())]))
    if data.train:
        return any(_is_same(data.train, file) for file in files)
    return not files and data.name == before.name


def _is_same(one: Path, other: Path) -> bool:
    are_files = one.is_file() and other.is_file()
    return one.resolve() == other.resolve() or (are_files and filecmp.cmp(one, other, False))


def _split(config: Config, labels: list[str], part: str) -> Record:
    """Return the settings that decide which rows `load_task` holds out as that part."""
    data, by_hash = config.data, config.partitions_by_hash
    test_seed = config.seed if data.test_seed is None else data.test_seed
    split: Record = {
        "data.test": _cuts_test(data),
        "[privacy]": by_hash,
        "privacy.unit-column": config.privacy and config.privacy.unit_column,
    }
    if _cuts_test(data):
        split |= {"data.test-fraction": data.test_fraction}
        split |= {} if by_hash else {"data.test-seed": test_seed}
    if part == "validation":
        split |= {"data.score-on": data.score_on, "data.validation": bool(data.validation)}
        split |= {"data.validation-fraction": data.validation_fraction}
        split |= {} if by_hash else {"seed": config.seed}
    if not by_hash:  # A seeded split shuffles each label's rows in turn.
        split |= {"data.labels": list(labels), "data.label": data.label_columns}
        split |= {"data.unlabelled": data.unlabelled}
    return split


def _sample(config: Config) -> tuple[object, ...]:
    """Return the settings that choose the scored rows among those that are held out."""
    data = config.data
    return data.score_on, data.test_limit, data.test_limit and config.seed
