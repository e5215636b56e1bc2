"""`fedsyn run`: in one process, or as one of the ranks that torchrun or Slurm has started."""

import shlex
from pathlib import Path

from fedsyn.config.schema import Config
from fedsyn.launch.engines import Engine, run_plan
from fedsyn.launch.ranks import Launch, follow
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.notes import notes_for_holder, tell_holder
from fedsyn.runs.planning import make_plan
from fedsyn.runs.resuming import begun_in, folder_for
from fedsyn.utils.errors import RunError


def start(config: Config, out: Path | None, engine: Engine, resume: bool = False) -> None:
    launch = Launch.of(config)
    if launch is None:
        run_here(config, out, engine, resume)
        return
    with launch.joined(config) as process_group:
        if process_group.is_main:
            run_here(config, out, "local", resume)
            process_group.current().shut_down()  # unless the run has done so to free the GPUs
        else:
            follow(process_group, config)


def run_here(config: Config, out: Path | None, engine: Engine, resume: bool = False) -> RunFolder:
    plan = make_plan(config, begun=begun_in(out) if resume else None)
    folder = folder_for(plan, out, resume)
    tell_holder(notes_for_holder(plan))
    if engine == "ray":
        print("Starting Flower and Ray…", flush=True)
    try:
        run_plan(plan, folder, engine, resume)
    except RunError as error:
        if folder.checkpoint.exists():
            raise RunError(
                f"{error}\nTo resume: fedsyn run {shlex.quote(str(folder.path))} --resume"
            ) from error
        raise
    return folder
