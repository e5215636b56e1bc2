"""The fast sampler against transformers' own logits processors and `generate`."""

from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chi2_contingency

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation import prefix_tree
from fedsyn.generation.attention import PLAIN_ATTENTION, attend_by_group
from fedsyn.generation.backend import Chat
from fedsyn.generation.causal_model import load_causal_model
from fedsyn.generation.decoding import decode
from fedsyn.generation.in_process import InProcessBackend
from fedsyn.generation.sampling import PADDING, candidates, draw
from fedsyn.runtime.devices import torch_threads

VOCABULARY = 24
END = 1
UNLIKE = [[2, 3, 4, 5], [2, 3, 4, 5], [2, 3], [2, 3, 6, 7, 8, 9, 10], [11], [2, 12, 4, 5]] * 3
PROMPTS = {
    "unlike": UNLIKE,
    "a shared prefix": [[15, 16, 17, *prompt] for prompt in [*UNLIKE, []]],
    "all the same": [[2, 3, 4]] * 18,
}


def reference_distribution(logits, history, settings):
    processors = transformers.LogitsProcessorList()
    if settings.no_repeat_ngram_size:
        processors.append(transformers.NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size))
    processors.append(transformers.TemperatureLogitsWarper(settings.temperature))
    if settings.top_k:
        processors.append(transformers.TopKLogitsWarper(settings.top_k))
    processors.append(transformers.TopPLogitsWarper(settings.top_p))
    return processors(torch.tensor([history]), logits[None].clone())[0].softmax(-1)


def random_model(family):
    """The random weights are large, so that the next token depends strongly on its context."""
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family != "gpt2":
        shape |= {"num_key_value_heads": 2, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=END,
        **shape,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def ends_at(*tokens):
    return torch.isin(torch.arange(VOCABULARY), torch.tensor(tokens))


@given(
    histories=st.lists(
        st.lists(st.integers(0, 3), min_size=1, max_size=12), min_size=1, max_size=4
    ),
    top_k=st.sampled_from([0, 1, 5, 50]),
    top_p=st.sampled_from([0.3, 0.9, 1.0]),
    temperature=st.sampled_from([0.5, 0.8, 2.0]),
    ngram=st.integers(0, 4),
    seed=st.integers(0, 1000),
)
def test_next_token_distribution_equals_transformers(
    histories, top_k, top_p, temperature, ngram, seed
):
    settings = GeneratorConfig(
        top_k=top_k, top_p=top_p, temperature=temperature, no_repeat_ngram_size=ngram
    )
    logits = torch.randn(len(histories), VOCABULARY, generator=torch.Generator().manual_seed(seed))
    logits[:, :4] += 2  # This makes the tokens that can be banned likely.
    width = max(map(len, histories))
    padded = torch.tensor([[PADDING] * (width - len(h)) + h for h in histories])

    tokens, probabilities = candidates(logits.clone(), padded, settings)

    ours = torch.zeros_like(logits).scatter(1, tokens, probabilities)
    for row, history in enumerate(histories):
        torch.testing.assert_close(
            ours[row], reference_distribution(logits[row], history, settings)
        )


def test_extreme_uniforms_never_draw_an_excluded_token():
    probabilities = torch.tensor([[0.7, 0.3, 0.0]] * 2)
    uniforms = torch.tensor([0.0, 1 - 2**-24])
    assert draw(torch.tensor([[5, 6, 7]] * 2), probabilities, uniforms).tolist() == [5, 6]


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("max_nodes", [8, 512])
@pytest.mark.parametrize("prompts", PROMPTS.values(), ids=PROMPTS)
@torch.no_grad()
def test_decoding_equals_one_uncached_text_at_a_time(family, max_nodes, prompts, monkeypatch):
    monkeypatch.setattr(prefix_tree, "MAX_NODES", max_nodes)
    model, ours = random_model(family), random_model(family)
    attend_by_group(ours)
    settings = GeneratorConfig(top_k=10, no_repeat_ngram_size=2)
    uniforms = torch.rand(len(prompts), 10)
    endings = ends_at(END, 13, 14)

    samples = decode(ours, prompts, uniforms, endings, settings)

    for prompt, numbers, (tokens, log_prob) in zip(prompts, uniforms, samples, strict=True):
        expected, expected_log_prob = [], 0.0
        for uniform in numbers:
            logits = model(torch.tensor([prompt + expected])).logits[0, -1]
            sorted_p, order = reference_distribution(logits, prompt + expected, settings).sort(
                descending=True
            )
            expected.append(int(order[torch.searchsorted(sorted_p.cumsum(0), uniform)]))
            expected_log_prob += float(logits.log_softmax(-1)[expected[-1]])
            if endings[expected[-1]]:
                break
        assert tokens == expected
        assert log_prob == pytest.approx(expected_log_prob, abs=1e-3)
    assert len({len(tokens) for tokens, _ in samples}) > 3, "rows should finish at different steps"


def p_value_of_same_distribution(first, second):
    first, second = Counter(first), Counter(second)
    common = [text for text, count in (first + second).items() if count >= 20]
    table = [[counts[text] for text in common] for counts in (first, second)]
    table = [
        [*row, counts.total() - sum(row)]
        for row, counts in zip(table, (first, second), strict=True)
    ]
    return chi2_contingency(table).pvalue


def test_whole_texts_are_distributed_as_those_of_generate():
    model, prompt, count, length = random_model("llama"), [2, 3, 4, 2, 3], 6000, 3
    sampling = {"temperature": 0.8, "top_k": 6, "top_p": 0.9, "no_repeat_ngram_size": 2}
    generated = model.generate(
        torch.tensor([prompt] * count),
        do_sample=True,
        max_new_tokens=length,
        pad_token_id=END,
        **sampling,
    )
    theirs = [tuple(row[len(prompt) :]) for row in generated.tolist()]

    def ours(**changes):
        settings = GeneratorConfig(**sampling | changes)
        samples = decode(model, [prompt] * count, torch.rand(count, length), ends_at(END), settings)
        return [tuple((tokens + [END] * length)[:length]) for tokens, _ in samples]

    assert p_value_of_same_distribution(theirs, ours()) > 0.01
    # The comparison is sharp enough to notice a mistake in any one setting.
    for mistake in (
        {"temperature": 1.0},
        {"top_k": 4},
        {"top_p": 1.0},
        {"no_repeat_ngram_size": 0},
    ):
        assert p_value_of_same_distribution(theirs, ours(**mistake)) < 1e-4, mistake


@pytest.mark.parametrize("family", PLAIN_ATTENTION)
def test_grouped_query_attention_equals_transformers(family, tmp_path, cpu):
    plain = random_model(family)
    plain.save_pretrained(tmp_path)
    ours, ids = load_causal_model(str(tmp_path), cpu), torch.randint(VOCABULARY, (3, 7))
    assert ours.config._attn_implementation == "grouped"
    torch.testing.assert_close(ours(ids).logits, plain(ids).logits, atol=1e-4, rtol=1e-4)


def test_parallel_threads_write_the_same_texts_in_the_same_order(generator_folder, cpu):
    settings = GeneratorConfig(model=generator_folder, max_new_tokens=8, batch_size=8)
    backend = InProcessBackend(settings, cpu)
    chats = [Chat("", f"write {label} film", "") for label in ["positive", "negative"] * 11]

    def texts(threads):
        with torch_threads(threads):
            completions = backend.complete(chats, 0, lambda count: None)
            assert torch.get_num_threads() == threads
        return [completion.text for completion in completions]

    assert texts(3) == texts(1) and len(set(texts(1))) > 5
