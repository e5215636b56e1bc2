"""Choosing a run's folder, and checking that the run in it can be resumed."""

from pathlib import Path

from fedsyn.runs.checkpoint import Checkpoint
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.identity import code_digest, differences
from fedsyn.runs.plan import Plan
from fedsyn.utils.errors import InputError, listing
from fedsyn.utils.files import remove, remove_drafts


def begun_in(out: Path | None) -> RunFolder | None:
    """Return the folder if a run has begun in it."""
    return folder if out and (folder := RunFolder(out.expanduser())).has_result() else None


def folder_for(plan: Plan, out: Path | None, resume: bool) -> RunFolder:
    """Create a run folder or, with `resume`, open `out`, which may still be empty."""
    if not resume:
        return RunFolder.create(out, plan.config)
    if out is None:
        raise InputError("Name the run folder to resume, with --out.")
    folder = RunFolder(out.expanduser().resolve())
    if not folder.path.is_dir():  # a typo must not start a run that costs sites ε
        raise InputError(f"There is no run folder {folder.path} to resume; check its name.")
    if folder.has_result():
        folder.check_unused()
        check_resumable(plan, folder)
        if (result := folder.read_result()).get("code") not in (None, code_digest(plan)):
            folder.write_result(result | {"code": None})  # no single version has made this run
        return folder
    _clear_false_start(folder)
    return RunFolder.create(out, plan.config)


def _clear_false_start(folder: RunFolder) -> None:
    """Remove the files of a run that was killed before its first request to a client."""
    opening = [folder.path / "config.toml", folder.path / "partition.json", folder.checkpoint]
    opening += [folder.sizes, folder.ledger(), folder.path / "clients"]
    found = set(folder.path.glob("[!.]*")) - {folder.log, folder.engine_log}
    if folder.log.exists() and found <= set(opening):
        with folder.in_use():
            if not found or Checkpoint(folder.checkpoint).read("run") is None:
                remove_drafts(folder.path)
                for file in opening:
                    remove(file)


def check_resumable(plan: Plan, folder: RunFolder) -> None:
    if folder.status() == "completed":
        raise InputError(f"The run in {folder.path} has completed; there is nothing to resume.")
    if obstacle := Checkpoint(folder.checkpoint).read("obstacle"):
        raise InputError(f"The run in {folder.path} cannot be resumed: its strategy {obstacle}.")
    # An operator may withdraw a site, or await another, from the next round on.
    free = ("membership.joins.", "membership.withdrawn.") if plan.deployed else ()
    if changed := differences(folder, plan, free):
        raise InputError(
            f"The run in {folder.path} differs from this one in {listing(changed)}. Resume it as "
            "it was, from its own config.toml, or start a new run in another folder."
        )
