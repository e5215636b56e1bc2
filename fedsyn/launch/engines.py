"""The two ways to simulate a run. Both execute the same ServerApp and ClientApp."""

import math
import subprocess
import time
from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Literal

from fedsyn.client.worker import worker_for
from fedsyn.config.schema import Config
from fedsyn.launch import staging, superlink
from fedsyn.launch.superlink import CONNECTION, private_environment, private_superlink
from fedsyn.protocol.local_grid import LocalGrid, context_with
from fedsyn.runs.folder import RunFolder
from fedsyn.runs.plan import Plan
from fedsyn.runtime.cluster import Cluster, cluster_address
from fedsyn.runtime.placement import Workers, usable_cores
from fedsyn.utils.errors import InputError, RunError, printable
from fedsyn.utils.supervisor import supervised

Engine = Literal["ray", "local"]

MAX_NODES = 64
TRACEBACK_SECONDS = 5  # time for a traceback to reach the log


def run_plan(plan: Plan, folder: RunFolder, engine: Engine, resume: bool = False) -> None:
    """Execute the run, and raise an error unless it completes."""
    address = cluster_address() if engine == "ray" else None
    cluster = Cluster.at(address) if address else None
    resources = ray_resources(plan, cluster)
    notes = list(plan.overridden)  # the ServerApp gets the config as the strategy has changed it
    if engine == "ray" and plan.spec.uses_clients:
        offered = _cores_and_gpus(plan, cluster)
        notes += Workers.on(plan.config, *offered).notes(plan.config, *offered)
    for note in notes:
        print(f"Note: {printable(note)}", flush=True)
    with folder.in_use(by_engine=True) if engine == "ray" else nullcontext():
        folder.check_unused()
        if resume and folder.has_result():
            folder.mark_running()
        run_config = staging.run_config_of(plan.config, folder.path, resume)
        try:
            if engine == "local":
                _run_here(plan.config, run_config)
            else:
                with staging.scratch_folder() as home:
                    env = private_environment(home, cluster.address if cluster else None)
                    env |= {} if cluster else plan.placement.ray_environment()
                    _run_on_ray(folder, staging.stage_app(home, run_config), resources, env)
                if plan.hides_times:  # Flower and Ray stamp their lines with the time
                    folder.engine_log.write_bytes(b"")
        except KeyboardInterrupt:
            _mark_stopped(folder, "interrupted", "Stopped by the user.")
            raise
        finally:
            _clear_adapters(plan, folder)


def _run_here(config: Config, run_config: staging.RunConfig) -> None:
    worker_for.cache_clear()  # a resumed run may have other runtime settings
    nodes = config.clients.count if config.federation.secure_aggregation else 1
    grid = LocalGrid(import_module(staging.CLIENT_APP).app, [{}] * nodes)
    import_module(staging.SERVER_APP).app(grid, context_with(run_config))


def _run_on_ray(folder: RunFolder, app: Path, resources: str, env: dict[str, str]) -> None:
    log = folder.engine_log
    submit = ["flwr", "run", str(app), CONNECTION, "--stream", "--federation-config", resources]
    shown = at_first = folder.log.stat().st_size
    with private_superlink(app.parent, env, log), supervised(submit, env, log) as flwr:
        deadline = time.monotonic() + superlink.RUN_START_SECONDS
        # After a failure Flower would wait for every client that is still training.
        while flwr.poll() is None and folder.status() != "failed":
            shown = _show_progress(folder, shown)
            if shown == at_first and time.monotonic() > deadline:
                _check_started(folder, env)
                deadline = math.inf
            time.sleep(0.2)
        with suppress(subprocess.TimeoutExpired):
            flwr.wait(TRACEBACK_SECONDS)
    _show_progress(folder, shown)

    # `flwr run` exits with 0 even after a failure, so only result.json tells the outcome.
    result = folder.read_result() if folder.has_result() else {}
    if result.get("status") != "completed":
        error = result.get("error", "The simulation ended before the run did.")
        _mark_stopped(folder, "failed", error)
        raise RunError(f"{error}\nFlower's log is {log}.")


def _check_started(folder: RunFolder, env: dict[str, str]) -> None:
    try:
        runs = superlink.ask_flwr(env, "list", CONNECTION)["runs"]
        superlink.check_started(runs, folder.engine_log)
    except RunError as error:
        _mark_stopped(folder, "failed", str(error))
        raise


def _mark_stopped(folder: RunFolder, status: str, error: str) -> None:
    """Record why the run stopped, unless another run holds the folder or the disk is full."""
    with suppress(InputError, OSError), folder.in_use():
        if folder.status() not in (None, "completed"):
            folder.mark_unfinished(status, error)


def ray_resources(plan: Plan, cluster: Cluster | None) -> str:
    """Return Flower's --federation-config. Flower starts as many workers as Ray has room for."""
    config, threads = plan.config, plan.config.clients.threads
    cores, gpus = _cores_and_gpus(plan, cluster)
    workers, totals = Workers.on(config, cores, gpus), {}
    if cluster:
        if config.gpus.clients:
            raise InputError(
                "On a Ray cluster clients take every GPU that Ray has, so leave out gpus.clients "
                "(and `placement`). Keep them off a GPU with CUDA_VISIBLE_DEVICES at `ray start`."
            )
        cluster.check_room(threads, gpus > 0 or config.device == "cuda")
    else:
        totals = {"init-args-num-cpus": workers.count * threads, "init-args-num-gpus": gpus}
    most = math.inf if config.federation.secure_aggregation else max(MAX_NODES, workers.count)
    settings = {
        "num-supernodes": min(config.clients.count, most),
        "client-resources-num-cpus": threads,
        "client-resources-num-gpus": workers.gpu_share,
        **totals,
    }
    return " ".join(f"{key}={value}" for key, value in settings.items())


def _cores_and_gpus(plan: Plan, cluster: Cluster | None) -> tuple[int, int]:
    if cluster:
        return cluster.total("CPU"), 0 if plan.config.device == "cpu" else cluster.total("GPU")
    return usable_cores(), len(plan.placement.client_gpus)


def _clear_adapters(plan: Plan, folder: RunFolder) -> None:
    """Remove the adapters that a killed server has left in vLLM."""
    if not folder.has_result():
        return
    run = folder.read_result()["run_id"]
    for adapter in plan.generator.clear_adapters(run, folder.path):
        print(f"Note: vLLM may still hold {adapter.name}. Once it does not, delete {adapter}.")


def _show_progress(folder: RunFolder, shown: int) -> int:
    """Print the log's complete lines after the offset `shown`, and return the new offset."""
    with folder.log.open("rb") as log:
        log.seek(shown)
        lines, newline, _ = log.read().rpartition(b"\n")
    print((lines + newline).decode(), end="", flush=True)
    return shown + len(lines + newline)
