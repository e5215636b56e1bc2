import random

import pytest
import torch
from shapes import LLAMA_8B, random_llama, random_traces

from fedsyn.config.schema import GeneratorConfig, ServerConfig
from fedsyn.generation.backend import Chat
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.reward import RewardTrainer, log_probs
from fedsyn.models.classifier import Classifier
from fedsyn.runtime.devices import Compute, explaining_memory
from fedsyn.training.objectives import Supervised
from fedsyn.training.trainer import Trainer
from fedsyn.utils.errors import RunError
from fedsyn.utils.seeds import derive_seed
from tests import toy

NAMES = list(toy.WORDS)
LABELS = torch.tensor([0, 1] * 32)
TEXTS = [(toy.sentence(NAMES[label], random.Random(row)),) for row, label in enumerate(LABELS)]
CHATS = [Chat("", f"write {name} {thing}", "") for name in NAMES for thing in toy.THINGS]


def quiet(count):
    pass


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_classifier_learns_with_float32_weights(toy_bert, device, precision):
    classifier = Classifier.pretrained(toy_bert, NAMES, 32, Compute.choose(device, precision), 0)
    tokens = classifier.tokenize(TEXTS)
    Trainer(classifier, ServerConfig(learning_rate=3e-3)).fit(tokens, Supervised(LABELS), 15, 0)
    assert classifier.logits(tokens).argmax(1).tolist() == LABELS.tolist()
    assert {p.dtype for p in classifier.network.parameters()} == {torch.float32}


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.3)])
def test_texts_have_the_probabilities_that_a_cpu_gives_them(
    toy_llama, device, precision, tolerance
):
    settings = GeneratorConfig(model=toy_llama, max_new_tokens=12)
    backend = InProcessBackend(settings, Compute.choose(device, precision))
    RewardTrainer(backend.model, settings, seed=0)  # A run samples through its adapter.
    reference = InProcessBackend(settings, Compute.choose("cpu"))
    completions = backend.complete(CHATS, 0, quiet)
    expected = log_probs(reference.model, completions).tolist()
    assert [c.log_prob for c in completions] == pytest.approx(expected, abs=tolerance)


def test_a_checkpointed_bfloat16_update_favours_rewarded_texts(toy_llama, device):
    settings = GeneratorConfig(
        model=toy_llama, learning_rate=3e-3, micro_batch_tokens=20, gradient_checkpointing=True
    )
    backend = InProcessBackend(settings, Compute.choose(device, "bfloat16"))
    trainer = RewardTrainer(backend.model, settings, derive_seed(0, "adapter"))
    completions = backend.complete(CHATS, 0, quiet)
    rewards = torch.tensor([1.0, -1.0] * (len(CHATS) // 2))
    before = log_probs(backend.model, completions).cpu()
    for step in range(4):
        trainer.update([[c] for c in completions], rewards, step, quiet)
    assert (log_probs(backend.model, completions).cpu() - before) @ rewards > 1
    kinds = {(p.requires_grad, p.dtype) for p in backend.model.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}


def test_running_out_of_memory_names_the_setting(device):
    with pytest.raises(RunError, match=r"Lower this\."), explaining_memory("testing", "Lower this"):
        torch.empty(2**50, device=device)


def test_peak_memory_is_that_since_the_last_reset(gpu):
    torch.empty(2**28, device=gpu.device)
    gpu.reset_peak_memory()
    before = gpu.peak_memory()
    torch.empty(2**24, device=gpu.device)
    assert gpu.peak_memory() == before + 2**26


def test_an_8b_reward_step_takes_little_beyond_one_copy_of_the_weights(gpu):
    if torch.cuda.mem_get_info()[0] < 24e9:
        pytest.skip("needs 24 GB of free GPU memory")
    trainer = RewardTrainer(random_llama(LLAMA_8B, gpu), GeneratorConfig(), seed=0)
    gpu.reset_peak_memory()
    trainer.update(random_traces(16, LLAMA_8B["vocab_size"]), torch.ones(16), 0, quiet)
    assert 16e9 < gpu.peak_memory() < 20e9
