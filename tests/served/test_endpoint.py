import asyncio
import threading
import time
from collections import Counter
from email.utils import formatdate

import pytest

from fedsyn import InputError, RunError
from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Chat
from fedsyn.generation.served.endpoint import Endpoint, Refused, api_key
from fedsyn.generation.served.openai import OpenAIBackend
from fedsyn.generation.served.watchdog import watchdog
from tests.served.faults import HANG_UP, faulty_server


def endpoint(url, key="", backend="vllm", **settings):
    return Endpoint(url, key, GeneratorConfig(backend=backend, url=url, **settings))


@pytest.fixture
def pauses(monkeypatch):
    """Record the pauses between retries, and skip them."""
    taken, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(taken.append(seconds) or 0))
    return taken


def test_a_batch_is_in_flight_together_and_comes_back_in_order():
    together = threading.Barrier(8, timeout=30)

    def echo(path, body):
        together.wait()
        return 200, body

    bodies, progress = [{"row": row} for row in range(24)], []
    with faulty_server(echo) as url:
        assert endpoint(url, batch_size=8).ask_all("x", bodies, progress.append) == bodies
    assert sum(progress) == 24


@pytest.mark.parametrize("backend", ["vllm", "openai"])
@pytest.mark.parametrize(
    "fault",
    [
        *(HANG_UP, (429, {}), (500, {}), (503, {}), (529, {})),
        (200, {"choices": [{"finish_reason": "abort"}]}),
        (200, "no gzip", {"Content-Encoding": "gzip"}),
    ],
)
def test_a_transient_fault_is_retried(pauses, backend, fault):
    faults = iter([fault, fault])
    with faulty_server(lambda path, body: next(faults if body else iter([]), (200, "fine"))) as url:
        assert endpoint(url, backend=backend).ask("x", {"row": 0}) == "fine"
    assert len(pauses) == 2


@pytest.mark.parametrize("spell", [str, lambda s: formatdate(time.time() + s, usegmt=True)])
def test_a_request_waits_as_long_as_the_server_asks_up_to_its_timeout(pauses, spell):
    faults = iter([(429, {}, {"Retry-After": spell(100)})] * 3)
    with faulty_server(lambda path, body: next(faults, (200, "fine"))) as url:
        with pytest.raises(RunError, match=r"asks a request to wait.*raise generator\.timeout"):
            endpoint(url, timeout=10).ask("x")
        assert endpoint(url, outage=1e-6).ask("x") == "fine"
    assert pauses == pytest.approx([100, 100], abs=20)


def chat_reply(content):
    return 200, {"choices": [{"message": {"content": content}}]}


@pytest.mark.parametrize(
    "content",
    [
        "A fine\ud83d film.",
        [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "A fine film."}],
    ],
)
def test_a_hosted_generator_that_is_busy_at_first_writes_clean_text(pauses, content):
    faults = iter([(429, {}), (500, {})])
    with faulty_server(lambda *_: next(faults, chat_reply(content))) as url:
        backend = OpenAIBackend(endpoint(url, backend="openai"), [])
        (written,) = backend.complete([Chat("", "Write.", "")], 0, print)
    assert written.text == "A fine film."


@pytest.mark.parametrize("answer", [chat_reply(7), chat_reply(["text"]), (200, "<html>")])
def test_an_answer_that_is_no_chat_completion_names_the_setting(answer):
    with faulty_server(lambda *_: answer) as url, pytest.raises(RunError, match=r"generator\.url"):
        OpenAIBackend(endpoint(url, backend="openai"), [])


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (404, 1), (500, 3)])
def test_a_lasting_error_cancels_the_rest(pauses, status, tries):
    seen, release = Counter(), threading.Event()

    def fail_one(path, body):
        if path == "/health":
            return 200, ""
        seen[body["row"]] += 1
        if body["row"]:
            release.wait(60)
        return status, {"error": {"message": "no\x1b[2J such\nthing"}}

    with faulty_server(fail_one) as url:
        with pytest.raises(Refused, match=rf"{status}: no\[2J such thing"):
            endpoint(url, batch_size=4).ask_all("x", [{"row": row} for row in range(100)])
        release.set()
    assert seen[0] == tries and len(seen) <= 4


def test_a_long_outage_and_a_silent_server_each_name_their_setting():
    with (
        faulty_server(lambda path, body: HANG_UP) as url,
        pytest.raises(RunError, match=r"raise generator\.outage"),
    ):
        endpoint(url, outage=0.3).ask("x")
    release = threading.Event()
    with faulty_server(lambda path, body: release.wait(60) and HANG_UP) as url:
        with pytest.raises(RunError, match=r"raise generator\.timeout"):
            endpoint(url, timeout=0.3).ask("x")
        release.set()


def test_the_watchdog_ends_the_wait_for_a_server_whose_health_fails(monkeypatch):
    monkeypatch.setattr("fedsyn.generation.served.watchdog.POLL_SECONDS", 0.05)
    release = threading.Event()

    def sick(path, body):
        return (503, {}) if path == "/health" else release.wait(60) and HANG_UP

    with faulty_server(sick) as url:
        server = endpoint(url, outage=0.2)
        with watchdog(server), pytest.raises(RunError, match="health check fails"):
            server.ask("x")
        release.set()


def test_a_proxy_that_hides_the_health_check_is_no_outage():
    with faulty_server(lambda path, body: (200 if path == "/v1/models" else 404, {})) as url:
        assert endpoint(url).is_healthy()


@pytest.mark.parametrize("status", [400, 401, 503])
def test_the_key_stays_out_of_messages_even_if_the_server_repeats_it(status):
    answer = {"error": {"message": "Incorrect key: sk-secret"}}
    with faulty_server(lambda *_: (status, answer)) as url, pytest.raises(RunError) as raised:
        endpoint(url, "sk-secret", outage=0.1).ask("x")
    assert "sk-secret" not in str(raised.value)


def test_a_key_that_cannot_be_sent_is_refused_without_being_shown(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sk-se\ncret")
    with pytest.raises(InputError, match=r"^VLLM_API_KEY holds characters [\w ;]+\.$"):
        api_key(GeneratorConfig(backend="vllm"))


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_a_url_may_end_in_v1_and_the_caller_may_have_an_event_loop(suffix):
    async def in_a_notebook(url):
        return endpoint(url + suffix).ask("models")

    with faulty_server(lambda path, body: (200, path)) as url:
        assert asyncio.run(in_a_notebook(url)) == "/v1/models"
