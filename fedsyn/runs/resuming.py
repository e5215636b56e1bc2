"""Whether a run folder can be taken up again, and by this plan."""

import hashlib
import json
from pathlib import Path

from fedsyn.config.schema import LOGISTICS, Config
from fedsyn.config.tables import dotted
from fedsyn.errors import InputError, listing
from fedsyn.files import last_written
from fedsyn.models.hub import revision_of
from fedsyn.runs.checkpoint import Checkpoint
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.plan import Plan


def folder_for(plan: Plan, out: Path | None, resume: bool) -> RunFolder:
    """A new run folder or, with `resume`, the one that `out` is if a run has started there."""
    if resume and out is None:
        raise InputError("Name the run folder to resume, with --out.")
    if resume and out and (folder := RunFolder(out.expanduser().resolve())).log.is_file():
        folder.check_unused()
        if folder.has_result():
            check_resumable(plan, folder)
            return folder
        folder.clear_false_start()
    return RunFolder.create(out, plan.config)


def inputs_of(plan: Plan) -> Record:
    """What must not change between attempts, besides the config."""
    config, task = plan.config, plan.task
    rows: object = plan.holdings.fingerprint
    if config.guarantee and config.data.is_own:
        # A hash would let anyone who can guess the private file confirm it.
        files = filter(None, [config.data.train, *(config.data.sites or ())])
        rows = [plan.holdings.sizes, *map(last_written, files)]
    return {
        "kind of run (deployed or simulated)": plan.deployed,
        "training rows (of a private file, its time of change)": rows,
        "test rows": task.test.fingerprint(),
        "public texts": hashlib.sha256(json.dumps(plan.public_texts).encode()).hexdigest(),
        "models' revisions": [revision_of(name) for name in plan.models],
    }


def check_resumable(plan: Plan, folder: RunFolder) -> None:
    if folder.status() == "completed":
        raise InputError(f"The run in {folder.path} has completed; there is nothing to resume.")
    checkpoint = Checkpoint(folder.checkpoint)
    if kind := checkpoint.read("unsavable"):
        raise InputError(
            f"The run in {folder.path} cannot be resumed: its strategy holds a {kind}."
        )
    before, now = _settings(folder.read_config()), _settings(plan.config)
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    saved = checkpoint.read("inputs")
    changed = changed or [what for what, own in inputs_of(plan).items() if saved[what] != own]
    if changed:
        raise InputError(
            f"The run in {folder.path} differs from this one in {listing(changed)}. Resume it as "
            "it was, from its own config.toml, or start a new run in another folder."
        )


def _settings(config: Config) -> Record:
    return dict(dotted(config.model_dump(mode="json", by_alias=True, exclude=LOGISTICS)))
