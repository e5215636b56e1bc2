"""Dividing the training rows among clients."""

import numpy as np

from fedsyn.config.schema import PartitionConfig
from fedsyn.errors import InputError
from fedsyn.seeds import random_stream


def partition(
    labels: np.ndarray, clients: int, config: PartitionConfig, seed: int
) -> list[np.ndarray]:
    """Each client's row numbers. Every row goes to exactly one client.

    Dirichlet shares are drawn once per class. Drawing again until every client has rows would
    make the partition less skewed than α says, so at a small α a client may get none.
    """
    if clients > len(labels):
        raise InputError(
            f"clients.count is {clients}, but there are only {len(labels)} training rows; lower it."
        )
    random = random_stream(seed, "partition")
    owners = np.empty(len(labels), dtype=np.int64)
    if config.kind == "iid":
        owners[random.permutation(len(labels))] = np.arange(len(labels)) % clients
    else:
        for label in np.unique(labels):
            rows = random.permutation(np.flatnonzero(labels == label))
            shares = random.dirichlet(np.full(clients, config.alpha))
            sizes = np.diff(np.rint(shares.cumsum() * len(rows)), prepend=0).astype(np.int64)
            owners[rows] = np.repeat(np.arange(clients), sizes)
    by_owner = np.argsort(owners, kind="stable")
    return np.split(by_owner, np.bincount(owners, minlength=clients).cumsum()[:-1])
