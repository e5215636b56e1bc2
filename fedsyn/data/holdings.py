"""A run's data: the task, and which of its rows each client holds."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsyn.config.schema import Config
from fedsyn.data.canaries import Planting, plant
from fedsyn.data.examples import Examples, Task
from fedsyn.data.partition import partition_units, rows_by_owner
from fedsyn.data.tasks import load_task
from fedsyn.errors import InputError


@dataclass(frozen=True)
class Holdings:
    task: Task
    rows: list[np.ndarray]  # by client
    sizes: list[int]  # by client: all that the server is told of its rows
    planting: Planting | None = None  # in an audit

    @classmethod
    def of(cls, config: Config) -> "Holdings":
        """The server and each worker derive the same from the config."""
        unit_column = config.privacy.unit_column if config.privacy else None
        task = load_task(config.data, config.seed, unit_column, config.partition.column)
        count = config.clients.count
        if task.train.owners is not None:
            rows = rows_by_owner(task.train.owners, len(task.holders))
        elif not task.sites or count == 1:
            rows = partition_units(task.train, count, config.partition, config.seed)
        elif count == len(task.sites):
            rows = np.split(np.arange(len(task.train)), np.cumsum(task.sites)[:-1])
        else:
            raise InputError(f"Set clients.count to {len(task.sites)}, the number of data.sites.")
        if config.audit is None:
            return cls.dealt(config, task, rows)
        task, rows, planting = plant(task, rows, config.audit, config.seed)
        return replace(cls.dealt(config, task, rows), planting=planting)

    @classmethod
    def dealt(cls, config: Config, task: Task, rows: list[np.ndarray]) -> "Holdings":
        privacy, persons = config.noise, task.train.persons
        if privacy and privacy.public_size:
            return cls(task, rows, [privacy.public_size] * len(rows))
        if privacy and persons is not None:
            return cls(task, rows, [len(np.unique(persons[own])) for own in rows])
        return cls(task, rows, [len(own) for own in rows])

    def examples(self, client: int) -> Examples:
        return self.task.train.take(self.rows[client])

    @cached_property
    def fingerprint(self) -> str:
        dealt = np.concatenate([[len(own) for own in self.rows], *self.rows])
        return hashlib.sha256(self.task.train.fingerprint().encode() + dealt.tobytes()).hexdigest()
