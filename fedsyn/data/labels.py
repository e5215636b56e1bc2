"""From the labels as a file spells them to the task's label names."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence

from fedsyn.data.table import fold
from fedsyn.utils.errors import InputError, listing

MAX_CLASSES = 1000
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?")


def is_number(label: str) -> bool:
    return _NUMBER.fullmatch(label) is not None


def label_key(label: str) -> str:
    """`Positive` and `positive ` are one label, and so are `1` and `1.0`."""
    return _tidy(fold(label))


def discover_labels(values: Iterable[str], source: str, problem: str = "single-label") -> list[str]:
    """List the distinct labels in sorted order, each in its most common spelling."""
    spelling: dict[str, str] = {}
    for value, _ in Counter(values).most_common():
        spelling.setdefault(label_key(value), _tidy(value))
    names = [spelling[key] for key in sorted(spelling)]
    several = next((name for name in names if _is_several(name, spelling)), None)
    if several and problem == "single-label":
        raise InputError(
            f"{source} holds lists of labels, such as {several[:40]!r}. Set data.problem = "
            '"multi-label" and data.label-separator or, if that is one class, list every label in '
            "data.labels."
        )
    for key, name in spelling.items():
        if key.endswith(".") and key[:-1] in spelling:
            raise InputError(
                f"{source} has both the labels {spelling[key[:-1]]!r} and {name!r}. Correct one "
                "or, if they really differ, list every label in data.labels."
            )
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"{source} has {len(names)} distinct label(s), and a task needs 2 to {MAX_CLASSES}. "
            "Is data.label the right column?"
        )
    return sorted(names, key=float) if all(map(is_number, names)) else names


def label_ids(names: Sequence[str], by_number: bool) -> dict[str, int]:
    """Map each label's key to its id. With `by_number`, the id itself is also a key."""
    ids = {label_key(name): index for index, name in enumerate(names)}
    if len(ids) < len(names):
        raise InputError(f"data.labels lists a label twice: {listing(names)}.")
    if not by_number or any(map(is_number, names)):
        return ids
    return ids | {str(index): index for index in range(len(names))}


def _is_several(label: str, known: Container[str]) -> bool:
    """Tell whether a cell is a list in brackets, or joins several of the file's labels."""
    parts = [] if re.fullmatch(r"-?\d+,\d+", label) else re.split("[,;|\n]", label)
    joined = len(parts) > 1 and sum(label_key(part) in known for part in parts) > 1
    return joined or label[:1] + label[-1:] in ("[]", "{}")


def _tidy(label: str) -> str:
    return re.sub(r"\.0+$", "", label) if is_number(label) else label
