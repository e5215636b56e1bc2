"""What a client has worked out, on its own disk, under the key of the request that asked for it.

Flower's `Context.state` would travel with every message, and a client moves between workers, so
the disk is the only place that is both cheap and always right.
"""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from fedsyn.protocol.messages import RequestHeader
from fedsyn.utils.errors import NotStored, RunError
from fedsyn.utils.files import durably, locked, remove_drafts

FORMAT = "2"  # 1 belonged to runs that could not be resumed, and that removed it at their end


@dataclass(frozen=True)
class Outcome:
    """A version of the model, or the reply of a step."""

    tensors: dict[str, Tensor]
    moments: dict[str, Tensor] = field(default_factory=dict)  # of an optimizer that is kept
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ClientStore:
    folder: Path

    def alone(self) -> AbstractContextManager[None]:
        """A late request may still be at work when the next one comes."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return locked(self.folder / ".lock")

    def has(self, key: str) -> bool:
        return self._file(key).is_file()

    def read(self, key: str) -> Outcome:
        groups: dict[str, dict[str, Tensor]] = {"tensors": {}, "moments": {}}
        with self._open(key) as file:
            for entry in file.keys():  # noqa: SIM118 (not a dictionary)
                group, _, name = entry.partition("/")
                groups[group][name] = file.get_tensor(entry)
            return Outcome(**groups, values=json.loads(file.metadata()["values"]))

    def values(self, key: str) -> dict[str, Any]:
        with self._open(key) as file:
            return json.loads(file.metadata()["values"])

    def ledger_entries(self) -> int:
        """The most that the ledger had when any of these results was stored."""
        files = self.folder.glob("[0-9]*.safetensors")
        return max((self.values(file.stem).get("entries", 0) for file in files), default=0)

    def commit(self, key: str, outcome: Outcome) -> None:
        groups = {"tensors": outcome.tensors, "moments": outcome.moments}
        tensors = {
            f"{group}/{name}": tensor.detach().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        header = {"fedsyn-format": FORMAT, "values": json.dumps(outcome.values)}
        try:
            with durably(self._file(key)) as draft:
                safetensors.torch.save_file(tensors, draft, header)
        except (OSError, safetensors.SafetensorError) as error:
            raise NotStored(
                f"It cannot write to {self.folder} ({error}). Is the disk full?"
            ) from error

    def prune(self, header: RequestHeader, private: bool) -> None:
        """Drop what came before this request, but for what a resumed server would ask for.

        That is the checkpoint's version, and whatever has cost ε since: the rest can be redone.
        """
        remove_drafts(self.folder)
        now = int(header.key.partition("-")[0])
        for file in self.folder.glob("[0-9]*.safetensors"):
            turn, action, _ = file.stem.split("-")
            is_paid_for = (
                private and action not in ("distil", "load") and int(turn) > header.settled
            )
            if int(turn) < now and not (is_paid_for or file.stem in (header.version, header.kept)):
                file.unlink()

    def _open(self, key: str) -> Any:
        if not self.has(key):
            raise RunError(f"Its saved model {self._file(key)} is missing.")
        return safetensors.safe_open(self._file(key), "pt")

    def _file(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"
