"""Three sites with a toy file each, and a real deployment of them on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w

from fedsyn.deployment.scaffold import Deployment, initialise_site
from fedsyn.utils.network import NO_TELEMETRY, free_port
from tests import toy

LABELS = 'data.labels=["negative", "positive"]'
THREE = [LABELS, "clients.count=3", "clients.epochs=2"]
FEDSYN = [sys.executable, "-m", "fedsyn"]


def write_files(folder):
    """The last site holds one class."""
    return [
        toy.write_reviews(folder / "first.csv", 120, seed=11),
        toy.write_reviews(folder / "second.csv", 80, seed=12),
        toy.write_reviews(folder / "third.csv", 40, seed=13, labels=["positive"]),
    ]


def simulating(config, files):
    """That config, with the files in place of its partitioned rows."""
    table = tomllib.loads(config.read_text())
    table["data"] = {"sites": list(map(str, files)), "test": str(config.parent / "test.csv")}
    table["data"]["public-test"] = True
    (simulated := files[0].with_name("simulated.toml")).write_text(tomli_w.dumps(table))
    return simulated


class RealDeployment:
    """As `fedsyn deploy` writes it, and started by its own scripts."""

    def __init__(self, folder, files, models, **settings):
        self.folder, self.port, self.processes = folder, free_port(), {}
        Deployment(len(files), f"127.0.0.1:{self.port}", "sites").write(folder)
        for id, file in enumerate(files):
            own = {"data": str(file), "models": str(models), "device": "cpu"}
            self.configure(f"site-{id}", **own | {"allow_non_private": True} | settings)
            key = initialise_site(folder / f"site-{id}")
            shutil.copy(key, folder / "server" / "sites" / f"site-{id}.pub")
        self.sites = [f"site-{id}" for id in range(len(files))]
        self.env = os.environ | NO_TELEMETRY | {"HF_HUB_OFFLINE": "1"}
        self.env["FEDSYN"] = str(Path(sys.executable).with_name("fedsyn"))
        self.submitter = self.env | {"FLWR_HOME": str(folder / "server" / "flwr")}

    def __enter__(self):
        try:
            self.start("server")
            self.wait_until(self.is_serving)
            for site in self.sites:
                self.start(site)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in self.processes:
            self.kill(name)

    def configure(self, name, **settings):
        file = self.folder / name / "site.toml"
        own = {key.replace("_", "-"): value for key, value in settings.items()}
        file.write_text(tomli_w.dumps(tomllib.loads(file.read_text()) | own))

    def is_serving(self):
        return "Serving" in self.log("server").rpartition("Starting the server")[2]

    def start(self, name):
        with (self.folder / f"{name}.log").open("a") as log:
            print(f"Starting the {name}", file=log, flush=True)
            command = [self.folder / name / "start.sh"]
            self.processes[name] = subprocess.Popen(command, env=self.env, stdout=log, stderr=log)

    def tree(self, name):
        with suppress(psutil.NoSuchProcess):
            if self.processes[name].poll() is None:
                root = psutil.Process(self.processes[name].pid)
                return [root, *root.children(recursive=True)]
        return []

    def kill(self, name):
        for process in self.tree(name):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.processes[name].wait()

    def revive(self):
        """Start at once whatever was killed. Nothing may end by itself."""
        for name, process in self.processes.items():
            if process.poll() is not None:
                assert process.returncode == -signal.SIGKILL, self.log(name)
                self.start(name)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def apps(self, name):
        """The ServerApp's or ClientApp's processes beneath that server or site."""
        return self.find(name, lambda p: p.name() == "request" or "--token" in p.cmdline())

    def named(self, site, role):
        """That site's "resident", "supernode" or "request" processes."""
        return self.find(site, lambda process: process.name() == role)

    def find(self, name, fits):
        found = []
        for process in self.tree(name):
            with suppress(psutil.Error):
                found += [process] * (fits(process) and process.status() != psutil.STATUS_ZOMBIE)
        return found

    def wait_until(self, condition):
        deadline = time.monotonic() + 1200
        while not condition():
            is_up = self.processes["server"].poll() is None
            assert is_up and time.monotonic() < deadline, self.log("server")
            time.sleep(0.2)
