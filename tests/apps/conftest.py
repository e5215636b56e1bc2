import os
import subprocess
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


class Watched:
    """A command, and every process and listening address seen beneath it."""

    def __init__(self, command, folder, env):
        self.output_file = folder / "output.txt"
        with self.output_file.open("w") as output:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=env, stdout=output, stderr=output
            )
        self.descendants = set()
        self.listening = set()

    @property
    def output(self):
        return self.output_file.read_text()

    def watch(self, until=lambda: False, seconds=600):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and not until():
            assert time.monotonic() < deadline, self.output
            with suppress(psutil.Error):
                self.descendants.update(psutil.Process(self.process.pid).children(recursive=True))
            for process in self.survivors():
                with suppress(psutil.Error):
                    sockets = process.net_connections()
                    self.listening.update(s.laddr.ip for s in sockets if s.status == "LISTEN")
            time.sleep(0.5)
        return self

    def survivors(self):
        alive = []
        for process in self.descendants:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


@pytest.fixture
def start_fedsyn(tmp_path):
    started = []

    def start(*arguments, **env):
        command = [Path(sysconfig.get_path("scripts"), "fedsyn"), *arguments]
        started.append(Watched(command, tmp_path, os.environ | env))
        return started[-1]

    yield start
    for watched in started:
        watched.process.kill()
        watched.process.wait()
