import numpy as np
import pytest
import torch

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.code_prompts import CodePrompts
from fedsyn.generation.decoding import decode
from tests.generation.test_sampling import ends_at, random_model


@pytest.mark.parametrize(
    ("guidance", "fewest", "scale"), [(0.5, 0, 0), (3.0, 3, 0), (1.0, 2, 2), (0.0, 2, 2)]
)
@torch.no_grad()
def test_guided_decoding_equals_one_uncached_text_at_a_time(guidance, fewest, scale):
    model, ends = random_model("llama"), ends_at(*range(1, 12))
    settings = GeneratorConfig(
        guidance=guidance, min_new_tokens=fewest, top_k=10, top_p=1.0, no_repeat_ngram_size=0
    )
    prompts, negatives = [[2, 3, 4], [2, 5], [6]] * 3, [[2, 5], [6], [2, 3, 4, 7]] * 3
    uniforms = torch.rand(9, 8, generator=torch.Generator().manual_seed(0))
    biases = scale * torch.randn(9, len(ends), generator=torch.Generator().manual_seed(1))

    def naive(prompt, negative, numbers, bias):
        text = []
        while len(text) < len(numbers) and not (text and ends[text[-1]]):
            own, other = (
                model(torch.tensor([start + text])).logits[0, -1].log_softmax(0)
                for start in (prompt, negative)
            )
            allowed = (own + bias).masked_fill(ends & (len(text) < fewest), -torch.inf)
            likeliest = allowed.topk(10).indices
            scores = (own + bias + guidance * (own - other))[likeliest] / settings.temperature
            shares, order = scores.softmax(0).sort(descending=True)
            text.append(likeliest[order[(shares.cumsum(0) < numbers[len(text)]).sum()]].item())
        return text

    progress = []
    steering = negatives if guidance else (), biases if scale else None
    found = decode(model, prompts, uniforms, ends, settings, progress.append, *steering)
    expected = list(map(naive, prompts, negatives, uniforms, biases))
    assert [ids for ids, _ in found] == expected and len(set(map(len, expected))) > 1
    assert sum(progress) == 9


def test_a_negative_prompt_has_another_label_and_attributes_follow_their_shares():
    codes = [["a1", "a2"], ["b1", "b2"], ["c1", "c2"]]
    prompts = CodePrompts.among(list("abc"), codes, [[0.0, 1.0], [0.5, 0.5], [1.0, 0.0]], [2, 0, 1])
    random = np.random.default_rng(0)
    chats = [prompts.draw(0, random) for _ in range(50)]
    assert {(chat.lead, chat.label) for chat in chats} == {("a2", 2)}
    assert {chat.negative.lead for chat in chats} == {"b1", "b2", "c1"}
