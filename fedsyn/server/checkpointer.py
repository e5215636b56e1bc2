"""What a run commits after each round, and takes up again when it is resumed."""

import random
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fedsyn.runs.checkpoint import Checkpoint, Unsavable, write_checkpoint
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.identity import saved_inputs
from fedsyn.runs.plan import Plan
from fedsyn.server.ledgers import open_empty_ledgers
from fedsyn.server.progress import Progress
from fedsyn.server.server import Server
from fedsyn.strategy import Strategy
from fedsyn.utils.files import flush, remove

GLOBAL_STREAMS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [  # a plug-in may use them
    (torch.get_rng_state, torch.set_rng_state),
    (np.random.get_state, np.random.set_state),
    (random.getstate, random.setstate),
]


class Checkpointer:
    """Our own random streams need no place in it: they derive from the seed, or are secret."""

    def __init__(self, plan: Plan, folder: RunFolder, server: Server, progress: Progress) -> None:
        self.plan, self.folder, self.server, self.progress = plan, folder, server, progress
        self.scores: Record = {}  # of the last round
        self.texts: Counter[str] = Counter()
        self.earlier_seconds = 0.0
        self.obstacle: str | None = None  # what the strategy does that rules out resuming
        self._inputs = saved_inputs(folder)

    def load(self) -> None:
        """Restore all that needs no model."""
        checkpoint, progress = Checkpoint(self.folder.checkpoint), self.progress
        saved = checkpoint.read("run")
        self.folder.cut_back(saved["lengths"] if saved else {})
        if saved:
            self.server.clients.load_state_dict(checkpoint.read("clients"))
            progress.round, progress.notes = saved["round"], saved["notes"]
            self.earlier_seconds = saved["seconds"].pop("total") or 0.0
            progress.seconds.update(saved["seconds"])
            self.scores, self.texts = saved["scores"], Counter(saved["texts"])
            progress.say(f"Resuming after round {progress.round}")
        if self.folder.read_result()["format"] == 1:
            self._open_late_ledgers()

    def _open_late_ledgers(self) -> None:
        """In format 1, a ledger was started by the first request that needed it."""
        clients = self.server.clients
        states = self.folder.working_states(self.plan.config, clients.common.run)
        unasked = [c.id for c in clients.all if not (c.device or (states / str(c.id)).exists())]
        if not (self.plan.spec.is_client_level_dp and self.progress.round):
            open_empty_ledgers(self.plan, self.folder, unasked)

    def commit_enrollment(self) -> None:
        """Record which sites have joined, before any of them can spend ε."""
        run = {"round": 0, "notes": self.progress.notes, "lengths": {}, "seconds": {"total": 0.0}}
        state = {"inputs": self._inputs, "clients": self.server.clients.state_dict()}
        write_checkpoint(self.folder.checkpoint, state | {"run": run | {"scores": {}, "texts": {}}})

    def restore(self, strategy: Strategy) -> None:
        if self.progress.round:
            checkpoint = Checkpoint(self.folder.checkpoint)
            self.server.load_state_dict(checkpoint.read("server", to_cpu=True))
            strategy.load_state_dict(checkpoint.read("strategy", like=strategy.state_dict()))
            states = checkpoint.read("random")
            for (_, set_state), saved in zip(GLOBAL_STREAMS, states, strict=True):
                set_state(saved)

    def commit(self, strategy: Strategy, scores: Record, seconds: Record) -> None:
        self.scores, progress = scores, self.progress
        run = {"round": progress.round, "notes": progress.notes, "lengths": self.folder.lengths()}
        state = {
            "inputs": self._inputs,
            "run": run | {"scores": scores, "texts": dict(self.texts), "seconds": seconds},
            "clients": self.server.clients.state_dict(),
            "server": self.server.state_dict(),
            "strategy": strategy.state_dict(),
            "random": [get_state() for get_state, _ in GLOBAL_STREAMS],
        }
        try:
            if not self.obstacle:
                write_checkpoint(self.folder.checkpoint, state)
        except Unsavable as kind:
            self.obstacle = f"holds a {kind}, and has no state_dict that can save it"
        if self.obstacle:
            write_checkpoint(self.folder.checkpoint, {"obstacle": self.obstacle})
            progress.note(f"The run cannot be resumed: its strategy {self.obstacle}.")
        self.server.clients.settle()

    def discard(self) -> None:
        """Flush the completed run's models to disk, and delete its working files."""
        for file in [*self.folder.path.rglob("*.safetensors"), self.folder.path / "result.json"]:
            flush(file)
        remove(self.folder.checkpoint)
        remove(self.folder.secure_sums)
        remove(self.folder.working_states(self.plan.config, self.server.clients.common.run))
