"""The back ends against a real vLLM server."""

import copy
import os
import shutil
import time
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fedsyn import InputError, RunError, load_config
from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Chat
from fedsyn.generation.backends import GeneratorSpec
from fedsyn.generation.generator import Sample
from fedsyn.generation.prompts import Prompts
from fedsyn.runtime.placement import Placement
from tests.served.conftest import MODEL
from tests.served.faults import HANG_UP, faulty_server

pytestmark = pytest.mark.full

PROMPTS = Prompts("", "Write a {label} film review.", ["bad", "good"], {}, ['"The'], [])
CHAT = Chat("", "Write one sentence about a film.", '"The')


def quiet(count):
    pass


def reward_the_first(generator, completions):
    samples = [Sample((c.text,), 0, [c]) for c in completions]
    generator.reinforce(samples, torch.tensor([1.0, -1.0]), seed=0)


@pytest.fixture
def open_generator(vllm, tmp_path):
    @contextmanager
    def opened(trainable=False, prompts=PROMPTS, **changes):
        given = {"backend": "vllm", "model": vllm.model, "url": vllm.url, "max_new_tokens": 8}
        spec = GeneratorSpec(GeneratorConfig(**given | changes), prompts, trainable)
        placement = Placement.of(load_config("quickstart", ["device=cpu"]))
        with spec.open(placement, 0, os.urandom(4).hex(), tmp_path) as (generator, _):
            yield generator

    yield opened
    assert not list(tmp_path.glob("fedsyn-*"))


@torch.no_grad()
def naive_log_prob(model, completion):
    logits = model(torch.tensor([completion.prompt_ids + completion.token_ids])).logits[0]
    generated = logits[len(completion.prompt_ids) - 1 : -1].log_softmax(-1)
    return generated[range(len(generated)), completion.token_ids].sum().item()


def test_after_an_update_the_new_adapter_is_served_and_no_cache_of_the_old(
    open_generator, vllm, tmp_path
):
    long_chat = Chat("You are a film critic. " * 24, CHAT.user, CHAT.reply)
    with open_generator(trainable=True, learning_rate=3e-3) as generator:
        for version in (1, 2):
            before = vllm.adapters()
            completions = generator.backend.complete([long_chat] * 2, version, quiet)
            prompt = completions[0].prompt_ids
            again = {"model": generator.backend.adapters.current, "prompt": prompt, "max_tokens": 1}
            usage = vllm.endpoint.ask("completions", again)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= 128

            old = copy.deepcopy(generator.trainer.model)
            reward_the_first(generator, completions)

            for served in generator.backend.complete([long_chat] * 2, 0, quiet):
                new = naive_log_prob(generator.trainer.model, served)
                assert served.log_prob == pytest.approx(new, abs=1e-3)
                assert served.log_prob != pytest.approx(naive_log_prob(old, served), abs=0.05)
            (name,) = vllm.adapters()
            assert name not in before and os.listdir(tmp_path) == [name]  # noqa: PTH208


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"temperature": 0.01}])
def test_sampling_matches_transformers_and_bans_the_prompts_ngrams_too(
    open_generator, vllm, narrow
):
    chat = Chat("", "Repeat: red green blue red green blue", "red green blue red")
    model = transformers.AutoModelForCausalLM.from_pretrained(vllm.model, dtype=torch.float32)
    written = {}
    for size in (0, 3):
        with open_generator(no_repeat_ngram_size=size, **narrow) as generator:
            (served,) = generator.backend.complete([chat], 0, quiet)
        expected = model.generate(
            torch.tensor([served.prompt_ids]),
            do_sample=False,
            max_new_tokens=len(served.token_ids),
            no_repeat_ngram_size=size,
        )
        assert served.prompt_ids + served.token_ids == expected[0].tolist()
        written[size] = served.token_ids
    assert written[0][0] != written[3][0]


def test_equal_prompts_get_different_texts_and_a_seed_repeats_them(open_generator):
    with open_generator(temperature=1.5) as generator:
        first, second, again = (
            [c.text for c in generator.backend.complete([CHAT] * 6, seed, quiet)]
            for seed in (1, 2, 1)
        )
    assert len({*first, *second}) == 12 and again == first


def test_more_prompts_than_fit_in_one_of_the_servers_steps_are_served(open_generator, vllm):
    chats = [Chat(f"You are critic {row}. " * 20, CHAT.user, CHAT.reply) for row in range(8)]
    with open_generator(max_new_tokens=2) as generator:
        completions = generator.backend.complete(chats, 0, quiet)
    assert sum(len(c.prompt_ids) for c in completions) > 2 * 512
    model = transformers.AutoModelForCausalLM.from_pretrained(vllm.model, dtype=torch.float32)
    for served in completions[-2:]:
        assert served.log_prob == pytest.approx(naive_log_prob(model, served), abs=1e-3)


def test_a_pairs_sentence_cannot_be_left_out(open_generator):
    finished = Chat("", "Say hello.", "Hello! How can I help you today?")
    pairs = Prompts("", "{label}", ["a", "b"], {}, [""], ["Premise", "Hypothesis"])
    for prompts, says_something in ((PROMPTS, False), (pairs, True)):
        with open_generator(prompts=prompts, top_k=1) as generator:
            (served,) = generator.backend.complete([finished], 0, quiet)
        assert any(map(str.isalnum, served.text)) == says_something


@pytest.mark.parametrize("kind", ["vllm", "openai"])
def test_pairs_come_out_as_two_sentences(open_generator, kind):
    prompts = Prompts(
        "", "Write two {label} questions.", ["like", "unlike"], {}, ["What"], ["First", "Second"]
    )
    with open_generator(prompts=prompts, backend=kind, max_new_tokens=16) as generator:
        samples = generator.write(4, seed=0)
    assert len(samples) == 4
    for sample in samples:
        assert len(sample.text) == 2 and all(sample.text)
        assert not any(text.startswith(("First:", "Second:")) for text in sample.text)


def test_a_short_outage_and_a_forgotten_adapter_change_no_text(open_generator, vllm):
    back_at = 0.0
    with (
        faulty_server(lambda *_: HANG_UP if time.monotonic() < back_at else None, vllm.url) as url,
        open_generator(trainable=True, url=url, learning_rate=3e-3) as generator,
    ):
        completions = generator.backend.complete([CHAT] * 2, 0, quiet)
        reward_the_first(generator, completions)
        before = generator.backend.complete([CHAT] * 2, 1, quiet)
        vllm.endpoint.ask("unload_lora_adapter", {"lora_name": generator.backend.adapters.current})
        back_at = time.monotonic() + 5
        after = generator.backend.complete([CHAT] * 2, 1, quiet)
    assert [c.text for c in after] == [c.text for c in before]
    assert [c.log_prob for c in after] == pytest.approx([c.log_prob for c in before], abs=1e-3)


def without_the_plugin(path, body):
    (body or {}).pop("vllm_xargs", None)


def without_lora_updates(path, body):
    return (404, {"detail": "Not Found"}) if "lora_adapter" in path else None


def without_the_adapter(path, body):
    if path.endswith("/completions") and body["model"].startswith("fedsyn-"):
        body["model"] = MODEL


def without_the_adapters_queries(path, body):
    if path.endswith("/load_lora_adapter"):
        weights = load_file(file := f"{body['lora_path']}/adapter_model.safetensors")
        save_file({name: w * ("q_proj" not in name) for name, w in weights.items()}, file)


@pytest.mark.parametrize(
    ("changes", "fault", "message"),
    [
        ({"served_name": "other"}, None, "serves HuggingFaceTB/.*, not 'other'"),
        ({"max_new_tokens": 300}, None, "--max-model-len"),
        ({"lora_rank": 32}, None, "higher --max-lora-rank"),
        ({"adapter_folder_on_server": "/nowhere"}, None, "cannot see /nowhere/fedsyn-"),
        ({}, without_the_plugin, "--logits-processors fedsyn_ngram:NoRepeatNGram"),
        ({}, without_lora_updates, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"lora_modules": ["v_proj"]}, without_the_adapter, "not apply the adapter's v_proj"),
        ({}, without_the_adapters_queries, "not apply the adapter's q_proj"),
    ],
)
def test_an_unsuitable_server_is_refused(open_generator, vllm, changes, fault, message):
    with (
        faulty_server(fault or (lambda *_: None), vllm.url) as url,
        pytest.raises(InputError, match=message),
        open_generator(trainable=True, url=url, **changes),
    ):
        pass


def test_the_check_of_the_adapter_leaves_it_untrained(open_generator):
    with open_generator(trainable=True) as generator:
        (served,) = generator.backend.complete([CHAT], 0, quiet)
        with generator.trainer.adapter.disable_adapter():
            expected = naive_log_prob(generator.trainer.model, served)
    assert served.log_prob == pytest.approx(expected, abs=1e-3)


def test_another_tokenizer_or_other_weights_are_refused(
    open_generator, vllm, generator_folder, tmp_path
):
    with (
        pytest.raises(InputError, match="another tokenizer"),
        open_generator(model=generator_folder, served_name=vllm.model),
    ):
        pass
    model = transformers.AutoModelForCausalLM.from_pretrained(vllm.model)
    del model.model.layers[-2]
    model.config.num_hidden_layers -= 1
    model.save_pretrained(tmp_path / "other")
    transformers.AutoTokenizer.from_pretrained(vllm.model).save_pretrained(tmp_path / "other")
    with (
        pytest.raises(InputError, match="Serve the same weights"),
        open_generator(trainable=True, model=str(tmp_path / "other"), served_name=vllm.model),
    ):
        pass
    shutil.rmtree(tmp_path / "other")


def test_a_wrong_key_names_its_variable(open_generator, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "wrong")
    with pytest.raises(RunError, match=r"rejects the API key.*VLLM_API_KEY"), open_generator():
        pass


def served_by(vllm):
    model = [f"generator.model={vllm.model}", f"generator.url={vllm.url}"]
    return [*model, "generator.texts-per-round=8", "generator.max-new-tokens=8"]


def test_two_rounds_of_fedstg_through_flwr_run(flwr_run, toy_config, vllm):
    overrides = ["generator.backend=vllm", "strategy.fedstg.texts-per-exchange=4"]
    folder, log = flwr_run(toy_config, *served_by(vllm), *overrides)

    result = folder.read_result()
    assert result["status"] == "completed", log
    assert [text["round"] for text in folder.read_texts()] == [1] * 8 + [2] * 8
    assert (folder.adapter / "adapter_model.safetensors").is_file()
    assert not list(folder.path.glob("fedsyn-*"))
    files = [file.read_bytes() for file in folder.path.rglob("*") if file.is_file()]
    assert not any(os.environ["VLLM_API_KEY"].encode() in text for text in [log.encode(), *files])


def test_a_frozen_generator_writes_through_chat_completions(run_locally, vllm):
    folder = run_locally(*served_by(vllm), "generator.backend=openai", "strategy.name=zero-shot")
    result = folder.read_result()
    assert result["generator_backend"] == "openai"
    assert any("no top-k" in note for note in result["notes"])
    assert len({text["text"] for text in folder.read_texts()}) >= 12


def test_ctrl_c_leaves_no_adapter_on_the_server(start_fedsyn, toy_config, vllm, tmp_path):
    settings = [*served_by(vllm), "generator.backend=vllm", "rounds=1000"]
    run = start_fedsyn("run", toy_config, *settings, "--out", "out").watch(until=vllm.adapters)
    assert run.process.poll() is None, run.output
    run.process.terminate()
    assert run.watch().process.returncode == 130
    assert not vllm.adapters() and not list((tmp_path / "out").glob("fedsyn-*"))


def test_a_server_that_stops_while_clients_train_ends_the_run(
    start_fedsyn, toy_config, vllm, tmp_path
):
    gone = False
    with faulty_server(lambda *_: HANG_UP if gone else None, vllm.url) as url:
        settings = ["generator.backend=vllm", f"generator.url={url}", "clients.epochs=1000000"]
        settings.append("generator.outage=5")
        run = start_fedsyn("run", toy_config, *served_by(vllm), *settings, "--out", "out")
        run.watch(until=vllm.adapters)
        time.sleep(2)
        gone = True
        assert run.watch(seconds=60).process.returncode == 1
    assert "has not answered for 5 s" in run.output and "Traceback" not in run.output
    assert not run.survivors()

    # The server may come back, and would crash on a loaded adapter whose files are gone.
    (name,) = vllm.adapters()
    assert f"vLLM may still hold {name}" in run.output and (tmp_path / "out" / name).is_dir()
    vllm.endpoint.ask("unload_lora_adapter", {"lora_name": name})
