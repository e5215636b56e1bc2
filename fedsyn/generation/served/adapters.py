"""Handing each version of the LoRA adapter to vLLM, through a folder that both can see.

vLLM caches by an adapter's name and path, so neither is ever reused. It crashes if a loaded
adapter's files are gone, so they are deleted only after it has unloaded them.
"""

import shutil
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath
from uuid import uuid4

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.served.endpoint import Endpoint, Refused
from fedsyn.utils.errors import InputError, RunError


def published(settings: GeneratorConfig, run: str, run_folder: Path) -> list[Path]:
    """List the run's adapters on disk, whichever process wrote them."""
    return sorted((settings.adapter_folder or run_folder).glob(f"fedsyn-{run}-*"))


class Adapters:
    def __init__(self, endpoint: Endpoint, run: str, run_folder: Path) -> None:
        settings = endpoint.settings
        self.endpoint = endpoint
        self.run = run
        self.folder = (settings.adapter_folder or run_folder).absolute()
        self.folder_on_server = PurePosixPath(settings.adapter_folder_on_server or self.folder)
        self.current: str | None = None
        attempt = uuid4().hex[:8]  # A resumed run must not repeat a name.
        self._names = (f"fedsyn-{run}-{attempt}-{version}" for version in count())

    def publish(self, save: Callable[[Path], None]) -> None:
        previous, self.current = self.current, next(self._names)
        try:
            save(self.folder / self.current)
        except OSError as error:
            raise InputError(
                f"Cannot write the adapter to {self.folder} ({error.strerror}); name another "
                "generator.adapter-folder."
            ) from error
        self.load()
        if previous:
            self._unload(previous)

    def load(self) -> None:
        """Make sure that the server has the current version."""
        path = str(self.folder_on_server / str(self.current))
        try:
            self.endpoint.ask("load_lora_adapter", {"lora_name": self.current, "lora_path": path})
        except Refused as refusal:
            if "already been loaded" not in refusal.reason:  # A retry can cause this.
                raise InputError(self._explain(refusal, path)) from None

    def clear(self) -> None:
        """Unload and delete the run's adapters, unless the server is unreachable."""
        folders = published(self.endpoint.settings, self.run, self.folder)
        if not folders or not self.endpoint.is_healthy():  # A hung server would block us.
            return
        with suppress(RunError):
            for folder in folders:
                self._unload(folder.name, patience=0)

    def _unload(self, name: str, patience: float | None = None) -> None:
        try:
            self.endpoint.ask("unload_lora_adapter", {"lora_name": name}, patience)
        except Refused as refusal:
            if refusal.status != 404:
                raise
        shutil.rmtree(self.folder / name)

    def _explain(self, refusal: Refused, path: str) -> str:
        server, rank = self.endpoint.name, self.endpoint.settings.lora_rank
        if "No adapter found" in refusal.reason:
            return (
                f"{server} cannot see {path}. Set generator.adapter-folder to a folder that both "
                "machines share, and generator.adapter-folder-on-server if its path differs there."
            )
        if "max_lora_rank" in refusal.reason:
            return (
                f"{server} does not take adapters of rank {rank}. Start it with a higher "
                f"--max-lora-rank, or lower generator.lora-rank. ({refusal.reason})"
            )
        return (
            f"{server} does not accept the adapter. Start it with --enable-lora and with "
            f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment. ({refusal.reason})"
        )
