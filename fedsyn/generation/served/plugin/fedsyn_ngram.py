"""A vLLM plug-in for `no_repeat_ngram_size`, which vLLM alone would silently ignore.

    PYTHONPATH=<this folder> vllm serve ... --logits-processors fedsyn_ngram:NoRepeatNGram

A request asks for it in `vllm_xargs`. As in transformers, the prompt's n-grams count too. This
file runs in vLLM's environment, so it imports nothing of fedsyn.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

KEY = "no_repeat_ngram_size"
MAX_SIZE = 1024


def size_of(request: Any) -> int:
    size = (request.extra_args or {}).get(KEY, 0)
    if type(size) is not int or not 0 <= size <= MAX_SIZE:
        raise ValueError(f"{KEY} must be a whole number, at most {MAX_SIZE}")
    return size


def ban_repeats(logits: Tensor, tokens: Tensor, lengths: Tensor, sizes: Tensor, most: int) -> None:
    """In each row, ban the tokens that followed earlier copies of the last `size` − 1 tokens."""
    places = torch.arange(tokens.shape[1], device=tokens.device)
    banned = (sizes > 0) & (places >= sizes - 1) & (places < lengths)
    for back in range(1, most):
        recent = tokens.gather(1, (lengths - back).clamp(min=0))
        banned &= (tokens.roll(back, 1) == recent) | (back >= sizes)
    ceilings = torch.where(banned, -torch.inf, torch.inf).to(logits.dtype)
    logits.scatter_reduce_(1, tokens.clamp(0, logits.shape[1] - 1), ceilings, "amin")


class _ForWholeBatches(LogitsProcessor):
    """This serves the model runner that GPUs use, and never synchronises with the device."""

    def __init__(self, config: Any, requests: Any) -> None:
        if config.speculative_config is not None:
            raise ValueError("fedsyn_ngram cannot see draft tokens; turn speculative decoding off.")
        self.requests = requests
        self.sizes = np.zeros(requests.max_num_reqs, dtype=np.int64)

    def add_request(self, slot: int, request: Any) -> bool:
        self.sizes[slot] = size_of(request)
        return bool(self.sizes[slot])

    def apply(self, logits: Tensor, batch: Any) -> Tensor:
        sizes = self.sizes[batch.idx_mapping_np]
        if sizes.any():
            longest = int(batch.seq_lens_upper_bound_np.max())
            tokens = self.requests.all_token_ids.gpu[batch.expanded_idx_mapping.long(), :longest]
            on_device = torch.from_numpy(sizes[:, None]).to(logits.device, non_blocking=True)
            lengths = batch.pos[:, None].long() + 1
            ban_repeats(logits, tokens.long(), lengths, on_device, int(sizes.max()))
        return logits


try:
    from vllm.v1.sample.logits_processor import AdapterLogitsProcessor
except ImportError:  # vLLM 0.35 has only the newer runner.

    class AdapterLogitsProcessor:  # type: ignore[no-redef]
        pass


class _ForSingleRequests(AdapterLogitsProcessor):
    """This serves the older runner, which vLLM 0.32 uses where there is no Triton."""

    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, request: Any) -> Any:
        size = size_of(request)

        def process(prompt: list[int], written: list[int], logits: Tensor) -> Tensor:
            tokens = torch.tensor([prompt + written], device=logits.device)
            length, sizes = tokens.new_tensor([[tokens.shape[1]]]), tokens.new_tensor([[size]])
            ban_repeats(logits[None], tokens, length, sizes, size)
            return logits

        return process if size else None


class NoRepeatNGram(LogitsProcessor, AdapterLogitsProcessor):
    """Each runner accepts only its own base class, and is recognised by its arguments."""

    def __new__(cls, *arguments: Any) -> Any:
        return (_ForWholeBatches if len(arguments) == 2 else _ForSingleRequests)(*arguments)

    @classmethod
    def validate_params(cls, request: Any) -> None:
        size_of(request)
