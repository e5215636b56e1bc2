"""Texts tokenized once and stored without padding; a batch is padded on the right."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsyn.data.examples import Text

# The tokenizer returns Python lists, which take many times the memory of the arrays kept.
TEXTS_PER_CALL = 4096
KEEPS_TAIL = "fedsyn_keeps_tail"  # As a tokenizer argument, it is saved with the tokenizer.


class Inputs(Protocol):
    """A data set's rows, encoded for a model."""

    @property
    def lengths(self) -> np.ndarray: ...
    def __len__(self) -> int: ...
    def batch(self, rows: np.ndarray) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Tokens:
    columns: dict[str, np.ndarray]  # Each holds the token or segment ids of all texts, end to end.
    starts: np.ndarray
    lengths: np.ndarray
    pad_id: int

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, rows: np.ndarray) -> dict[str, Tensor]:
        lengths = self.lengths[rows, None]
        offsets = np.arange(lengths.max())
        real = offsets < lengths
        places = np.where(real, self.starts[rows, None] + offsets, 0)
        arrays = {"attention_mask": real}
        for name, column in self.columns.items():
            arrays[name] = np.where(real, column[places], self.pad_id if name == "input_ids" else 0)
        return {name: torch.from_numpy(array).long() for name, array in arrays.items()}

    def longest_first(self, tokens_per_batch: int) -> Iterator[np.ndarray]:
        """Yield batches of rows of similar length, with about `tokens_per_batch` tokens."""
        rows = np.argsort(-self.lengths, kind="stable")
        while len(rows):
            size = max(1, tokens_per_batch // usual_width(int(self.lengths[rows[0]])))
            yield rows[:size]
            rows = rows[size:]


def usual_width(length: int) -> int:
    """Round up to three significant bits, since a CPU compiles a kernel for each shape."""
    step = 1 << max(length.bit_length() - 3, 0)
    return -(-length // step) * step


def tokenize(tokenizer: Any, texts: Sequence[Text]) -> Tokens:
    pieces: dict[str, list[np.ndarray]] = {}
    lengths: list[int] = []
    keeps_tail, most = tokenizer.init_kwargs.get(KEEPS_TAIL), tokenizer.model_max_length
    for start in range(0, len(texts), TEXTS_PER_CALL):
        sentences = map(list, zip(*texts[start : start + TEXTS_PER_CALL], strict=True))
        encoded = tokenizer(
            *sentences, truncation=not keeps_tail, return_attention_mask=False, verbose=False
        )
        if keeps_tail:
            encoded = {name: [_ends(row, most) for row in rows] for name, rows in encoded.items()}
        lengths += map(len, encoded["input_ids"])
        for name, rows in encoded.items():
            pieces.setdefault(name, []).append(np.fromiter(chain.from_iterable(rows), np.int32))
    sizes = np.array(lengths, dtype=np.int64)
    return Tokens(
        columns={name: np.concatenate(arrays) for name, arrays in pieces.items()},
        starts=sizes.cumsum() - sizes,
        lengths=sizes,
        pad_id=tokenizer.pad_token_id,
    )


def _ends(ids: list[int], most: int) -> list[int]:
    return ids if len(ids) <= most else ids[: most - most // 2] + ids[-(most // 2) :]
