"""Sampling a batch of continuations from a causal language model."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from fedsyn.config.schema import GeneratorConfig
from fedsyn.generation.attention import attends_by_group
from fedsyn.generation.prefix_tree import additive_mask, build_trees
from fedsyn.generation.sampling import PADDING, candidates, draw
from fedsyn.utils.errors import RunError

ROWS_PER_CHUNK = 2  # On a CPU, the logsumexp of more rows would not stay in its cache.


@torch.inference_mode()
def decode(
    model: Any,
    prompts: Sequence[list[int]],
    uniforms: Tensor,
    ends_text: Tensor,
    settings: GeneratorConfig,
    advance: Callable[[int], None] = lambda texts: None,
    negatives: Sequence[list[int]] = (),
    bias: Tensor | None = None,
) -> list[tuple[list[int], float]]:
    """Return each prompt's sampled tokens and their log-probability under the model.

    `uniforms` [prompts, max new tokens] is all the randomness. `ends_text` [vocabulary] marks the
    tokens after which a row stops. For guidance, each prompt has one of `negatives`, which gets a
    row of its own and is fed the same tokens. `bias` [prompts, vocabulary] is added to the logits
    that are sampled from.
    """
    texts, prompts = len(prompts), [*prompts, *negatives]
    device, steps = model.device, uniforms.shape[1]
    width = max(map(len, prompts))
    history = torch.tensor([[PADDING] * (width - len(p)) + p for p in prompts], device=device)
    logits, layers = _prefill(model, prompts, steps)
    cache = Cache(layers=layers)
    more = {"reserved": [layer.reserved for layer in layers]} if attends_by_group(model) else {}

    uniforms = uniforms.to(device)
    rows = torch.arange(len(prompts), device=device)  # These rows are unfinished.
    sampled = torch.full((len(prompts), steps), PADDING, device=device)
    log_probs = torch.zeros(len(prompts), device=device)
    reported = 0
    for step in range(steps):
        chunks = logits.split(ROWS_PER_CHUNK if logits.is_cpu else len(logits))
        log_totals = torch.cat([few.logsumexp(-1) for few in chunks])
        if not log_totals.isfinite().all():
            raise RunError("The generator's logits are not finite: lower generator.learning-rate.")
        if step < settings.min_new_tokens:
            logits.masked_fill_(ends_text, -torch.inf)
        # A negative prompt gets its text's bias, so that guidance does not amplify it.
        biased = logits if bias is None else logits + bias[rows % texts]
        if negatives:
            tokens = _draw_guided(biased, history, rows, uniforms[:, step], settings)
        else:
            tokens = draw(*candidates(biased, history, settings), uniforms[rows, step])
        sampled[rows, step] = tokens
        log_probs[rows] += logits.gather(1, tokens[:, None])[:, 0] - log_totals
        history = torch.cat([history, tokens[:, None]], dim=1)

        finished = ends_text[tokens] | (step == steps - 1)
        live = len(rows) - int(finished.sum())
        # Unfinished texts count in part, or progress would stand still for most of a batch.
        progress = (len(prompts) - live + live * (step + 1) // steps) * texts // len(prompts)
        advance(progress - reported)
        reported = progress
        if not live:
            break
        if live < len(rows):
            kept = _fill_gaps(finished, layers)
            rows, history = rows[kept], history[kept]

        real = history != PADDING
        output = model(
            input_ids=history[:, -1:],
            position_ids=real.sum(1, keepdim=True) - 1,
            attention_mask=additive_mask(real[:, None, None], model.dtype),
            cache=cache,
            use_cache=True,
            **more,
        )
        logits = output.logits[:, 0].float()
    written = [[token for token in row if token != PADDING] for row in sampled.tolist()]
    return list(zip(written, log_probs.tolist(), strict=True))[:texts]


def _draw_guided(
    logits: Tensor, history: Tensor, rows: Tensor, uniforms: Tensor, settings: GeneratorConfig
) -> Tensor:
    """Draw one token for each text and its negative prompt, whose rows end together."""
    own, negative = rows.argsort().chunk(2)
    found = candidates(logits[own], history[own], settings, logits[negative])
    tokens = torch.empty_like(rows)
    tokens[own] = tokens[negative] = draw(*found, uniforms[rows[own]])
    return tokens


class _PreallocatedLayer(DynamicLayer):
    """A layer's KV cache, allocated once. `DynamicLayer` copies its cache at every step."""

    def __init__(self, like: Any, rows: int, length: int, room: int, transposed: bool) -> None:
        super().__init__()
        self.lazy_initialization(like.keys, like.values)
        self.reserved = [
            states.new_empty(rows, states.shape[1], length + room, states.shape[3])
            for states in (like.keys, like.values)
        ]
        if transposed:  # The keys' empty places are then read too, so they must hold numbers.
            self.reserved[0] = like.keys.new_zeros(self.reserved[0].mT.shape).mT
        self.length = length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + keys.shape[2]
        for reserved, states in zip(self.reserved, (keys, values), strict=True):
            reserved[: len(states), :, start : self.length] = states
        self.keys, self.values = (r[: len(keys), :, : self.length] for r in self.reserved)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.length


def _prefill(
    model: Any, prompts: Sequence[list[int]], room: int
) -> tuple[Tensor, list[_PreallocatedLayer]]:
    """Return the first token's logits and a KV cache with one right-aligned row per prompt."""
    width = max(map(len, prompts))
    layers: list[_PreallocatedLayer] = []
    first_logits: dict[int, Tensor] = {}
    for rows, tree in build_trees(prompts, model.device):
        # Padding repeats the first node, which the mask then hides.
        padded = [[0] * (width - len(path)) + path for path in tree.paths]
        nodes = torch.tensor(padded, device=model.device)
        ends, end_of_row = nodes[:, -1].unique(return_inverse=True)
        cache = DynamicCache()
        inputs = tree.inputs(model.device, model.dtype)
        logits = model(**inputs, cache=cache, use_cache=True, logits_to_keep=ends).logits[0]
        first_logits.update(zip(rows, logits[end_of_row], strict=True))
        computed: list[Any] = cache.layers
        layers = layers or [
            _PreallocatedLayer(own, len(prompts), width, room, attends_by_group(model))
            for own in computed
        ]
        for layer, source in zip(layers, computed, strict=True):
            for reserved, states in zip(layer.reserved, (source.keys, source.values), strict=True):
                reserved[rows, :, :width] = states[0][:, nodes].transpose(0, 1)
    return torch.stack([first_logits[row] for row in range(len(prompts))]).float(), layers


def _fill_gaps(finished: Tensor, layers: Sequence[_PreallocatedLayer]) -> Tensor:
    """Drop finished rows by moving the last live ones into their places; return the new order."""
    live = int((~finished).sum())
    gaps = finished[:live].nonzero()[:, 0]
    moved = (~finished[live:]).nonzero()[:, 0] + live
    for layer in layers:
        for reserved in layer.reserved:
            reserved[gaps, :, : layer.length] = reserved[moved, :, : layer.length]
    order = torch.arange(live, device=finished.device)
    order[gaps] = moved
    return order
