"""The `transformers` back end: the generator runs inside the server's process."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.backend import Backend, Chat, Completion, GuidedChat
from fedsyn.generation.causal_model import load_causal_model
from fedsyn.generation.chat import continuation, encode_chat, ending_tokens
from fedsyn.generation.decoding import decode
from fedsyn.generation.int8 import batch_invariant, quantize, using
from fedsyn.models.adapter import with_adapter
from fedsyn.models.hub import load_tokenizer
from fedsyn.runtime.arithmetic import fast_arithmetic, parallel_map, shard_count
from fedsyn.runtime.devices import Compute
from fedsyn.utils.seeds import random_stream


class InProcessBackend(Backend):
    def __init__(
        self,
        settings: GeneratorConfig,
        compute: Compute,
        adapter: Path | None = None,
        token_bias: Tensor | None = None,
    ) -> None:
        self.settings = settings
        self.tokenizer = load_tokenizer(settings.model)
        self.model = load_causal_model(settings.model, compute)
        if adapter:
            self.model = with_adapter(self.model, adapter)
        self.quantized = quantize(self.model, self.tokenizer) if settings.int8 else {}
        self.precision = "int8" if self.quantized else compute.precision
        endings = ending_tokens(self.tokenizer, self.model.generation_config)
        vocabulary = torch.arange(self.model.config.get_text_config().vocab_size)
        self.ends_text = torch.isin(vocabulary, torch.tensor(list(endings))).to(compute.device)
        if token_bias is not None:  # A model may have more outputs than its tokenizer has tokens.
            token_bias = F.pad(token_bias, (0, len(vocabulary) - token_bias.shape[1]))
            token_bias = token_bias.to(compute.device)
        self.token_bias = token_bias

    def complete(
        self, chats: Sequence[Chat], seed: int, advance: Callable[[int], None]
    ) -> list[Completion]:
        guided = [own for own in chats if isinstance(own, GuidedChat)]
        negatives = [own.negative for own in guided if self.settings.guidance]
        encoded = {chat: encode_chat(self.tokenizer, chat) for chat in {*chats, *negatives}}
        prompts = [encoded[chat] for chat in chats]
        shape = (len(chats), self.settings.max_new_tokens)
        uniforms = torch.from_numpy(random_stream(seed).random(shape, dtype="float32"))
        # Sorting puts prompts with a common prefix into the same batch.
        order = sorted(range(len(chats)), key=prompts.__getitem__)
        shards = shard_count(self.model.device)
        size = math.ceil(min(self.settings.batch_size, len(chats)) / shards) or 1
        batches = [order[start : start + size] for start in range(0, len(order), size)]

        def write(rows: list[int]) -> list[tuple[list[int], float]]:
            batch = [prompts[row] for row in rows]
            away = [encoded[negatives[row]] for row in rows if negatives]
            ends, settings, bias = self.ends_text, self.settings, self.token_bias
            bias = None if bias is None else bias[[guided[row].label for row in rows]]
            return decode(self.model, batch, uniforms[rows], ends, settings, advance, away, bias)

        with fast_arithmetic(self.model.device), using(batch_invariant(self.model, self.quantized)):
            samples = chain.from_iterable(parallel_map(write, batches, shards))
        return [
            Completion(continuation(self.tokenizer, prompts[row], ids), prompts[row], ids, log_prob)
            for row, (ids, log_prob) in sorted(zip(order, samples, strict=True))
        ]
