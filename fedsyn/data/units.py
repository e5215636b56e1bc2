"""Keeping a person's rows together, where `privacy.unit-column` says whose each row is."""

from collections.abc import Iterable, Sequence

import numpy as np

from fedsyn.data.examples import Examples
from fedsyn.data.labels import label_key
from fedsyn.data.table import Table, fold
from fedsyn.errors import InputError, suggest


def person_numbers(
    table: Table, rows: Sequence[int], column: str, tests: Iterable[Table]
) -> np.ndarray:
    """A number for the person of each of those rows."""
    names = _names(table, column)
    if names is None:
        raise InputError(
            f"{table.source} has no column {column!r}, which privacy.unit-column names. "
            + suggest(column, table.columns)
        )
    if nameless := [table.lines[row] for row in rows if not names[row]]:
        raise InputError(
            f"{table.source}, line {nameless[0]}: {column!r} is empty, so the row's person cannot "
            f"be protected. Fill it in, there and in {len(nameless) - 1:,} other row(s)."
        )
    persons = [names[row] for row in rows]
    for test in tests:
        if shared := set(persons).intersection(_names(test, column) or ()):
            raise InputError(
                f"{len(shared):,} person(s) have rows both in {table.source} and in "
                f"{test.source}, which is outside ε. Keep each person in one of the two."
            )
    return np.unique(persons, return_inverse=True)[1]


def _names(table: Table, column: str) -> list[str] | None:
    """Spellings that may be one person are: to join two costs accuracy, to split one privacy."""
    if fold(column) not in map(fold, table.columns):
        return None
    keys = (label_key(" ".join(name.split())) for name in table.column(column))
    return [key.lstrip("0") or "0" if key.isdecimal() else key for key in keys]


def units_of(examples: Examples) -> list[np.ndarray]:
    """The rows of each person or, if persons are not known, each row alone."""
    if examples.persons is None or not len(examples):
        return list(np.arange(len(examples))[:, None])
    by_person = np.argsort(examples.persons, kind="stable")
    return np.split(by_person, np.flatnonzero(np.diff(examples.persons[by_person])) + 1)


def unit_labels(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's commonest label, and each row's unit."""
    if examples.persons is None:
        return examples.labels, np.arange(len(examples))
    labels = [np.bincount(examples.labels[rows]).argmax() for rows in units_of(examples)]
    return np.array(labels), np.unique(examples.persons, return_inverse=True)[1]
