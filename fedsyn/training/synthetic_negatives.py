"""Synthetic negatives for the classes that a client lacks, since one class teaches nothing."""

from collections.abc import Sequence

import numpy as np

from fedsyn.data.examples import Examples, Text


def fill_missing_classes(
    own: Examples, texts: Sequence[Text], classes: int, random: np.random.Generator
) -> Examples:
    """Add at most as many of `texts` as it has rows, labelled so as to balance its classes."""
    counts = np.bincount(own.labels, minlength=classes)
    lacking = np.repeat(np.arange(classes), counts.max() - counts)
    labels = random.permutation(lacking)[: len(own)]
    rows = np.resize(random.permutation(len(texts)), len(labels)).tolist()
    return Examples(own.texts + [texts[row] for row in rows], np.concatenate([own.labels, labels]))
