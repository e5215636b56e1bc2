import copy
import itertools
import threading
import weakref

import peft
import pytest
import torch
import transformers

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.generator import Generator, labels_of
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.prompts import Prompts
from fedsyn.generation.reward import RewardTrainer, log_probs, policy_loss
from fedsyn.runtime.arithmetic import backward_in_turn
from fedsyn.runtime.devices import torch_threads
from fedsyn.training.objectives import agreement
from fedsyn.utils.seeds import derive_seed
from tests import toy

LABELS = list(toy.WORDS)


def agreement_reward(logits, labels):
    return agreement(logits)[range(len(labels)), labels]


@pytest.fixture
def make_generator(generator_folder, cpu):
    def make(parts=(), **changes):
        settings = GeneratorConfig(model=generator_folder, max_new_tokens=12, **changes)
        prompts = Prompts(
            "", "write {label} {thing}", LABELS, {"thing": toy.THINGS}, [""], list(parts)
        )
        backend = InProcessBackend(settings, cpu)
        trainer = RewardTrainer(backend.model, settings, derive_seed(0, "adapter"))
        return Generator(backend, prompts, settings, trainer)

    return make


def rewards_of(samples):
    """Reward texts as a classifier would that counts the words of each label."""
    counts = [
        [sum(w in s.text[0].split() for w in toy.WORDS[name]) for name in LABELS] for s in samples
    ]
    return agreement_reward(4.0 * torch.tensor(counts), labels_of(samples))


def naive_log_prob(model, completion):
    logits = model(torch.tensor([completion.prompt_ids + completion.token_ids])).logits[0]
    generated = logits[len(completion.prompt_ids) - 1 : -1].log_softmax(-1)
    return generated[range(len(generated)), completion.token_ids].sum()


def test_reward_spans_minus_one_to_one():
    logits = torch.tensor([[50.0, 0.0], [50.0, 0.0], [0.0, 0.0], [1.0, 3.0]]).log_softmax(-1)
    rewards = agreement_reward(logits, torch.tensor([0, 1, 1, 1]))
    assert rewards.tolist() == pytest.approx([1, -1, 0, 0.761594], abs=1e-6)  # tanh(1)


def test_mean_reward_rises_under_the_update_and_not_under_its_opposite(make_generator):
    def gain(sign):
        generator = make_generator(learning_rate=2e-3)
        before = rewards_of(generator.write(512, seed=100)).mean()
        for step in range(12):
            samples = generator.write(64, seed=step)
            generator.reinforce(samples, sign * rewards_of(samples), seed=step)
        return rewards_of(generator.write(512, seed=100)).mean() - before

    assert gain(+1) > 0.3  # That is five standard errors.
    assert gain(-1) < 0


@torch.no_grad()
def test_log_probabilities_count_generated_tokens_only(make_generator):
    generator = make_generator(parts=["First", "Second"])
    completions = [c for sample in generator.write(12, seed=0) for c in sample.trace]
    model = generator.backend.model
    expected = torch.stack([naive_log_prob(model, c) for c in completions])
    torch.testing.assert_close(log_probs(model, completions), expected, atol=1e-4, rtol=0)
    assert [c.log_prob for c in completions] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("parts", [(), ("First", "Second")])
@pytest.mark.parametrize("saving", [{}, {"micro_batch_tokens": 30, "gradient_checkpointing": True}])
def test_one_step_has_the_gradient_of_the_papers_loss(make_generator, parts, saving):
    generator = make_generator(parts, lora_dropout=0.0, **saving)
    trainer = generator.trainer
    samples = generator.write(16, seed=0)
    rewards = torch.linspace(-1, 1, len(samples))
    mean_log_probs = [
        sum(naive_log_prob(trainer.model, c) for c in s.trace)
        / sum(len(c.token_ids) for c in s.trace)
        for s in samples
    ]
    expected = torch.autograd.grad(
        -(rewards * torch.stack(mean_log_probs)).mean(), trainer.parameters
    )

    seen = []
    trainer.optimizer.register_step_pre_hook(
        lambda *_: seen.extend(p.grad.clone() for p in trainer.parameters)
    )
    generator.reinforce(samples, rewards, seed=0)

    torch.testing.assert_close(seen, list(expected), atol=1e-5, rtol=1e-3)


def test_micro_batches_bound_the_logits_and_checkpointing_the_activations(make_generator):
    def most_kept(**saving):
        generator = make_generator(**saving)
        samples = generator.write(16, seed=0)
        alive, peak, logit_rows = weakref.WeakSet(), [0], []

        class Kept:
            def __init__(self, tensor):
                self.tensor = tensor.detach()
                alive.add(self)
                peak[0] = max(peak[0], sum(kept.tensor.numel() for kept in alive))

        generator.backend.model.lm_head.register_forward_hook(
            lambda module, inputs, logits: logit_rows.append(logits.shape[1])
        )
        with torch.autograd.graph.saved_tensors_hooks(Kept, lambda kept: kept.tensor):
            generator.reinforce(samples, torch.ones(16), seed=0)
        return peak[0], max(logit_rows)

    everything, all_logits = most_kept()
    in_parts, part_logits = most_kept(micro_batch_tokens=20)
    assert all_logits > 80 and part_logits <= 20 and in_parts < everything
    assert most_kept(gradient_checkpointing=True)[0] < everything / 4


@pytest.mark.parametrize("method", ["reinforce", "prefer"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_overlapping_the_passes_changes_no_weight(make_generator, method, recomputes):
    def trained(threads):
        generator = make_generator(
            lora_dropout=0.5, micro_batch_tokens=20, gradient_checkpointing=recomputes
        )
        samples, workers = generator.write(32, seed=0), set()
        generator.trainer.parameters[0].register_hook(lambda _: workers.add(threading.get_ident()))
        with torch_threads(threads):
            if method == "reinforce":
                generator.reinforce(samples, torch.linspace(-1, 1, len(samples)), seed=0)
            else:
                pairs = [(a.trace, b.trace) for a, b in itertools.pairwise(samples)]
                generator.prefer(pairs, 0.3, 0, lambda _: None)
        return generator.trainer.parameters, workers != {threading.get_ident()}

    (alone, _), (together, overlapped) = trained(1), trained(2)
    assert overlapped != recomputes
    exactly = {} if recomputes else {"atol": 0, "rtol": 0}  # Two threads in one product may round.
    torch.testing.assert_close(together, alone, **exactly)


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_in_an_overlapped_backward_pass_is_raised(failing):
    losses = [torch.ones((), requires_grad=place != failing) for place in range(3)]
    with torch_threads(2), pytest.raises(RuntimeError, match="does not require grad"):
        backward_in_turn(losses, overlap=True)


def test_later_steps_stop_pushing_a_text_that_has_already_moved():
    new = torch.tensor([0.5, 0.5, -0.5, -0.5], requires_grad=True)
    policy_loss(
        new, torch.zeros(4), torch.tensor([1.0, -1.0, 1.0, -1.0]), clip_range=0.2
    ).backward()
    assert (new.grad != 0).tolist() == [False, True, True, False]


def test_the_back_end_gets_the_adapter_after_every_change_and_only_then(make_generator, tmp_path):
    generator, served = make_generator(learning_rate=1e-2), []

    def load_adapter(save):
        save(tmp_path / "adapter")
        served.append((tmp_path / "adapter/adapter_model.safetensors").read_bytes())

    generator.backend.load_adapter = load_adapter
    generator.reinforce([], torch.zeros(0), seed=0)
    generator.prefer([], 0.1, 0, lambda pairs: None)
    assert served == []

    first, second = generator.write(2, seed=0)
    generator.reinforce([first, second], torch.tensor([1.0, -1.0]), seed=0)
    state = copy.deepcopy(generator.state_dict())
    generator.prefer([(first.trace, second.trace)], 0.1, 0, lambda pairs: None)
    generator.load_state_dict(state)
    reinforced, preferred, restored = served
    assert restored == reinforced != preferred


def test_only_the_adapter_trains_and_peft_reloads_it(make_generator, generator_folder, tmp_path):
    generator = make_generator(learning_rate=1e-2)
    samples = generator.write(32, seed=0)
    generator.reinforce(samples, rewards_of(samples), seed=0)
    generator.save(tmp_path / "adapter")

    base = transformers.AutoModelForCausalLM.from_pretrained(generator_folder)
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
    lora = reloaded.peft_config["default"]
    assert (lora.r, lora.lora_alpha, lora.lora_dropout) == (16, 32, 0.1)
    assert set(lora.target_modules) == {"q_proj", "v_proj"}
    completion = samples[0].trace[0]
    with torch.no_grad():
        trained = naive_log_prob(generator.backend.model, completion).item()
        assert naive_log_prob(reloaded, completion).item() == pytest.approx(trained, abs=1e-5)
    assert trained != pytest.approx(completion.log_prob, abs=1e-3)
