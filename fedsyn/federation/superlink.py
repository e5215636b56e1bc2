"""A private Flower SuperLink: its own home, port and environment, for one simulation."""

import os
import site
import socket
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w

from fedsyn.errors import RunError
from fedsyn.guard import guarded
from fedsyn.network import NO_TELEMETRY

CONNECTION = "private"
START_SECONDS = 120


@contextmanager
def private_superlink(home: Path, log: Path) -> Iterator[dict[str, str]]:
    """Yield the environment in which `flwr` reaches it as CONNECTION."""
    port = free_port()
    env = private_environment(home)
    connection = {"address": f"127.0.0.1:{port}", "insecure": True}
    (home / "config.toml").write_text(tomli_w.dumps({"superlink": {CONNECTION: connection}}))
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    with guarded([*command, "--port", str(port)], env, log) as superlink:
        deadline = time.monotonic() + START_SECONDS
        while not _listens(port):
            if superlink.poll() is not None or time.monotonic() > deadline:
                raise RunError(f"Flower's SuperLink did not start; see {log}.")
            time.sleep(0.05)
        yield env


def private_environment(home: Path) -> dict[str, str]:
    # Ray asks cloud metadata servers where it is, even with usage reports off, unless it finds
    # this file in HOME. So HOME moves, and the caches that depend on it are pinned in place.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    loopback = ",".join(
        filter(None, ["127.0.0.1", os.environ.get("no_proxy", os.environ.get("NO_PROXY"))])
    )
    return {
        **os.environ,
        **NO_TELEMETRY,
        "HOME": str(home),
        "XDG_CACHE_HOME": cache,
        "PYTHONUSERBASE": site.getuserbase(),
        "FLWR_HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ADDRESS": "local",  # a killed cluster leaves a file behind that would hang us
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds Ray to loopback
        "no_proxy": loopback,
        "NO_PROXY": loopback,
        # Flower starts its own commands by name, and our environment may not be activated.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
