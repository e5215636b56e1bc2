"""Stand-ins for the labels that a client lacks: without a contrast, its rows teach it nothing."""

from collections.abc import Sequence

import numpy as np

from fedsyn.data.examples import Examples, Text


def fill_missing_classes(
    own: Examples, texts: Sequence[Text], classes: int, random: np.random.Generator
) -> Examples:
    """Its rows, and at most as many of `texts`, labelled so as to even out its labels."""
    counts = np.bincount(own.labels, minlength=classes)
    lacking = np.repeat(np.arange(classes), counts.max() - counts)
    labels = random.permutation(lacking)[: len(own)]
    rows = np.resize(random.permutation(len(texts)), len(labels)).tolist()
    return Examples(own.texts + [texts[row] for row in rows], np.concatenate([own.labels, labels]))
