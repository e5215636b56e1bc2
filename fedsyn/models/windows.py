"""How a long text is cut into windows, and how their outputs are pooled into one example."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

OWNERS = "owners"  # A batch with windows has each one's row under this key.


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
