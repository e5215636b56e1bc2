"""Sentence embeddings: the mean of a frozen encoder's last layer, at a length of 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from fedsyn.computing import computing
from fedsyn.data.examples import Text
from fedsyn.devices import Compute
from fedsyn.models.classifier import TOKENS_PER_INFERENCE_BATCH, fit_tokenizer
from fedsyn.models.hub import load_tokenizer, load_weights
from fedsyn.models.tokens import tokenize


@dataclass(frozen=True)
class Embedder:
    network: Any
    tokenizer: Any
    compute: Compute

    @classmethod
    def open(cls, name: str, max_length: int, compute: Compute) -> "Embedder":
        network = load_weights(transformers.AutoModel, name, dtype=torch.float32)
        tokenizer = load_tokenizer(name)
        fit_tokenizer(tokenizer, network, max_length)
        return cls(network.to(compute.device).eval(), tokenizer, compute)

    @torch.no_grad()
    def __call__(self, texts: Sequence[Text], alone: bool = False) -> Tensor:
        """[texts, width] on the CPU.

        A batch changes its rows' last digits, which can swing their votes. `alone` rules that out.
        """
        tokens = tokenize(self.tokenizer, texts)
        vectors = torch.empty(len(texts), self.network.config.hidden_size)
        for rows in tokens.longest_first(1 if alone else TOKENS_PER_INFERENCE_BATCH):
            batch = {name: own.to(self.compute.device) for name, own in tokens.batch(rows).items()}
            with computing(self.compute.device):
                states = self.network(**batch).last_hidden_state
            states = states * batch["attention_mask"][..., None]
            vectors[rows] = F.normalize(states.sum(1), dim=-1).cpu()
        return vectors
