"""Robust means of the clients' weights or logits.

Each rule withstands a fifth of the replies, rounded up, whatever sizes their senders claim.
Unlike a plain mean, it holds all the replies in memory at once.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedsyn.training.averaging import Weights, weighted_sum

ENTRIES_AT_ONCE = 2**20

Rule = Callable[[Sequence[Weights], Tensor], Weights]


def robust_mean(rule: str, replies: Sequence[Weights], sizes: Sequence[int]) -> Weights:
    return RULES[rule](replies, truncated(sizes)) if replies else {}


def tolerated(count: int) -> int:
    """Return how many of that many replies may be bad. Of two, neither can be outvoted."""
    return min(math.ceil(count / 5), (count - 1) // 2)


def truncated(sizes: Sequence[int]) -> Tensor:
    """Cap the sizes so that the bad replies neither set the cap nor hold half of the total."""
    own, bad = torch.tensor(sizes), tolerated(len(sizes))
    caps = sorted(sizes, reverse=True)[bad:]
    return own.clamp(max=next(cap for cap in caps if 2 * bad * cap < own.clamp(max=cap).sum()))


def median(replies: Sequence[Weights], sizes: Tensor) -> Weights:
    """The weighted median of each coordinate (Yin et al., 2018)."""

    def middle(values: Tensor, weights: Tensor) -> Tensor:
        twice, total = 2 * weights.cumsum(1), sizes.sum()
        places = torch.stack([(twice < total).sum(1), (twice <= total).sum(1)], 1)
        return values.gather(1, places).mean(1)

    return _by_coordinate(middle, replies, sizes)


def trimmed_mean(replies: Sequence[Weights], sizes: Tensor) -> Weights:
    """The weighted mean of each coordinate without its extremes (Yin et al., 2018)."""
    bad = tolerated(len(replies))
    kept = slice(bad, len(replies) - bad)

    def inner_mean(values: Tensor, weights: Tensor) -> Tensor:
        return (values[:, kept].double() * weights[:, kept]).sum(1) / weights[:, kept].sum(1)

    return _by_coordinate(inner_mean, replies, sizes)


def clipped_mean(replies: Sequence[Weights], sizes: Tensor) -> Weights:
    """The weighted mean, after the farthest replies are clipped to the distance of the next.

    Distances are from the median, as clipping around the last model would shorten every step.
    """
    centre = median(replies, sizes)
    distances = [distance(reply, centre) for reply in replies]
    radius = sorted(distances, reverse=True)[tolerated(len(replies))]
    shares = [
        share * (radius / own if own > radius else 1)
        for share, own in zip((sizes.double() / sizes.sum()).tolist(), distances, strict=True)
    ]
    return weighted_sum([*zip(shares, replies, strict=True), (1 - sum(shares), centre)])


def distance(reply: Weights, centre: Weights) -> float:
    """The Euclidean distance over the tensors of `centre`."""
    return math.hypot(*(torch.dist(reply[name], own).item() for name, own in centre.items()))


def _by_coordinate(
    reduce: Callable[[Tensor, Tensor], Tensor], replies: Sequence[Weights], sizes: Tensor
) -> Weights:
    """`reduce` takes sorted values and their weights, both [coordinates, replies]."""
    result, step = {}, max(ENTRIES_AT_ONCE // len(replies), 1)
    for name, like in replies[0].items():
        parts = zip(*(reply[name].flatten().split(step) for reply in replies), strict=True)
        ordered = (torch.stack(part, 1).sort(dim=1, stable=True) for part in parts)
        reduced = [reduce(values, sizes[order]).to(like.dtype) for values, order in ordered]
        result[name] = torch.cat(reduced).view(like.shape)
    return result


RULES: dict[str, Rule] = {
    "median": median,
    "trimmed-mean": trimmed_mean,
    "norm-clipping": clipped_mean,
}
