"""A run in a process of its own, so that nothing that befalls it can reach the others."""

import os
import subprocess
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fedsyn.config.load import save_config
from fedsyn.config.schema import Config
from fedsyn.data.stores import DATA_FOLDER, data_folder
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.notes import IN_A_STUDY, notes_for_holder
from fedsyn.runs.plan import Plan
from fedsyn.studies.identity import Identities, last_written, source_files
from fedsyn.studies.workspace import set_aside
from fedsyn.utils.supervisor import supervised


@dataclass(frozen=True)
class Job:
    """Its name follows from what decides its numbers, so a finished one is found again."""

    name: str
    config: Config
    out: Path
    stamps: dict[Path, int | None]  # of the files that its name was made from

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.out / "runs" / self.name)

    @property
    def log(self) -> Path:
        return self.out / "jobs" / f"{self.name}.log"

    def is_done(self) -> bool:
        return self.folder.status() == "completed"

    def discard_if_stale(self) -> None:
        """A run of edited files must not be found under the old ones' name."""
        changed = [file for file, stamp in self.stamps.items() if last_written(file) != stamp]
        if changed and self.is_done():
            self.folder.mark_unfinished("failed", f"{changed[0]} changed while the study ran.")

    def launch(
        self, engine: str, env: Mapping[str, str]
    ) -> AbstractContextManager["subprocess.Popen[bytes]"]:
        set_aside(self.folder.path)
        self.log.parent.mkdir(exist_ok=True)
        self.log.unlink(missing_ok=True)
        config = self.log.with_suffix(".toml")
        save_config(self.config, config)
        command = [sys.executable, "-P", "-m", "fedsyn", "run", str(config), "--engine", engine]
        # The server's too: its numbers must not depend on how many jobs share the machine.
        threads = {"OMP_NUM_THREADS": str(self.config.clients.threads)}
        env = {**os.environ, **threads, **env, IN_A_STUDY: "1"}
        return supervised([*command, "--out", str(self.folder.path)], env, self.log)

    def error(self) -> str:
        """Why it did not complete."""
        if self.folder.status() in ("failed", "interrupted"):
            return self.folder.read_result()["error"]
        log = self.log.read_text("utf-8", "replace") if self.log.is_file() else ""
        _, said, error = log.rpartition("Error: ")
        return error.strip() if said else "Its process was killed, perhaps for want of memory."


class Jobs:
    """Makes a study's jobs, and refuses a config that could not run."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.inputs: set[Path] = set()  # what any node that runs them must be able to read
        self.notes: dict[str, None] = {}  # on their data
        self.notes_for_holder: dict[str, None] = {}
        self._identities = Identities()

    def of(self, config: Config, seeds: range) -> list[Job]:
        plan = Plan.draft(config)
        config = plan.config
        self.inputs.update(plan.client_inputs, filter(None, [config.data.public]))
        if plan.uses_generator and not config.generator.cache:
            generator = config.generator.model_copy(update={"cache": self.out / "texts"})
            config = config.model_copy(update={"generator": generator})
        strategy, digest = config.strategy.name.rpartition(":")[2], self._identities.of(plan)[:12]
        self.notes.update(dict.fromkeys(plan.task.notes if not config.dp_guarantee else []))
        self.notes_for_holder.update(dict.fromkeys(notes_for_holder(plan)))
        files = [*source_files(plan), *config.data.labelled_files, config.data.public]
        stamps = {file: last_written(file) for file in files if file}
        jobs = [
            Job(
                f"{strategy}-{digest}-seed{s}",
                config.model_copy(update={"seed": s}),
                self.out,
                stamps,
            )
            for s in seeds
        ]
        if not all(job.is_done() for job in jobs):
            plan.check_ready()
        return jobs


def data_environment() -> dict[str, str]:
    folder = data_folder()
    return {DATA_FOLDER: str(folder)} if folder else {}
