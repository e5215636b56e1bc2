"""Private rows that also occur in a run's public files, which the guarantee cannot cover."""

from collections.abc import Mapping, Sequence

import numpy as np

from fedsyn.data.examples import Examples, Text
from fedsyn.data.hashing import text_key
from fedsyn.utils.errors import InputError

BY_CHANCE = 0.1  # independent data sets are assumed to overlap by at most this fraction


def share_in_common(first: Sequence[Text], second: Sequence[Text]) -> float:
    """Return the fraction of the smaller set's distinct texts that are also in the other."""
    ours, theirs = set(map(text_key, first)), set(map(text_key, second))
    return len(ours & theirs) / min(len(ours), len(theirs))


def without_public_rows(
    train: Examples, public: Mapping[str, Sequence[Text]], allow_overlap: bool
) -> tuple[Examples, list[str]]:
    """Drop the training rows that are also public, and return the rest with notes.

    A large overlap shows that a public file was copied from private rows, and is refused. With
    `allow_overlap` (`data.public-test`), any rows may overlap unless all do.
    """
    keys, notes = list(map(text_key, train.texts)), []
    is_public = np.zeros(len(train), dtype=bool)
    for name, texts in public.items():
        shared = set(keys).intersection(map(text_key, texts))
        if shared == set(keys):
            raise InputError(
                f"Every private row is also in {name}, which is public. Give other rows there."
            )
        if allow_overlap or not shared:
            continue
        if share_in_common(train.texts, texts) > BY_CHANCE:
            raise InputError(
                f"{len(shared):,} texts of {name} are also private rows, but that file is public. "
                "Remove them from one of the two or, if they need no protection, set "
                "data.public-test = true."
            )
        is_public |= [key in shared for key in keys]
        notes.append(
            f"{len(shared):,} text(s) of the training rows are also in {name}, which is public. "
            "They are left out of training, and the guarantee does not cover them."
        )
    return train.take(np.flatnonzero(~is_public)) if notes else train, notes
