"""`fedsyn serve`: a deployment's SuperLink, which admits the sites whose keys are in its folder."""

import os
import sys
from contextlib import closing, suppress
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated

import httpx
import tomli_w
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from flwr.cli.typing import SuperLinkConnection
from flwr.cli.utils import init_http_client_from_connection
from flwr.common.constant import Status
from flwr.proto import control_pb2
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from pydantic import Field, field_validator

from fedsyn.config.load import read_toml
from fedsyn.config.schema import Name, Settings
from fedsyn.config.validate import validate
from fedsyn.deployment.gate import SUBMITTERS
from fedsyn.launch.superlink import flower_environment, listens, wait_for
from fedsyn.utils.errors import InputError, RunError
from fedsyn.utils.files import write_text
from fedsyn.utils.supervisor import supervised


class ServerSettings(Settings):
    name: Name
    listen: Annotated[str, Field(pattern=r"^(127\.0\.0\.1|0\.0\.0\.0)$")]
    port: Annotated[int, Field(gt=0, lt=2**16)]
    submitters: list[str]

    @field_validator("submitters")
    @classmethod
    def _are_networks(cls, networks: list[str]) -> list[str]:
        return [str(ip_network(network)) for network in networks]


def serve(folder: Path) -> None:
    """Run the SuperLink until it is stopped."""
    folder = folder.resolve()
    settings = validate(ServerSettings, read_toml(folder / "server.toml"), "server.")
    keys = {_public_key(file): file.stem for file in sorted((folder / "sites").glob("*.pub"))}
    if listens(settings.port):
        raise InputError(f"Port {settings.port} is in use. Is the server running already?")
    os.chdir(folder)  # runs/ and plug-ins are found from here
    address, authority, home = f"127.0.0.1:{settings.port}", str(folder / "ca.crt"), folder / "flwr"
    connections = {settings.name: {"address": address, "root-certificates": authority}}
    write_text(home / "config.toml", tomli_w.dumps({"superlink": connections}))
    env = flower_environment(home) | {SUBMITTERS: " ".join(settings.submitters)}
    command = [
        *(sys.executable, "-P", "-m", "fedsyn.deployment.gate", "--enable-supernode-auth"),
        *("--host", settings.listen, "--port", str(settings.port), "--database", "superlink.db"),
        *("--ssl-ca-certfile", authority, "--ssl-certfile", "server.crt"),
        *("--ssl-keyfile", "server.key", "--disable-runtime-dependency-installation"),
    ]
    log = folder / "superlink.log"
    with supervised(command, env, log) as superlink:
        wait_for(superlink, settings.port, log)
        os.environ.update(no_proxy=env["no_proxy"], NO_PROXY=env["no_proxy"])
        connection = SuperLinkConnection(settings.name, address, authority)
        with closing(init_http_client_from_connection(connection)) as control:
            _stop_earlier_runs(control)
            _admit_only(keys, control)
        print(f"Serving {len(keys)} site(s) on {settings.listen}:{settings.port}. To submit a run:")
        print(f"  FLWR_HOME={home} fedsyn run CONFIG --federation {settings.name}", flush=True)
        superlink.wait()
    raise RunError(f"The SuperLink has ended; see {log}.")


def _public_key(file: Path) -> bytes:
    try:
        key = load_ssh_public_key(file.read_bytes())
    except ValueError:
        key = None
    if not isinstance(key, EllipticCurvePublicKey):
        raise InputError(
            f"{file} is not an ECDSA public key; make one with `ssh-keygen -t ecdsa -b 384`."
        )
    return public_key_to_bytes(key)


def _stop_earlier_runs(control: ControlHttpClient) -> None:
    """They ended with the last server. Sites would still be given their requests."""
    for id, run in control.ListRuns(control_pb2.ListRunsRequest()).run_dict.items():
        if run.status.status != Status.FINISHED:
            with suppress(httpx.HTTPStatusError):  # Flower has just given up on it too
                control.StopRun(control_pb2.StopRunRequest(run_id=id))


def _admit_only(keys: dict[bytes, str], control: ControlHttpClient) -> None:
    nodes = control.ListNodes(control_pb2.ListNodesRequest()).nodes_info
    known = {node.public_key: node.node_id for node in nodes if node.status != "unregistered"}
    for key in known.keys() - keys.keys():
        control.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=known[key]))
    for key in keys.keys() - known.keys():
        control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key))
