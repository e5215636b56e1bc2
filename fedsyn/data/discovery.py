"""Listing the labels of a file whose config does not list them."""

import json
import re
from collections import Counter
from collections.abc import Iterable

from fedsyn.data.labels import MAX_CLASSES, is_number, label_key, tidy
from fedsyn.data.patterns import UNLABELLED, are_real_values, count_keys, joining_in, markers_in
from fedsyn.utils.errors import InputError

OR_LIST = "list every label in data.labels"


def distinct_labels(counts: Counter[str]) -> list[str]:
    """List the labels in sorted order, each in its most common spelling."""
    spelling: dict[str, str] = {}
    for value, _ in counts.most_common():
        spelling.setdefault(label_key(value), tidy(value))
    names = [spelling[key] for key in sorted(spelling)]
    return sorted(names, key=float) if all(map(is_number, names)) else names


def discover_labels(values: Iterable[str], source: str, are_split: bool = False) -> list[str]:
    """List a file's labels, and refuse those that would not be meant as classes.

    `are_split` says that they come from cells which were already split into several.
    """
    spelt = Counter(values)
    names, counts = distinct_labels(spelt), count_keys(spelt)
    spelling = {label_key(name): name for name in names}
    for name in filter(re.compile(r'\{"|\[[\["\d{]').match, names):
        raise InputError(
            f"{source} holds nested data, such as {name[:40]!r}, in place of labels. A label is a "
            "name or a number for the whole text; is data.label the right column?"
        )
    markers = markers_in(counts)
    others = {key: rows for key, rows in counts.items() if key not in markers}
    if not are_split and (joining := joining_in(others)):
        raise InputError(
            f"{source} holds lists of labels, such as {spelling[joining.example][:40]!r}. Set "
            'data.problem = "multi-label" and data.label-separator = '
            f"{json.dumps(joining.separator, ensure_ascii=False)} or, if that is one class, "
            f"{OR_LIST}."
        )
    if are_real_values(others):
        raise InputError(
            f"{source} holds real-valued scores, such as {names[len(names) // 2][:40]}. Set "
            f'data.problem = "regression" or, if they are classes, {OR_LIST}.'
        )
    for marker in (spelling[key] for key in markers if key != UNLABELLED):
        raise InputError(
            f"{source} has rows labelled {marker!r}. To skip them as unlabelled, set "
            f"data.unlabelled = [{json.dumps(marker, ensure_ascii=False)}] or, if that is a class, "
            f"{OR_LIST}."
        )
    for key, name in spelling.items():
        if key.endswith(".") and key[:-1] in spelling:
            raise InputError(
                f"{source} has both the labels {spelling[key[:-1]]!r} and {name!r}. Correct one "
                f"or, if they really differ, {OR_LIST}."
            )
    if not 2 <= len(names) <= MAX_CLASSES:
        are_values = len(names) > MAX_CLASSES and all(map(is_number, names))
        raise InputError(
            f"{source} has {len(names)} distinct label(s), and a task needs 2 to {MAX_CLASSES}. "
            "Is data.label the right column?"
            + ' If they are values, set data.problem = "regression".'
            * are_values
        )
    return names
