"""A disk cache of an untrained generator's texts, shared between runs."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedsyn.generation.backend import Backend, Chat, Completion
from fedsyn.utils.files import locked, write_json

FORMAT = 1  # It is hashed into each file's name, so other formats are never read.


class CachingBackend(Backend):
    """`key` holds everything that determines a completion, besides its prompt and seed."""

    def __init__(self, backend: Backend, folder: Path, key: Any) -> None:
        self.backend, self.folder, self.key = backend, folder, key
        self.seconds_saved = 0.0
        self._trained = False

    def complete(
        self, chats: Sequence[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[Completion]:
        if self._trained:  # Its texts now depend on the clients' private data.
            return self.backend.complete(chats, seed, advance)
        request = json.dumps([FORMAT, self.key, [asdict(chat) for chat in chats], seed])
        file = self.folder / f"{hashlib.sha256(request.encode()).hexdigest()}.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        asked = time.monotonic()
        with locked(file.with_suffix(".lock")):  # Another run may be generating the same texts.
            if cached := _read(file):
                completions, seconds = cached
                self.seconds_saved += seconds - (time.monotonic() - asked)
                return completions
            began = time.monotonic()
            completions = self.backend.complete(chats, seed, advance)
            content = {
                "seconds": time.monotonic() - began,
                "completions": [asdict(completion) for completion in completions],
            }
            write_json(file, content, indent=None)
        return completions

    def load_adapter(self, save: Callable[[Path], None]) -> None:
        self._trained = True
        self.backend.load_adapter(save)


def _read(file: Path) -> tuple[list[Completion], float] | None:
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
        return [Completion(**entry) for entry in content["completions"]], content["seconds"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
