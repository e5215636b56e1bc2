"""Models of real shapes with random weights, for where the real ones cannot be had."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from fedsyn.generation.backend import Completion

LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def random_llama(shape, compute):
    with compute.device:
        config = transformers.LlamaConfig(**shape)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=compute.dtype).eval()


def save_random_llama(folder, shape, compute):
    """Its tokenizer's words are the numbers below its vocabulary's size."""
    words = {str(number): number for number in range(shape["vocab_size"])}
    core = Tokenizer(models.WordLevel(words, unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    tokenizer.save_pretrained(folder)
    random_llama(shape, compute).save_pretrained(folder)


def random_words(count, vocabulary, shared=48, own=16):
    """Prompts for that tokenizer, which begin alike as those of a task do."""
    random = torch.Generator().manual_seed(0)
    rows = torch.randint(vocabulary, (count, shared + own), generator=random)
    rows[:, :shared] = rows[0, :shared].clone()
    return [" ".join(map(str, row)) for row in rows.tolist()]


def random_traces(count, vocabulary, prompt_tokens=80, new_tokens=100):
    """Pairs at their longest: two sentences each, the second prompted with the first."""
    random = torch.Generator().manual_seed(0)
    prompt = torch.randint(vocabulary, (prompt_tokens,), generator=random).tolist()
    pairs = torch.randint(vocabulary, (count, 2, new_tokens), generator=random).tolist()
    return [
        [Completion("", prompt, first, 0.0), Completion("", prompt + first, second, 0.0)]
        for first, second in pairs
    ]
