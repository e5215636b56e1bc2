"""A client's results on its own disk, each under the key of the request that asked for it.

Flower's `Context.state` would travel with every message, and a client moves between workers, so
the disk is the only place that is both cheap and always right.
"""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fedsyn.protocol.messages import RequestHeader
from fedsyn.utils.errors import NotStored, RunError
from fedsyn.utils.files import durably, locked, remove_drafts

FORMAT = "2"
GROUPS = ("tensors", "moments", "state", "reply")


@dataclass(frozen=True)
class Outcome:
    """A version of the model, or the reply of a step."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    moments: dict[str, Tensor] = field(default_factory=dict)  # of an optimizer that is kept
    state: dict[str, Tensor] = field(default_factory=dict)  # what the strategy keeps at the client
    reply: dict[str, Tensor] = field(default_factory=dict)  # of the request that made this version
    values: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ClientStore:
    folder: Path

    def alone(self) -> AbstractContextManager[None]:
        """Lock the store, since a late request may still be running when the next one comes."""
        self.folder.mkdir(parents=True, exist_ok=True)
        return locked(self.folder / ".lock")

    def has(self, key: str) -> bool:
        return self._file(key).is_file()

    def read(self, key: str, groups: Sequence[str] = GROUPS) -> Outcome:
        found: dict[str, dict[str, Tensor]] = {group: {} for group in groups}
        with self._open(key) as file:
            for entry in file.keys():  # noqa: SIM118 (not a dictionary)
                group, _, name = entry.partition("/")
                if group in found:
                    found[group][name] = file.get_tensor(entry)
            return Outcome(**found, values=json.loads(file.metadata()["values"]))

    def ledger_entries(self) -> int:
        """Return the most entries that the ledger had when one of these results was stored."""
        files = self.folder.glob("[0-9]*.safetensors")
        return max((self.read(f.stem, ()).values.get("entries", 0) for f in files), default=0)

    def commit(self, key: str, outcome: Outcome) -> None:
        tensors = {
            f"{group}/{name}": tensor.detach().contiguous()
            for group in GROUPS
            for name, tensor in getattr(outcome, group).items()
        }
        header = {"fedsyn-format": FORMAT, "values": json.dumps(outcome.values)}
        try:
            with durably(self._file(key)) as draft:
                safetensors.torch.save_file(tensors, draft, header)
        except (OSError, safetensors.SafetensorError) as error:
            raise NotStored(
                f"It cannot write to {self.folder} ({error}). Is the disk full?"
            ) from error

    def commit_texts(self, key: str, texts: Sequence[Sequence[str]]) -> None:
        """They go into a tensor, since the header of a safetensors file is limited in size."""
        content = torch.frombuffer(bytearray(json.dumps(texts).encode()), dtype=torch.uint8)
        self.commit(key, Outcome({"texts": content}))

    def read_texts(self, key: str) -> list[Any]:
        return json.loads(self.read(key).tensors["texts"].numpy().tobytes())

    def prune(self, header: RequestHeader, private: bool) -> None:
        """Delete older results, except those that a resumed server would ask for.

        Those are the checkpoint's version and whatever has cost ε since. The rest can be redone.
        The texts that were scored last stay too, since a request may refer to them.
        """
        remove_drafts(self.folder)
        now = int(header.key.partition("-")[0])
        in_use = header.version, header.kept, header.scored
        for file in self.folder.glob("[0-9]*.safetensors"):
            turn, action, _ = file.stem.split("-")
            is_paid_for = (
                private and action not in ("distil", "load", "score") and int(turn) > header.settled
            )
            if int(turn) < now and not (is_paid_for or file.stem in in_use):
                file.unlink()

    def _open(self, key: str) -> Any:
        if not self.has(key):
            raise RunError(f"Its saved model {self._file(key)} is missing.")
        return safetensors.safe_open(self._file(key), "pt")

    def _file(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"
