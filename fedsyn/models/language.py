"""A causal language model that is fine-tuned on control codes and texts like a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from fedsyn.config.schema import TrainingConfig
from fedsyn.data.codes import Codes
from fedsyn.data.examples import Examples
from fedsyn.models.classifier import PROBE_TEXTS, Classifier
from fedsyn.models.hub import load_tokenizer, load_weights
from fedsyn.models.tokens import Tokens, head_of, in_calls
from fedsyn.models.tuning import tune
from fedsyn.runtime.devices import Compute


@dataclass
class LanguageModel(Classifier):
    """In place of logits, it returns each row's loss."""

    codes: Codes
    max_length: int

    @classmethod
    def open(
        cls,
        name: str,
        codes: Codes,
        max_length: int,
        compute: Compute,
        seed: int,
        settings: TrainingConfig,
    ) -> "LanguageModel":
        tokenizer = load_tokenizer(name)
        tokenizer.chat_template = None  # Once fine-tuned, it continues control codes, not chats.
        network = load_weights(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
        torch.manual_seed(seed)
        network = tune(network, settings, random_pooler=False, with_head=False)
        return cls(network.to(compute.device), tokenizer, compute, codes, max_length)

    def read(self, examples: Examples) -> Tokens:
        return self._encode(self.codes.cells_of(examples), [text for (text,) in examples.texts])

    def probe_batch(self) -> Tokens:
        return self._encode(np.zeros(len(PROBE_TEXTS), int), list(map(" ".join, PROBE_TEXTS)))

    def _run(self, batch: dict[str, Tensor]) -> Tensor:
        ids, mask = (batch[key].to(self.compute.device) for key in ("input_ids", "attention_mask"))
        with self.compute.autocast():
            logits = self.network(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=False).logits
        losses = F.cross_entropy(
            logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none"
        )
        # Average within each row. A mean over the batch would let one row rescale all others.
        counted = mask[:, 1:]
        totals = (losses.view_as(counted) * counted).sum(1, keepdim=True)
        return totals / counted.sum(1, keepdim=True)

    def _encode(self, cells: np.ndarray, texts: Sequence[str]) -> Tokens:
        """The code is encoded alone, so that its tokens are those that a prompt will have."""
        tokenizer: Any = self.tokenizer
        prompts = {cell: tokenizer.encode(self.codes.prompt(cell)) for cell in set(cells.tolist())}
        rows: list[np.ndarray] = []
        for some in in_calls((text,) for text in texts):
            # Line breaks are removed, since one would end a generated text.
            lines = [head_of(tokenizer, " ".join(t.split()), self.max_length) for (t,) in some]
            bodies = tokenizer(lines, add_special_tokens=False, verbose=False)["input_ids"]
            for cell, body in zip(cells[len(rows) :].tolist(), bodies, strict=False):
                whole = chain(prompts[cell], body, [tokenizer.eos_token_id])
                rows.append(np.fromiter(whole, np.int32)[: self.max_length].copy())
        sizes = np.array([len(row) for row in rows], dtype=np.int64)
        columns = {"input_ids": np.concatenate([np.empty(0, np.int32), *rows])}
        return Tokens(columns, sizes.cumsum() - sizes, sizes, tokenizer.eos_token_id)
