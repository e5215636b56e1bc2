"""An existing Ray cluster: what it offers, and whether each of its nodes can run our clients."""

import hashlib
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsyn.utils.errors import InputError, RunError, cause_of

CONNECT_SECONDS = 5
CHECK_SECONDS = 300  # A first import of PyTorch from shared storage is slow.


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if address in ("", "local") else address


@dataclass(frozen=True)
class Cluster:
    address: str
    nodes: list[dict[str, float]]  # Each entry holds one node's resources.

    @classmethod
    def at(cls, address: str, alone: bool = True) -> "Cluster":
        import ray

        with joined(address):
            nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
            if alone:
                _check_idle()
            return cls(ray.get_runtime_context().gcs_address, nodes)

    def total(self, resource: str) -> int:
        return int(sum(node.get(resource, 0) for node in self.nodes))

    def check_room(self, threads: int, needs_gpu: bool) -> None:
        usable = [node for node in self.nodes if node.get("GPU", 0) or not needs_gpu]
        if not usable:
            raise InputError(
                "The run asks for GPUs, but the Ray cluster has none. Use device=auto."
            )
        if (most := int(max(node.get("CPU", 0) for node in usable))) < threads:
            raise InputError(
                f"clients.threads is {threads}, but the Ray cluster's largest node has {most} "
                "CPU(s); lower it."
            )


@contextmanager
def joined(address: str) -> Iterator[None]:
    import ray

    _check_listening(address)
    on_termination = signal.getsignal(signal.SIGTERM)  # Ray replaces this handler.
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError) as error:
        ray.shutdown()
        raise InputError(
            f"Cannot join the Ray cluster at {address} ({cause_of(error).splitlines()[0]}). "
            "Run fedsyn on one of its nodes, with the same versions of Python and Ray."
        ) from error
    finally:
        signal.signal(signal.SIGTERM, on_termination)
    try:
        yield
    finally:
        ray.shutdown()


def check_nodes(
    written: Sequence[Path], read: Sequence[Path], waiting: Callable[[], None] = lambda: None
) -> int:
    """Refuse a cluster in which a node lacks our folders, files or code. Return its node count.

    This waits for a connection: Flower's simulation opens one while the ServerApp starts.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    deadline = time.monotonic() + CHECK_SECONDS
    while not ray.is_initialized():
        _wait(deadline, "answer", waiting)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    inspect = ray.remote(num_cpus=0, max_calls=1)(_inspection())
    markers = [folder / f".seen-{os.urandom(8).hex()}" for folder in written]
    try:
        for marker in markers:
            marker.touch()
        findings = [
            inspect.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            ).remote(markers, read, source_fingerprint())
            for node in nodes
        ]
        while ray.wait(findings, num_returns=len(findings), timeout=0)[1]:
            _wait(deadline, "finish checking its nodes", waiting)
        problems = [
            f"Node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}) {finding}"
            for node, finding in zip(nodes, ray.get(findings), strict=True)
            if finding
        ]
    finally:
        for marker in markers:
            marker.unlink(missing_ok=True)
    if problems:
        raise RunError("\n".join(["The Ray cluster cannot run clients.", *problems[:10]]))
    return len(nodes)


def source_fingerprint() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()


def _inspection() -> Callable[..., Any]:
    # Ray sends a nested function's code, so even a node that cannot import fedsyn can answer.
    def inspect(markers: list[Path], read: list[Path], fingerprint: str) -> str | None:
        from importlib import import_module

        for marker in markers:
            if not (marker.exists() and os.access(marker.parent, os.W_OK)):
                return f"cannot see, or cannot write to, {marker.parent}. Use shared storage."
        for path in read:
            if not os.access(path, os.R_OK):
                return f"cannot read {path}. Put it on shared storage, under that path."
        try:
            import_module("client_app")
            theirs = import_module("fedsyn.runtime.cluster").source_fingerprint()
        except Exception as error:
            return f"cannot import the app ({error!r}). Install fedsyn in Ray's environment there."
        return None if theirs == fingerprint else "has another version of fedsyn. Install this one."

    return inspect


def _wait(deadline: float, for_what: str, waiting: Callable[[], None]) -> None:
    if time.monotonic() > deadline:
        raise RunError(f"The Ray cluster did not {for_what} within {CHECK_SECONDS} s.")
    waiting()
    time.sleep(0.2)


def _check_idle() -> None:
    """Flower sizes its pool by the whole cluster, and would wait for resources that are in use."""
    import ray

    deadline = time.monotonic() + 2 * CONNECT_SECONDS  # A run that just ended still counts.
    while any(
        ray.available_resources().get(kind, 0) < ray.cluster_resources().get(kind, 0) - 1e-3
        for kind in ("CPU", "GPU")
    ):
        if time.monotonic() > deadline:
            raise InputError(
                "Another job holds some of the Ray cluster's CPUs or GPUs, and Flower needs them "
                "all. Wait for it to end, or use a cluster of your own."
            )
        time.sleep(0.5)


def _check_listening(address: str) -> None:
    """Ray itself would try a dead address for many minutes."""
    if address == "auto":
        from ray._private.utils import read_ray_address

        address = read_ray_address() or address
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise InputError(
            f"RAY_ADDRESS is {address!r}. Run fedsyn on a node of the cluster and give its head's "
            "HOST:PORT, or unset the variable to run on this machine alone."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}). Start it, or unset RAY_ADDRESS."
        ) from None
