"""The two ways to simulate a run. Both execute the same ServerApp and ClientApp."""

import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Literal

import tomli_w

from fedsyn.config.load import save_config
from fedsyn.errors import InputError, RunError
from fedsyn.federation.cluster import Cluster, cluster_address
from fedsyn.federation.local_grid import LocalGrid, context_with
from fedsyn.federation.store import run_state_folder
from fedsyn.federation.superlink import CONNECTION, private_environment, private_superlink
from fedsyn.guard import guarded
from fedsyn.placement import Workers, usable_cores
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan

Engine = Literal["ray", "local"]

SERVER_APP, CLIENT_APP = "server_app", "client_app"
MAX_NODES = 64
LAST_WORDS_SECONDS = 5  # for a traceback to reach the log


def run_plan(plan: Plan, folder: RunFolder, engine: Engine) -> None:
    """Return only if the run has completed."""
    address = cluster_address() if engine == "ray" else None
    cluster = Cluster.at(address) if address else None
    resources = ray_resources(plan, cluster)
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
                env = private_environment(home, cluster.address if cluster else None)
                env |= {} if cluster else plan.placement.ray_environment()
                _run_on_ray(folder, _stage_app(home, run_config), resources, env)
        except KeyboardInterrupt:
            if folder.status() not in (None, "completed"):
                folder.mark_unfinished("interrupted", "Stopped by the user.")
            raise
        finally:
            _tidy_up(plan, folder)


def _run_on_ray(folder: RunFolder, app: Path, resources: str, env: dict[str, str]) -> None:
    log = folder.engine_log
    submit = ["flwr", "run", str(app), CONNECTION, "--stream", "--federation-config", resources]
    with private_superlink(app.parent, env, log), guarded(submit, env, log) as flwr:
        shown = 0
        # After a failure Flower would wait for every client that is still training.
        while flwr.poll() is None and folder.status() != "failed":
            shown = _show_progress(folder, shown)
            time.sleep(0.2)
        with suppress(subprocess.TimeoutExpired):
            flwr.wait(LAST_WORDS_SECONDS)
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


def ray_resources(plan: Plan, cluster: Cluster | None) -> str:
    """Flower's --federation-config. Flower starts as many workers as Ray has room for."""
    config, threads = plan.config, plan.config.clients.threads
    if cluster:
        if config.gpus.clients:
            raise InputError(
                "On a Ray cluster clients take every GPU that Ray has, so leave out gpus.clients "
                "(and `placement`). Keep them off a GPU with CUDA_VISIBLE_DEVICES at `ray start`."
            )
        gpus = 0 if config.device == "cpu" else cluster.total("GPU")
        cluster.check_room(threads, gpus > 0 or config.device == "cuda")
        workers, totals = Workers.on(config, cluster.total("CPU"), gpus), {}
    else:
        gpus = len(plan.placement.client_gpus)
        workers = Workers.on(config, usable_cores(), gpus)
        totals = {"init-args-num-cpus": workers.count * threads, "init-args-num-gpus": gpus}
    settings = {
        "num-supernodes": min(config.clients.count, max(MAX_NODES, workers.count)),
        "client-resources-num-cpus": threads,
        "client-resources-num-gpus": workers.gpu_share,
        **totals,
    }
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _tidy_up(plan: Plan, folder: RunFolder) -> None:
    """A server that was killed has had no chance to."""
    if not folder.has_result():
        return
    run = folder.read_result()["run_id"]
    if plan.config.clients.state_folder:
        shutil.rmtree(run_state_folder(plan.config.clients.state_folder, run), ignore_errors=True)
    for adapter in plan.generator.clear_adapters(run, folder.path):
        print(f"Note: vLLM may still hold {adapter.name}. Once it does not, delete {adapter}.")


def _show_progress(folder: RunFolder, shown: int) -> int:
    """Print the whole lines that the log has gained beyond `shown` bytes; return the new mark."""
    with folder.log.open("rb") as log:
        log.seek(shown)
        lines, newline, _ = log.read().rpartition(b"\n")
    print((lines + newline).decode(), end="", flush=True)
    return shown + len(lines + newline)
