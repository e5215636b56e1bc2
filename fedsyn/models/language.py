"""A causal language model that is fine-tuned on control codes and texts like a classifier."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from peft.tuners.lora import LoraLayer
from torch import Tensor

from fedsyn.config.schema import PAPER_CODE, TrainingConfig
from fedsyn.data.codes import Codes
from fedsyn.data.examples import Examples
from fedsyn.models.adapter import save_adapter
from fedsyn.models.classifier import PROBE_TEXTS, Classifier
from fedsyn.models.hub import load_tokenizer, load_weights
from fedsyn.models.tokens import Tokens, head_of, in_calls
from fedsyn.models.tuning import tune
from fedsyn.models.widening import compute_in_float32
from fedsyn.runtime.devices import Compute


@dataclass
class LanguageModel(Classifier):
    """In place of logits, it returns each row's loss."""

    name: str  # of the pretrained model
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
        is_run: bool = True,
    ) -> "LanguageModel":
        tokenizer = load_tokenizer(name)
        tokenizer.chat_template = None  # Once fine-tuned, it continues control codes, not chats.
        # Frozen weights keep their stored 16 bits, except on a CPU, where converting is slow.
        is_narrow = settings.tuning == "lora" and (compute.device.type == "cuda" or not is_run)
        dtype = "auto" if is_narrow else torch.float32
        network = load_weights(transformers.AutoModelForCausalLM, name, dtype=dtype)
        torch.manual_seed(seed)
        network = tune(network, settings, random_pooler=False, with_head=False)
        layers = [own for own in network.modules() if isinstance(own, LoraLayer)]
        # peft gives the adapter its base's precision, and all copies must have the same A.
        for layer in layers:
            layer.lora_A.float()
            layer.lora_B.float()
        if codes.template != PAPER_CODE:
            random = torch.Generator().manual_seed(seed)
            for a in (a for layer in layers for a in layer.lora_A.parameters()):
                torch.nn.init.kaiming_uniform_(a, math.sqrt(5), generator=random)
        elif is_narrow:  # A stored run needs the A that peft drew, before it was rounded.
            _draw_as_peft(layers, 0 if settings.lora_frozen_a else seed)
        if is_narrow and compute.dtype == torch.float32:
            compute_in_float32(network)
        return cls(network.to(compute.device), tokenizer, compute, name, codes, max_length)

    def save(self, folder: Path) -> None:
        """After LoRA, the adapter alone is saved, in peft's format."""
        if all(parameter.requires_grad for parameter in self.network.parameters()):
            super().save(folder)
        else:
            save_adapter(self.network, self.name, folder)

    def read(self, examples: Examples) -> Tokens:
        return self._encode(self.codes.cells_of(examples), [text for (text,) in examples.texts])

    def text_tokens(self, examples: Examples) -> list[np.ndarray]:
        """Return the tokens that follow each row's code in fine-tuning. There is at least one."""
        tokens, cells = self.read(examples), self.codes.cells_of(examples)
        codes = [len(self.tokenizer.encode(self.codes.prompt(cell))) for cell in cells.tolist()]
        rows = map(slice, tokens.starts + codes, tokens.starts + tokens.lengths)
        return [tokens.columns["input_ids"][row] for row in rows]

    def probe_batch(self) -> Tokens:
        return self._encode(np.zeros(len(PROBE_TEXTS), int), list(map(" ".join, PROBE_TEXTS)))

    def _run(self, batch: dict[str, Tensor]) -> Tensor:
        # The output layer is a fifth of a small model, so it skips the positions of the codes.
        scored = batch["scored"].shape[1] - int(batch["scored"].argmax(1).min())
        ids, mask, counted = (
            batch[key].to(self.compute.device) for key in ("input_ids", "attention_mask", "scored")
        )
        with self.compute.autocast():
            output = self.network(
                ids[:, :-1], attention_mask=mask[:, :-1], use_cache=False, logits_to_keep=scored
            )
        logits, ids, counted = (own[:, -scored:] for own in (output.logits, ids, counted))
        losses = F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten(), reduction="none")
        # Average within each row. A mean over the batch would let one row rescale all others.
        totals = (losses.view_as(counted) * counted).sum(1, keepdim=True)
        return totals / counted.sum(1, keepdim=True)

    def _encode(self, cells: np.ndarray, texts: Sequence[str]) -> Tokens:
        """The code is encoded alone, so that its tokens are those that a prompt will have."""
        tokenizer: Any = self.tokenizer
        prompts = {cell: tokenizer.encode(self.codes.prompt(cell)) for cell in set(cells.tolist())}
        gap = " " * _needs_space(tokenizer, self.codes.prompt(0))
        rows: list[np.ndarray] = []
        scored: list[np.ndarray] = []
        for some in in_calls((text,) for text in texts):
            # Line breaks are removed, since one would end a generated text.
            lines = [
                gap + head_of(tokenizer, " ".join(t.split()), self.max_length) for (t,) in some
            ]
            # A row that spells a special token, such as HTML's "</s>", is read as plain text.
            bodies = tokenizer(
                lines, add_special_tokens=False, split_special_tokens=True, verbose=False
            )["input_ids"]
            for cell, body in zip(cells[len(rows) :].tolist(), bodies, strict=False):
                whole = chain(prompts[cell], body, [tokenizer.eos_token_id])
                rows.append(np.fromiter(whole, np.int32)[: self.max_length].copy())
                first = 1 if self.codes.template == PAPER_CODE else len(prompts[cell])
                scored.append(np.arange(len(rows[-1])) >= first)
        sizes = np.array([len(row) for row in rows], dtype=np.int64)
        columns = {
            "input_ids": np.concatenate([np.empty(0, np.int32), *rows]),
            "scored": np.concatenate([np.empty(0, bool), *scored]),
        }
        return Tokens(columns, sizes.cumsum() - sizes, sizes, tokenizer.eos_token_id)


def _draw_as_peft(layers: Sequence[Any], seed: int) -> None:
    """peft builds a layer's two matrices at random, and then initializes them again."""
    torch.manual_seed(seed)
    for layer in layers:
        layer.lora_A["default"].reset_parameters()
        layer.lora_B["default"].reset_parameters()
        layer.reset_lora_parameters("default", True)


def _needs_space(tokenizer: Any, code: str) -> bool:
    """A text follows its code after a space, unless the tokenizer starts every text with one."""
    word = tokenizer.encode("a", add_special_tokens=False)
    return (
        not code.endswith("\n") and tokenizer.encode(f"{code} a") != tokenizer.encode(code) + word
    )
