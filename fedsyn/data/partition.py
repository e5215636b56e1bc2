"""Dividing the training rows among clients."""

import numpy as np

from fedsyn.config.schema import PartitionConfig
from fedsyn.data.examples import Examples
from fedsyn.data.units import unit_labels, units_of
from fedsyn.utils.errors import InputError
from fedsyn.utils.seeds import random_stream


def partition_units(
    examples: Examples, clients: int, config: PartitionConfig, seed: int
) -> list[np.ndarray]:
    """Return each client's row numbers. A person goes to one client, by their majority label."""
    if examples.persons is None:
        return partition(examples.classes, clients, config, seed)
    units, no_rows = units_of(examples), np.empty(0, dtype=np.int64)
    partitioned = partition(unit_labels(examples)[0], clients, config, seed)
    return [np.sort(np.concatenate([no_rows, *(units[u] for u in own)])) for own in partitioned]


def partition(
    labels: np.ndarray, clients: int, config: PartitionConfig, seed: int
) -> list[np.ndarray]:
    """Return each client's row numbers. Every row goes to exactly one client.

    Dirichlet proportions are drawn once per class. Drawing again until every client has rows would
    make the partition less skewed than α says, so at a small α a client may get none.
    """
    if clients > len(labels):
        raise InputError(
            f"clients.count is {clients}, but there are only {len(labels)} training rows (or "
            "persons); lower it."
        )
    random = random_stream(seed, "partition")
    owners = np.empty(len(labels), dtype=np.int64)
    if config.kind == "iid":
        owners[random.permutation(len(labels))] = np.arange(len(labels)) % clients
    else:
        # Quantity skew makes one draw for all rows, whatever their labels.
        groups = np.zeros_like(labels) if config.kind == "quantity" else labels
        for group in np.unique(groups):
            rows = random.permutation(np.flatnonzero(groups == group))
            ends = random.dirichlet(np.full(clients, config.alpha)).cumsum()
            sizes = np.diff(np.rint(ends * len(rows)), prepend=0).astype(np.int64)
            owners[rows] = np.repeat(np.arange(clients), sizes)
    return rows_by_owner(owners, clients)


def rows_by_owner(owners: np.ndarray, clients: int) -> list[np.ndarray]:
    by_owner = np.argsort(owners, kind="stable")
    return np.split(by_owner, np.bincount(owners, minlength=clients).cumsum()[:-1])
