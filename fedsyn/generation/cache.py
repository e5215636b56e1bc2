"""Texts that an untrained generator has written, kept for the next run that asks for the same."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from fedsyn.generation.backend import Backend, Chat, Completion, Preference, Trace
from fedsyn.utils.files import locked, write_json

FORMAT = 1  # part of each file's name, so a file of another is never read


class CachingBackend:
    """`writer` is all that decides a completion, besides its request and seed."""

    def __init__(self, backend: Backend, folder: Path, writer: Any) -> None:
        self.backend, self.folder, self.writer = backend, folder, writer
        self.seconds_saved = 0.0
        self._trained = False

    def complete(
        self, chats: Sequence[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[Completion]:
        if self._trained:  # it now reflects the clients' rows
            return self.backend.complete(chats, seed, advance)
        request = json.dumps([FORMAT, self.writer, [asdict(chat) for chat in chats], seed])
        file = self.folder / f"{hashlib.sha256(request.encode()).hexdigest()}.json"
        self.folder.mkdir(parents=True, exist_ok=True)
        asked = time.monotonic()
        with locked(file.with_suffix(".lock")):  # another run may be writing these very texts
            if kept := _read(file):
                completions, seconds = kept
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

    def reinforce(
        self, traces: Sequence[Trace], rewards: Tensor, seed: int, advance: Callable[[int], None]
    ) -> None:
        self._trained = self._trained or bool(traces)
        self.backend.reinforce(traces, rewards, seed, advance)

    def prefer(
        self, pairs: Sequence[Preference], beta: float, seed: int, advance: Callable[[int], None]
    ) -> None:
        self._trained = self._trained or bool(pairs)
        self.backend.prefer(pairs, beta, seed, advance)

    def save(self, folder: Path) -> None:
        self.backend.save(folder)

    def state_dict(self) -> dict[str, Any]:
        return self.backend.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trained = True
        self.backend.load_state_dict(state)


def _read(file: Path) -> tuple[list[Completion], float] | None:
    try:
        content = json.loads(file.read_text(encoding="utf-8"))
        return [Completion(**entry) for entry in content["completions"]], content["seconds"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
