"""`fedsyn status`: who is connected to a server, how far each run is, and who stayed out."""

import io
import os
from contextlib import closing, redirect_stdout
from pathlib import Path

from flwr.cli.typing import SuperLinkConnection
from flwr.cli.utils import init_http_client_from_connection
from flwr.proto import control_pb2

from fedsyn.config.load import read_toml
from fedsyn.launch.superlink import flower_environment, listens
from fedsyn.runs.folder import Record, RunFolder
from fedsyn.runs.summary import plain_table
from fedsyn.server.roster import SETTINGS, Roster, Submission
from fedsyn.utils.errors import InputError, RunError, cause_of, printable


def status(folder: Path) -> Record:
    folder = folder.expanduser().resolve()
    if not (folder / SETTINGS).is_file():
        raise InputError(
            f"{folder} has no {SETTINGS}; name a deployment's server folder. At a site, run "
            "`fedsyn site status`."
        )
    roster, settings = Roster(folder), read_toml(folder / SETTINGS)
    is_serving = listens(settings["port"])
    online = _online_keys(folder, settings) if is_serving else set()
    sites = sorted((id, key in online) for key, id in roster.ids().items())
    return {
        "serving": is_serving,
        "sites": [{"id": id, "connected": is_connected} for id, is_connected in sites],
        "runs": list(map(_run, roster.submissions())),
    }


def describe(facts: Record) -> str:
    lines = [f"The server is {'running' if facts['serving'] else 'not running'}.", ""]
    sites = [[str(site["id"]), "yes" if site["connected"] else "no"] for site in facts["sites"]]
    none = "No site's key is in its folder `sites` yet."
    lines.append(plain_table(["site", "connected"], sites) if sites else none)
    for run in facts["runs"]:
        progress = f", {run['strategy']}, {run['rounds_done']} of {run['rounds']} round(s) done"
        lines += [
            "",
            printable(f"{run['folder']}: {run['status']}{progress * bool(run['rounds'])}"),
        ]
        error = (run["error"] or "").splitlines()
        reports = dict.fromkeys([*run["refusals"], *run["missing"], *error])
        lines += [f"  {printable(report)}" for report in reports]
    return "\n".join(lines)


def _online_keys(folder: Path, settings: Record) -> set[bytes]:
    direct = flower_environment(folder / "flwr")["no_proxy"]
    os.environ.update(no_proxy=direct, NO_PROXY=direct)
    address = f"127.0.0.1:{settings['port']}"
    connection = SuperLinkConnection(settings["name"], address, str(folder / "ca.crt"))
    try:
        with redirect_stdout(io.StringIO()):  # Flower announces the connection.
            client = init_http_client_from_connection(connection)
        with closing(client) as control:
            nodes = control.ListNodes(control_pb2.ListNodesRequest()).nodes_info
    except Exception as error:  # Flower has no one type for these.
        raise RunError(
            f"What listens on {address} does not answer as this server ({cause_of(error)})."
        ) from None
    return {node.public_key for node in nodes if node.status == "online"}


def _run(run: Submission) -> Record:
    folder = RunFolder(Path(run.folder))
    result = folder.read_result() if folder.has_result() else {}
    if result.get("run_id") != run.run_id:  # The folder is gone, or holds a later run.
        result = {"status": "moved or deleted"}
    rounds = folder.read_metrics() if "run_id" in result else []
    is_killed = result["status"] == "running" and not _is_in_use(folder)
    return vars(run) | {
        "status": "interrupted" if is_killed else result["status"],
        "strategy": result.get("strategy"),
        "rounds_done": len(rounds),
        "rounds": result.get("rounds"),
        "missing": [site["reason"] for last in rounds[-1:] for site in last.get("missing", ())],
        "error": result.get("error"),
    }


def _is_in_use(folder: RunFolder) -> bool:
    try:
        folder.check_unused()
    except InputError:
        return True
    return False
