"""The sums that the server of a one-shot run keeps, in one file for each site.

Without privacy they reveal the sites' rows, so only the run's owner may read them.
"""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fedsyn.config.schema import Config
from fedsyn.data.examples import Task
from fedsyn.data.federated import FederatedDataset
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import durably, last_written

FORMAT = 1
FEATURES = "features"  # the file of what all the sums have in common

Name = int | str  # a site's id, or FEATURES


@dataclass(frozen=True)
class KeptSums:
    run: RunFolder

    @property
    def folder(self) -> Path:
        return self.run.path / "sums"

    def has(self, name: Name) -> bool:
        return self._file(name).is_file()

    def write(self, name: Name, tensors: dict[str, Tensor], facts: Record) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        header = {"fedsyn": json.dumps({"format": FORMAT, **facts})}
        with durably(self._file(name)) as draft:
            safetensors.torch.save_file(tensors, draft, header)

    def copy(self, name: Name, earlier: "KeptSums") -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with durably(self._file(name)) as draft:
            shutil.copyfile(earlier._file(name), draft)

    def keep_only(self, names: Iterable[Name]) -> None:
        for file in set(self.folder.iterdir()) - set(map(self._file, names)):
            file.unlink()

    def tensors(self, name: Name) -> dict[str, Tensor]:
        return safetensors.torch.load_file(self._file(name))

    def facts(self, name: Name) -> Record:
        try:
            with safetensors.safe_open(self._file(name), "pt") as file:
                facts = json.loads(file.metadata()["fedsyn"])
        except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError):
            raise InputError(f"{self._file(name)} is damaged; restore it from a copy.") from None
        if facts["format"] > FORMAT:
            raise InputError(f"{self.folder} was written by a newer fedsyn; upgrade to open it.")
        return facts

    def _file(self, name: Name) -> Path:
        return self.folder / f"{name}.safetensors"


def terms_of_sums(config: Config, task: Task) -> Record:
    """Return the settings on which sums must agree in order to be added up."""
    from fedsyn.models.hub import version_of  # transformers is slow to import

    privacy = config.dp_guarantee
    return {
        "server.model": config.server.model,
        "version of server.model": version_of(config.server.model),
        "data.problem": task.problem,
        "data.labels": list(task.label_names),
        "data.range": task.bounds and list(task.bounds),
        "data.max-length": config.data.max_length,
        "data.keep": config.data.keep,
        "evaluation.held-out": config.evaluation.held_out,
        "[privacy]": bool(privacy),
        **{
            f"privacy.{key.replace('_', '-')}": privacy and getattr(privacy, key)
            for key in ("delta", "unit", "reproducible", "public_partition")
        },
    }


def stamp_of_rows(config: Config, dataset: FederatedDataset, client: int) -> str:
    """Return what changes when a simulated client's rows do."""
    data = config.data
    if not config.protects_own_rows:
        return dataset.examples(client).fingerprint()
    # A digest would let anyone who can guess the private file confirm the guess.
    persons = config.dp_guarantee and config.dp_guarantee.unit_column
    reading = [data.text, data.label, data.label_separator, data.unlabelled, data.encoding, persons]
    if data.sites:
        return repr([str(data.sites[client]), last_written(data.sites[client]), reading])
    written = data.train and last_written(data.train)
    return repr([written, data, persons, config.partition, config.clients.count, config.seed])
