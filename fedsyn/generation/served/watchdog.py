"""A background health check that notices a vLLM outage even while only clients are working."""

import time
from threading import Event, Thread

from fedsyn.generation.served.endpoint import Endpoint
from fedsyn.utils.errors import RunError

POLL_SECONDS = 2


class Watchdog:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._failure: str | None = None
        self._stopped = Event()
        Thread(target=self._poll, daemon=True).start()

    def check(self) -> None:
        if self._failure:
            raise RunError(self._failure)

    def close(self) -> None:
        self._stopped.set()

    def _poll(self) -> None:
        outage, failing_since = self._endpoint.settings.outage, None
        while not self._stopped.wait(POLL_SECONDS):
            if self._endpoint.is_healthy():
                failing_since = None
                continue
            failing_since = failing_since or time.monotonic()
            if time.monotonic() - failing_since >= outage:
                self._failure = self._endpoint.outage_message("its health check fails", outage)
                return
