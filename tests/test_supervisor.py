import os
import subprocess
import sys
import time

import psutil
import pytest

from fedsyn.utils.supervisor import supervised

# Leaves behind an orphan in its own session that ignores SIGTERM, and prints its id.
STUBBORN = """
import os, signal, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.fork() == 0:
        print(os.getpid(), flush=True)
    else:
        os._exit(0)
time.sleep(60)
"""
OWNER = """
import os, pathlib, sys, time
from fedsyn.utils.supervisor import supervised
with supervised([sys.executable, "-c", sys.argv[1]], os.environ, pathlib.Path(sys.argv[2])):
    time.sleep(60)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_nothing_survives_even_if_the_owner_is_killed(tmp_path):
    log = tmp_path / "log"
    log.touch()
    owner = subprocess.Popen([sys.executable, "-c", OWNER, STUBBORN, log])
    while not log.read_text() and owner.poll() is None:
        time.sleep(0.05)
    orphan = psutil.Process(int(log.read_text()))
    owner.kill()
    owner.wait()
    assert psutil.wait_procs([orphan], timeout=30)[0] == [orphan]


def test_the_supervisor_passes_on_the_commands_status(tmp_path):
    with supervised([sys.executable, "-c", "exit(7)"], os.environ, tmp_path / "log") as supervisor:
        assert supervisor.wait() == 7
