"""Whether a run folder can be taken up again, and by this plan."""

import hashlib
import json
from pathlib import Path

from fedsyn.config.schema import RUNTIME_ONLY_KEYS, Config
from fedsyn.config.tables import dotted
from fedsyn.models.hub import version_of
from fedsyn.runs.checkpoint import Checkpoint
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runs.stamps import ROWS, rows_stamp, saved_inputs
from fedsyn.strategy import with_strategy_settings
from fedsyn.utils.errors import InputError, listing
from fedsyn.utils.files import remove, remove_drafts


def begun_in(out: Path | None) -> RunFolder | None:
    """That folder, if a run has begun there."""
    return folder if out and (folder := RunFolder(out.expanduser())).has_result() else None


def folder_for(plan: Plan, out: Path | None, resume: bool) -> RunFolder:
    """A new run folder or, with `resume`, the one that `out` is. That may still be empty."""
    if not resume:
        return RunFolder.create(out, plan.config)
    if out is None:
        raise InputError("Name the run folder to resume, with --out.")
    folder = RunFolder(out.expanduser().resolve())
    if not folder.path.is_dir():  # a slip must not start a run, for which sites would pay
        raise InputError(f"There is no run folder {folder.path} to resume; check its name.")
    if folder.has_result():
        folder.check_unused()
        check_resumable(plan, folder)
        return folder
    _clear_false_start(folder)
    return RunFolder.create(out, plan.config)


def _clear_false_start(folder: RunFolder) -> None:
    """Remove what a run wrote that was killed before it could ask a client anything."""
    opening = [folder.path / "config.toml", folder.path / "partition.json", folder.checkpoint]
    opening += [folder.sizes, folder.ledger(), folder.path / "clients"]
    found = set(folder.path.glob("[!.]*")) - {folder.log, folder.engine_log}
    if folder.log.exists() and found <= set(opening):
        with folder.in_use():
            if not found or Checkpoint(folder.checkpoint).read("run") is None:
                remove_drafts(folder.path)
                for file in opening:
                    remove(file)


def inputs_of(plan: Plan) -> Record:
    """What must not change between attempts, besides the config."""
    config, task = plan.config, plan.task
    return {
        "kind of run (deployed or simulated)": plan.deployed,
        ROWS: rows_stamp(config, plan.dataset),
        "clients.state-folder": str(config.clients.state_folder),
        "test rows": task.test.fingerprint(),
        "public texts": hashlib.sha256(json.dumps(plan.public_texts).encode()).hexdigest(),
        "models": [version_of(name) for name in plan.models],
    }


def check_resumable(plan: Plan, folder: RunFolder) -> None:
    if folder.status() == "completed":
        raise InputError(f"The run in {folder.path} has completed; there is nothing to resume.")
    checkpoint = Checkpoint(folder.checkpoint)
    if obstacle := checkpoint.read("obstacle"):
        raise InputError(f"The run in {folder.path} cannot be resumed: its strategy {obstacle}.")
    changed = changed_settings(folder, plan)
    saved = saved_inputs(folder)
    changed = changed or [what for what, own in inputs_of(plan).items() if saved[what] != own]
    if changed:
        raise InputError(
            f"The run in {folder.path} differs from this one in {listing(changed)}. Resume it as "
            "it was, from its own config.toml, or start a new run in another folder."
        )


def changed_settings(folder: RunFolder, plan: Plan) -> list[str]:
    """The keys in which the folder's run differs. One that its release lacked has its default."""
    stored = folder.read_config()
    if stored.strategy.name == plan.config.strategy.name:
        stored = with_strategy_settings(stored)
    before, now = _settings(stored), _settings(plan.config)
    return [key for key in before | now if before.get(key) != now.get(key)]


def _settings(config: Config) -> Record:
    return dict(dotted(config.model_dump(mode="json", by_alias=True, exclude=RUNTIME_ONLY_KEYS)))
