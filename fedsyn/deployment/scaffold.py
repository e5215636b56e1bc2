"""`fedsyn deploy` writes a folder for the server, and one for each site."""

import re
from dataclasses import dataclass
from pathlib import Path

from fedsyn.client.site_ledger import start_ledger
from fedsyn.client.site_settings import SiteSettings
from fedsyn.deployment.certificates import new_server_identity, new_site_keys
from fedsyn.utils.errors import InputError
from fedsyn.utils.files import atomically

MAX_SITES = 1000
LOOPBACK = ("localhost", "127.0.0.1")

START = """\
#!/bin/sh
# FEDSYN names the command, if it is not on the PATH.
exec "${{FEDSYN:-fedsyn}}" {command} "$(dirname "$0")"
"""
UNIT = """\
[Unit]
Description=fedsyn {name}
Wants=network-online.target
After=network-online.target
StartLimitIntervalSec=0

[Service]
User=fedsyn
Environment=FEDSYN=/opt/fedsyn/venv/bin/fedsyn
ExecStart=/opt/fedsyn/{name}/start.sh
Restart=always
RestartSec=15
UMask=0077
NoNewPrivileges=true

[Install]
WantedBy=multi-user.target
"""
SERVER = """\
name = "{name}"  # for `fedsyn run --federation`
listen = "{listen}"
port = {port}
# Whoever may submit a run can run code here. Addresses or networks, such as "10.0.0.0/24":
submitters = ["127.0.0.1"]
"""
SITE = """\
# This site's node config. Paths start from this folder. Restart the site after a change.
id = {id}
server = "{address}"
data = "data.csv"
text = "text"
label = "label"
state-folder = "state"
device = "auto"
# test = "held-out.csv"      # to score both models here
# model = "models/my-model"  # in place of the one that the run assigns

# A limit needs `labels`, as the file spells them, and `models`, a folder of those it may load.
{limit}
# labels = ["negative", "positive"]
# models = "models"
# limit-applies-to = "shared-noise"  # trusts the other sites to add their shares of the noise
# send-weights = false
# release-scores = true
"""


@dataclass(frozen=True)
class Deployment:
    sites: int
    address: str
    name: str
    max_epsilon: float | None = None
    max_delta: float | None = None

    def write(self, out: Path) -> None:
        host, port = self._check(out)
        authority, certificate, key = new_server_identity(dict.fromkeys([host, *LOOPBACK]))
        listen = "127.0.0.1" if host in LOOPBACK else "0.0.0.0"
        try:
            with atomically(out) as draft:
                draft.mkdir(mode=0o700)
                server = _service(draft / "server", "serve", authority)
                settings = SERVER.format(name=self.name, listen=listen, port=port)
                _put(server / "server.toml", settings)
                _put(server / "server.crt", certificate)
                _put(server / "server.key", key)
                (server / "sites").mkdir()
                for id in range(self.sites):
                    site = _service(draft / f"site-{id}", "site start", authority)
                    private, public = new_site_keys()
                    _put(site / "site.key", private)
                    _put(server / "sites" / f"site-{id}.pub", public)
                    settings = SITE.format(id=id, address=self.address, limit=self._limit)
                    _put(site / "site.toml", settings)
                    start_ledger(site / "state")
        except OSError as error:
            raise InputError(
                f"Cannot write to {out} ({error.strerror}); name another folder."
            ) from None

    @property
    def _limit(self) -> str:
        lines = f"max-epsilon = {self.max_epsilon or 8.0}\nmax-delta = {self.max_delta or 1e-4}"
        return lines if self.max_epsilon else re.sub("(?m)^", "# ", lines)

    def _check(self, out: Path) -> tuple[str, int]:
        address = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9.-]*):([0-9]{1,5})", self.address)
        if not (address and 0 < int(address[2]) < 2**16):
            raise InputError(
                "--address must be HOST:PORT, with the name or IPv4 address that sites connect to."
            )
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", self.name) or self.name == "default":
            raise InputError("--name takes letters, digits and hyphens, and cannot be `default`.")
        if not 1 <= self.sites <= MAX_SITES:
            raise InputError(f"--sites must be from 1 to {MAX_SITES:,}.")
        limits = {"max-epsilon": self.max_epsilon, "max-delta": self.max_delta}
        SiteSettings.of({"id": 0, "data": "data.csv", **limits}, out)
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(
                f"{out} is not empty, and keys are never overwritten; name a new folder."
            )
        return address[1], int(address[2])


def _service(folder: Path, command: str, authority: bytes) -> Path:
    folder.mkdir(mode=0o700)
    _put(folder / "ca.crt", authority)
    _put(folder / "start.sh", START.format(command=command), 0o700)
    _put(folder / f"fedsyn-{folder.name}.service", UNIT.format(name=folder.name), 0o644)
    return folder


def _put(file: Path, content: str | bytes, mode: int = 0o600) -> None:
    file.touch(mode)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
