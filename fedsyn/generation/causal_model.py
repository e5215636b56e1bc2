"""Checking the generator's language model, and loading it into this process."""

import inspect
from collections.abc import Callable
from typing import Any

import transformers

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.attention import attend_by_group
from fedsyn.generation.chat import encode_chat
from fedsyn.generation.prompts import Prompts
from fedsyn.models.hub import check_weights, load_model_config, load_tokenizer, load_weights
from fedsyn.runtime.devices import Compute, explaining_memory
from fedsyn.utils.errors import InputError

# A sentence can take more tokens inside a prompt than it was generated in.
RETOKENIZATION_MARGIN = 16


def load_causal_model(name: str, compute: Compute) -> Any:
    model = load_weights(transformers.AutoModelForCausalLM, name, dtype=compute.dtype)
    if compute.device.type == "cpu":
        attend_by_group(model)
    advice = "Lower gpus.generator-memory, move it to a freer GPU, or use a smaller generator.model"
    with explaining_memory("loading the generator", advice):
        return model.to(compute.device).eval()


def context_for(settings: GeneratorConfig, prompts: Prompts) -> int:
    """Return the most tokens that a prompt and its text can take together."""
    names = prompts.ask_for_next(prompts.longest(), [""] * (prompts.sentences - 1))
    first = prompts.ask_for_next(prompts.longest(), [])
    tokenizer = load_tokenizer(settings.model)
    prompt = max(len(encode_chat(tokenizer, chat)) for chat in (names, first))
    # A reply may begin with half of an earlier text, which may itself have begun that way.
    texts = prompts.sentences + 2 * prompts.continues_texts
    return prompt + texts * settings.max_new_tokens + RETOKENIZATION_MARGIN


def check_causal_model(settings: GeneratorConfig, context: Callable[[], int]) -> None:
    """Refuse a model that we would sample or train wrongly, without fetching its weights."""
    config = load_model_config(settings.model)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    takes = set(inspect.signature(model_class.forward).parameters) if model_class else set()
    text_config = config.get_text_config()
    layer_types = set(getattr(text_config, "layer_types", None) or ())
    if (
        not {"position_ids", "cache", "logits_to_keep"} <= takes
        or not layer_types <= {"full_attention", "sliding_attention"}
        or getattr(text_config, "alibi", False)
        or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    ):
        raise InputError(
            f"generator.model {settings.model!r} is a {config.model_type}. It must be a causal "
            "language model with plain attention, such as Llama, Qwen, SmolLM or GPT-2."
        )
    needed = context()
    # Our attention masks know no sliding window, so a text must fit inside it.
    for limit in ("max_position_embeddings", "sliding_window", "window_size"):
        if needed > (getattr(text_config, limit, None) or needed):
            raise InputError(
                f"The prompt and its text take up to {needed} tokens, but {settings.model!r} reads "
                f"{getattr(text_config, limit)}. Lower generator.max-new-tokens."
            )
    check_weights(settings.model)
