"""The two ways to simulate a run. Both execute the same ServerApp and ClientApp."""

import os
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Literal

import tomli_w
import torch

from fedsyn.config.load import save_config
from fedsyn.errors import RunError
from fedsyn.federation.local_grid import LocalGrid, context_with
from fedsyn.federation.superlink import CONNECTION, private_superlink
from fedsyn.guard import guarded
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan

Engine = Literal["ray", "local"]

SERVER_APP, CLIENT_APP = "server_app", "client_app"
MAX_NODES = 64


def run_plan(plan: Plan, folder: RunFolder, engine: Engine) -> None:
    """Return only if the run has completed."""
    folder.claim(folder.log)
    # Under /tmp if TMPDIR is long: Ray's socket paths must fit in about a hundred bytes.
    base = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 20 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="fedsyn", dir=base) as scratch:
        home = Path(scratch)
        save_config(plan.config, home / "experiment.toml")
        run_config = {
            "config": str(home / "experiment.toml"),
            "overrides": "",
            "out": str(folder.path),
        }
        try:
            if engine == "local":
                grid = LocalGrid(import_module(CLIENT_APP).app)
                import_module(SERVER_APP).app(grid, context_with(run_config))
            else:
                _run_on_ray(plan, folder, run_config, home)
        except KeyboardInterrupt:
            if folder.has_result() and folder.read_result()["status"] != "completed":
                folder.mark_unfinished("interrupted", "Stopped by the user.")
            raise


def _run_on_ray(plan: Plan, folder: RunFolder, run_config: dict[str, str], home: Path) -> None:
    log = folder.engine_log
    submit = ["flwr", "run", str(_stage_app(home, run_config)), CONNECTION, "--stream"]
    submit += ["--federation-config", _resources(plan)]
    with private_superlink(home, log) as env, guarded(submit, env, log) as flwr:
        shown = 0
        while flwr.poll() is None:
            shown = _show_progress(folder, shown)
            time.sleep(0.1)
    _show_progress(folder, shown)

    # `flwr run` exits with 0 whatever became of the run, so only the run's own word counts.
    result = folder.read_result() if folder.has_result() else {}
    if result.get("status") != "completed":
        error = result.get("error", "The simulation ended before the run did.")
        if result:
            folder.mark_unfinished("failed", error)
        raise RunError(f"{error}\nFlower's log is {log}.")


def _stage_app(home: Path, run_config: dict[str, str]) -> Path:
    """An app that only names the installed packages, so that no checkout is needed."""
    components = {"serverapp": f"{SERVER_APP}:app", "clientapp": f"{CLIENT_APP}:app"}
    project = {
        "project": {"name": "fedsyn", "version": "0", "description": "", "license": "Apache-2.0"},
        "tool": {
            "flwr": {"app": {"publisher": "fedsyn", "components": components, "config": run_config}}
        },
    }
    app = home / "app"
    app.mkdir()
    (app / "pyproject.toml").write_text(tomli_w.dumps(project), encoding="utf-8")
    return app


def _resources(plan: Plan) -> str:
    """One worker per GPU, or as many as the cores allow; never more than there are clients."""
    clients = plan.config.clients
    on_gpu = plan.compute.device.type == "cuda"
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    room = torch.cuda.device_count() if on_gpu else cores // clients.threads
    workers = max(1, min(room, clients.count))
    return (
        f"num-supernodes={min(clients.count, MAX_NODES)} "
        f"client-resources-num-cpus={clients.threads} client-resources-num-gpus={float(on_gpu)} "
        f"init-args-num-cpus={workers * clients.threads}"
    )


def _show_progress(folder: RunFolder, shown: int) -> int:
    """Print the whole lines that the log has gained beyond `shown` bytes; return the new mark."""
    with folder.log.open("rb") as log:
        log.seek(shown)
        lines, newline, _ = log.read().rpartition(b"\n")
    print((lines + newline).decode(), end="", flush=True)
    return shown + len(lines + newline)
