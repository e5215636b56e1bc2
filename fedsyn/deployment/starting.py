"""`fedsyn site start`: run the site's processes, and start them again whenever they end."""

import os
import secrets
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import tomli_w

from fedsyn.client.site_settings import FILE, SiteSettings
from fedsyn.deployment.site_files import AUTHORITY, FATAL, HOME, KEY, NODE_CONFIG, SECRET
from fedsyn.launch.superlink import flower_environment
from fedsyn.utils.errors import InputError, RunError
from fedsyn.utils.files import locked, write_text
from fedsyn.utils.supervisor import supervised

RESTART_SECONDS = 1


def start_site(folder: Path) -> None:
    """Return once the site is stopped."""
    site, folder = SiteSettings.read(folder), folder.resolve()
    check_credentials(site, folder)
    os.umask(0o077)
    os.chdir(folder)
    HOME.mkdir(exist_ok=True)
    # The resident process has imported the installed fedsyn, which would shadow a submitted one.
    module = "resident" if site.runs_own_code else "supernode"
    command = [sys.executable, "-P", "-m", f"fedsyn.deployment.{module}", str(site.server)]
    running = f"The site in {folder} is running already."
    with locked(HOME / "site.lock", running), suppress(KeyboardInterrupt):
        write_text(NODE_CONFIG, tomli_w.dumps(site.as_node_config()))
        write_text(SECRET, secrets.token_hex())
        while _run(command, flower_environment(folder / HOME)) != FATAL:
            print("A process of the site has ended, so the site starts again.", flush=True)
            time.sleep(RESTART_SECONDS)
        raise RunError("The site cannot work, for the reason given above.")


def _run(command: list[str], env: dict[str, str]) -> int:
    with supervised(command, env) as supervisor:
        status = supervisor.wait()
    with suppress(ProcessLookupError):  # a supervisor that was killed has left its processes
        os.killpg(supervisor.pid, signal.SIGKILL)
    return status


def check_credentials(site: SiteSettings, folder: Path) -> None:
    if not site.server:
        raise InputError(f'{folder / FILE} names no server; add server = "HOST:PORT".')
    if not (folder / AUTHORITY).is_file():
        raise InputError(
            f"There is no {folder / AUTHORITY}; copy it from the folder that `fedsyn deploy` wrote."
        )
    if not (folder / KEY).is_file():
        raise InputError(f"There is no {folder / KEY}; make one with `fedsyn site init`.")
    if (folder / KEY).stat().st_mode & 0o077:
        raise InputError(f"Other users can read {folder / KEY}; run `chmod 600` on it.")
