"""A background health check that notices a vLLM outage even while only clients are working."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread

from fedsyn.generation.served.endpoint import Endpoint
from fedsyn.utils.errors import RunError

POLL_SECONDS = 2


@contextmanager
def watchdog(endpoint: Endpoint) -> Iterator[None]:
    """Make the endpoint's `watch` also raise once the server has been unhealthy for too long."""
    outage, check_alive = endpoint.settings.outage, endpoint.watch
    failed, stopped = Event(), Event()

    def poll() -> None:
        failing_since = None
        while not failed.is_set() and not stopped.wait(POLL_SECONDS):
            failing_since = None if endpoint.is_healthy() else failing_since or time.monotonic()
            if failing_since and time.monotonic() - failing_since >= outage:
                failed.set()

    def watch() -> None:
        check_alive()
        if failed.is_set():
            raise RunError(endpoint.outage_message("its health check fails", outage))

    endpoint.watch = watch
    Thread(target=poll, daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
