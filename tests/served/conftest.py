from dataclasses import dataclass

import pytest

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.causal_model import load_causal_model
from fedsyn.generation.served.launch import Hosting, own_server
from fedsyn.models.hub import load_tokenizer
from fedsyn.runtime.devices import Compute
from tests.served.vllm_cpu import write_command
from tests.watched import WATCHMAN

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Running:
    url: str
    endpoint: object
    model: str = MODEL

    def adapters(self):
        return [card["id"] for card in self.endpoint.ask("models")["data"] if card["parent"]]


@pytest.fixture(scope="session")
def vllm_executable(tmp_path_factory):
    """Wrap the real command in its CPU build's environment, and log the hosts it contacts."""
    folder = tmp_path_factory.mktemp("vllm")
    watched = f"WATCHMAN_LOG='{folder}/hosts' PYTHONPATH=\"$PYTHONPATH:{WATCHMAN}\""
    return write_command(folder / "vllm", f"export {watched} HF_HUB_OFFLINE=1")


@pytest.fixture(scope="module")
def running_vllm(vllm_executable, tmp_path_factory):
    load_causal_model(MODEL, Compute.choose("cpu"))  # These download the model for the server.
    load_tokenizer(MODEL)
    settings = GeneratorConfig(backend="vllm", model=MODEL, executable=str(vllm_executable))
    hosting = Hosting("float32", 256, [], 0.9, tmp_path_factory.mktemp("log") / "vllm.log")
    with own_server(settings, hosting, trainable=True, waiting=lambda: None) as endpoint:
        yield Running(endpoint.api.removesuffix("/v1"), endpoint)


@pytest.fixture
def vllm(running_vllm, monkeypatch):
    for variable in ("VLLM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.setenv(variable, running_vllm.endpoint._key)
    yield running_vllm
    assert running_vllm.adapters() == []
