"""A site's resident process: a fork server in the place of Flower's SuperExec.

It imports the installed ClientApp once, and forks a child for each request, so that no request
pays for the imports or inherits anything from another. It must never compute, read rows, start a
thread or touch CUDA. The SuperNode is its child too.
"""

import gc
import logging
import os
import sys
import time
import traceback
from contextlib import closing, suppress
from importlib import import_module
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from pkgutil import walk_packages
from typing import Any

import httpx
from flwr.common.constant import SubStatus
from flwr.proto.runtime_pb2 import AcquireTaskRequest, PushTaskOutputRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient

from fedsyn.deployment.site_files import FATAL, SECRET
from fedsyn.deployment.supernode import SuperNode
from fedsyn.launch.staging import CLIENT_APP
from fedsyn.utils.importing import heavy_imports
from fedsyn.utils.network import free_port

RESTART_SECONDS = 0.5
PRELOADED = [
    CLIENT_APP,
    *("fedsyn.head.steps", "fedsyn.privacy.step", "fedsyn.protocol.masking"),
    *("flwr.supernode.main", "flwr.supernode.runtime.run_clientapp", "httpcore"),
    *("torch._dynamo", "transformers.models.auto.modeling_auto"),
    *("transformers.models.auto.tokenization_auto", "transformers.models.bert.modeling_bert"),
]

FORK = get_context("fork")


def preload() -> None:
    # If a library asks for a GPU as it is imported, the usual check would spoil CUDA for children.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    with heavy_imports():
        for module in PRELOADED:
            import_module(module)
        for package in ("fedsyn.client", "strategies"):
            for found in walk_packages(import_module(package).__path__, f"{package}."):
                import_module(found.name)
        # The first model to be loaded has transformers compile a thousand regular expressions.
        with suppress(ImportError, AttributeError):  # this is not its public interface
            mappings = import_module("transformers.conversion_mapping")
            mappings.get_checkpoint_conversion_mapping("bert")
        gc.freeze()  # a child's collections would copy every page that they scan
    # Opacus has given the root logger a handler, which would print Flower's debugging lines.
    logging.getLogger("flwr").propagate = False


def reseed() -> None:
    """Children would otherwise all draw the same numbers. Python reseeds `random` by itself."""
    import numpy as np
    import torch

    np.random.seed()  # Flower's secure aggregation rounds with this generator
    torch.seed()


def serve(server: str) -> int | None:
    """Start a SuperNode, and answer its requests until it ends. Return its exit status."""
    port, (requests, announcer) = free_port(), FORK.Pipe(duplex=False)
    node = SuperNode(server, port, lambda: announcer.send_bytes(b""))
    supernode = FORK.Process(target=_run_supernode, args=[node])
    supernode.start()
    try:
        with requests, announcer, suppress(httpx.TransportError):
            while _has_request(requests, supernode):
                _answer(f"127.0.0.1:{port}", supernode)
    finally:
        _kill(supernode)
    return supernode.exitcode


def _run_supernode(node: SuperNode) -> None:
    _name_process("supernode")
    node.run()


def _has_request(requests: Connection, supernode: BaseProcess) -> bool:
    if supernode.sentinel in wait([requests, supernode.sentinel]):
        return False
    requests.recv_bytes()
    return True


def _answer(address: str, supernode: BaseProcess) -> None:
    """Flower's other kinds of task would run submitted code, so they are never claimed."""
    signer = SuperExecAuthHttpInterceptor(
        master_secret=SECRET.read_bytes(), protected_methods={"/flwr.proto.Runtime/AcquireTask"}
    )
    with _client(address, signer) as client:
        claim = client.AcquireTask(AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP]))
    if not claim.token:
        return
    child = FORK.Process(target=_run_request, args=[address, claim.token])
    child.start()
    wait([child.sentinel, supernode.sentinel])
    _kill(child)
    # Flower would take a minute to notice a death. It refuses this if the child has reported.
    holder = RuntimeTokenHttpInterceptor(claim.token)
    if child.exitcode:
        with _client(address, holder) as client, suppress(httpx.HTTPStatusError):
            client.PushTaskOutput(PushTaskOutputRequest(sub_status=SubStatus.FAILED))


def _run_request(address: str, token: str) -> None:
    _name_process("request")
    reseed()
    runtime: Any = import_module("flwr.supernode.runtime.run_clientapp")
    assert runtime.get_load_client_app_fn and runtime.install_from_fab, "Flower has moved these"
    runtime.install_from_fab = lambda *bundle, **_: None  # nothing submitted reaches the disk
    runtime.get_load_client_app_fn = lambda **_: lambda *bundle: import_module(CLIENT_APP).app
    runtime.run_clientapp(address, token, insecure=True, runtime_dependency_install=False)


def _client(address: str, interceptor: Any) -> closing[RuntimeHttpClient]:
    return closing(RuntimeHttpClient.from_server_address(address, True, None, [interceptor]))


def _kill(process: BaseProcess) -> None:
    process.kill()
    process.join()


def _name_process(name: str) -> None:
    """Forked processes have one command line, so Linux's `top` and `ps` show this name."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(name, encoding="ascii")


def main(server: str) -> int:
    _name_process("resident")
    try:
        preload()
    except Exception:
        traceback.print_exc()
        return FATAL
    while serve(server) != FATAL:
        print("The SuperNode starts again.", flush=True)
        time.sleep(RESTART_SECONDS)
    return FATAL


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
