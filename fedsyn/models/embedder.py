"""Sentence embeddings, pooled as the model declares and normalised to unit length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from fedsyn.data.examples import Text
from fedsyn.models.classifier import TOKENS_PER_INFERENCE_BATCH
from fedsyn.models.hub import check_weights, load_model_config, load_tokenizer, load_weights
from fedsyn.models.pipeline import Dense, Pipeline
from fedsyn.models.pretrained import check_length, fit_tokenizer
from fedsyn.models.tokens import Documents, Tokens, longest_first, tokenize
from fedsyn.models.windows import pooled_embeddings
from fedsyn.runtime.arithmetic import fast_arithmetic, parallel_map, shard_count, to_device
from fedsyn.runtime.devices import Compute
from fedsyn.utils.errors import InputError

HEAD_LAYERS = "fedsyn_head_layers"  # This config key counts a saved classifier's head layers.


class SentenceEncoder(nn.Module):
    """An encoder, its pooling and the layers that follow."""

    def __init__(self, base_model: Any, pipeline: Pipeline) -> None:
        super().__init__()
        self.base_model, self.config, self.pipeline = base_model, base_model.config, pipeline
        count = len(pipeline.layers) - getattr(self.config, HEAD_LAYERS, 0)
        self.layers = nn.Sequential(*pipeline.layers[:count])

    @property
    def width(self) -> int:
        widths = [len(layer.weight) for layer in self.layers if isinstance(layer, Dense)]
        return widths[-1] if widths else self.config.hidden_size

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.get_input_embeddings()

    def embed(self, **inputs: Tensor) -> Tensor:
        states = self.base_model(**inputs).last_hidden_state
        with torch.autocast(states.device.type, enabled=False):
            pooled = self.pipeline.pool(states.float(), inputs["attention_mask"])
            return F.normalize(self.layers(pooled), dim=-1)


@dataclass(frozen=True)
class Embedder:
    network: SentenceEncoder
    tokenizer: Any
    compute: Compute

    @classmethod
    def open(cls, name: str, max_length: int, compute: Compute) -> "Embedder":
        encoder = load_weights(transformers.AutoModel, name, dtype=torch.float32)
        tokenizer = load_tokenizer(name)
        fit_tokenizer(tokenizer, encoder, max_length)
        network = SentenceEncoder(encoder, Pipeline.read(name))
        return cls(network.to(compute.device).eval(), tokenizer, compute)

    def __call__(self, texts: Sequence[Text], alone: bool = False) -> Tensor:
        """Return [texts, width] on the CPU.

        Batching changes an embedding's last digits, which could flip a vote or a prediction.
        `alone` prevents that by embedding one text at a time.
        """
        return self.embed(self.tokenize(texts), alone)

    def tokenize(self, texts: Sequence[Text]) -> Tokens | Documents:
        pipeline = self.network.pipeline
        if pipeline.prompt:
            texts = [(pipeline.prompt + first, *rest) for first, *rest in texts]
        if pipeline.lower_case:
            texts = [tuple(sentence.lower() for sentence in text) for text in texts]
        prompt = pipeline.prompt.lower() if pipeline.lower_case else pipeline.prompt
        return tokenize(self.tokenizer, texts, prompt)

    def embed(self, tokens: Tokens | Documents, alone: bool = False) -> Tensor:
        if isinstance(tokens, Documents):
            return tokens.pool(pooled_embeddings, self.embed_windows(tokens.windows, alone))
        return self.embed_windows(tokens, alone)

    def embed_windows(self, tokens: Tokens, alone: bool = False) -> Tensor:
        device, vectors = self.compute.device, torch.empty(len(tokens), self.network.width)

        @torch.no_grad()
        def of_batch(rows: np.ndarray) -> Tensor:
            inputs = {name: to_device(own, device) for name, own in tokens.batch(rows).items()}
            return self.network.embed(**inputs)

        self.network.eval()
        # Batches are half the usual size, so that the last ones still keep every thread busy.
        size = 1 if alone else TOKENS_PER_INFERENCE_BATCH // 2
        batches = list(longest_first(tokens.lengths, size))
        with fast_arithmetic(device):
            embedded = parallel_map(of_batch, batches, shard_count(device))
            for rows, own in zip(batches, embedded, strict=True):
                vectors[rows] = own.cpu()
        return vectors


def check_embedder(name: str, max_length: int) -> None:
    """Refuse a model that cannot embed texts, without fetching its weights."""
    config = load_model_config(name)
    if config.is_encoder_decoder or not hasattr(config, "vocab_size"):
        raise InputError(
            f"The model {name!r} is a {config.model_type}, which fedsyn cannot use as an embedder. "
            "Choose an encoder of text, such as intfloat/e5-small-v2."
        )
    check_length(name, max_length)
    check_weights(name)
    Pipeline.read(name)
