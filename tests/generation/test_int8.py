"""Sampling in 8-bit integers against the same model in float32."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from fedsyn import InputError, load_config
from fedsyn.config.load import config_of
from fedsyn.config.migration import migrated
from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation import bfloat16, in_process, int8
from fedsyn.generation.backend import Chat
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.reward import RewardTrainer, log_probs
from fedsyn.models.hub import load_tokenizer
from fedsyn.runs.defaults import as_begun, settled
from fedsyn.runs.planning import draft_plan
from fedsyn.runtime.devices import torch_threads
from strategies.zero_shot import ZeroShot

pytestmark = pytest.mark.skipif(not int8.is_supported(), reason="needs an x86 processor")

CHATS = [Chat("", f"write {label} film", "") for label in ["positive", "negative"] * 4]


@pytest.fixture(scope="module")
def wide_generator(generator_folder, tmp_path_factory):
    """The toy generator is too narrow to be quantized."""
    folder = tmp_path_factory.mktemp("wide")
    shape = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
    config = transformers.AutoConfig.from_pretrained(
        generator_folder, **shape, attention_bias=True, initializer_range=0.06
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    load_tokenizer(generator_folder).save_pretrained(folder)
    return str(folder)


def opened(model, cpu, **changes):
    return InProcessBackend(GeneratorConfig(model=model, max_new_tokens=6, **changes), cpu)


def errors(layer, inputs):
    exact = layer(inputs)
    return (int8.Int8Linear(layer)(inputs) - exact).norm(dim=-1) / exact.norm(dim=-1)


@torch.no_grad()
def test_neither_a_huge_channel_nor_a_huge_neighbour_costs_a_token_its_precision():
    torch.manual_seed(0)
    layer, inputs = nn.Linear(256, 128), torch.randn(8, 1, 256)
    layer.weight[:, 7] = 0  # Nothing reads the huge channel, so it can only add error.
    inputs[:, :, 7] = 100
    inputs[0] *= 1e4
    assert 0 < errors(layer, inputs).max() < 0.1
    scale = inputs.abs().amax(-1, keepdim=True) / 127
    unrotated = layer((inputs / scale).round() * scale) - layer(inputs)
    assert (unrotated.norm(dim=-1) / layer(inputs).norm(dim=-1)).min() > 0.15


@torch.no_grad()
def test_the_largest_integers_do_not_overflow():
    layer, largest = nn.Linear(128, 128, bias=False), torch.ones(2, 64) @ int8.HADAMARD.T
    layer.weight[:] = largest.flatten()
    assert errors(layer, largest.view(1, 1, 128)).max() < 0.01


@torch.no_grad()
def test_a_prompts_first_token_is_exact():
    torch.manual_seed(0)
    first, *later = errors(nn.Linear(128, 128), torch.randn(1, 3, 128))[0]
    assert first < 1e-5 < min(later)


def test_texts_come_from_the_trained_adapter_and_the_model_is_left_exact(wide_generator, cpu):
    backend = opened(wide_generator, cpu)
    trainer = RewardTrainer(backend.model, backend.settings, seed=0)
    with torch.no_grad(), torch_threads(2):
        for parameter in trainer.parameters:
            parameter.normal_(std=0.1)
        completions = backend.complete(CHATS, 0, lambda count: None)
        sampled = torch.tensor([completion.log_prob for completion in completions])
        error = (log_probs(backend.model, completions) - sampled).abs().mean()
        with trainer.adapter.disable_adapter():
            change = (log_probs(backend.model, completions) - sampled).abs().mean()
    assert 1e-3 < error < 0.1 and change > 10 * error
    assert not any("forward" in vars(layer) for layer in backend.model.modules())


def test_an_untrained_adapter_changes_no_text_and_is_not_computed(wide_generator, cpu):
    backend, calls = opened(wide_generator, cpu), []
    without = backend.complete(CHATS, 0, lambda count: None)
    RewardTrainer(backend.model, backend.settings, seed=0)
    for name, layer in backend.model.named_modules():
        if name.endswith("lora_A.default"):
            layer.register_forward_hook(lambda *_: calls.append(1))
    assert backend.complete(CHATS, 0, lambda count: None) == without and not calls
    log_probs(backend.model, without)
    assert calls


def test_reward_training_in_bfloat16_takes_nearly_the_step_of_float32(
    wide_generator, toy_config, cpu, monkeypatch, tmp_path
):
    settings = [f"generator.model={wide_generator}", "generator.lora-dropout=0"]
    plan = draft_plan(load_config(toy_config, settings))
    traces = [[own] for own in opened(wide_generator, cpu).complete(CHATS, 0, lambda count: None)]

    def gradient(is_native, **changes):
        monkeypatch.setattr(bfloat16, "cpu_capabilities", lambda: {"avx512_bf16": is_native})
        spec = replace(plan.generator, settings=plan.config.generator.model_copy(update=changes))
        with spec.open(plan.placement, 0, "run", tmp_path) as (generator, _):
            trainer = generator.trainer
            trainer.update(traces, torch.tensor([1.0, -1.0] * 4), 0, lambda count: None)
        assert not any("forward" in vars(layer) for layer in trainer.model.modules())
        return torch.cat([own["exp_avg"].flatten() for own in trainer.optimizer.state.values()])

    exact = gradient(False)
    assert torch.equal(gradient(True, int8=False), exact)
    assert 1e-4 < (gradient(True) - exact).norm() / exact.norm() < 0.03


@pytest.mark.parametrize("has_template", [True, False])
def test_texts_depend_on_neither_batch_size_nor_threads(
    wide_generator, cpu, monkeypatch, has_template
):
    words = ["write", "the", "film", "is", "very", "good", "bad"]
    chats = [Chat("", " ".join(words[n % 3 : 1 + n % 3 + n // 3]), "") for n in range(24)]
    if not has_template:  # The prompts then begin differently, and some have only one token.
        monkeypatch.setattr(
            in_process,
            "encode_chat",
            lambda own, chat: own.encode(chat.user, add_special_tokens=False),
        )
    backend = opened(wide_generator, cpu)
    with torch.no_grad():
        for parameter in RewardTrainer(backend.model, backend.settings, seed=0).parameters:
            parameter.normal_(std=0.1)

    def written(batch_size, threads):
        backend.settings = backend.settings.model_copy(update={"batch_size": batch_size})
        with torch_threads(threads):
            return backend.complete(chats, 0, lambda count: None)

    assert backend.precision == "int8"
    assert written(24, 1) == written(7, 1) == written(1, 1) == written(24, 2)


def test_the_precision_is_recorded_and_no_resume_switches_it(
    wide_generator, run_locally, tmp_path, monkeypatch
):
    short = ["strategy.name=zero-shot", "rounds=1", "generator.texts-per-round=8"]
    short += [f"generator.model={wide_generator}", "generator.max-new-tokens=4"]
    short += ["tracking.report=false"]

    def run(name, has_int8, resume):
        with monkeypatch.context() as patch:
            patch.setattr(int8, "is_supported", lambda: has_int8)
            if not resume:
                (tmp_path / name).mkdir()
                patch.setattr(ZeroShot, "run_round", lambda *_: 1 / 0)
            return run_locally(*short, out=tmp_path / name, resume=resume).read_result()

    for name, has_int8 in {"x86": True, "arm": False}.items():
        with pytest.raises(ZeroDivisionError):
            run(name, has_int8, resume=False)
    with pytest.raises(InputError, match="in int8, and here would sample others in float32"):
        run("x86", has_int8=False, resume=True)
    assert run("x86", has_int8=True, resume=True)["generator_precision"] == "int8"
    assert run("arm", has_int8=True, resume=True)["generator_precision"] == "float32"


def test_the_cache_keeps_the_precisions_apart(wide_generator, toy_config, cpu, monkeypatch):
    spec = draft_plan(load_config(toy_config, [f"generator.model={wide_generator}"])).generator
    rounded = spec.caching(InProcessBackend(spec.settings, cpu), Path(), cpu).key
    monkeypatch.setattr(int8, "is_supported", lambda: False)
    assert spec.caching(InProcessBackend(spec.settings, cpu), Path(), cpu).key != rounded


def test_it_is_left_off_if_refused_or_if_it_changes_the_predictions(wide_generator, cpu):
    backend = opened(wide_generator, cpu, int8=False)
    assert not backend.quantized and int8.quantize(backend.model, backend.tokenizer)
    for layer in backend.model.model.layers:  # Each gets a channel that drowns all the others.
        layer.post_attention_layernorm.weight.data[7] = 1e4
        layer.mlp.gate_proj.weight.data[:, 7] = layer.mlp.up_proj.weight.data[:, 7] = 0
    assert not int8.quantize(backend.model, backend.tokenizer)


def test_a_run_that_began_in_float32_resumes_so(toy_config):
    config = load_config(toy_config)
    stored = settled(config).as_table()
    assert as_begun(config, migrated(config_of(stored))).generator.int8
    del stored["generator"]["int8"]
    assert not as_begun(config, migrated(config_of(stored))).generator.int8
