"""Running a command so that nothing it starts outlives us.

The command runs under a small supervisor process that watches a pipe from us. The pipe closes
however we end, even by SIGKILL, and the supervisor then ends all of its descendants.
"""

import ctypes
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import psutil

USERS_HOME = "FEDSYN_HOME_BEFORE_RAY"  # A Ray of the run's own needs another HOME than this.
GRACE_SECONDS = 3
PR_SET_CHILD_SUBREAPER = 36


@contextmanager
def supervised(
    command: Sequence[str], env: Mapping[str, str], log: Path | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """Yield the supervisor. If the command ends by itself, it exits with the same status.

    Without a log, the command writes to our own output.
    """
    with log.open("ab") if log else nullcontext() as output:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", __file__, *command],
            env=env,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Only the parent handles Ctrl-C.
        )
    try:
        yield supervisor
    finally:
        supervisor.communicate()


def _supervise(command: Sequence[str]) -> int:
    if sys.platform == "linux":
        # Orphans become our children instead of init's, so we can still find them.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        while child.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
        return child.returncode or 0
    finally:
        _end_descendants()


def _end_descendants() -> None:
    ending = signal.SIGTERM
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(ending)
        psutil.wait_procs(descendants, timeout=GRACE_SECONDS)
        ending = signal.SIGKILL


if __name__ == "__main__":
    sys.exit(_supervise(sys.argv[1:]))
