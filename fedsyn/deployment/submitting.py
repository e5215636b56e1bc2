"""`fedsyn run --federation`: submit a run to a SuperLink, and stream its log."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from fedsyn.config.schema import Config
from fedsyn.launch.staging import run_config_of, scratch_folder, stage_app, stage_plugin
from fedsyn.launch.superlink import flower_environment
from fedsyn.runs.federation import check_federation
from fedsyn.strategy import strategy_settings
from fedsyn.utils.errors import BAD_INPUT, InputError, RunError, printable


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
    subprocess.run(["flwr", "log", run, federation, "--stream"], env=_environment(), check=False)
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


def _flwr(*arguments: str) -> dict[str, Any]:
    """Run `flwr` and read its JSON output, since its exit status is 0 even on failure."""
    command = ["flwr", *arguments, "--format", "json"]
    done = subprocess.run(command, env=_environment(), capture_output=True, text=True, check=False)
    try:
        answer = json.loads(done.stdout)
    except ValueError:
        answer = {"error-message": done.stdout + done.stderr}
    if not answer.get("success"):
        cause = printable(" ".join(answer["error-message"].split()))
        raise RunError(f"`flwr {arguments[0]}` failed: {cause} Is `fedsyn serve` running?")
    return answer


def _environment() -> dict[str, str]:
    return flower_environment(Path(os.environ.get("FLWR_HOME") or "~/.flwr").expanduser())
