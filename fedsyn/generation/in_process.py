"""The `transformers` back end: the generator runs inside the server's process."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import transformers
from torch import Tensor

from fedsyn.config.schema import GeneratorConfig
from fedsyn.devices import Compute
from fedsyn.errors import InputError
from fedsyn.files import atomically
from fedsyn.generation.backend import Chat, Completion, Trace
from fedsyn.generation.chat import continuation, encode_chat, ending_tokens
from fedsyn.generation.decoding import decode
from fedsyn.generation.reward import RewardTrainer
from fedsyn.models.hub import check_weights, load_model_config, load_tokenizer, load_weights
from fedsyn.seeds import derive_seed, random_stream


class InProcessBackend:
    """One copy of the weights both samples and, through its adapter, learns."""

    def __init__(
        self, settings: GeneratorConfig, compute: Compute, seed: int, trainable: bool
    ) -> None:
        self.settings = settings
        self.tokenizer = load_tokenizer(settings.model)
        model = load_weights(transformers.AutoModelForCausalLM, settings.model, dtype=compute.dtype)
        self.model = model.to(compute.device).eval()
        endings = ending_tokens(self.tokenizer, model.generation_config)
        vocabulary = torch.arange(model.config.get_text_config().vocab_size)
        self.ends_text = torch.isin(vocabulary, torch.tensor(list(endings))).to(compute.device)
        self.trainer = (
            RewardTrainer(self.model, settings, derive_seed(seed, "adapter")) if trainable else None
        )

    def complete(
        self, chats: Sequence[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[Completion]:
        encoded = {chat: encode_chat(self.tokenizer, chat) for chat in set(chats)}
        prompts = [encoded[chat] for chat in chats]
        shape = (len(chats), self.settings.max_new_tokens)
        uniforms = torch.from_numpy(random_stream(seed).random(shape, dtype="float32"))
        # Sorted, the prompts of a batch share the most.
        order = sorted(range(len(chats)), key=prompts.__getitem__)
        completions = {}
        for start in range(0, len(order), self.settings.batch_size):
            rows = order[start : start + self.settings.batch_size]
            batch = [prompts[row] for row in rows]
            samples = decode(
                self.model, batch, uniforms[rows], self.ends_text, self.settings, advance
            )
            for row, (token_ids, log_prob) in zip(rows, samples, strict=True):
                text = continuation(self.tokenizer, prompts[row], token_ids)
                completions[row] = Completion(text, prompts[row], token_ids, log_prob)
        return [completions[row] for row in range(len(chats))]

    def reinforce(
        self, traces: Sequence[Trace], rewards: Tensor, seed: int, advance: Callable[[int], None]
    ) -> None:
        if self.trainer is None:
            raise ValueError("This generator is frozen; open it with trainable=True.")
        self.trainer.update(traces, rewards, seed, advance)

    def save(self, folder: Path) -> None:
        if self.trainer is not None:
            with atomically(folder) as draft:
                self.trainer.adapter.save_pretrained(draft, save_embedding_layers=False)


def check_generator(settings: GeneratorConfig, longest: Chat, sentences: int) -> None:
    """Refuse a model that this back end would sample wrongly, without fetching its weights."""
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
    prompt = len(encode_chat(load_tokenizer(settings.model), longest))
    needed = prompt + sentences * settings.max_new_tokens
    # Our attention masks know no sliding window, so a text must fit inside it.
    for limit in ("max_position_embeddings", "sliding_window", "window_size"):
        if needed > (getattr(text_config, limit, None) or needed):
            raise InputError(
                f"The prompt and its text take up to {needed} tokens, but {settings.model!r} reads "
                f"{getattr(text_config, limit)}. Lower generator.max-new-tokens."
            )
    check_weights(settings.model)
