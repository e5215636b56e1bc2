"""JSON over HTTP: many requests in flight, deadlines, and retries where a retry can help."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from email.utils import mktime_tz, parsedate_tz
from threading import Event
from typing import Any
from urllib.parse import urlsplit

import httpx

from fedsyn.config.schema import GeneratorConfig
from fedsyn.utils.errors import InputError, RunError

Json = dict[str, Any]

KEY_VARIABLES = {"vllm": "VLLM_API_KEY", "openai": "OPENAI_API_KEY"}
BUSY_STATUSES = {408, 429}  # Every 5xx status is retried too.
RETRIES_WHILE_HEALTHY = 2
ABORTED = re.compile(rb'"finish_reason": ?"abort"')  # vLLM sends this while it shuts down.
CONNECT_SECONDS = 5
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 4.0
POLL_SECONDS = 0.2


class Refused(RunError):
    """The server answered with an error status."""

    def __init__(self, server: str, status: int, reason: str) -> None:
        super().__init__(f"{server} answered {status}: {reason}")
        self.status, self.reason = status, reason


def key_variable(settings: GeneratorConfig) -> str:
    return settings.api_key_variable or KEY_VARIABLES[settings.backend]


def api_key(settings: GeneratorConfig) -> str:
    variable = key_variable(settings)
    key = os.environ.get(variable, "").strip()
    if settings.api_key_variable and not key:
        raise InputError("The variable that generator.api-key-variable names is not set; set it.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds characters that no API key has; set it again.")
    return key


class Endpoint:
    def __init__(self, url: str, key: str, settings: GeneratorConfig) -> None:
        url = url.rstrip("/")
        self.api = url if urlsplit(url).path else f"{url}/v1"
        self.name = f"The generator's server at {url}"
        self.settings = settings
        self.watch: Callable[[], None] = lambda: None  # It raises once the server has stopped.
        self._key = key
        self._last_answer = 0.0
        is_local = urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1")
        self._options: Json = {
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(None, connect=CONNECT_SECONDS),
            "verify": httpx.create_ssl_context(),  # It is slow to create, so it is shared.
            "trust_env": not is_local,  # A local server is never reached through a proxy.
        }

    def is_healthy(self) -> bool:
        """Ask vLLM once, without retrying, whether its engine is alive."""
        options: Json = self._options | {"timeout": CONNECT_SECONDS}
        try:
            response = httpx.get(f"{self.api.removesuffix('/v1')}/health", **options)
            if response.is_client_error:  # A proxy may forward only the API.
                response = httpx.get(f"{self.api}/models", **options)
            return response.is_success
        except httpx.HTTPError:
            return False

    def ask(self, path: str, body: Json | None = None, patience: float | None = None) -> Any:
        """POST `body`, or GET without one. An unreachable server gets `patience` seconds."""
        return self.ask_all(path, [body], patience=patience)[0]

    def ask_all(
        self,
        path: str,
        bodies: Sequence[Json | None],
        advance: Callable[[int], None] = lambda requests: None,
        patience: float | None = None,
    ) -> list[Any]:
        """Return the answers in order. The first failure cancels the requests in flight."""
        answers: dict[int, Any] = {}
        rows = iter(range(len(bodies)))
        patience = self.settings.outage if patience is None else patience
        abandoned = Event()

        async def worker() -> None:
            # Each has its own connection, because httpx's pool takes quadratic time with hundreds.
            async with httpx.AsyncClient(**self._options) as client:
                for row in rows:
                    answers[row] = await self._with_retries(client, path, bodies[row], patience)

        async def run_workers() -> None:
            count = min(len(bodies), self.settings.batch_size)
            workers = {asyncio.create_task(worker()) for _ in range(count)}
            while workers and not abandoned.is_set():
                ended, workers = await asyncio.wait(workers, timeout=POLL_SECONDS)
                for error in filter(None, [task.exception() for task in ended]):
                    raise error

        # Use a new thread, since the caller's may already run an event loop, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            work, reported = thread.submit(asyncio.run, run_workers()), 0
            try:
                while not wait([work], POLL_SECONDS).done:
                    self.watch()
                    fresh = len(answers) - reported
                    advance(fresh)
                    reported += fresh
            finally:
                abandoned.set()
        work.result()
        advance(len(answers) - reported)
        return [answers[row] for row in range(len(bodies))]

    async def _with_retries(
        self, client: httpx.AsyncClient, path: str, body: Json | None, patience: float
    ) -> Any:
        retries, pause, failing_since, waited = 0, FIRST_PAUSE, 0.0, 0.0
        while True:
            try:
                response = await self._send(client, path, body)
                if not await self._is_transient(response, retries):
                    self._last_answer = time.monotonic()
                    return self._parse(response)
                trouble = f"{response.status_code}: {self._reason(response)}"
                asked, limit = _retry_after(response), self.settings.outage
            except httpx.RequestError as error:
                trouble = self._scrub(str(error) or type(error).__name__)
                is_unreachable = isinstance(error, httpx.TransportError)
                asked, limit = 0.0, patience if is_unreachable else self.settings.outage
            # A server that still answers our other requests has no outage.
            failing_since = max(failing_since or time.monotonic(), self._last_answer)
            if asked:
                waited, failing_since = waited + max(asked, pause), 0.0
                if waited > self.settings.timeout:
                    raise RunError(
                        f"{self.name} asks a request to wait for {waited:.0f} s ({trouble}). To "
                        "wait that long, raise generator.timeout; or lower generator.batch-size."
                    )
            elif time.monotonic() - failing_since >= limit:
                self.watch()
                raise RunError(self.outage_message(trouble, limit))
            await asyncio.sleep(max(asked, pause))
            retries, pause = retries + 1, min(2 * pause, LONGEST_PAUSE)

    async def _send(
        self, client: httpx.AsyncClient, path: str, body: Json | None
    ) -> httpx.Response:
        try:
            async with asyncio.timeout(self.settings.timeout):
                method = "GET" if body is None else "POST"
                return await client.request(method, f"{self.api}/{path}", json=body)
        except TimeoutError:
            raise RunError(
                f"{self.name} left a request unanswered for {self.settings.timeout:g} s. If it "
                "is only busy, raise generator.timeout or lower generator.batch-size."
            ) from None

    async def _is_transient(self, response: httpx.Response, retries: int) -> bool:
        """Tell whether the server is busy or in trouble. Other errors would only recur."""
        if response.status_code == 500 and self.settings.backend == "vllm":
            # vLLM also answers 500 to an adapter that it can never load.
            return retries < RETRIES_WHILE_HEALTHY or not await asyncio.to_thread(self.is_healthy)
        is_busy = response.is_server_error or response.status_code in BUSY_STATUSES
        return is_busy or bool(ABORTED.search(response.content))

    def outage_message(self, trouble: str, seconds: float) -> str:
        if not seconds:
            return f"{self.name} does not answer ({trouble}). Start it, or correct generator.url."
        return (
            f"{self.name} has not answered for {seconds:g} s ({trouble}). See its log; to wait "
            "longer for a restart, raise generator.outage."
        )

    def _parse(self, response: httpx.Response) -> Any:
        if response.status_code in (401, 403):
            raise RunError(
                f"{self.name} {'rejects the' if self._key else 'wants an'} API key. Put the right "
                f"one in the environment variable {key_variable(self.settings)}."
            )
        if not response.is_success:
            raise Refused(self.name, response.status_code, self._reason(response))
        try:
            return response.json()
        except ValueError:
            return response.text

    def _reason(self, response: httpx.Response) -> str:
        try:
            return self._scrub(str(response.json()["error"]["message"]))
        except (ValueError, KeyError, TypeError):
            return self._scrub(response.text or response.reason_phrase)

    def _scrub(self, words: str) -> str:
        """Make a server's message short and printable, and remove the API key from it."""
        words = words.replace(self._key, "<API key>") if self._key else words
        return "".join(filter(str.isprintable, " ".join(words.split())))[:400]


def _retry_after(response: httpx.Response) -> float:
    """Return the seconds that the server asks us to wait. It may give them, or a date."""
    header = response.headers.get("Retry-After", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return float(header)
    date = parsedate_tz(header)
    return max(mktime_tz(date) - time.time(), 0.0) if date else 0.0
