"""`fedsyn serve`: a deployment's SuperLink, which admits the sites whose keys are in its folder."""

import os
import sys
import time
from contextlib import closing, suppress
from functools import cache
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated

import httpx
import tomli_w
from flwr.cli.typing import SuperLinkConnection
from flwr.cli.utils import init_http_client_from_connection
from flwr.common.constant import Status
from flwr.proto import control_pb2
from flwr.supercore.control import ControlHttpClient
from pydantic import Field, field_validator

from fedsyn.config.load import read_toml
from fedsyn.config.schema import Name, Settings
from fedsyn.config.validate import validate
from fedsyn.deployment.gate import SUBMITTERS
from fedsyn.launch.superlink import flower_environment, listens, wait_for
from fedsyn.server.roster import Roster
from fedsyn.utils.errors import InputError, RunError
from fedsyn.utils.files import write_text
from fedsyn.utils.supervisor import supervised

KEYS_POLL_SECONDS = 1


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
    keys = set((roster := Roster(folder)).ids())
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
        while superlink.poll() is None:
            time.sleep(KEYS_POLL_SECONDS)
            _admit_newcomers(roster, keys, connection)
    raise RunError(f"The SuperLink has ended; see {log}.")


def _admit_newcomers(roster: Roster, known: set[bytes], connection: SuperLinkConnection) -> None:
    """A key that has gone stays registered, so that its site can finish the present round."""
    try:
        ids = roster.ids()
        for key in ids.keys() - known:
            with closing(init_http_client_from_connection(connection)) as control:
                control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key))
            known.add(key)
            print(f"Site {ids[key]} may now connect.", flush=True)
    except (InputError, OSError, httpx.HTTPError) as error:
        _say_once(f"Note: No site was added. {error}")


@cache
def _say_once(words: str) -> None:
    print(words, flush=True)


def _stop_earlier_runs(control: ControlHttpClient) -> None:
    """They ended with the last server. Sites would still be given their requests."""
    for id, run in control.ListRuns(control_pb2.ListRunsRequest()).run_dict.items():
        if run.status.status != Status.FINISHED:
            with suppress(httpx.HTTPStatusError):  # Flower has just given up on it too
                control.StopRun(control_pb2.StopRunRequest(run_id=id))


def _admit_only(keys: set[bytes], control: ControlHttpClient) -> None:
    nodes = control.ListNodes(control_pb2.ListNodesRequest()).nodes_info
    known = {node.public_key: node.node_id for node in nodes if node.status != "unregistered"}
    for key in known.keys() - keys:
        control.UnregisterNode(control_pb2.UnregisterNodeRequest(node_id=known[key]))
    for key in keys - known.keys():
        control.RegisterNode(control_pb2.RegisterNodeRequest(public_key=key))
