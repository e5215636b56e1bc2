"""Keeping rows together, where a column says which person or which client each belongs to."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from fedsyn.config.schema import MAX_CLIENTS, PartitionConfig
from fedsyn.data.examples import Examples
from fedsyn.data.labels import label_key
from fedsyn.data.table import Table, fold
from fedsyn.utils.errors import InputError, listing, suggest

PERSON_WORDS = {
    *("patient", "person", "user", "username", "customer", "author", "member", "employee"),
    *("student", "participant", "speaker", "reviewer", "sender", "email", "account", "name", "mrn"),
}


def person_columns(table: Table, used: Sequence[str]) -> tuple[str, ...]:
    """Find the unused columns whose names suggest that they identify persons."""

    def words(column: str) -> list[str]:
        return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])|(?i:id$)", " ", column).lower())

    others = (column for column in table.columns if fold(column) not in map(fold, used))
    return tuple(column for column in others if PERSON_WORDS.intersection(words(column)))


def person_numbers(
    table: Table, rows: Sequence[int], column: str, tests: Iterable[Table]
) -> tuple[list[str], np.ndarray]:
    """Return the persons' sorted names, and each row's index into them."""
    persons = _names_of(table, rows, column, "privacy.unit-column")
    for test in tests:
        if shared := set(persons).intersection(_names(test, column) or ()):
            raise InputError(
                f"{len(shared):,} person(s) have rows both in {table.source} and in "
                f"{test.source}, which is public. Keep each person in one of the two."
            )
    return numbered(persons)


def numbered(persons: Sequence[str]) -> tuple[list[str], np.ndarray]:
    names, numbers = np.unique(persons, return_inverse=True)
    return names.tolist(), numbers


def owners_in(
    table: Table, rows: Sequence[int], partition: PartitionConfig, persons: np.ndarray | None
) -> tuple[list[str], np.ndarray]:
    """Return the values of `partition.column` in order, and each row's index into them."""
    keys = _names_of(table, rows, column := str(partition.column), "partition.column")
    found = sorted(set(keys), key=lambda key: (len(key) * key.isdecimal(), key))
    names = list(dict.fromkeys(map(_name_key, partition.values or ()))) or found
    if unlisted := sorted(set(found) - set(names)):
        raise InputError(
            f"In {table.source}, {column!r} has the value(s) {listing(unlisted)}, which "
            "partition.values lacks. Add them there, or remove their rows."
        )
    if len(names) > MAX_CLIENTS:
        raise InputError(f"{column!r} names over {MAX_CLIENTS:,} clients; choose another column.")
    places = {name: place for place, name in enumerate(names)}
    owners = np.array([places[key] for key in keys])
    if persons is not None and len(set(zip(persons, owners, strict=True))) > len(set(persons)):
        raise InputError(
            f"In {table.source}, a person has rows under two values of {column!r}, and would pay "
            "ε at each client. Keep each person at one."
        )
    return names, owners


def _names_of(table: Table, rows: Sequence[int], column: str, key: str) -> list[str]:
    names = _names(table, column)
    if names is None:
        raise InputError(
            f"{table.source} has no column {column!r}, which {key} names. "
            + suggest(column, table.columns)
        )
    if nameless := [table.lines[row] for row in rows if not names[row]]:
        raise InputError(
            f"{table.source}, line {nameless[0]}: {column!r} is empty, and {key} needs it. Fill it "
            f"in, there and in {len(nameless) - 1:,} other row(s)."
        )
    return [names[row] for row in rows]


def _names(table: Table, column: str) -> list[str] | None:
    if fold(column) not in map(fold, table.columns):
        return None
    return list(map(_name_key, table.column(column)))


def _name_key(name: str) -> str:
    """Merge similar spellings, since splitting one person in two would weaken their privacy."""
    key = label_key(" ".join(name.split()))
    return key.lstrip("0") or "0" if key.isdecimal() else key


def units_of(examples: Examples) -> list[np.ndarray]:
    """Group the row numbers by person or, if persons are not known, one row to a group."""
    if examples.persons is None or not len(examples):
        return list(np.arange(len(examples))[:, None])
    by_person = np.argsort(examples.persons, kind="stable")
    return np.split(by_person, np.flatnonzero(np.diff(examples.persons[by_person])) + 1)


def unit_labels(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's majority label, and each row's unit."""
    if examples.persons is None:
        return examples.classes, np.arange(len(examples))
    labels = [np.bincount(examples.classes[rows]).argmax() for rows in units_of(examples)]
    return np.array(labels), np.unique(examples.persons, return_inverse=True)[1]
