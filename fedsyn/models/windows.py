"""How a long text is cut into windows, and how their outputs are pooled into one example."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fedsyn.runtime.arithmetic import to_device

OWNERS = "owners"  # A batch with windows has each one's row under this key.

Pooling = Callable[[Tensor, Tensor, Tensor], Tensor]


def cut(is_special: np.ndarray, most: int, prompt: int, limit: int) -> list[np.ndarray]:
    """Return each window's positions in an encoded text or pair, of which `most` fit a window.

    Every window has the special tokens and the first `prompt` others. The shorter text of a pair
    is in every window too, if it takes at most half of the room. Otherwise both are cut in step.
    No text is read beyond `limit` tokens.
    """
    fixed, body = np.flatnonzero(is_special), np.flatnonzero(is_special == 0)
    prompt = min(prompt, (most - len(fixed)) // 2)
    fixed, body = np.append(fixed, body[:prompt]), body[prompt:]
    sides = [side[:limit] for side in np.split(body, np.flatnonzero(np.diff(body) > 1) + 1)]
    sides.sort(key=len)
    if len(sides) > 1 and len(sides[0]) <= (most - len(fixed)) // 2:
        fixed = np.append(fixed, sides.pop(0))
    # Where two texts are cut, both parts may be rounded up.
    room = max(most - len(fixed) - (len(sides) - 1), 1)
    count = max(-(-sum(map(len, sides)) // room), 1)
    parts = zip(*(np.array_split(side, count) for side in sides), strict=True)
    return [np.sort(np.concatenate([fixed, *own])) for own in parts]


def pooled(values: Tensor, lengths: Tensor, owners: Tensor) -> Tensor:
    """Average [windows, width] to [rows, width], weighted by the windows' lengths in tokens.

    `owners` is sorted. A row of one window keeps its values exactly.
    """
    counts = owners.bincount()
    shares = lengths / lengths.new_zeros(len(counts)).index_add(0, owners, lengths)[owners]
    # Unlike `index_add`, this adds in a fixed order on a GPU too.
    weighted = values * shares.to(values)[:, None]
    return torch.segment_reduce(weighted, "sum", lengths=counts.to(values.device))


def pooled_embeddings(vectors: Tensor, lengths: Tensor, owners: Tensor) -> Tensor:
    """Pool vectors of unit length to vectors of unit length."""
    means, is_whole = pooled(vectors, lengths, owners), owners.bincount() == 1
    return torch.where(is_whole.to(means.device)[:, None], means, F.normalize(means, dim=-1))


def over_windows(
    run: Callable[[dict[str, Tensor]], Sequence[Tensor]],
    batch: dict[str, Tensor],
    device: torch.device,
    most_windows: int | None,
    pooling: Pooling = pooled,
) -> Sequence[Tensor]:
    """Run a model on a batch, and pool each of its outputs to one entry for each row.

    A row's loss needs all its windows at once. So that memory stays bounded, more than
    `most_windows` run in parts, which keep no activations and run again in the backward pass.
    """
    if OWNERS not in batch:
        return run(batch)
    owners, lengths = batch[OWNERS], batch["attention_mask"].sum(1)
    # A checkpoint repeats the dropout masks only on the devices where its arguments are.
    inputs = {name: to_device(ids, device) for name, ids in batch.items() if name != OWNERS}
    if most_windows is None or len(owners) <= most_windows:
        return [pooling(values, lengths, owners) for values in run(inputs)]
    parts = []
    for start in range(0, len(owners), most_windows):
        part = {name: ids[start : start + most_windows] for name, ids in inputs.items()}
        parts.append(checkpoint(run, part, use_reentrant=False))
    return [pooling(torch.cat(values), lengths, owners) for values in zip(*parts, strict=True)]


def passes(rows: np.ndarray, counts: np.ndarray, most_windows: int) -> Iterator[np.ndarray]:
    """Split rows of `counts` windows into runs of `most_windows`, unless one alone has more."""
    ends, start = counts.cumsum(), 0
    while start < len(rows):
        room = ends[start] - counts[start] + most_windows
        stop = max(int(np.searchsorted(ends, room, side="right")), start + 1)
        yield rows[start:stop]
        start = stop
