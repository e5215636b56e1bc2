"""Running a command as a user would, and measuring it from outside."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import tomli_w

from fedsyn import load_config
from fedsyn.launch.staging import run_config_of, scratch_folder, stage_app
from fedsyn.launch.superlink import private_environment
from fedsyn.runtime.arithmetic import TRACE
from fedsyn.utils.network import free_port
from fedsyn.utils.supervisor import supervised

FEDSYN = [sys.executable, "-P", "-m", "fedsyn"]


@dataclass
class Measured:
    seconds: float
    computing: float  # seconds in which at least one process was inside a model's computation
    memory: int  # the peak of all its processes together, with shared pages counted once
    output: str


def measure(command, watch_memory=False):
    """From a cold start: it gets a Flower home of its own, and so starts its own SuperLink."""
    with scratch_folder() as home:
        log, trace, peak = home / "log", home / "trace", 0
        trace.touch()
        port = {"FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()), TRACE: str(trace)}
        began = time.perf_counter()
        with supervised(list(map(str, command)), private_environment(home) | port, log) as process:
            while process.poll() is None:
                peak = max(peak, _memory_of(process.pid) if watch_memory else 0)
                time.sleep(1.0 if watch_memory else 0.05)
            seconds = time.perf_counter() - began
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, [*command, log.read_text()])
        return Measured(seconds, _union(trace), peak, log.read_text())


def flwr_run(app, folder, nodes, cores, run_config):
    """What it measured, and the result.json that the app left in `folder`."""
    settings = folder.with_suffix(".toml")
    settings.write_text(tomli_w.dumps(run_config))
    resources = f"num-supernodes={nodes} client-resources-num-cpus={cores}"
    options = ["--stream", "-c", settings, "--federation-config", resources]
    measured = measure(["flwr", "run", app, *options])
    result = json.loads((folder / "result.json").read_text()) if any(folder.glob("result*")) else {}
    if result.get("accuracy") is None:
        sys.exit(measured.output)
    return measured, result


def run_fedsyn(folder, config, overrides):
    """As the app that `fedsyn run` submits, with a worker for each core.

    To bundle the checkout instead, Flower would first walk through all of `.venv`.
    """
    (home := folder.with_suffix(".home")).mkdir()
    app = stage_app(home, run_config_of(load_config(config, overrides), folder, resume=False))
    return flwr_run(app, folder, len(os.sched_getaffinity(0)), 1, {"out": str(folder)})


def _memory_of(pid):
    total = 0
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def _union(trace):
    total = reached = 0.0
    for start, end in sorted(tuple(map(float, x.split())) for x in trace.read_text().splitlines()):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
