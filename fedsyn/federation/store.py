"""A client's state on its own disk.

Flower's `Context.state` would travel with every message, and a client moves between workers, so
the disk is the only place that is both cheap and always right.
"""

from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fedsyn.errors import RunError
from fedsyn.files import atomically

FORMAT = "1"


def run_state_folder(state_folder: Path, run: str) -> Path:
    """A run's own part of `clients.state-folder`."""
    return state_folder / f"fedsyn-{run}"


@dataclass(frozen=True)
class ClientState:
    weights: dict[str, Tensor]
    moments: dict[str, Tensor]  # of the optimizer that distils; empty after local training
    request: str  # the one that led to this state


@dataclass(frozen=True)
class ClientStore:
    """One file per version, written atomically. Only the newest is kept."""

    folder: Path

    def has(self, version: int) -> bool:
        return self._file(version).is_file()

    def read(self, version: int) -> ClientState:
        if not self.has(version):
            raise RunError(f"Its saved model {self._file(version)} is missing.")
        groups: dict[str, dict[str, Tensor]] = {"weights": {}, "moments": {}}
        with safetensors.safe_open(self._file(version), "pt") as file:
            header = file.metadata()
            for key in file.keys():  # noqa: SIM118 (not a dictionary)
                group, _, name = key.partition("/")
                groups[group][name] = file.get_tensor(key)
        return ClientState(**groups, request=header["request"])

    def commit(self, version: int, state: ClientState) -> None:
        groups = {"weights": state.weights, "moments": state.moments}
        tensors = {
            f"{group}/{name}": tensor.detach().contiguous()
            for group, members in groups.items()
            for name, tensor in members.items()
        }
        header = {"fedsyn-format": FORMAT, "request": state.request}
        with atomically(self._file(version)) as draft:
            safetensors.torch.save_file(tensors, draft, header)
        self.discard(version - 1)

    def discard(self, version: int) -> None:
        self._file(version).unlink(missing_ok=True)

    def _file(self, version: int) -> Path:
        return self.folder / f"state-{version}.safetensors"
