"""`fedsyn site start`: this process becomes the site's SuperNode."""

import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn

import tomli_w
from flwr.supercore.constant import TASK_TYPE_TO_COMMAND

from fedsyn.client.site_settings import FILE, SiteSettings
from fedsyn.launch.superlink import flower_environment
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import write_text
from fedsyn.utils.network import free_port

KEY, AUTHORITY = "site.key", "ca.crt"


def start_site(folder: Path) -> NoReturn:
    site, folder = SiteSettings.read(folder), folder.resolve()
    check_credentials(site, folder)
    os.umask(0o077)
    os.chdir(folder)
    home = folder / "flwr"
    write_text(home / "node-config.toml", tomli_w.dumps(site.as_node_config()))
    env = flower_environment(home)
    if site.runs_own_code:
        env["PATH"] = os.pathsep.join([str(_own_commands(home / "bin")), env["PATH"]])
    command = [
        *("flower-supernode", "--superlink", str(site.server), "--root-certificates", AUTHORITY),
        *("--auth-supernode-private-key", KEY, "--host", "127.0.0.1", "--port", str(free_port())),
        *("--node-config", str(home / "node-config.toml")),
    ]
    os.execvpe(command[0], command, env)


def check_credentials(site: SiteSettings, folder: Path) -> None:
    if not site.server:
        raise InputError(f'{folder / FILE} names no server; add server = "HOST:PORT".')
    for file in (folder / KEY, folder / AUTHORITY):
        if not file.is_file():
            raise InputError(
                f"There is no {file}; copy it from the folder that `fedsyn deploy` wrote."
            )
    if (folder / KEY).stat().st_mode & 0o077:
        raise InputError(f"Other users can read {folder / KEY}; run `chmod 600` on it.")


def _own_commands(folder: Path) -> Path:
    """A SuperNode starts each kind of app by a command on its PATH. Ours come first."""
    own = f'exec {shlex.quote(sys.executable)} -P -m fedsyn.deployment.own_code "$@"'
    for command in TASK_TYPE_TO_COMMAND.values():
        script = own if command == "flwr-clientapp" else "exit 1"
        write_text(folder / command, f"#!/bin/sh\n{script}\n")
        (folder / command).chmod(0o700)
    return folder
