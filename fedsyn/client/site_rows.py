"""Reading a site's own rows for a run. The details of an error stay in its own log."""

import traceback
from dataclasses import replace

import numpy as np

from fedsyn.client.site_settings import SiteSettings
from fedsyn.config.schema import Config
from fedsyn.data.examples import Examples, Task
from fedsyn.data.labels import label_ids, label_key
from fedsyn.data.overlap import BY_CHANCE, share_in_common
from fedsyn.data.tasks import read_text_task
from fedsyn.utils.errors import InputError, Misconfigured, listing


def read_rows(
    site: SiteSettings, config: Config, labels: list[str], checks_test: bool, private: bool
) -> Task:
    """Return the site's training and test rows, numbered by the run's `labels`."""
    unit_column = config.privacy.unit_column if config.privacy else None
    try:
        task = read_text_task(config.data, unit_column, private=private)
        if checks_test:
            check_held_out(site, task)
    except Exception:
        traceback.print_exc()
        raise Misconfigured(
            "Its data or test file is missing or malformed, or has a label that the run lacks. "
            "The site's own log says what is wrong, as does `fedsyn site check` there."
        ) from None
    return _relabelled(task, labels)


def check_held_out(site: SiteSettings, task: Task) -> None:
    is_released = site.release_scores and task.tests
    if is_released and share_in_common(task.train.texts, task.test.texts) > BY_CHANCE:
        raise InputError(
            "ε does not cover released scores, and many rows of site.test are also in site.data. "
            "Remove them from one of the two, or leave out release-scores."
        )


def _relabelled(task: Task, names: list[str]) -> Task:
    """Map the site's declared labels to the run's, whichever of them occur in its rows."""
    if task.bounds:
        return replace(task, label_names=names)
    known = label_ids(names, by_number=True)
    if foreign := [name for name in task.label_names if label_key(name) not in known]:
        raise Misconfigured("It lists labels that the run lacks.", f"They are {listing(foreign)}.")
    ids = np.array([known[label_key(name)] for name in task.label_names], dtype=np.int64)

    def mapped(rows: Examples) -> Examples:
        if task.problem == "single-label":
            return replace(rows, labels=ids[rows.labels])
        return replace(rows, labels=rows.labels @ np.eye(len(names), dtype=bool)[ids])

    tests = {suffix: mapped(own) for suffix, own in task.tests.items()}
    return replace(task, label_names=names, train=mapped(task.train), tests=tests)
