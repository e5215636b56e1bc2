"""`fedsyn deploy` writes a folder for the server, and one for each site, without its key."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedsyn.client.site_ledger import SiteLedger, start_ledger
from fedsyn.client.site_settings import SiteSettings
from fedsyn.config.load import read_toml
from fedsyn.deployment.certificates import host_of, new_server_identity, new_site_keys, public_half
from fedsyn.utils.errors import Declined, InputError
from fedsyn.utils.files import atomically, durably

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

# plugins = ["module:Class"]  # installed strategies that it allows, besides fedsyn's own
# allow-non-private = true    # also joins runs that do not protect its rows from the server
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
        with _new_folder(out) as draft:
            server = _service(draft / "server", "server", "serve", authority)
            _put(server / "server.toml", SERVER.format(name=self.name, listen=listen, port=port))
            _put(server / "server.crt", certificate)
            _put(server / "server.key", key)
            (server / "sites").mkdir()
            for id in range(self.sites):
                self._write_site(draft / f"site-{id}", id, authority)

    def _write_site(self, folder: Path, id: int, authority: bytes) -> None:
        _service(folder, f"site-{id}", "site start", authority)
        _put(folder / "site.toml", SITE.format(id=id, address=self.address, limit=self._limit))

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
        _check_limits(self.max_epsilon, self.max_delta)
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(
                f"{out} is not empty, and keys are never overwritten; name a new folder, or add "
                "to a deployment with --add-site in place of --sites."
            )
        return address[1], int(address[2])


def add_site(out: Path, id: int, max_epsilon: float | None, max_delta: float | None) -> Path:
    """Write one more site's folder beside the `server` folder in `out`, and return it."""
    server, folder = out / "server", out / f"site-{id}"
    if not all((server / name).is_file() for name in ("server.toml", "server.crt", "ca.crt")):
        raise InputError(f"{out} is no deployment; name the folder that holds `server`.")
    if not 0 <= id < MAX_SITES:
        raise InputError(f"--add-site takes the new site's id, from 0 to {MAX_SITES - 1}.")
    if folder.exists() or (server / "sites" / f"site-{id}.pub").exists():
        raise InputError(f"The deployment has a site {id} already; choose another id.")
    _check_limits(max_epsilon, max_delta)
    settings = read_toml(server / "server.toml")
    address = f"{host_of((server / 'server.crt').read_bytes())}:{settings['port']}"
    deployment = Deployment(id + 1, address, settings["name"], max_epsilon, max_delta)
    with _new_folder(folder) as draft:
        deployment._write_site(draft, id, (server / "ca.crt").read_bytes())
    return folder


def initialise_site(folder: Path) -> Path:
    """Make the site's key and ledger, unless it has them. Return the public key's file."""
    site, key = SiteSettings.read(folder), folder / "site.key"
    try:
        SiteLedger(site).open()
    except Declined:
        start_ledger(site.state_folder)  # It refuses a state folder that has been used.
    if not key.exists():
        with durably(key) as draft:
            _put(draft, new_site_keys()[0])
    try:
        _put(public := folder / "site.key.pub", public_half(key.read_bytes()), 0o644)
    except (ValueError, TypeError):
        raise InputError(
            f"{key} is damaged or has a passphrase. Restore it, or delete it to get a new key."
        ) from None
    return public


def _check_limits(max_epsilon: float | None, max_delta: float | None) -> None:
    limits = {"max-epsilon": max_epsilon, "max-delta": max_delta}
    SiteSettings.of({"id": 0, "data": "data.csv", **limits}, Path())


@contextmanager
def _new_folder(folder: Path) -> Iterator[Path]:
    try:
        with atomically(folder) as draft:
            draft.mkdir(mode=0o700)
            yield draft
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder} ({error.strerror}); name another folder."
        ) from None


def _service(folder: Path, name: str, command: str, authority: bytes) -> Path:
    folder.mkdir(mode=0o700, exist_ok=True)
    _put(folder / "ca.crt", authority)
    _put(folder / "start.sh", START.format(command=command), 0o700)
    _put(folder / f"fedsyn-{name}.service", UNIT.format(name=name), 0o644)
    return folder


def _put(file: Path, content: str | bytes, mode: int = 0o600) -> None:
    file.touch(mode)
    file.write_bytes(content.encode() if isinstance(content, str) else content)
