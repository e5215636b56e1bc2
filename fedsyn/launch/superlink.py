"""A private Flower SuperLink: its own home, port and environment, for one simulation."""

import json
import os
import site
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from fedsyn.utils.errors import RunError, printable
from fedsyn.utils.network import NO_TELEMETRY, free_port
from fedsyn.utils.supervisor import USERS_HOME, supervised

CONNECTION = "private"
START_SECONDS = 120
RUN_START_SECONDS = 300


@contextmanager
def private_superlink(home: Path, env: dict[str, str], log: Path) -> Iterator[None]:
    """While it runs, `flwr` reaches it as CONNECTION in the environment `env`."""
    port = free_port()
    connection = {"address": f"127.0.0.1:{port}", "insecure": True}
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": {CONNECTION: connection}}))
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    with supervised([*command, "--port", str(port)], env, log) as superlink:
        wait_for(superlink, port, log)
        yield


def wait_for(superlink: "subprocess.Popen[bytes]", port: int, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not listens(port):
        if superlink.poll() is not None or time.monotonic() > deadline:
            raise RunError(f"Flower's SuperLink did not start; see {log}.")
        time.sleep(0.05)


def ask_flwr(env: dict[str, str], *arguments: str) -> dict[str, Any]:
    """Run `flwr` and read its JSON output, since its exit status is 0 even on failure."""
    command = ["flwr", *arguments, "--format", "json"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    try:
        answer = json.loads(done.stdout)
    except ValueError:
        answer = {"error-message": done.stdout + done.stderr}
    if not answer.get("success"):
        cause = printable(" ".join(answer["error-message"].split()))
        raise RunError(f"`flwr {arguments[0]}` failed: {cause}")
    return answer


def check_started(runs: list[dict[str, Any]], log: Path | str) -> None:
    """Call this after RUN_START_SECONDS. Flower would try to start a run for ever."""
    if all(run["status"] in ("pending", "starting") for run in runs):
        raise RunError(
            f"Flower did not start the run within {RUN_START_SECONDS} s. Its log is {log}."
        )


def private_environment(home: Path, cluster: str | None = None) -> dict[str, str]:
    """Return the environment of a simulation on that Ray cluster, or on a Ray of its own."""
    return {
        **flower_environment(home),
        **({"RAY_ADDRESS": cluster} if cluster else _own_ray(home)),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
    }


def flower_environment(home: Path) -> dict[str, str]:
    exempt = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
    loopback = f"127.0.0.1,{exempt}" if exempt else "127.0.0.1"
    return {
        **os.environ,
        **NO_TELEMETRY,
        "FLWR_HOME": str(home),
        "no_proxy": loopback,
        "NO_PROXY": loopback,
        # Flower starts its own commands by name, and our environment may not be activated.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
    }


def _own_ray(home: Path) -> dict[str, str]:
    # Ray asks cloud metadata servers where it is, even with usage reports off, unless it finds
    # this file in HOME. So HOME moves, and the caches that depend on it are pinned in place.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        USERS_HOME: os.environ.get(USERS_HOME, str(Path.home())),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "NETRC": os.environ.get("NETRC", str(Path.home() / ".netrc")),  # W&B's login
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": str(home),
        "RAY_ADDRESS": "local",  # a killed cluster leaves a file behind that would hang us
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray to loopback
    }


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
