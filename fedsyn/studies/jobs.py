"""A study's folder and its runs: how each is named, and whether it is resumed or started."""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from fedsyn.config.load import save_config
from fedsyn.config.schema import Config
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.identity import code_digest, code_files, experiment_digest
from fedsyn.runs.notes import IN_A_STUDY, notes_for_holder
from fedsyn.runs.planning import draft_plan, make_plan
from fedsyn.runs.resuming import check_resumable
from fedsyn.utils.errors import InputError, printable
from fedsyn.utils.files import last_written, locked, remove
from fedsyn.utils.supervisor import supervised


@dataclass
class Job:
    config: Config
    folder: RunFolder
    stamps: dict[Path, int | None] = field(default_factory=dict)  # of the files behind its name
    failure: str = ""  # a cause that neither its folder nor its log holds

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def log(self) -> Path:
        return self.folder.path.parents[1] / "jobs" / f"{self.name}.log"

    def is_done(self) -> bool:
        return self.folder.status() == "completed"

    def prepare(self) -> None:
        """Keep an unfinished run that can be resumed, or else set it aside under another name."""
        folder = self.folder
        if edit := self._edit():
            raise InputError(edit)
        names = (folder.path.with_name(f"{self.name}.unfinished-{number}") for number in count(1))
        aside = next(name for name in names if not name.exists())
        if folder.has_result():
            folder.check_unused()
            try:
                check_resumable(draft_plan(self.config, begun=folder), folder)
                return
            except InputError as error:
                if folder.read_config().protects_own_rows:
                    raise InputError(
                        f"{error} Starting this private run again would spend its ε twice. To "
                        f"accept that, rename its folder to {aside.name}."
                    ) from None
            make_plan(self.config)  # a config that cannot run must not cost the old checkpoint
            # These can be large. The ledgers stay, since they count towards the study's total ε.
            remove(folder.working_states(folder.read_config(), folder.read_result()["run_id"]))
            remove(folder.checkpoint)
        with suppress(FileNotFoundError):
            folder.path.rename(aside)

    def launch(
        self, engine: str, env: Mapping[str, str]
    ) -> AbstractContextManager["subprocess.Popen[bytes]"]:
        """Run it in a process of its own, so that a crash cannot affect the other jobs."""
        save_config(self.config, config := self.log.with_suffix(".toml"))
        self.log.unlink(missing_ok=True)
        command = [sys.executable, "-P", "-m", "fedsyn", "run", str(config), "--engine", engine]
        command += ["--out", str(self.folder.path), *["--resume"] * self.folder.has_result()]
        # The server's numbers must not depend on how many jobs share the machine.
        threads = {"OMP_NUM_THREADS": str(self.config.clients.threads)}
        return supervised(command, {**os.environ, **threads, **env, IN_A_STUDY: "1"}, self.log)

    def discard_if_stale(self) -> None:
        """Fail a run whose files were edited, since its name is the digest of the old ones."""
        if self.is_done() and (edit := self._edit()):
            self.folder.mark_unfinished("failed", edit)

    def error(self) -> str:
        if self.failure:
            return self.failure
        if self.folder.status() in ("failed", "interrupted"):
            return self.folder.read_result()["error"]
        log = self.log.read_text("utf-8", "replace") if self.log.is_file() else ""
        _, found, error = log.rpartition("Error: ")
        return error.strip() if found else "Its process was killed, perhaps for lack of memory."

    def _edit(self) -> str | None:
        changed = (file for file, stamp in self.stamps.items() if last_written(file) != stamp)
        return next((f"{file} changed while the study ran." for file in changed), None)


class Jobs:
    """Names each job by the digest of what decides its numbers, so that its run is found again."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.inputs: set[Path] = set()  # every node of a cluster must be able to read these
        self.data_notes: dict[str, None] = {}
        self._printed: set[str] = set()
        self.notes_for_holder: dict[str, None] = {}
        self._digests: dict[str, list[str]] = {}

    def of(self, config: Config, seeds: range) -> list[Job]:
        """Return a job for each seed, or refuse a config that could not run."""
        plan = draft_plan(config)
        config = plan.config
        self.inputs.update(plan.client_inputs, filter(None, [config.data.public]))
        if plan.uses_generator and not config.generator.cache:
            generator = config.generator.model_copy(update={"cache": self.out / "texts"})
            config = config.model_copy(update={"generator": generator})
        self.data_notes.update(dict.fromkeys(plan.task.notes if not config.dp_guarantee else []))
        self.notes_for_holder.update(dict.fromkeys(notes_for_holder(plan)))
        files = [*code_files(plan).values(), *config.data.labelled_files, config.data.public]
        stamps = {file: last_written(file) for file in files if file}
        strategy = config.strategy.name.rpartition(":")[2]
        digest = experiment_digest(plan, self._digests)
        jobs = []
        for seed in seeds:
            folder = RunFolder(self.out / "runs" / f"{strategy}-{digest[:12]}-seed{seed}")
            if config.protects_own_rows and not folder.has_result():
                self._check_not_spent(f"{strategy}-*-seed{seed}", code_digest(plan))
            jobs.append(Job(config.model_copy(update={"seed": seed}), folder, stamps))
        if not all(job.is_done() for job in jobs):
            plan.check_ready()
        for note in plan.overridden:
            if note not in self._printed:
                print(f"Note: {printable(note)}")
        self._printed.update(plan.overridden)
        return jobs

    def _check_not_spent(self, pattern: str, code: str) -> None:
        """New code gives every run a new name, which must not repeat a private run unasked."""
        for file in self.out.glob(f"runs/{pattern}/result.json"):
            run = RunFolder(file.parent)
            if run.read_result().get("code") != code and run.read_config().protects_own_rows:
                raise InputError(
                    f"{run.path} is a private run of other code, and repeating it would spend its "
                    "ε twice. To accept that, name another --out. `fedsyn report` and `fedsyn run "
                    "--resume` still work on the old runs."
                )


@contextmanager
def alone_in(out: Path) -> Iterator[None]:
    """Lock the folder, or a second command would take a running job for an abandoned one."""
    with ExitStack() as stack:
        try:
            out.mkdir(parents=True, exist_ok=True)
            refusal = f"Another command is running in {out}; wait for it to end."
            stack.enter_context(locked(out / ".lock", refusal))
        except OSError as error:
            raise InputError(
                f"Cannot write to {out} ({error.strerror}); name another --out."
            ) from None
        yield


def check_is_ours(out: Path, record: str) -> None:
    """Refuse a folder with anything in it, unless `record` shows that we made it."""
    if out.is_dir() and not (out / record).is_file() and any(out.glob("[!.]*")):
        raise InputError(f"{out} is not empty and has no {record}; name a new folder.")
