"""Cheaper updates of the embedding matrix, which take most of a small model's step on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedsyn.models.encoders import is_encoder
from fedsyn.models.tokens import Inputs, Tokens, windows_of

MOMENTS = ("exp_avg", "exp_avg_sq")


@contextmanager
def reusing_gradient(network: Any) -> Iterator[Callable[[], None]]:
    """Yield what clears the gradients before a step.

    A sparse gradient added into one dense buffer gives the same numbers as a new dense one.
    """
    table, parameters = _embedding_matrix(network), list(network.parameters())
    buffer = torch.empty_like(table.weight) if table else None

    def clear() -> None:
        for parameter in parameters:
            parameter.grad = None
        if table and buffer is not None:
            table.weight.grad, table.sparse = buffer.zero_(), True

    try:
        yield clear
    finally:
        if table:
            table.sparse = False
        network.zero_grad()


@contextmanager
def only_words_in(tokens: Inputs, network: Any, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Shrink the embedding matrix, for a while, to the words that these texts can change.

    AdamW does nothing to a row without gradient or moments but shrink it. One more row, of ones,
    measures by how much, so the result is that of training the whole table.
    """
    tokens = windows_of(tokens)
    table = _embedding_matrix(network) if is_encoder(network) else None  # others may add ids
    if not (table and isinstance(tokens, Tokens) and isinstance(optimizer, torch.optim.AdamW)):
        yield
        return
    whole, padding, state = table.weight, table.padding_idx, optimizer.state[table.weight]
    is_live = state["exp_avg_sq"].any(1) if state else torch.zeros(len(whole), dtype=torch.bool)
    is_live[torch.from_numpy(tokens.columns["input_ids"]).unique()] = True
    is_live[[tokens.pad_id, padding or 0]] = True
    places = is_live.cumsum(0) - 1

    def cut(rows: Tensor, filler: float) -> Tensor:
        return torch.cat([rows[is_live], torch.full_like(rows[:1], filler)])

    def restored(rows: Tensor, rest: Tensor) -> Tensor:
        return rest.index_put_((is_live,), rows[:-1])

    _put_in(nn.Parameter(cut(whole.data, 1.0)), table, optimizer)
    table.padding_idx = None if padding is None else int(places[padding])
    state.update({name: cut(state[name], 0.0) for name in MOMENTS if name in state})
    hook = table.register_forward_pre_hook(lambda _, ids: places[ids[0]])
    try:
        yield
    finally:
        hook.remove()
        restored(table.weight.data, whole.data.mul_(table.weight.data[-1]))
        _put_in(whole, table, optimizer)
        table.padding_idx = padding
        state.update(
            {n: restored(state[n], torch.zeros_like(whole)) for n in MOMENTS if n in state}
        )


def _put_in(weight: Tensor, table: nn.Embedding, optimizer: torch.optim.Optimizer) -> None:
    """A parameter cannot simply be resized: any graph that still holds it remembers its shape."""
    for group in optimizer.param_groups:
        group["params"][:] = [weight if p is table.weight else p for p in group["params"]]
    optimizer.state[weight] = optimizer.state.pop(table.weight)
    table.weight = weight


def _embedding_matrix(network: Any) -> nn.Embedding | None:
    """Return it if it trains on a CPU, and is not tied to another layer."""
    table = getattr(network, "get_input_embeddings", lambda: None)()
    if not (type(table) is nn.Embedding and table.weight.is_cpu and table.weight.requires_grad):
        return None
    uses = sum(p is table.weight for _, p in network.named_parameters(remove_duplicate=False))
    return table if uses == 1 else None
