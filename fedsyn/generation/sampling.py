"""The next-token distribution of transformers' `generate`, computed on the top k tokens only."""

import torch
from torch import Tensor

from fedsyn.config.schema import GeneratorConfig

PADDING = -1


def candidates(
    logits: Tensor, history: Tensor, settings: GeneratorConfig, negative: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each row's possible next tokens, likeliest first, and their probabilities.

    `logits` [rows, vocabulary] is overwritten. `history` [rows, length] is the prompt and all
    that followed, padded on the left with PADDING.

    Guidance (Sanchez et al., 2023) moves away from the logits of a `negative` prompt. It only
    reweights the top k, since it would otherwise favour tokens that are unlikely under both.
    """
    _ban_repeats(logits, history, settings.no_repeat_ngram_size)
    vocabulary = logits.shape[1]
    best, tokens = logits.topk(min(settings.top_k or vocabulary, vocabulary))
    if negative is not None:
        guided = best + settings.guidance * (best - negative.gather(1, tokens).nan_to_num(neginf=0))
        best, order = guided.sort(descending=True, stable=True)
        tokens = tokens.gather(1, order)
    probabilities = (best / settings.temperature).softmax(-1)
    if settings.top_p < 1:
        mass_before = probabilities.cumsum(-1) - probabilities
        probabilities = probabilities.masked_fill(mass_before >= settings.top_p, 0)
    return tokens, probabilities / probabilities.sum(-1, keepdim=True)


def draw(tokens: Tensor, probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Sample by inverse CDF, so that a row's text does not depend on the rest of its batch."""
    cumulative = probabilities.cumsum(-1)
    chosen = (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(-1, keepdim=True)
    return tokens.gather(1, chosen)[:, 0]


def _ban_repeats(logits: Tensor, history: Tensor, size: int) -> None:
    length = history.shape[1]
    if not 0 < size <= length:
        return
    ngrams = history.unfold(1, size, 1)
    would_repeat = (ngrams[..., :-1] == history[:, None, length - size + 1 :]).all(-1)
    rows, starts = (would_repeat & (ngrams[..., 0] != PADDING)).nonzero(as_tuple=True)
    logits[rows, ngrams[rows, starts, -1]] = -torch.inf
