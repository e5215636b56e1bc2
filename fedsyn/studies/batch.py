"""Many experiments in one command, which can be run again until all have completed."""

from collections.abc import Mapping
from pathlib import Path

from fedsyn.config.schema import Config
from fedsyn.launch.engines import Engine, run_plan
from fedsyn.runs.composition import attempts_in, foreseen_total, spent_total
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.notes import notes_for_holder, tell_holder
from fedsyn.runs.plan import Plan
from fedsyn.runs.resuming import changed_settings
from fedsyn.runs.summary import plain_table
from fedsyn.studies.workspace import alone_in, set_aside
from fedsyn.utils.errors import InputError, RunError, cause_of, listing


def run_batch(configs: Mapping[str, Config], out: Path, engine: Engine) -> None:
    """Each config runs in `out`/its name. One that fails does not stop the others."""
    folders = {name: RunFolder(out.expanduser().resolve() / name) for name in configs}
    pending = [name for name in configs if not _is_done(configs[name], folders[name])]
    failed = []
    with alone_in(out.expanduser()):
        for line in foreseen_total(configs.values()):
            print(line)
        for number, name in enumerate(pending, 1):
            print(f"\n{name} ({number} of {len(pending)} to run)", flush=True)
            try:
                plan = Plan.of(configs[name])
                tell_holder(notes_for_holder(plan))
                set_aside(folders[name].path)
                run_plan(plan, RunFolder.create(folders[name].path, plan.config), engine)
            except Exception as error:
                print(f"Error: {cause_of(error)}", flush=True)
                failed.append(name)
    rows = [_row(name, folder) for name, folder in folders.items()]
    print("\n" + plain_table(["experiment", "status", "accuracy", "clients' mean"], rows))
    for line in spent_total(attempts_in(out.expanduser())):
        print(line)
    if failed:
        raise RunError(f"{listing(failed)} failed. The same command runs only those again.")


def _is_done(config: Config, folder: RunFolder) -> bool:
    """Also refuses a bad config, before any other has taken hours."""
    if folder.status() != "completed":
        Plan.of(config)
        return False
    plan = Plan.draft(config, begun=folder)
    # A private run keeps no hash of its rows.
    if changed_settings(folder, plan) or not (
        config.dp_guarantee or folder.read_partition()[1] == plan.task.train.fingerprint()
    ):
        raise InputError(
            f"{folder.path} holds a completed run of other settings or data. Name another --out, "
            "or move that folder away."
        )
    return True


def _row(name: str, folder: RunFolder) -> list[str]:
    result = folder.read_result() if folder.has_result() else {"status": "failed"}
    scores = (result.get(key) for key in ("accuracy", "client_accuracy_mean"))
    return [name, result["status"], *("-" if s is None else f"{s:.3f}" for s in scores)]
