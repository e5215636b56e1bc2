"""Run in vLLM's environment. Its newer runner needs a GPU, but its loader and types do not."""

import random
from types import SimpleNamespace

import numpy as np
import torch
from transformers import NoRepeatNGramLogitsProcessor
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import (
    LogitsContext,
    build_custom_logits_processors,
)

SLOTS, LENGTH, VOCABULARY = 8, 24, 5

torch.manual_seed(0)
rng = random.Random(0)
tokens = torch.zeros(SLOTS, LENGTH, dtype=torch.int32)
requests = SimpleNamespace(
    device=tokens.device,
    max_num_reqs=SLOTS,
    vocab_size=VOCABULARY,
    all_token_ids=SimpleNamespace(gpu=tokens),
    **dict.fromkeys(["prompt_len", "prefill_len", "total_len"]),
)
config = SimpleNamespace(speculative_config=None)
(plugin,) = build_custom_logits_processors(config, requests, False, ["fedsyn_ngram:NoRepeatNGram"])

bans = 0
for _ in range(300):
    tokens.random_(VOCABULARY)  # Earlier requests leave tokens beyond a request's length.
    slots = rng.sample(range(SLOTS), rng.randint(1, SLOTS))
    sizes, lengths = [rng.randint(0, 4) for _ in slots], [rng.randint(1, LENGTH) for _ in slots]
    logits = torch.randn(len(slots), VOCABULARY)
    expected = logits.clone()
    for row, (slot, size, length) in enumerate(zip(slots, sizes, lengths, strict=True)):
        plugin.add_request(slot, SamplingParams(extra_args={"no_repeat_ngram_size": size}))
        if size:
            history = tokens[None, slot, :length].long()
            expected[row] = NoRepeatNGramLogitsProcessor(size)(history, logits[None, row])[0]
    mapping, positions = torch.tensor(slots, dtype=torch.int32), torch.tensor(lengths) - 1
    batch = LogitsContext(
        expanded_idx_mapping=mapping,
        idx_mapping=mapping,
        idx_mapping_np=np.array(slots),
        expanded_local_pos=torch.zeros_like(mapping),
        input_ids=tokens[slots, positions],
        pos=positions,
        seq_lens_upper_bound_np=np.array(lengths),
    )
    plugin.apply_staged_writes()
    assert torch.equal(plugin.apply(logits, batch), expected)
    bans += expected.isinf().sum().item()
assert bans > 500
