"""The canaries that an audit plants at one client, and the rows that it withholds from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedsyn.config.schema import AuditConfig
from fedsyn.data.examples import Examples, Task
from fedsyn.data.secret_canaries import Secrets, plant_secrets
from fedsyn.utils.errors import InputError
from fedsyn.utils.seeds import random_stream

MOST_MEMBERS, FEWEST_ROWS = 1000, 8


@dataclass(frozen=True)
class CanarySet:
    client: int
    canaries: Examples  # rows taken from all clients, and given a wrong label
    included: np.ndarray  # whether the client trains on each, by a fair coin
    members: Examples  # ordinary rows on which the client trains
    others: Examples  # as many of its rows, withheld from training
    secrets: Sequence[Secrets]  # in rows that are added to the client's own


def plant(
    task: Task, rows: list[np.ndarray], audit: AuditConfig, seed: int
) -> tuple[Task, list[np.ndarray], CanarySet]:
    train, count, random = task.train, audit.canaries, random_stream(seed, "audit")
    if train.persons is not None:
        raise InputError("Canaries are single rows, so audit without privacy.unit-column.")
    if task.problem != "single-label":
        raise InputError("Canaries get one wrong label, so an audit needs a single-label task.")
    if 2 * count > len(train):
        raise InputError(f"Lower audit.canaries to {len(train) // 2:,}, half of the training rows.")
    taken = random.choice(len(train), count, replace=False)
    rows = [own[~np.isin(own, taken)] for own in rows]
    client = int(np.argmax(list(map(len, rows)))) if audit.client is None else audit.client
    if client >= len(rows) or len(rows[client]) < FEWEST_ROWS:
        raise InputError(f"There is no client {client} with {FEWEST_ROWS} rows; set audit.client.")

    labels, classes = train.labels.copy(), len(task.label_names)
    labels[taken] = (labels[taken] + random.integers(1, classes, count)) % classes
    train = replace(train, labels=labels)

    # Both come from the client's own rows, or its label skew would look like leakage.
    size = min(MOST_MEMBERS, len(rows[client]) // 4)
    members, others = random.permutation(rows[client])[: 2 * size].reshape(2, size)
    included = random.random(count) < 0.5
    rows[client] = np.union1d(np.setdiff1d(rows[client], others), taken[included])
    secrets: list[Secrets] = []
    if audit.repeats:
        train, secrets = plant_secrets(train, audit.repeats, seed)
        rows[client] = np.append(rows[client], np.arange(len(task.train), len(train)))
    canary_set = CanarySet(
        client, train.take(taken), included, train.take(members), train.take(others), secrets
    )
    return replace(task, train=train), rows, canary_set
