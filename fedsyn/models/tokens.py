"""Texts tokenized once and stored without padding; a batch is padded on the right."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fedsyn.data.examples import Text
from fedsyn.models.windows import OWNERS, Pooling, cut

MAX_TOKENS = 2**16  # A text is read up to here, which is about a hundred pages.
# The tokenizer returns Python lists, which take many times the memory of the arrays kept.
TEXTS_PER_CALL, CHARACTERS_PER_CALL = 4096, 2**20
# As tokenizer arguments, these are saved with it. A tokenizer with neither keeps a text's head.
KEEPS_ALL, KEEPS_TAIL = "fedsyn_keeps_all", "fedsyn_keeps_tail"
POOLS_AT_END = "fedsyn_pools_at_end"  # T5 and BART find a text's end by its end-of-text token.
SPARE_TOKENS = 256  # Cutting a text within a word changes fewer of its last tokens than this.


class Inputs(Protocol):
    """A data set's rows, encoded for a model."""

    @property
    def lengths(self) -> np.ndarray: ...
    def __len__(self) -> int: ...
    def batch(self, rows: np.ndarray) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Tokens:
    """Rows that each take one pass of a model: texts that fit, or the windows of longer ones."""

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


@dataclass(frozen=True)
class Documents:
    """Rows of which some have several windows."""

    windows: Tokens  # in the order of their rows
    counts: np.ndarray  # of each row's windows

    def __len__(self) -> int:
        return len(self.counts)

    @cached_property
    def firsts(self) -> np.ndarray:
        return self.counts.cumsum() - self.counts

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.add.reduceat(self.windows.lengths, self.firsts)

    def batch(self, rows: np.ndarray) -> dict[str, Tensor]:
        counts = self.counts[rows]
        owners = np.arange(len(counts)).repeat(counts)
        shifts = self.firsts[rows] - (counts.cumsum() - counts)
        batch = self.windows.batch(np.arange(len(owners)) + shifts[owners])
        return batch | {OWNERS: torch.from_numpy(owners)} if counts.max() > 1 else batch

    def pool(self, pooling: Pooling, values: Tensor) -> Tensor:
        """Turn the values of all windows into those of all rows."""
        owners = np.arange(len(self)).repeat(self.counts)
        return pooling(values, torch.from_numpy(self.windows.lengths), torch.from_numpy(owners))


def window_counts(inputs: Inputs) -> np.ndarray:
    return inputs.counts if isinstance(inputs, Documents) else np.ones(len(inputs), np.int64)


def windows_of(inputs: Inputs) -> Inputs:
    return inputs.windows if isinstance(inputs, Documents) else inputs


def longest_first(lengths: np.ndarray, tokens_per_batch: int) -> Iterator[np.ndarray]:
    """Yield batches of rows of similar length, with about `tokens_per_batch` tokens."""
    rows = np.argsort(-lengths, kind="stable")
    while len(rows):
        size = max(1, tokens_per_batch // usual_width(int(lengths[rows[0]])))
        yield rows[:size]
        rows = rows[size:]


def usual_width(length: int) -> int:
    """Round up to three significant bits, since a CPU compiles a kernel for each shape."""
    step = 1 << max(length.bit_length() - 3, 0)
    return -(-length // step) * step


def set_keep(tokenizer: Any, keep: str) -> None:
    """Make `tokenize` follow `data.keep`."""
    tokenizer.init_kwargs |= {KEEPS_ALL: keep == "all", KEEPS_TAIL: keep == "head-and-tail"}


def tokenize(tokenizer: Any, texts: Sequence[Text], prompt: str = "") -> Tokens | Documents:
    """The texts begin with `prompt`, which each of their windows repeats."""
    pieces: dict[str, list[np.ndarray]] = {}
    lengths: list[int] = []
    counts: list[int] = []
    for some in in_calls(texts):
        encoded, own_counts = _encode(tokenizer, some, prompt)
        counts += own_counts
        lengths += map(len, encoded["input_ids"])
        for name, rows in encoded.items():
            pieces.setdefault(name, []).append(np.fromiter(chain.from_iterable(rows), np.int32))
    sizes = np.array(lengths, dtype=np.int64)
    windows = Tokens(
        columns={name: np.concatenate(arrays) for name, arrays in pieces.items()},
        starts=sizes.cumsum() - sizes,
        lengths=sizes,
        pad_id=tokenizer.pad_token_id,
    )
    return windows if len(windows) == len(counts) else Documents(windows, np.array(counts))


def in_calls(texts: Iterable[Text]) -> Iterator[list[Text]]:
    """Yield as many texts at a time as a tokenizer can take in little memory."""
    some: list[Text] = []
    characters = 0
    for text in texts:
        some.append(text)
        characters += sum(map(len, text))
        if len(some) == TEXTS_PER_CALL or characters >= CHARACTERS_PER_CALL:
            yield some
            some, characters = [], 0
    if some:
        yield some


def head_of(tokenizer: Any, text: str, tokens: int) -> str:
    """Return a start of `text` that has the same first `tokens` tokens."""
    size = 8 * (tokens + SPARE_TOKENS)
    while 2 * size < len(text):
        if len(tokenizer.encode(text[:size], verbose=False)) > tokens + SPARE_TOKENS:
            return text[:size]
        size *= 4
    return text


def _encode(
    tokenizer: Any, texts: list[Text], prompt: str
) -> tuple[dict[str, list[list[int]]], list[int]]:
    """Return the windows' ids, and each text's number of windows."""
    keeps_all, keeps_tail = map(tokenizer.init_kwargs.get, (KEEPS_ALL, KEEPS_TAIL))
    most, truncates = tokenizer.model_max_length, not (keeps_all or keeps_tail)
    sentences = [list(side) for side in zip(*texts, strict=True)]
    # How a pair is truncated depends on the whole length of both its texts.
    if truncates and len(sentences) == 1 and tokenizer.truncation_side == "right":
        sentences = [[head_of(tokenizer, text, most) for text in sentences[0]]]
    encoded = tokenizer(
        *sentences,
        truncation=truncates,
        return_attention_mask=False,
        return_special_tokens_mask=True,
        verbose=False,
    )
    masks = encoded.pop("special_tokens_mask")
    _make_readable(tokenizer, encoded, masks)
    if not keeps_all:
        kept = {name: [_ends(row, most) for row in rows] for name, rows in encoded.items()}
        return kept, [1] * len(texts)

    repeated = len(tokenizer.encode(prompt.rstrip(), add_special_tokens=False)) if prompt else 0
    windows: dict[str, list[list[int]]] = {name: [] for name in encoded}
    counts = []
    for row, mask in enumerate(masks):
        places = cut(np.array(mask), most, repeated, MAX_TOKENS) if len(mask) > most else []
        counts.append(len(places) or 1)
        for name, own in windows.items():
            ids = encoded[name][row]
            own += [[ids[place] for place in window.tolist()] for window in places] or [ids]
    return windows, counts


def _make_readable(tokenizer: Any, encoded: Any, masks: list[list[int]]) -> None:
    """Mend the rows that would fail, or whose result would depend on the others in their batch."""
    end = tokenizer.eos_token_id if tokenizer.init_kwargs.get(POOLS_AT_END) else None
    for row, (ids, mask) in enumerate(zip(encoded["input_ids"], masks, strict=True)):
        if not ids:  # GPT-2's tokenizer adds no token to an empty text.
            for name, rows in encoded.items():
                rows[row].append(tokenizer.pad_token_id if name == "input_ids" else 0)
        elif end is not None:  # SentencePiece finds "</s>" in a text even if told to split it.
            pairs = zip(ids, mask, strict=True)
            ids[:] = [tokenizer.unk_token_id if id == end and not own else id for id, own in pairs]


def _ends(ids: list[int], most: int) -> list[int]:
    return ids if len(ids) <= most else ids[: most - most // 2] + ids[-(most // 2) :]
