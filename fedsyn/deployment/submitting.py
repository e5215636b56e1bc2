"""`fedsyn run --federation`: submit a run to a SuperLink, and stream its log."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedsyn.config.schema import Config
from fedsyn.launch import superlink
from fedsyn.launch.staging import run_config_of, scratch_folder, stage_app, stage_plugin
from fedsyn.launch.superlink import flower_environment
from fedsyn.runs.federation import check_federation
from fedsyn.strategy import strategy_settings
from fedsyn.utils.errors import BAD_INPUT, InputError, RunError


def submit(config: Config, federation: str, out: Path | None, resume: bool) -> None:
    """Return only if the run has completed. The server checks the rest, as the files are there."""
    strategy_settings(config.strategy)
    check_federation(config, deployed=True)
    _check_connection(federation)
    if resume and out is None:
        raise InputError("Name the run folder to resume, with --out.")
    with scratch_folder() as home:
        app = stage_app(home, run_config_of(config, out and out.expanduser().absolute(), resume))
        stage_plugin(config.strategy.name, app)
        run = _flwr("run", str(app), federation)["run-id"]
    handles = f"Watch it: flwr log {run} {federation}\nStop it:  flwr stop {run} {federation}"
    print(f"The run goes on if this command ends.\n{handles}", flush=True)
    _stream_log(run, federation)
    (outcome,) = _flwr("list", federation, "--run-id", run)["runs"]
    status, details = outcome["status"], outcome["status-details"].partition("exception: ")[2]
    if not status.startswith("finished"):
        raise RunError(f"The run is no longer being watched, but goes on.\n{handles}")
    if details.startswith(BAD_INPUT):
        raise InputError(details.removeprefix(BAD_INPUT))
    if status != "finished:completed":
        cause = details or f"The run ended as {status!r}. {outcome['status-details']}"
        raise RunError(f"{cause}\nTo go on, give the same command with --resume and --out.")


def _check_connection(name: str) -> None:
    from flwr.cli.flower_config import read_flower_config

    table, file = read_flower_config()
    connection = table.get("superlink", {}).get(name)
    if not isinstance(connection, dict) or connection.get("address", ":").startswith(":"):
        raise InputError(
            f"{file} names no deployed SuperLink {name!r}. Set FLWR_HOME to the folder that "
            "`fedsyn serve` printed."
        )


def _stream_log(run: str, federation: str) -> None:
    command = ["flwr", "log", run, federation, "--stream"]
    with subprocess.Popen(command, env=flower_environment(_home())) as stream:
        try:
            with suppress(subprocess.TimeoutExpired):
                stream.wait(superlink.RUN_START_SECONDS)
            if stream.poll() is None:
                _check_started(run, federation)
            stream.wait()
        finally:
            stream.kill()


def _check_started(run: str, federation: str) -> None:
    runs = _flwr("list", federation, "--run-id", run)["runs"]
    log = _home().absolute().with_name("superlink.log")
    try:
        superlink.check_started(runs, log if log.exists() else f"{log.name}, on the server")
    except RunError:
        _flwr("stop", run, federation)  # or it might start later, with nobody watching
        raise


def _flwr(*arguments: str) -> dict[str, Any]:
    try:
        return superlink.ask_flwr(flower_environment(_home()), *arguments)
    except RunError as error:
        raise RunError(f"{error} Is `fedsyn serve` running?") from None


def _home() -> Path:
    return Path(os.environ.get("FLWR_HOME") or "~/.flwr").expanduser()
