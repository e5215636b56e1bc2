"""Splitting, partitioning and limiting a private file, each unit by a hash of its own.

A shuffle would let one row move hundreds of others, and so change several clients' rows at once.
Here a unit's place depends on no other unit, so what holds at each client holds for the file. The
hash need not be secret for that.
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
    """Texts that differ only in case or spaces are one."""
    return "\t".join(" ".join(fold(part).split()) for part in text)


def draws(examples: Examples, *purpose: int | str) -> np.ndarray:
    """A number from 0 to 1 for each row, which follows from its person's name or else its text."""
    if examples.persons is None:
        keys = list(map(text_key, examples.texts))
    else:
        keys = [examples.names[person] for person in examples.persons]
    return np.array([derive_seed(*purpose, key) >> 10 for key in keys]) / 2**53


def hashed_split(examples: Examples, fraction: float, key: str) -> tuple[Examples, Examples]:
    """No seed enters, or every further seed would give up other rows."""
    held_out = draws(examples, key) < fraction
    if held_out.all() or not held_out.any():
        raise InputError(f"There are too few rows to hold some out; add rows, or set data.{key}.")
    return examples.take(np.flatnonzero(~held_out)), examples.take(np.flatnonzero(held_out))


def hashed_partition(
    examples: Examples, classes: int, clients: int, config: PartitionConfig, seed: int
) -> list[np.ndarray]:
    """Each client's row numbers. The chance of each client, given the label, is from the seed."""
    if clients == 1:
        return [np.arange(len(examples))]
    shares = np.full((classes, clients), 1 / clients)
    if config.kind != "iid":
        count = classes if config.kind == "dirichlet" else 1
        shares[:] = random_stream(seed, "partition").dirichlet([config.alpha] * clients, count)
    labels, unit_of_row = unit_labels(examples)
    labels, drawn = labels[unit_of_row], draws(examples, seed, "partition")
    owners = np.empty(len(examples), dtype=np.int64)
    for label in np.unique(labels):
        ends = shares[label].cumsum()[:-1]
        owners[labels == label] = np.searchsorted(ends, drawn[labels == label], side="right")
    return rows_by_owner(owners, clients)
