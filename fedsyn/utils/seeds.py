"""Random streams named by their purpose, so that no choice depends on the order of the others."""

import hashlib

import numpy as np


def derive_seed(*path: int | str) -> int:
    """Derive a 63-bit seed from a path such as (run seed, "train", client, round)."""
    digest = hashlib.sha256("/".join(map(str, path)).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def random_stream(*path: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*path))
