"""Private rows that are also among a run's public rows, where no ε could cover them."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedsyn.data.examples import Examples, Text
from fedsyn.data.hashing import text_key
from fedsyn.utils.errors import InputError

BY_CHANCE = 0.1  # the most that two separate collections are taken to have in common


def share_in_common(first: Sequence[Text], second: Sequence[Text]) -> float:
    """Of the distinct texts of the smaller."""
    ours, theirs = set(map(text_key, first)), set(map(text_key, second))
    return len(ours & theirs) / min(len(ours), len(theirs))


def without_public_rows(
    train: Examples, public: Mapping[str, Sequence[Text]], are_given_up: bool
) -> tuple[Examples, list[str]]:
    """The other rows, and notes. `public` is by the key that names each file.

    A few texts in common are public anyway, and are left out. Many show that the file was copied
    from private rows, which is refused unless they `are_given_up`.
    """
    keys, notes = list(map(text_key, train.texts)), []
    is_public = np.zeros(len(train), dtype=bool)
    for name, texts in public.items():
        known, own = set(map(text_key, texts)), set(keys)
        shared = known & own
        if shared == own:
            raise InputError(
                f"Every private row is also in {name}, which is outside ε. Give other rows there."
            )
        if are_given_up or not shared:
            continue
        if share_in_common(train.texts, texts) > BY_CHANCE:
            raise InputError(
                f"{len(shared):,} texts of {name} are also private rows, and that file is outside "
                "ε. Remove them from one of the two or, if they need no protection, set "
                "data.public-test = true."
            )
        is_public |= [key in shared for key in keys]
        notes.append(
            f"{len(shared):,} text(s) of the training rows are also in {name}, which is public. "
            "They are left out of training, and ε does not cover them."
        )
    return train.take(np.flatnonzero(~is_public)) if notes else train, notes
