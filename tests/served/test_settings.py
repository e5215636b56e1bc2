"""Tests of served generators that need no server."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from fedsyn import InputError, RunError, load_config
from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Chat
from fedsyn.generation.served.launch import Hosting, arguments, find_executable, own_server
from fedsyn.generation.served.openai import sentence_in
from fedsyn.generation.served.vllm import stop_tokens
from fedsyn.launch.superlink import private_environment
from fedsyn.runs.planning import make_plan
from fedsyn.utils.network import free_port


@pytest.mark.parametrize(
    "override",
    [
        "generator.url=http://me:sk-secret@127.0.0.1:8000",
        "generator.url=http://127.0.0.1:8000/v1?key=sk-secret",
        'generator.serve-arguments=["--api-key", "sk-secret"]',
        "generator.api-key-variable=sk-secret",
        "generator.api-key=sk-secret",
    ],
)
def test_a_key_in_the_config_is_refused_without_being_shown(override):
    with pytest.raises(InputError) as raised:
        load_config("quickstart", ["generator.backend=vllm", override])
    assert "sk-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["url=http://127.0.0.1:1"], "needs generator.backend"),
        (["backend=vllm", "url=localhost:8000"], "such as http://"),
        (["backend=vllm", "url=http://127.0.0.1:1", "executable=vllm"], "either url"),
        (["backend=openai"], "needs generator.url"),
        (["backend=openai", "url=http://127.0.0.1:1"], "trains the generator"),
        (["backend=vllm", "executable=./no-vllm"], "There is no executable"),
        (["backend=vllm", "url=http://127.0.0.1:{port}"], "does not answer"),
        (["backend=vllm", "adapter-folder=nowhere"], "no folder to write in"),
    ],
)
def test_a_run_that_could_not_generate_never_starts(toy_config, overrides, message):
    overrides = [f"generator.{override.format(port=free_port())}" for override in overrides]
    with pytest.raises(InputError, match=message):
        make_plan(load_config(toy_config, overrides))


def test_the_server_is_started_for_its_gpus_and_the_next_rank_that_it_takes(tmp_path):
    settings = GeneratorConfig(model=str(tmp_path), lora_rank=12, serve_arguments=["--last"])
    hosting = Hosting("bfloat16", 300, ["2", "3"], 0.35, tmp_path / "log")
    given = arguments(settings, hosting, trainable=True, port=1)
    assert given[-1] == "--last"
    assert {"--max-lora-rank=16", "--tensor-parallel-size=2", "--host=127.0.0.1"} < set(given)
    assert {"--gpu-memory-utilization=0.35", "--enable-lora"} < set(given)
    on_a_cpu = arguments(settings, replace(hosting, gpus=[]), trainable=True, port=1)
    assert "--no-enable-chunked-prefill" in set(on_a_cpu) - set(given)
    assert "--enable-lora" not in arguments(settings, hosting, trainable=False, port=1)


def test_the_server_gets_its_own_tools_and_the_users_home(tmp_path, monkeypatch):
    home, tools = Path.home(), tmp_path / "bin"
    tools.mkdir()
    (tools / "vllm").write_text('#!/bin/sh\necho "$HOME $VLLM_USE_FLASHINFER_SAMPLER"; ninja\n')
    (tools / "ninja").write_text("#!/bin/sh\necho its own\n")
    for tool in tools.iterdir():
        tool.chmod(0o755)
    (tmp_path / "link").symlink_to(tools / "vllm")
    monkeypatch.setattr(os, "environ", private_environment(tmp_path))
    settings = GeneratorConfig(backend="vllm", model=str(tools), executable=str(tmp_path / "link"))
    hosting = Hosting("float32", 256, [], 0.9, tmp_path / "log")
    with pytest.raises(RunError, match="has ended"), own_server(settings, hosting, False, print):
        pass
    assert Path.home() != home and hosting.log.read_text() == f"{home} 0\nits own\n"


def test_vllm_stops_at_every_special_token_that_the_model_can_write(generator_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(generator_folder)
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    stops = tokenizer.convert_ids_to_tokens(stop_tokens(generator_folder, tokenizer))
    assert set(stops) == {"<unk>", "<end>", "<system>", "<user>", "<assistant>"}


def test_a_model_whose_adapter_vllm_cannot_serve_is_refused_unless_it_is_frozen(classifier_folder):
    settings = GeneratorConfig(backend="vllm", model=classifier_folder("gpt2"), executable="sh")
    assert find_executable(settings, trainable=False)
    with pytest.raises(InputError, match="no LoRA for a gpt2"):
        find_executable(settings, trainable=True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory.", "Lower gpus.generator-memory"),
        ("INFO Free memory on device (70/80 GiB) on startup.", "The vLLM server has ended"),
        ("vllm: error: unrecognized arguments: --x", "unrecognized arguments: --x"),
    ],
)
def test_a_server_that_cannot_start_says_why(run_locally, tmp_path, words, message):
    (tmp_path / "vllm").write_text(f"#!/bin/sh\necho '{words}'\nexit 1\n")
    (tmp_path / "vllm").chmod(0o755)
    with pytest.raises(RunError, match=message):
        run_locally("generator.backend=vllm", f"generator.executable={tmp_path}/vllm")


@pytest.mark.parametrize(
    ("begun", "reply", "sentence"),
    [
        ('"The', "Here is one:\n\nA fine film.\nMore?", "A fine film."),
        ("Premise: A", "**Premise:** A dog runs.\nHypothesis: It moves.", "A dog runs."),
        ("Premise: A dog.\nHypothesis:", "Premise: A dog.\nhypothesis: It moves.", "It moves."),
        ("Premise: A dog.\nHypothesis:", "Hypothesis:\nIt moves.", "It moves."),
        ("Premise: A dog.\nHypothesis:", "Premise: A dog.", ""),
    ],
)
def test_the_sentence_is_found_in_a_chat_reply(begun, reply, sentence):
    parts = ["Premise", "Hypothesis"] if "Premise" in begun else []
    assert sentence_in(reply, Chat("", "", begun), parts).strip() == sentence
