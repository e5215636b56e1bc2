"""From the labels as a file spells them to the task's label names."""

import re
from collections.abc import Sequence

from fedsyn.data.table import fold
from fedsyn.utils.errors import InputError, listing

MAX_CLASSES = 1000
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?")


def is_number(label: str) -> bool:
    return _NUMBER.fullmatch(label) is not None


def tidy(label: str) -> str:
    return re.sub(r"\.0+$", "", label) if is_number(label) else label


def label_key(label: str) -> str:
    """`Positive` and `positive ` are one label, and so are `1` and `1.0`."""
    return tidy(fold(label))


def label_ids(names: Sequence[str], by_number: bool) -> dict[str, int]:
    """Map each label's key to its id. With `by_number`, the id itself is also a key."""
    ids = {label_key(name): index for index, name in enumerate(names)}
    if len(ids) < len(names):
        raise InputError(f"data.labels lists a label twice: {listing(names)}.")
    if not by_number or any(map(is_number, names)):
        return ids
    return ids | {str(index): index for index in range(len(names))}
