"""`fedsyn run`: in one process, or as one of the ranks that torchrun or Slurm has started."""

from pathlib import Path

from fedsyn.config.schema import Config
from fedsyn.federation.engines import Engine, run_plan
from fedsyn.federation.ranks import Launch, follow
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.team import Team


def start(config: Config, out: Path | None, engine: Engine) -> None:
    launch = Launch.of(config)
    if launch is None:
        _run(config, out, engine)
        return
    with launch.joined(config) as team:
        if team.leads:
            _run(config, out, "local")
            Team.current().dismiss()
        else:
            follow(team, config)


def _run(config: Config, out: Path | None, engine: Engine) -> None:
    plan = Plan.of(config)
    folder = RunFolder.create(out, plan.config)
    if engine == "ray":
        print("Starting Flower and Ray…", flush=True)
    run_plan(plan, folder, engine)
