"""The Flower ServerApp: from Flower's run config to a finished run folder."""

import shlex
import tomllib
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.superlink.grid import HttpGrid

from fedsyn import InputError, load_config
from fedsyn.config.load import config_of
from fedsyn.utils.errors import BAD_INPUT
from fedsyn.utils.importing import heavy_imports

app = ServerApp()

BUNDLE = Path(__file__).parents[1]


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        _run(grid, context)
    except InputError as error:
        if not isinstance(grid, HttpGrid):
            raise
        raise InputError(f"{BAD_INPUT}{error}") from None


def _run(grid: Grid, context: Context) -> None:
    # Flower starts Ray only once this module is loaded, so these imports overlap with that.
    with heavy_imports():
        from fedsyn.runs.planning import make_plan
        from fedsyn.runs.resuming import begun_in, folder_for
        from fedsyn.server.transport import is_deployed
        from server_app.rounds import Run

    settings = context.run_config
    if text := str(settings.get("experiment", "")):
        config = config_of(tomllib.loads(text))
    else:
        overrides = shlex.split(str(settings["overrides"]))
        config = load_config(_submitted(str(settings["config"])), overrides)
    out = Path(str(settings["out"])) if settings["out"] else None
    resume = settings.get("resume") is True
    plan = make_plan(config, is_deployed(grid), begun_in(out) if resume else None)
    folder = folder_for(plan, out, resume)
    with folder.in_use():
        Run(grid, plan, folder, resumed=resume and folder.has_result()).execute()


def _submitted(source: str) -> Path:
    """The config that the user submitted.

    Our working directory is that of whichever command first started the SuperLink, and may be
    another checkout. The bundle's copy is the right one, but has no data files beside it.
    """
    here, bundled = Path(source), BUNDLE / source
    if bundled.is_file() and not (here.is_file() and here.read_bytes() == bundled.read_bytes()):
        return bundled
    return here
