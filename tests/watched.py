"""Starting a command as a user would, and seeing what it starts and listens on."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

LOOPBACK = {"localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1"}
WATCHMAN = Path(__file__).parent / "watchman"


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

    def watch(self, until=lambda: False, seconds=1200):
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
