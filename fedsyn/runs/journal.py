"""What a run commits after each round, and takes up again when it is resumed."""

from collections import Counter

from fedsyn.files import flush, remove
from fedsyn.runs.checkpoint import Checkpoint, Unsavable, write_checkpoint
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runs.progress import Progress
from fedsyn.runs.server import Server
from fedsyn.strategy import Strategy


class Journal:
    """No random state is in it: every stream derives from the seed and the round, or is secret."""

    def __init__(self, plan: Plan, folder: RunFolder, server: Server, progress: Progress) -> None:
        self.plan, self.folder, self.server, self.progress = plan, folder, server, progress
        self.scores: Record = {}  # of the last round
        self.texts: Counter[str] = Counter()
        self.earlier_seconds = 0.0
        self._inputs = Checkpoint(folder.checkpoint).read("inputs")

    def take_up(self) -> None:
        """All that needs no model."""
        checkpoint, progress = Checkpoint(self.folder.checkpoint), self.progress
        saved = checkpoint.read("run")
        self.folder.cut_back(saved["lengths"] if saved else {})
        if saved:
            progress.round, progress.notes = saved["round"], saved["notes"]
            self.earlier_seconds = saved["seconds"].pop("total")
            progress.seconds.update(saved["seconds"])
            self.scores, self.texts = saved["scores"], Counter(saved["texts"])
            self.server.clients.load_state_dict(checkpoint.read("clients"))
            progress.say(f"Resuming after round {progress.round}")

    def restore(self, strategy: Strategy) -> None:
        if self.progress.round:
            checkpoint = Checkpoint(self.folder.checkpoint)
            self.server.load_state_dict(checkpoint.read("server"))
            strategy.load_state_dict(checkpoint.read("strategy", like=strategy.state_dict()))

    def commit(self, strategy: Strategy, scores: Record, seconds: dict[str, float]) -> None:
        self.scores, progress = scores, self.progress
        run = {"round": progress.round, "notes": progress.notes, "lengths": self.folder.lengths()}
        state = {
            "inputs": self._inputs,
            "run": run | {"scores": scores, "texts": dict(self.texts), "seconds": seconds},
            "clients": self.server.clients.state_dict(),
            "server": self.server.state_dict(),
            "strategy": strategy.state_dict(),
        }
        try:
            write_checkpoint(self.folder.checkpoint, state)
        except Unsavable as kind:
            write_checkpoint(self.folder.checkpoint, {"unsavable": str(kind)})
            progress.note(
                f"The strategy holds a {kind}, which no checkpoint can keep, so the run cannot be "
                "resumed. Give the strategy a state_dict and a load_state_dict."
            )
        self.server.clients.settle()

    def discard(self) -> None:
        """Once the run has completed, and its models are safely on disk."""
        for file in [*self.folder.path.rglob("*.safetensors"), self.folder.path / "result.json"]:
            flush(file)
        remove(self.folder.checkpoint)
        remove(self.folder.working_states(self.plan.config, self.server.clients.common.run))
