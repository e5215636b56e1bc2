"""Holding rows out, and subsampling them. A person's rows stay together."""

import numpy as np

from fedsyn.data.examples import Examples
from fedsyn.data.units import unit_labels
from fedsyn.utils.errors import InputError
from fedsyn.utils.seeds import random_stream
from fedsyn.utils.words import split_words

SENTENCE_WORDS = 12  # a row this long is taken for a sentence
SHARED_WORDS = 6  # rows that share an n-gram this long come from one sentence


def stratified_split(
    examples: Examples, fraction: float, seed: int, key: str = "test"
) -> tuple[Examples, Examples]:
    """Hold out `fraction` of each class's units, but at least one of them and never all."""
    random = random_stream(seed, "split" if key == "test" else key)
    labels, unit_of_row = unit_labels(examples)
    held_out = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        units = random.permutation(np.flatnonzero(labels == label))
        held_out[units[: min(max(1, round(fraction * len(units))), len(units) - 1)]] = True
    held_out = held_out[unit_of_row]
    if not held_out.any():
        raise InputError(
            "No label has two rows (or persons), so none can be held out; add rows or set "
            f"data.{key}."
        )
    return examples.take(np.flatnonzero(~held_out)), examples.take(np.flatnonzero(held_out))


def split_phrases(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    """Hold out `fraction` of the sentences, and drop the training rows that overlap them.

    Where rows are phrases of one another, as in SST-2, a plain split would reward memorization.
    """
    words = [split_words(" ".join(text)) for text in examples.texts]
    sentences = np.flatnonzero([len(row) >= SENTENCE_WORDS for row in words])
    held_out = random_stream(seed, "validation").permutation(sentences)
    held_out = np.sort(held_out[: round(fraction * len(sentences))])
    lengths = range(1, SHARED_WORDS + 1)
    seen = {ngram for row in held_out for n in lengths for ngram in _ngrams(words[row], n)}
    kept = [
        row
        for row, own in enumerate(words)
        if seen.isdisjoint(_ngrams(own, min(len(own), SHARED_WORDS)))
    ]
    if not (kept and len(held_out)):
        return stratified_split(examples, fraction, seed, "validation")
    return examples.take(kept), examples.take(held_out)


def subsample(examples: Examples, limit: int | None, seed: int) -> Examples:
    if limit is None or limit >= len(examples):
        return examples
    _, unit_of_row = unit_labels(examples)
    sizes = np.bincount(unit_of_row)
    order = random_stream(seed, "limit").permutation(len(sizes))
    kept = order[: max(1, np.count_nonzero(sizes[order].cumsum() <= limit))]
    return examples.take(np.flatnonzero(np.isin(unit_of_row, kept)))


def _ngrams(words: list[str], length: int) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + length]) for start in range(len(words) - length + 1)]
