"""The Flower ServerApp: from Flower's run config to a finished run folder."""

import shlex
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsyn import load_config
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from server_app.rounds import Run

app = ServerApp()

BUNDLE = Path(__file__).parents[1]


@app.main()
def main(grid: Grid, context: Context) -> None:
    source, overrides, out = (
        str(context.run_config[key]) for key in ("config", "overrides", "out")
    )
    plan = Plan.of(load_config(_submitted(source), shlex.split(overrides)))
    folder = RunFolder.create(Path(out) if out else None, plan.config)
    Run(grid, plan, folder).execute()


def _submitted(source: str) -> Path:
    """The config that the user submitted.

    Our working directory is that of whichever command first started the SuperLink, and may be
    another checkout. The bundle's copy is the right one, but has no data files beside it.
    """
    here, bundled = Path(source), BUNDLE / source
    if bundled.is_file() and not (here.is_file() and here.read_bytes() == bundled.read_bytes()):
        return bundled
    return here
