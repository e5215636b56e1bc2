"""Splitting, partitioning and subsampling a private file by a hash of each privacy unit.

With a shuffle, adding one row could move hundreds of others between clients. With a hash, no unit
affects another, so each client's guarantee holds for the whole file. The hash need not be secret.
"""

import numpy as np

from fedsyn.config.schema import PartitionConfig
from fedsyn.data.examples import Examples, Text
from fedsyn.data.partition import rows_by_owner
from fedsyn.data.table import fold
from fedsyn.data.units import unit_labels
from fedsyn.utils.errors import InputError
from fedsyn.utils.seeds import derive_seed, random_stream


def text_key(text: Text) -> str:
    """Normalize a text, so that texts which differ only in case or spaces are equal."""
    return "\t".join(" ".join(fold(part).split()) for part in text)


def draws(examples: Examples, *purpose: int | str) -> np.ndarray:
    """Hash each row's person, or else its text, to a number between 0 and 1."""
    if examples.persons is None:
        keys = list(map(text_key, examples.texts))
    else:
        keys = [examples.names[person] for person in examples.persons]
    return np.array([derive_seed(*purpose, key) >> 10 for key in keys]) / 2**53


def hashed_split(examples: Examples, fraction: float, key: str) -> tuple[Examples, Examples]:
    """Hold out rows without a seed, since each further seed would expose other private rows."""
    held_out = draws(examples, key) < fraction
    if held_out.all() or not held_out.any():
        raise InputError(f"There are too few rows to hold some out; add rows, or set data.{key}.")
    return examples.take(np.flatnonzero(~held_out)), examples.take(np.flatnonzero(held_out))


def hashed_partition(
    examples: Examples, classes: int, clients: int, config: PartitionConfig, seed: int
) -> list[np.ndarray]:
    """Return each client's row numbers. The seed decides each label's client probabilities."""
    if clients == 1:
        return [np.arange(len(examples))]
    proportions = np.full((classes, clients), 1 / clients)
    if config.kind != "iid":
        count = classes if config.kind == "dirichlet" else 1
        proportions[:] = random_stream(seed, "partition").dirichlet([config.alpha] * clients, count)
    labels, unit_of_row = unit_labels(examples)
    labels, drawn = labels[unit_of_row], draws(examples, seed, "partition")
    owners = np.empty(len(examples), dtype=np.int64)
    for label in np.unique(labels):
        ends = proportions[label].cumsum()[:-1]
        owners[labels == label] = np.searchsorted(ends, drawn[labels == label], side="right")
    return rows_by_owner(owners, clients)
