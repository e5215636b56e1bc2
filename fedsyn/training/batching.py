"""Random batches of texts of like length, so that little of a batch is padding."""

import numpy as np

# Sorting within pools, not the whole set, keeps a batch's members different from epoch to epoch.
BATCHES_PER_POOL = 50


def batches_by_length(
    lengths: np.ndarray, batch_size: int, random: np.random.Generator
) -> list[np.ndarray]:
    """One epoch: every row exactly once, in ceil(rows / batch_size) batches."""
    batches = []
    for pool in _split(random.permutation(len(lengths)), batch_size * BATCHES_PER_POOL):
        batches += _split(pool[np.argsort(lengths[pool], kind="stable")], batch_size)
    return [batches[index] for index in random.permutation(len(batches))]


def _split(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
