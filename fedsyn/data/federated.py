"""A run's data: the task, and which of its rows each client holds."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsyn.config.schema import Config
from fedsyn.data.canaries import CanarySet, plant
from fedsyn.data.examples import Examples, Task
from fedsyn.data.hashing import draws, hashed_partition
from fedsyn.data.partition import partition_units, rows_by_owner
from fedsyn.data.tasks import load_task
from fedsyn.utils.errors import InputError


@dataclass(frozen=True)
class FederatedDataset:
    task: Task
    rows: list[np.ndarray]  # each client's row numbers
    sizes: list[int]  # each client's size, as the server knows it
    canary_set: CanarySet | None = None  # set only in an audit
    held_out: Sequence[np.ndarray] = ()  # each client's other rows, if `evaluation.held-out` is set

    @classmethod
    def of(cls, config: Config) -> "FederatedDataset":
        """Load and partition the data. The server and every worker get the same result."""
        unit_column = config.privacy.unit_column if config.privacy else None
        by_hash, partition = config.partitions_by_hash, config.partition
        data, files = config.data, config.data.sites or []
        # A site that is withdrawn keeps its place in the list, but its file may have gone.
        ids = np.flatnonzero([not config.membership.is_withdrawn(n, 1) for n in range(len(files))])
        data = data.model_copy(update={"sites": [files[id] for id in ids]}) if len(ids) else data
        task = load_task(data, config.seed, unit_column, partition, by_hash)
        train, count = task.train, config.clients.count
        if train.owners is not None:
            rows = rows_by_owner(train.owners, len(task.holders))
        elif train.sites is not None and count > 1:
            if count != len(files):
                raise InputError(
                    f"Set clients.count to {len(files)}, the number of data.sites, or leave it out."
                )
            rows = rows_by_owner(ids[train.sites], count)
        elif by_hash:
            rows = hashed_partition(train, task.strata, count, partition, config.seed)
        else:
            rows = partition_units(train, count, partition, config.seed)
        if config.audit is None:
            return cls.partitioned(config, task, rows)
        if config.evaluation.held_out:
            raise InputError("An audit withholds rows of its own; leave out evaluation.held-out.")
        task, rows, canary_set = plant(task, rows, config.audit, config.seed)
        return replace(cls.partitioned(config, task, rows), canary_set=canary_set)

    @classmethod
    def partitioned(cls, config: Config, task: Task, rows: list[np.ndarray]) -> "FederatedDataset":
        """Wrap a partition. Its sizes are exact, unless `privacy.public-size` replaces them."""
        held_out = []
        if fraction := config.evaluation.held_out:  # by hash, so that a site finds the same rows
            is_held = draws(task.train, "held out") < fraction
            held_out, rows = (
                [own[is_held[own]] for own in rows],
                [own[~is_held[own]] for own in rows],
            )
        dataset = cls(task, rows, [len(own) for own in rows], held_out=held_out)
        return dataset._sized(config, dataset.units) if config.dp_noise else dataset

    @property
    def units(self) -> list[int]:
        """Each client's true number of rows or, where they are known, of persons."""
        persons = self.task.train.persons
        return [len(own if persons is None else np.unique(persons[own])) for own in self.rows]

    def with_sizes(self, config: Config, sizes: Sequence[int]) -> "FederatedDataset":
        """Take the clients' released noisy sizes, and apply a private file's `data.limit`."""
        if not (config.partitions_by_hash and config.data.limit):
            return self._sized(config, sizes)
        fraction = min(config.data.limit / sum(sizes), 1)
        is_kept = draws(self.task.train, config.seed, "limit") < fraction
        limited = replace(self, rows=[own[is_kept[own]] for own in self.rows])
        return limited._sized(config, [max(round(fraction * size), 1) for size in sizes])

    def examples(self, client: int) -> Examples:
        return self.task.train.take(self.rows[client])

    @cached_property
    def fingerprint(self) -> str:
        partitioned = np.concatenate([[len(own) for own in self.rows], *self.rows])
        content = self.task.train.fingerprint().encode() + partitioned.tobytes()
        return hashlib.sha256(content).hexdigest()

    def _sized(self, config: Config, sizes: Sequence[int]) -> "FederatedDataset":
        public = config.dp_noise and config.dp_noise.public_size
        return replace(self, sizes=[public or size for size in sizes])
